"""A particle filter over a robot's pose, beside the chance that it is at none of its particles."""

import math
from typing import NamedTuple

import numpy as np

from citynav.robot.odometry import Pose

_COUNT = 400
# Standard deviations after one metre or one radian, which grow with the square root.
# That across is wide since a camera may point several degrees off the way that the robot goes.
_ALONG_M, _ACROSS_M, _VEER_RAD, _TURN_RAD = 0.25, 0.5, 0.02, 0.07
_SCALE_SPREAD, _SCALE_LASTS_M = 0.1, 200.0
_MODE_M, _MODE_VOTERS = 12.0, 24


class Mode(NamedTuple):
    """The likeliest neighbourhood."""

    pose: Pose
    covariance: np.ndarray  # [3, 3], of x, y and yaw
    chance: float


class Particles:
    """`poses` are `[P, 3]`. Their `chances` `[P]` and `elsewhere` add up to one."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.poses, self.chances, self.elsewhere = np.empty((0, 3)), np.empty(0), 1.0
        self._scales = np.empty(0)  # true metres for one of the odometry's

    def move(self, motion: Pose) -> None:
        length_m, count = motion.length_m, len(self.poses)
        along, across, turn, scale = self._rng.standard_normal((4, count))
        kept = math.exp(-length_m / _SCALE_LASTS_M)
        self._scales = 1 + kept * (self._scales - 1)
        self._scales += _SCALE_SPREAD * math.sqrt(1 - kept**2) * scale
        offset_m = self._scales * complex(motion.x_m, motion.y_m)
        offset_m += math.sqrt(length_m) * (_ALONG_M * along + 1j * _ACROSS_M * across)
        offset_m *= np.exp(1j * self.poses[:, 2])
        spread_rad = math.sqrt(_VEER_RAD**2 * length_m + _TURN_RAD**2 * abs(motion.yaw_rad))
        self.poses += np.column_stack(
            [offset_m.real, offset_m.imag, motion.yaw_rad + spread_rad * turn]
        )

    def scatter(self, spread_m: float, spread_rad: float) -> None:
        """For motion that nothing measured."""
        self.poses += self._rng.normal(0, (spread_m, spread_m, spread_rad), self.poses.shape)

    def doubt(self, chance: float) -> None:
        """With that chance the robot has been put down anywhere."""
        self.chances *= 1 - chance
        self.elsewhere = 1 - self.chances.sum()

    def propose(self, poses: np.ndarray, share: float) -> None:
        """Further `poses` `[M, 3]` together take that `share` of the chance of elsewhere."""
        count, chance = len(poses), self.elsewhere * share
        self.poses = np.concatenate([self.poses, poses])
        self.chances = np.concatenate([self.chances, np.full(count, chance / max(count, 1))])
        self._scales = np.concatenate([self._scales, self._rng.normal(1, _SCALE_SPREAD, count)])
        self.elsewhere -= chance

    def weigh(self, likelihoods: np.ndarray) -> None:
        """By evidence `[P]`, for which elsewhere has a likelihood of one."""
        self.chances = self.chances * likelihoods
        total = self.chances.sum() + self.elsewhere
        self.chances /= total
        self.elsewhere /= total
        self._resample()

    def mode(self) -> Mode | None:
        if not self.chances.sum() > 0:
            return None
        places_m = self.poses[:, 0] + 1j * self.poses[:, 1]
        marks = (np.arange(_MODE_VOTERS) + 0.5) / _MODE_VOTERS * self.chances.sum()
        voters_m = places_m[self.chances.cumsum().searchsorted(marks)]
        middle_m = voters_m[((abs(voters_m[:, None] - places_m) < _MODE_M) @ self.chances).argmax()]
        inside = abs(places_m - middle_m) < 2 * _MODE_M
        poses, chances = self.poses[inside], self.chances[inside]
        mean = np.average(poses, axis=0, weights=chances)
        mean[2] = np.angle(chances @ np.exp(1j * poses[:, 2]))
        errors = poses - mean
        errors[:, 2] = (errors[:, 2] + math.pi) % math.tau - math.pi
        covariance = (errors.T * chances) @ errors / chances.sum()
        return Mode(Pose(*mean.tolist()), covariance, float(chances.sum()))

    def _resample(self) -> None:
        """By the square root of the chances, so that unlikely rivals outlive a misleading view."""
        shares = np.sqrt(self.chances)
        if not (total := self.chances.sum()) > 0:
            return
        marks = (np.arange(_COUNT) + self._rng.random()) / _COUNT * shares.sum()
        drawn = shares.cumsum().searchsorted(marks).clip(max=len(shares) - 1)
        self.poses, self._scales = self.poses[drawn], self._scales[drawn]
        self.chances = shares[drawn] * (total / shares[drawn].sum())
