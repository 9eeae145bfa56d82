"""Whether the odometry and the picture show the motion that was commanded."""

import math

from citynav.robot.odometry import Pose, Velocity

_TURN_M_PER_RAD = 1.0
_COMMANDED_M, _COMMANDED_S, _LEAST_SHARE = 0.15, 1.2, 0.02
_PAUSES_S = (3.0, 10.0, 20.0, math.inf)
_UNSEEN_M, _UNSEEN_S = 0.2, 0.8
_ROLLING_M_S = 0.02


def effort_m(forward_m: float, turn_rad: float) -> float:
    """Driving and turning as one length."""
    return abs(forward_m) + _TURN_M_PER_RAD * abs(turn_rad)


class MotionCheck:
    """Times are on the robot's clock."""

    def __init__(self) -> None:
        self.travelled_m = 0.0
        self._commanded_m = self._commanded_s = self._measured_m = 0.0
        self._unseen_m = self._unseen_s = 0.0  # moved since the picture last changed
        self._is_picture_frozen = self._claims_speed = self._is_odometry_frozen = False
        self.retry()

    def retry(self) -> None:
        self._pauses, self._pause_left_s = 0, 0.0

    @property
    def fault(self) -> str | None:
        if self._is_odometry_frozen:
            return "the odometry is frozen: it reports a speed, and its pose stays the same"
        if self._is_picture_frozen:
            return "the picture is frozen, or the wheels turn on the spot"
        if self._pause_left_s > 0:
            return "no progress: the odometry shows no motion, so it is blocked or frozen"
        return None

    def measure(self, motion: Pose, reported: Velocity) -> None:
        moved_m = effort_m(motion.length_m, motion.yaw_rad)
        self.travelled_m += moved_m
        self._measured_m += moved_m
        self._unseen_m += moved_m
        self._claims_speed = effort_m(*reported) > _ROLLING_M_S
        self._is_odometry_frozen &= self._claims_speed and not moved_m

    def see(self, has_changed: bool) -> None:
        if has_changed:
            self._unseen_m, self._unseen_s, self._is_picture_frozen = 0.0, 0.0, False
        elif self._unseen_m > _UNSEEN_M and self._unseen_s > _UNSEEN_S:
            self._is_picture_frozen = True

    def command(self, velocity: Velocity, seconds: float) -> None:
        """It has been in force for that long."""
        self._pause_left_s -= seconds
        if velocity == Velocity():
            self._commanded_m = self._commanded_s = self._measured_m = 0.0
            return
        self._unseen_s += seconds
        self._commanded_s += seconds
        self._commanded_m += effort_m(*velocity) * seconds
        if self._measured_m > _LEAST_SHARE * _COMMANDED_M:
            self._commanded_m = self._commanded_s = self._measured_m = 0.0
            self.retry()
        elif self._commanded_m > _COMMANDED_M and self._commanded_s > _COMMANDED_S:
            # A base that is held, as by a collision monitor, is tried again after a while.
            self._is_odometry_frozen = self._claims_speed and not self._measured_m
            self._pause_left_s = 0.0 if self._is_odometry_frozen else _PAUSES_S[self._pauses]
            self._pauses = min(self._pauses + 1, len(_PAUSES_S) - 1)
            self._commanded_m = self._commanded_s = 0.0
