"""How often a robot would have known its place along a recording, without GPS."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from citynav.perception.view_map import ViewMap
from citynav.robot.localiser import Localiser
from citynav.robot.odometry import ORIGIN, Pose
from citynav.robot.picture_check import picture_fault
from citynav.robot.replay import Frame

# Of the wheels that the track stands in for. The last three are after a metre or a radian.
_SCALE_ERROR, _LENGTH_M, _VEER_RAD, _TURN_RAD = 0.08, 0.1, 0.01, 0.05


@dataclass(frozen=True)
class Check:
    places_m: np.ndarray  # [F, 2], by the recording's own track
    errors_m: np.ndarray  # [F]; NaN where the robot was lost
    tolerance_m: float

    @property
    def is_lost(self) -> np.ndarray:
        return np.isnan(self.errors_m)

    @property
    def is_wrong(self) -> np.ndarray:
        return self.errors_m > self.tolerance_m

    def summary(self) -> dict[str, float | None]:
        """The three shares add up to one."""
        sure_m = self.errors_m[~self.is_lost]
        return {
            "frames": len(self.errors_m),
            "median_error_m": float(np.median(sure_m)) if len(sure_m) else None,
            "within_tolerance": float((self.errors_m <= self.tolerance_m).mean()),
            "lost": float(self.is_lost.mean()),
            "sure_and_wrong": float(self.is_wrong.mean()),
        }


def check_frames(
    frames: Iterable[Frame],
    view_map: ViewMap,
    describe: Callable[[np.ndarray], np.ndarray],
    tolerance_m: float,
    seed: int = 0,
) -> Check:
    """Each walk starts lost. Of its track the localiser gets only each step, made noisy."""
    rng, places_m, errors_m = np.random.default_rng(seed), [], []
    last: Frame | None = None
    for frame in frames:
        if last is None or frame.walk != last.walk:
            localiser, odometry = Localiser(view_map, seed), ORIGIN
            scale = 1 + _SCALE_ERROR * rng.choice((-1, 1))
        else:
            odometry = odometry.then(_as_measured(last.pose.to(frame.pose), scale, rng))
        if shows_something := not picture_fault(frame.view):
            localiser.see(describe(frame.view), odometry)
        estimate, last = shows_something and localiser.estimate(odometry), frame
        places_m.append(frame.pose[:2])
        errors_m.append(math.dist(estimate.pose[:2], frame.pose[:2]) if estimate else math.nan)
    return Check(np.array(places_m), np.array(errors_m), tolerance_m)


def _as_measured(motion: Pose, scale: float, rng: np.random.Generator) -> Pose:
    root_m = math.sqrt(motion.length_m)
    turn_rad = math.hypot(_VEER_RAD * root_m, _TURN_RAD * math.sqrt(abs(motion.yaw_rad)))
    means = scale * motion.x_m, scale * motion.y_m, motion.yaw_rad
    return Pose(*rng.normal(means, (_LENGTH_M * root_m, _LENGTH_M * root_m / 2, turn_rad)).tolist())
