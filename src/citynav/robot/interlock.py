"""Why a robot may not move, by what its nodes last said on `heartbeat`."""

import math
from collections.abc import Callable
from typing import Literal

from pydantic import Field

from citynav.settings import Settings

# The source of each heartbeat that says more than that it is alive.
_SOURCES = {
    **dict.fromkeys(("camera", "camera still", "camera black", "camera blank"), "camera"),
    **dict.fromkeys(("camera noise", "camera late", "camera uncalibrated"), "camera"),
    **dict.fromkeys(("localiser lost", "localiser no fix", "localiser astray"), "localiser"),
    "astray": "gps",
    "odometry late": "odometry",
}
_FAULTS = {
    "camera black": "the picture is black",
    "camera blank": "the picture is blank",
    "camera noise": "the picture is only noise",
    "camera late": "the frames' stamps are further from the clock than sensors.max_age_s: if the"
    " camera's driver stamps early, set sensors.max_lag_s",
    "camera uncalibrated": "the lens is unknown: publish camera_info, or set"
    " sensors.field_of_view_deg or sensors.projection",
    "odometry late": "the odometry's stamps are further from the clock than driver.max_age_s",
}
_OWN_NODES = ("policy", "courier", "localiser", "watchdog")
_FROZEN_CLOCK_S, _FIX_LASTS_S = 1.0, 3.0
EMERGENCY, INACTIVE = "emergency stop", "not active"


class InterlockSettings(Settings):
    guide: Literal["policy", "route"] = "policy"
    """Whether it carries out the policy's actions, or follows the courier's route."""
    open_loop: bool = False
    """Whether it adds up its own commands in place of odometry, for a base that has none."""
    timeout_s: float = Field(default=0.7, gt=0)
    """The robot stops when the camera, the odometry or a node has been quiet for this long."""
    fix_timeout_s: float = Field(default=0.0, ge=0)
    """It also stops after this long without a GPS fix; with 0 it drives without one."""
    geofence: bool = True
    """Whether it stops while it is over 50 m from the city's streets."""


class Interlock:
    """Silences are timed on `wall_s`, which goes on when a simulated clock does not."""

    def __init__(self, settings: InterlockSettings, wall_s: Callable[[], float]) -> None:
        self._settings, self._wall_s = settings, wall_s
        needed = ["camera", "localiser", "courier", "watchdog"]
        needed += ["policy"] * (settings.guide == "policy")
        needed += ["odometry"] * (not settings.open_loop)
        self._timeouts_s = dict.fromkeys(needed, settings.timeout_s)
        if settings.fix_timeout_s:
            self._timeouts_s["gps"] = settings.fix_timeout_s
        self._heard_s: dict[str, float] = {}
        self._said: dict[str, str] = {}
        self._clock_s, self._ticked_s = math.nan, -math.inf
        self.active = self.emergency = False
        self.graph_fault: str | None = None  # of the ROS graph, such as a node that runs twice

    def hear(self, beat: str) -> None:
        source = _SOURCES.get(beat, beat)
        if source in self._timeouts_s or source == "gps":
            self._heard_s[source], self._said[source] = self._wall_s(), beat

    def tick(self, clock_s: float) -> None:
        if clock_s != self._clock_s:
            self._clock_s, self._ticked_s = clock_s, self._wall_s()

    @property
    def has_started(self) -> bool:
        """Whether each of citynav's own nodes has been heard."""
        return all(name in self._heard_s for name in _OWN_NODES if name in self._timeouts_s)

    @property
    def is_lost(self) -> bool:
        return self._said.get("localiser") == "localiser lost"

    @property
    def hindrance(self) -> str | None:
        if self.emergency:
            return EMERGENCY
        if not self.active:
            return INACTIVE
        if self.graph_fault:
            return self.graph_fault
        wall_s, said = self._wall_s(), self._said
        if wall_s - self._ticked_s > _FROZEN_CLOCK_S:
            return "the clock is frozen"
        quiet = [
            name
            for name, timeout_s in self._timeouts_s.items()
            if wall_s - self._heard_s.get(name, -math.inf) > timeout_s
        ]
        faults = [_FAULTS.get(beat) for name, beat in said.items() if name not in quiet]
        faults += [f"nothing from the {' or the '.join(quiet)}"] * bool(quiet)
        if any(faults):
            return "; ".join(filter(None, faults))
        place = said["localiser"]
        if self.is_lost and wall_s - self._heard_s.get("gps", -math.inf) < _FIX_LASTS_S:
            place = said["gps"]
        if place == "localiser no fix":
            return "no position from any source"
        if place.endswith("astray") and self._settings.geofence:
            return "off the city's streets"
        return None
