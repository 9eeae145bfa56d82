"""Whether the localiser's poses agree with the odometry."""

import math
from collections import deque
from typing import NamedTuple

from citynav.robot.localiser import Estimate
from citynav.robot.motion_check import effort_m
from citynav.robot.odometry import Pose

_SPACING_M, _SAMPLES = 0.5, 24
_PROOF_M, _LAPSE_M = 4.0, 10.0
# A pose may be so far from where an earlier one and the odometry put it: a margin, so many of
# the earlier pose's standard deviations, and a share of the motion since.
_MARGIN_M, _MARGIN_RAD, _DEVIATIONS, _DRIFT, _DRIFT_RAD_PER_SAMPLE = 3.0, 0.5, 2.0, 0.3, 0.075


class _Sample(NamedTuple):
    pose: Pose
    error_m: float
    error_rad: float
    odometry: Pose


class _Agreement:
    """Recent poses, which all agree with the odometry between them."""

    def __init__(self, first: _Sample) -> None:
        self._samples, self._turned_rad = deque([first], _SAMPLES), 0.0
        self.has_driven = False

    @property
    def has_turned_round(self) -> bool:
        return abs(self._turned_rad) >= math.tau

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
        if effort_m(motion.length_m, motion.yaw_rad) < _SPACING_M:
            return
        if motion.length_m > _LAPSE_M:
            self._samples.clear()
            self.has_driven, self._turned_rad = False, 0.0
        self._turned_rad += motion.yaw_rad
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
        """Whether it may show an arrival. A robot that starts at its goal can only turn round."""
        if self._trusted is None or self._rival:
            return False
        return self._trusted.has_driven or (self._trusted.has_turned_round and not self._has_jumped)

    def locate(self, estimate: Estimate, odometry: Pose) -> None:
        """Both are of the same moment."""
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
