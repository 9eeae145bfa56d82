"""The rollouts of a group of actors, while they wait for an update."""

from collections import deque
from collections.abc import Sequence

from citynav.learning.impala.rollouts import Rollout, RolloutBuffer, Step

HOME = ""  # the group of actors that starts and stops with its trainer


class Group:
    """A world and a policy for each of the run's cities."""

    def __init__(self, name: str, worlds: int, length: int) -> None:
        self._buffers = [RolloutBuffer(length, pathway, name) for pathway in range(-worlds, 0)]
        self.waiting: deque[list[Rollout]] = deque()
        self.taken = 0

    def add(self, steps: Sequence[Step]) -> None:
        """The next step of every world."""
        added = [each.add(step) for each, step in zip(self._buffers, steps, strict=True)]
        if rollouts := [rollout for rollout in added if rollout]:
            self.waiting.append(rollouts)

    def take(self) -> list[Rollout]:
        """The oldest rollout of each world."""
        self.taken += 1
        return self.waiting.popleft()
