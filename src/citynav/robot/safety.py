"""Why a robot may not move: faults of its nodes, its base and its pose, and emergency stops."""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from citynav.robot.odometry import ORIGIN, Estimate, Pose, Velocity, effort_m
from citynav.settings import Settings

_FROZEN_CLOCK_S, _FIX_LASTS_S = 1.0, 3.0
_COMMANDED_M, _COMMANDED_S, _MEASURED_M = 0.15, 1.2, 0.02
_PAUSES_S = (3.0, 10.0, 20.0)
_UNSEEN_M, _UNSEEN_S = 0.45, 0.8
_MOST_FREEZES, _FREE_M = 3, 3.0  # in a row, each within so far of the last
_ROLLING_M_S = 0.02
_SPACING_M, _SAMPLES = 0.5, 24
_PROOF_M, _LAPSE_M = 4.0, 10.0
# A pose may be so far from where an earlier one and the odometry put it: a margin, so many of
# the earlier pose's standard deviations, and a share of the motion since.
_MARGIN_M, _MARGIN_RAD, _DEVIATIONS, _DRIFT, _DRIFT_RAD_PER_SAMPLE = 3.0, 0.5, 2.0, 0.3, 0.075
_STOPS_KEPT = 100


class Cause(str, Enum):
    """Why a robot stands still."""

    NO_GOAL = "no_goal"
    INACTIVE = "inactive"
    EMERGENCY_STOP = "emergency_stop"
    GRAPH = "graph"  # of ROS, such as a node that runs twice
    SENSOR = "sensor"  # or a node or the clock, which is silent or wrong
    BASE = "base"  # which does not move as it is told
    GEOFENCE = "geofence"
    OBSTACLE = "obstacle"
    CORRIDOR = "corridor"
    LOST = "lost"
    UNSURE = "unsure"  # of its pose, its path or its arrival
    POLICY = "policy"


class Fault(NamedTuple):
    """A reason to stand still, as a code for programs and a text for people."""

    cause: Cause
    text: str


class Beat(str, Enum):
    """A message on `heartbeat`. Each member's name begins with its source."""

    CAMERA = "camera"
    CAMERA_STILL = "camera still"
    CAMERA_BLACK = "camera black"
    CAMERA_BLANK = "camera blank"
    CAMERA_NOISE = "camera noise"
    CAMERA_LATE = "camera late"
    CAMERA_UNCALIBRATED = "camera uncalibrated"
    LIDAR = "lidar"
    LIDAR_SILENT = "lidar silent"
    LIDAR_UNMOUNTED = "lidar unmounted"
    LOCALISER = "localiser"
    LOCALISER_LOST = "localiser lost"
    LOCALISER_NO_FIX = "localiser no fix"
    LOCALISER_OFF_STREETS = "localiser astray"
    GPS = "gps"
    GPS_OFF_STREETS = "astray"
    ODOMETRY = "odometry"
    ODOMETRY_LATE = "odometry late"
    POLICY = "policy"
    WATCHDOG = "watchdog"
    DRIVER = "driver"
    DRIVER_SILENT = "driver silent"

    @property
    def source(self) -> str:
        return self.name.partition("_")[0].lower()


_FAULTS = {
    Beat.CAMERA_BLACK: "the picture is black",
    Beat.CAMERA_BLANK: "the picture is blank",
    Beat.CAMERA_NOISE: "the picture is only noise",
    Beat.CAMERA_LATE: "the frames' stamps are further from the clock than sensors.max_age_s: if the"
    " camera's driver stamps early, set sensors.max_lag_s",
    Beat.CAMERA_UNCALIBRATED: "the lens is unknown: publish camera_info, or set"
    " sensors.field_of_view_deg or sensors.projection",
    Beat.LIDAR_SILENT: "nothing usable on scan or points: to drive without them, set"
    " sensors.obstacles=false",
    Beat.LIDAR_UNMOUNTED: "the mount of scan or points is unknown: publish it on /tf_static, or set"
    " sensors.lidar_mount",
    Beat.ODOMETRY_LATE: "the odometry's stamps are further from the clock than driver.max_age_s",
}


