"""Deciding whether a robot may move, and when the agent gets its next look."""

import math
import time
from collections.abc import Callable

from pydantic import Field

from citynav.robot.moves import Move, MoveSettings, Odometry, Velocity

NO_GOAL = "no goal"
_MOST_STALLS = 3


class PilotSettings(MoveSettings):
    timeout_s: float = Field(default=0.7, gt=0)
    """The robot stops when the camera, the policy or the courier has been quiet for this long."""
    fix_timeout_s: float = Field(default=0.0, ge=0)
    """It also stops after this long without a GPS fix; with 0 it drives without one."""
    geofence: bool = True
    """Whether it stops while its last fix is over 50 m from the city's streets."""


class Pilot:
    """Look, move, stop, and look again. Whatever hinders a move ends it for good.

    Silences are timed on `wall_s`, which goes on when a simulated clock does not.
    """

    def __init__(
        self, settings: PilotSettings, wall_s: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._wall_s = settings, wall_s
        self._timeouts_s = dict.fromkeys(("camera", "policy", "courier"), settings.timeout_s)
        if settings.fix_timeout_s:
            self._timeouts_s["gps"] = settings.fix_timeout_s
        self._heard_s = dict.fromkeys([*self._timeouts_s, "odom"], -math.inf)
        self._odometry = Odometry(0.0, 0.0, 0.0)
        self._move: Move | None = None
        self._stalled_trip, self._astray = 0, False
        self._serving = 0  # the trip that the present look or move is for; 0 once it is void
        self.trip, self.stalls = 0, 0  # stalls are counted in a row
        self.active, self.emergency, self.looking = False, False, False

    def hear(self, source: str) -> None:
        """A name on `heartbeat`; `astray` is a fix off the city's streets."""
        if source in ("gps", "astray"):
            source, self._astray = "gps", source == "astray"
        if source in self._heard_s:
            self._heard_s[source] = self._wall_s()

    def measure(self, odometry: Odometry) -> None:
        if all(map(math.isfinite, odometry)):
            self._odometry = odometry
            self.hear("odom")

    @property
    def odometry(self) -> Odometry | None:
        return None if self._quiet("odom", self._settings.timeout_s) else self._odometry

    @property
    def hindrance(self) -> str | None:
        if self.emergency:
            return "emergency stop"
        if not self.active:
            return "not active"
        if quiet := [name for name, s in self._timeouts_s.items() if self._quiet(name, s)]:
            return f"nothing from the {' or the '.join(quiet)}"
        if self._astray and self._settings.geofence:
            return "off the city's streets"
        if not self.trip:
            return NO_GOAL
        return "stuck until the next goal" if self.trip == self._stalled_trip else None

    def wants_look(self) -> bool:
        """True once for each step, when the robot stands ready for it."""
        if self.looking or self._move or self.hindrance not in (None, NO_GOAL):
            return False
        self.looking, self._serving = True, self.trip
        return True

    def take(self, action: int, now_s: float) -> None:
        """The answer to a look. One that was not asked for is ignored."""
        if self.looking and self._serving:
            self._move = Move(action, self._settings, now_s, self.odometry)
        self.looking = False

    def steer(self, now_s: float) -> Velocity:
        if self.hindrance or self.trip != self._serving:
            self._move, self._serving = None, 0
        if self._move:
            if velocity := self._move.velocity(now_s, self.odometry):
                return velocity
            self.stalls = self.stalls + 1 if self._move.stalled else 0
            self._move = None
            if self.stalls == _MOST_STALLS:
                self._stalled_trip, self.stalls = self.trip, 0
        return Velocity()

    def _quiet(self, source: str, timeout_s: float) -> bool:
        return self._wall_s() - self._heard_s[source] > timeout_s
