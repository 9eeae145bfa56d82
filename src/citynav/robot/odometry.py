"""Poses and velocities in a plane, and a base's recent odometry."""

import math
from bisect import bisect_left
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from citynav.city.geodesy import wrap_rad

ROUGH_ERROR_M = 2.0  # the least error of place recognition, whose views err alike
_TURN_M_PER_RAD = 1.0
_KEPT_READINGS = 600
_JUMP_M, _FASTEST_M_S = 2.0, 15.0
_ZERO, _RESET = 0.1, 0.5  # in metres or radians: a leap of the second to within the first of zero
_OTHER_CLOCK_S = 3.0


def effort_m(forward_m: float, turn_rad: float) -> float:
    """The size of a motion as one length, in which a radian of turning counts as a metre."""
    return abs(forward_m) + _TURN_M_PER_RAD * abs(turn_rad)


class Velocity(NamedTuple):
    forward_m_s: float = 0.0
    left_rad_s: float = 0.0


class Pose(NamedTuple):
    x_m: float
    y_m: float
    yaw_rad: float

    @classmethod
    def at(cls, xy_m: Any, yaw_rad: float = 0.0) -> "Pose":
        return cls(float(xy_m[0]), float(xy_m[1]), float(yaw_rad))

    def then(self, motion: "Pose") -> "Pose":
        """The pose that is reached by a motion given in this pose's own frame."""
        cos, sin = math.cos(self.yaw_rad), math.sin(self.yaw_rad)
        return Pose(
            self.x_m + cos * motion.x_m - sin * motion.y_m,
            self.y_m + sin * motion.x_m + cos * motion.y_m,
            wrap_rad(self.yaw_rad + motion.yaw_rad),
        )

    def to(self, other: "Pose") -> "Pose":
        """The motion that leads to `other`, in this pose's own frame."""
        cos, sin = math.cos(self.yaw_rad), math.sin(self.yaw_rad)
        x_m, y_m = other.x_m - self.x_m, other.y_m - self.y_m
        turn_rad = wrap_rad(other.yaw_rad - self.yaw_rad)
        return Pose(cos * x_m + sin * y_m, cos * y_m - sin * x_m, turn_rad)

    @property
    def effort_m(self) -> float:
        return effort_m(self.length_m, self.yaw_rad)

    @property
    def length_m(self) -> float:
        return math.hypot(self.x_m, self.y_m)


ORIGIN = Pose(0.0, 0.0, 0.0)


class Estimate(NamedTuple):
    pose: Pose  # in the city's frame
    covariance: np.ndarray  # [3, 3], of x, y and yaw

    def then(self, motion: Pose) -> "Estimate":
        """The estimate moved by a motion in its own frame, with the same covariance."""
        return self._replace(pose=self.pose.then(motion))

    @property
    def error_m(self) -> float:
        """The standard deviation in the direction in which it is greatest."""
        return math.sqrt(np.linalg.eigvalsh(self.covariance[:2, :2])[-1])

    def error_across_m(self, yaw_rad: float) -> float:
        """The standard deviation at right angles to that direction."""
        across = np.array([-math.sin(yaw_rad), math.cos(yaw_rad)])
        return math.sqrt(max(across @ self.covariance[:2, :2] @ across, 0))


def advance(pose: Pose, velocity: Velocity, seconds: float) -> Pose:
    length_m, turn_rad = velocity.forward_m_s * seconds, velocity.left_rad_s * seconds
    midway_rad = turn_rad / 2
    return pose.then(
        Pose(length_m * math.cos(midway_rad), length_m * math.sin(midway_rad), turn_rad)
    )


class Track:
    """Recent odometry by its stamps, in a frame that stays continuous if the base's jumps."""

    def __init__(self) -> None:
        self._times_s: deque[float] = deque([0.0], _KEPT_READINGS)
        self._poses = deque([ORIGIN], _KEPT_READINGS)
        self.reading: Pose | None = None  # the last, in the base's own frame

    @property
    def pose(self) -> Pose:
        return self._poses[-1]

    @property
    def time_s(self) -> float:
        return self._times_s[-1]

    def add(self, time_s: float, reading: Pose) -> Pose | None:
        """Returns the motion since the last reading, or None if this is not finite or repeated."""
        if not all(map(math.isfinite, reading)) or (time_s and time_s == self.time_s):
            return None
        motion, pose = (self.reading or reading).to(reading), self.pose
        reach_m = _JUMP_M + _FASTEST_M_S * min(abs(time_s - self.time_s), 1)
        is_reset = max(map(abs, reading)) < _ZERO and max(map(abs, motion)) > _RESET
        if is_reset or motion.length_m > reach_m:
            motion = ORIGIN
        if time_s <= self.time_s or self.reading is None:
            self._times_s.clear()
            self._poses.clear()
        self._times_s.append(time_s)
        self._poses.append(pose.then(motion))
        self.reading = reading
        return motion

    def motion_over(self, seconds: float) -> Pose:
        """The net motion during the newest readings."""
        return self.at(self.time_s - seconds).to(self.pose)

    def at(self, time_s: float) -> Pose:
        """The pose at that time, or the newest for a time that is later or on another clock."""
        if not self._times_s[0] - _OTHER_CLOCK_S < time_s < self.time_s:
            return self.pose
        if not (after := bisect_left(self._times_s, time_s)):
            return self._poses[0]
        before_s, after_s = self._times_s[after - 1], self._times_s[after]
        share, before = (time_s - before_s) / (after_s - before_s), self._poses[after - 1]
        return before.then(Pose(*(share * each for each in before.to(self._poses[after]))))
