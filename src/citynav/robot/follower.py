"""Leading the courier through a list of waypoints, one request at a time."""

import json
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from citynav.city.geodesy import on_earth
from citynav.envs.goals import Place
from citynav.errors import CitynavError

REPEAT_S = 0.5
_ID_PREFIX = "nav2-"  # the same at every start, so that a killed follower's goal is recognised
_PACE_S = 30.0  # long enough to span a turn on the spot
_LEAST_SPEED_M_S = 0.01

Outcome = Literal["done", "cancelled", "missed", "interrupted", "unanswered", "invalid", "frame"]


class Ending(NamedTuple):
    outcome: Outcome
    reason: str = ""


class Miss(NamedTuple):
    waypoint: int
    reason: str


@dataclass(eq=False)
class Tour:
    """From `waypoint` to the last of `places`, and then through all of them `loops` times more."""

    places: Sequence[Place]
    waypoint: int = 0
    loops: int = 0
    stop_on_failure: bool = True
    missed: list[Miss] = field(default_factory=list)
    ending: Ending | None = None

    def flaw(self) -> Ending | None:
        if self.waypoint >= len(self.places):
            return Ending(
                "invalid", f"there is no waypoint {self.waypoint} among {len(self.places)}"
            )
        for lat_deg, lng_deg in self.places:
            if not on_earth(lat_deg, lng_deg):
                return Ending("invalid", f"{lat_deg}, {lng_deg} is no position")
        return None


class _Report(BaseModel):
    id: str | None = None
    state: str = ""
    reason: str | None = None
    distance_m: float | None = Field(default=None, ge=0, le=1e8)


def _read(text: str, topic: str) -> _Report:
    try:
        return _Report.model_validate_json(text)
    except ValidationError as error:
        raise CitynavError(f"a message on topic {topic} is malformed: {text[:80]!r}") from error


@dataclass
class _Request:
    id: str
    heard_s: float
    sent_s: float = -math.inf
    accepted: bool = False
    cancelling: bool = False