class SafetySettings(Settings):
    guide: Literal["policy", "route"] = "policy"
    """Whether the policy's actions choose the way, or the shortest route does."""
    open_loop: bool = False
    """Whether the driver adds up its own commands, for a base without odometry."""
    timeout_s: float = Field(default=0.7, gt=0)
    """The robot stops when a sensor or a node has been silent this long."""
    fix_timeout_s: float = Field(default=0.0, ge=0)
    """The robot stops after this long without a GPS fix; 0 needs none."""
    geofence: bool = True
    """Whether the robot stops while it is over 50 m from the streets."""


class SafetyMonitor:
    """Finds faults in the heartbeats. It times them on `wall_s`, as `/clock` may freeze."""

    def __init__(self, settings: SafetySettings, wall_s: Callable[[], float]) -> None:
        self._settings, self._wall_s = settings, wall_s
        self._nodes = ["localiser", "watchdog", *["policy"] * (settings.guide == "policy")]
        needed = ["camera", *self._nodes, *["odometry"] * (not settings.open_loop)]
        self._timeouts_s = dict.fromkeys(needed, settings.timeout_s)
        if settings.fix_timeout_s:
            self._timeouts_s["gps"] = settings.fix_timeout_s
        self._heard_s: dict[str, float] = {}
        self._said: dict[str, Beat] = {}
        self._clock_s, self._ticked_s = math.nan, -math.inf
        self.active = self.emergency = False
        self.graph_fault: str | None = None

    def hear(self, beat: Beat) -> None:
        if beat.source == "lidar":  # one that has been there must stay
            self._timeouts_s["lidar"] = self._settings.timeout_s
        if beat.source in self._timeouts_s or beat.source == "gps":
            self._heard_s[beat.source], self._said[beat.source] = self._wall_s(), beat

    def tick(self, clock_s: float) -> None:
        if clock_s != self._clock_s:
            self._clock_s, self._ticked_s = clock_s, self._wall_s()

    @property
    def has_started(self) -> bool:
        """Whether each of citynav's own nodes has been heard."""
        return all(name in self._heard_s for name in self._nodes)

    @property
    def sees_obstacles(self) -> bool:
        return "lidar" in self._said

    @property
    def is_lost(self) -> bool:
        return self._said.get("localiser") == Beat.LOCALISER_LOST

    @property
    def fault(self) -> Fault | None:
        if self.emergency:
            return Fault(Cause.EMERGENCY_STOP, "emergency stop")
        if not self.active:
            return Fault(Cause.INACTIVE, "not active")
        if self.graph_fault:
            return Fault(Cause.GRAPH, self.graph_fault)
        wall_s, said = self._wall_s(), self._said
        if wall_s - self._ticked_s > _FROZEN_CLOCK_S:
            return Fault(Cause.SENSOR, "the clock is frozen")
        quiet = [
            name
            for name, timeout_s in self._timeouts_s.items()
            if wall_s - self._heard_s.get(name, -math.inf) > timeout_s
        ]
        faults = [_FAULTS.get(beat) for name, beat in said.items() if name not in quiet]
        faults += [f"nothing from the {' or the '.join(quiet)}"] * bool(quiet)
        if any(faults):
            return Fault(Cause.SENSOR, "; ".join(filter(None, faults)))
        place = said["localiser"]
        if self.is_lost and wall_s - self._heard_s.get("gps", -math.inf) < _FIX_LASTS_S:
            place = said["gps"]
        if place == Beat.LOCALISER_NO_FIX:
            return Fault(Cause.SENSOR, "no position from any source")
        if place in (Beat.LOCALISER_OFF_STREETS, Beat.GPS_OFF_STREETS) and self._settings.geofence:
            return Fault(Cause.GEOFENCE, "off the city's streets")
        return None


