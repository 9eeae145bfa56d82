"""The order of emergency stops and releases, each of which is known by the time it was sent."""

from pydantic import BaseModel

_STOPS_KEPT = 100


class StopLatch(BaseModel):
    """A message may arrive several times, in any order, and again after a restart."""

    stop_id: int | None = None  # of the stop that is in force
    known_ids: list[int] = []
    latest_ns: int = 0  # of any stop or release
    released_ns: int = 0  # of the last release, which a clock that was set back would renew

    def stop(self, sent_ns: int) -> None:
        """A stop that is new holds whenever it was sent, since its sender's clock may be slow."""
        if sent_ns not in self.known_ids:
            self.known_ids = [*self.known_ids[-_STOPS_KEPT:], sent_ns]
            self.stop_id, self.latest_ns = sent_ns, max(sent_ns, self.latest_ns)

    def release(self, sent_ns: int) -> None:
        """It counts only if it is the latest message of all."""
        if sent_ns > self.latest_ns and sent_ns != self.released_ns:
            self.stop_id, self.latest_ns, self.released_ns = None, sent_ns, sent_ns

    def release_stop(self, stop_id: str) -> None:
        """Releases that stop, unless another has come since."""
        if stop_id == str(self.stop_id):
            self.stop_id = None