class Follower:
    """Follows one tour at a time, and sets its `ending`. Call `tick` several times a second.

    Silences are timed on `wall_s`, and the robot's pace on `now_s`, which may be simulated.
    """

    def __init__(
        self,
        send: Callable[[str], None],
        patience_s: float,
        now_s: Callable[[], float],
        wall_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._send, self._patience_s, self._now_s, self._wall_s = send, patience_s, now_s, wall_s
        self.tour: Tour | None = None
        self.distance_m: float | None = None
        self._request: _Request | None = None
        self._stray: _Request | None = None  # ours, and driven to, but no tour's any more
        self._progress: deque[tuple[float, float]] = deque()  # of time and distance

    @property
    def is_idle(self) -> bool:
        return not (self.tour or self._stray)

    @property
    def remaining_s(self) -> float | None:
        """At the recent pace; None while the waypoint comes no closer."""
        if self.distance_m is None:
            return None
        (then_s, then_m), (now_s, now_m) = self._progress[0], self._progress[-1]
        speed_m_s = (then_m - now_m) / (now_s - then_s) if now_s > then_s else 0.0
        return now_m / speed_m_s if speed_m_s >= _LEAST_SPEED_M_S else None

    def start(self, tour: Tour) -> None:
        """A tour with a flaw ends at once, and leaves the present one alone."""
        tour.ending = tour.flaw()
        if not tour.ending:
            self.abandon("a newer goal took its place")
            self.tour = tour
            self._begin_waypoint()
            self.tick()

    def cancel(self) -> None:
        """The tour ends once the courier has let go of it."""
        request = self._request
        if request and not request.accepted:
            self._let_go(Ending("cancelled"))
        elif request and not request.cancelling:
            request.cancelling, request.heard_s, request.sent_s = True, self._wall_s(), -math.inf

    def abandon(self, reason: str) -> None:
        self._let_go(Ending("interrupted", reason))

    def tick(self) -> None:
        wall_s = self._wall_s()
        if self._request and wall_s - self._request.heard_s > self._patience_s:
            reason = f"the courier did not answer for {self._patience_s:g} s"
            self._let_go(Ending("unanswered", reason))
        if self._stray and wall_s - self._stray.heard_s > self._patience_s:
            self._stray = None
        if self._stray:
            self._repeat(self._stray, cancel=True)
        if self.tour and (request := self._request):
            if request.cancelling:
                self._repeat(request, cancel=True)
            elif not request.accepted:
                lat_deg, lng_deg = self.tour.places[self.tour.waypoint]
                self._repeat(request, lat=lat_deg, lng=lng_deg)

    def hear_status(self, text: str) -> None:
        report, request = _read(text, "goal_status"), self._request
        is_wanted = request is not None and report.id == request.id
        if report.state == "accepted":
            self._stray = None
            if request and is_wanted:
                request.accepted = True
                self._note(request, report.distance_m)
            elif request and request.accepted:
                self._end(Ending("interrupted", "the courier was given another goal"))
            if not is_wanted and report.id and report.id.startswith(_ID_PREFIX):
                self._stray = _Request(report.id, self._wall_s())
        elif report.state in ("arrived", "refused", "failed", "cancelled"):
            if self._stray and report.id == self._stray.id:
                self._stray = None
            if self.tour and request and is_wanted:
                self._conclude(self.tour, request, report)

    def hear_feedback(self, text: str) -> None:
        report = _read(text, "goal_feedback")
        if self._request and report.id == self._request.id:
            self._note(self._request, report.distance_m)

    def _repeat(self, request: _Request, **fields: float) -> None:
        if self._wall_s() - request.sent_s >= REPEAT_S:
            request.sent_s = self._wall_s()
            self._send(json.dumps({"id": request.id, **fields}))

    def _note(self, request: _Request, distance_m: float | None) -> None:
        if not request.cancelling:  # feedback does not answer a cancel
            request.heard_s = self._wall_s()
        self.distance_m = distance_m
        if distance_m is not None:
            now_s = self._now_s()
            self._progress.append((now_s, distance_m))
            while not 0 <= now_s - self._progress[0][0] <= _PACE_S:
                self._progress.popleft()

    def _conclude(self, tour: Tour, request: _Request, report: _Report) -> None:
        reason = report.state + (f": {report.reason}" if report.reason else "")
        if request.cancelling:
            self._end(Ending("cancelled"))
        elif report.state == "cancelled":  # whoever stopped the robot does not expect it to go on
            self._end(Ending("interrupted", f"{reason}, by someone else"))
        elif report.state == "arrived":
            self._advance(tour)
        else:
            tour.missed.append(Miss(tour.waypoint, reason))
            if tour.stop_on_failure:
                self._end(Ending("missed", reason))
            else:
                self._advance(tour)

    def _advance(self, tour: Tour) -> None:
        if tour.waypoint + 1 < len(tour.places):
            tour.waypoint += 1
        elif tour.loops:
            tour.waypoint, tour.loops = 0, tour.loops - 1
        else:
            self._end(Ending("done"))
            return
        self._begin_waypoint()

    def _begin_waypoint(self) -> None:
        self._request = _Request(_ID_PREFIX + uuid.uuid4().hex, self._wall_s())
        self.distance_m = None
        self._progress.clear()

    def _let_go(self, ending: Ending) -> None:
        """Also when a new goal follows: were that refused, the courier would keep to the old."""
        if self._request:
            if self._request.sent_s > -math.inf or self._request.accepted:
                self._stray = _Request(self._request.id, self._wall_s())
                self._repeat(self._stray, cancel=True)
            self._end(ending)

    def _end(self, ending: Ending) -> None:
        if self.tour:
            self.tour.ending = ending
        self.tour = self._request = self.distance_m = None
