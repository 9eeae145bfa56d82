"""Whether the odometry and the picture show the motion that was commanded."""

from citynav.robot.odometry import ORIGIN, Pose, Velocity

_TURN_M_PER_RAD = 1.0
_COMMANDED_M, _COMMANDED_S, _MEASURED_M = 0.15, 1.2, 0.02
_PAUSES_S = (3.0, 10.0, 20.0)
_UNSEEN_M, _UNSEEN_S = 0.45, 0.8
_MOST_FREEZES, _FREE_M = 3, 3.0  # in a row, each within so far of the last
_ROLLING_M_S = 0.02


def effort_m(forward_m: float, turn_rad: float) -> float:
    """Driving and turning as one length."""
    return abs(forward_m) + _TURN_M_PER_RAD * abs(turn_rad)


class MotionCheck:
    """Times are on the robot's clock. Motions are net, so that jitter adds up to none."""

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
    def fault(self) -> str | None:
        if self._is_odometry_frozen:
            return "the odometry is frozen: it reports a speed, and its pose stays the same"
        if self._is_picture_frozen:
            return "the picture is frozen, or the wheels turn on the spot"
        if self._pause_left_s > 0:
            return "no progress: the odometry shows no motion, so it is blocked or frozen"
        return None

    def measure(self, motion: Pose, reported: Velocity) -> None:
        if self._is_commanded and not self.stalls:
            self.travelled_m += _size_m(motion)
        self._measured, self._unseen = self._measured.then(motion), self._unseen.then(motion)
        self._claims_speed = effort_m(*reported) > _ROLLING_M_S
        self._is_odometry_frozen &= self._claims_speed and not _size_m(motion)

    def see(self, has_changed: bool) -> None:
        """A pinned robot's picture changes now and then, and each new try misleads the pose."""
        if has_changed and self._freezes < _MOST_FREEZES:
            self._unseen, self._unseen_s, self._is_picture_frozen = ORIGIN, 0.0, False
        elif self._is_picture_frozen:
            return
        elif _size_m(self._unseen) > _UNSEEN_M and self._unseen_s > _UNSEEN_S:
            is_again = self.travelled_m - self._frozen_at_m < _FREE_M
            self._freezes = self._freezes + 1 if is_again else 1
            self._is_picture_frozen, self._frozen_at_m = True, self.travelled_m

    def command(self, velocity: Velocity, seconds: float) -> None:
        """It has been in force for that long."""
        self._pause_left_s -= seconds
        self._is_commanded = any(velocity)
        if not self._is_commanded:
            return self._restart_window()
        self._unseen_s += seconds
        self._commanded_s += seconds
        self._commanded_m += effort_m(*velocity) * seconds
        if _size_m(self._measured) > _MEASURED_M:
            self.stalls = 0
            self._restart_window()
        elif self._commanded_m > _COMMANDED_M and self._commanded_s > _COMMANDED_S:
            self._is_odometry_frozen = self._claims_speed and not _size_m(self._measured)
            if not self._is_odometry_frozen:  # it may only be held, as by a collision monitor
                self._pause_left_s = _PAUSES_S[min(self.stalls, len(_PAUSES_S) - 1)]
                self.stalls += 1
            self._restart_window()

    def _restart_window(self) -> None:
        self._commanded_m, self._commanded_s, self._measured = 0.0, 0.0, ORIGIN


def _size_m(motion: Pose) -> float:
    return effort_m(motion.length_m, motion.yaw_rad)