class MotionCheck:
    """Compares the commands, the odometry and the picture, to find a blocked or frozen base.

    Times are on the robot's clock. Motions are net, so that jitter adds up to none.
    """

    _measured: Pose  # while the last commands were in force
    _unseen: Pose  # since the picture last changed

    def __init__(self) -> None:
        self.travelled_m, self._is_commanded = 0.0, False
        self._claims_speed = self._is_odometry_frozen = False
        self._restart_window()
        self.retry()

    def retry(self) -> None:
        self.stalls, self._pause_left_s = 0, 0.0
        self._freezes, self._frozen_at_m = 0, self.travelled_m
        self.see(has_changed=True)

    @property
    def fault(self) -> Fault | None:
        if self._is_odometry_frozen:
            text = "the odometry is frozen: it reports a speed, and its pose stays the same"
        elif self._is_picture_frozen:
            text = "the picture is frozen, or the wheels turn on the spot"
        elif self._pause_left_s > 0:
            text = "no progress: the odometry shows no motion, so it is blocked or frozen"
        else:
            return None
        return Fault(Cause.BASE, text)

    def measure(self, motion: Pose, reported: Velocity) -> None:
        if self._is_commanded and not self.stalls:
            self.travelled_m += motion.effort_m
        self._measured, self._unseen = self._measured.then(motion), self._unseen.then(motion)
        self._claims_speed = effort_m(*reported) > _ROLLING_M_S
        self._is_odometry_frozen &= self._claims_speed and not motion.effort_m

    def see(self, has_changed: bool) -> None:
        """Notes a view. Repeated freezes in one place are final, as retries mislead the pose."""
        if has_changed and self._freezes < _MOST_FREEZES:
            self._unseen, self._unseen_s, self._is_picture_frozen = ORIGIN, 0.0, False
        elif self._is_picture_frozen:
            return
        elif self._unseen.effort_m > _UNSEEN_M and self._unseen_s > _UNSEEN_S:
            is_again = self.travelled_m - self._frozen_at_m < _FREE_M
            self._freezes = self._freezes + 1 if is_again else 1
            self._is_picture_frozen, self._frozen_at_m = True, self.travelled_m

    def command(self, velocity: Velocity, seconds: float) -> None:
        """Notes a command that has been in force for so many seconds."""
        self._pause_left_s -= seconds
        self._is_commanded = any(velocity)
        if not self._is_commanded:
            return self._restart_window()
        self._unseen_s += seconds
        self._commanded_s += seconds
        self._commanded_m += effort_m(*velocity) * seconds
        if self._measured.effort_m > _MEASURED_M:
            self.stalls = 0
            self._restart_window()
        elif self._commanded_m > _COMMANDED_M and self._commanded_s > _COMMANDED_S:
            self._is_odometry_frozen = self._claims_speed and not self._measured.effort_m
            if not self._is_odometry_frozen:  # it may only be held, as by a collision monitor
                self._pause_left_s = _PAUSES_S[min(self.stalls, len(_PAUSES_S) - 1)]
                self.stalls += 1
            self._restart_window()

    def _restart_window(self) -> None:
        self._commanded_m, self._commanded_s, self._measured = 0.0, 0.0, ORIGIN


class _Sample(NamedTuple):
    pose: Pose
    error_m: float
    error_rad: float
    odometry: Pose


class _Agreement:
    """Recent poses, which all agree with the odometry between them."""

    def __init__(self, first: _Sample) -> None:
        self._samples = deque([first], _SAMPLES)
        self._left_rad = self._right_rad = 0.0  # from the furthest that it has faced the other way
        self.has_driven = False

    @property
    def has_turned_round(self) -> bool:
        return max(self._left_rad, self._right_rad) >= math.tau

    def jump_m(self, new: _Sample) -> float | None:
        """How far a pose lies from where it should, or None if it agrees."""
        for age, old in enumerate(reversed(self._samples), 1):
            motion = old.odometry.to(new.odometry)
            error = old.pose.then(motion).to(new.pose)
            limit_m = _MARGIN_M + _DEVIATIONS * old.error_m + _DRIFT * motion.length_m
            limit_rad = _MARGIN_RAD + _DEVIATIONS * old.error_rad
            limit_rad += _DRIFT_RAD_PER_SAMPLE * max(age, motion.length_m / _SPACING_M)
            if error.length_m > limit_m or abs(error.yaw_rad) > limit_rad:
                return error.length_m
        return None

    def add(self, new: _Sample) -> None:
        motion = self._samples[-1].odometry.to(new.odometry)
        if motion.effort_m < _SPACING_M:
            return
        if motion.length_m > _LAPSE_M:
            self._samples.clear()
            self.has_driven, self._left_rad, self._right_rad = False, 0.0, 0.0
        self._left_rad = max(self._left_rad + motion.yaw_rad, 0)
        self._right_rad = max(self._right_rad - motion.yaw_rad, 0)
        self.has_driven = self.has_driven or any(
            min(old.odometry.to(new.odometry).length_m, old.pose.to(new.pose).length_m) >= _PROOF_M
            for old in self._samples
        )
        self._samples.append(new)


class PoseCheck:
    """A pose that jumps is in doubt until it jumps back, or holds for a full turn or 4 m."""

    def __init__(self) -> None:
        self._trusted: _Agreement | None = None
        self._rival: _Agreement | None = None
        self._has_jumped = False
        self.jump_m: float | None = None  # while the pose is in doubt

    @property
    def is_proven(self) -> bool:
        """Whether the pose has agreed with enough driving, or a full turn, for an arrival."""
        if self._trusted is None or self._rival:
            return False
        return self._trusted.has_driven or (self._trusted.has_turned_round and not self._has_jumped)

    def locate(self, estimate: Estimate, odometry: Pose) -> None:
        """Compares an estimate with the odometry of the same moment."""
        error_rad = math.sqrt(estimate.covariance[2, 2])
        sample = _Sample(estimate.pose, estimate.error_m, error_rad, odometry)
        self._trusted = self._trusted or _Agreement(sample)
        if (jump_m := self._trusted.jump_m(sample)) is None:
            self._trusted.add(sample)
            self._rival = self.jump_m = None
            return
        if self._rival is None or self._rival.jump_m(sample) is not None:
            self._rival, self.jump_m = _Agreement(sample), jump_m
        self._rival.add(sample)
        if self._rival.has_driven or self._rival.has_turned_round:
            self._trusted, self._has_jumped = self._rival, True
            self._rival = self.jump_m = None


class StopLatch(BaseModel):
    """The emergency stop. Its messages may repeat, in any order, and also after a restart."""

    stop_id: int | None = None  # of the stop that is in force
    known_ids: list[int] = []
    latest_ns: int = 0  # of any stop or release
    released_ns: int = 0  # of the last release, which a clock that was set back would renew

    def stop(self, sent_ns: int) -> None:
        """Latches a new stop whenever it was sent, since its sender's clock may be slow."""
        if sent_ns not in self.known_ids:
            self.known_ids = [*self.known_ids[-_STOPS_KEPT:], sent_ns]
            self.stop_id, self.latest_ns = sent_ns, max(sent_ns, self.latest_ns)

    def release(self, sent_ns: int) -> None:
        """Releases the stop, but only if no other message was sent later."""
        if sent_ns > self.latest_ns and sent_ns != self.released_ns:
            self.stop_id, self.latest_ns, self.released_ns = None, sent_ns, sent_ns

    def release_stop(self, stop_id: str) -> None:
        """Releases that stop, unless another has come since."""
        if stop_id == str(self.stop_id):
            self.stop_id = None
