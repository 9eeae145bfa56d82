"""Where the agent is: by its localiser if it has one, and otherwise by its world's steps."""

import math
import time
from collections import deque
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from std_msgs.msg import Bool

from citynav.city.geodesy import yaw_rad_from_bearing, yaw_rad_of
from citynav.evaluation.drawing.live_state import Watch
from citynav.ros.interfaces import topics
from citynav.ros.operator.chart import rounded

_SIGMAS = math.sqrt(-2 * math.log(0.05))  # hold 95% of a normal distribution in the plane
_TRAIL_POINTS, _TRAIL_STEP_M, _JUMP_M = 500, 2.0, 50.0
_MAX_OTHERS = 255
_FAR_M = 1e8


def checked_m(values_m: Any) -> np.ndarray:
    values_m = np.asarray(values_m, float)
    if not (np.abs(values_m) < _FAR_M).all():
        raise ValueError("a place in it is not on Earth")
    return values_m


def ellipse(covariance_m2: np.ndarray) -> dict[str, float]:
    """The half axes that hold 95% of a covariance `[2, 2]`, and the longer one's direction."""
    if not (np.abs(covariance_m2) < _FAR_M**4).all():
        raise ValueError("its covariance is not finite")
    variances_m2, axes = np.linalg.eigh(covariance_m2)
    minor_m, major_m = (_SIGMAS * np.sqrt(variances_m2.clip(0))).tolist()
    return {"major_m": major_m, "minor_m": minor_m, "yaw_rad": math.atan2(axes[1, 1], axes[0, 1])}


class Localised:
    def __init__(self) -> None:
        self.is_heard = self.is_lost = False
        self._position: dict[str, Any] = {}
        self._trail_m: deque[list[float]] = deque(maxlen=_TRAIL_POINTS)
        self._heard_s = 0.0

    def hear_lost(self, message: Bool) -> None:
        self.is_heard, self.is_lost = True, message.data

    def hear_pose(self, message: PoseWithCovarianceStamped) -> None:
        pose = message.pose.pose
        xy_m = checked_m([pose.position.x, pose.position.y]).tolist()
        doubt = ellipse(np.reshape(message.pose.covariance, (6, 6))[:2, :2])
        yaw_rad = _known(yaw_rad_of(pose.orientation))
        self._position = {"xy_m": xy_m, "yaw_rad": yaw_rad, "doubt": doubt}
        self.is_heard, self._heard_s = True, time.monotonic()
        moved_m = math.dist(xy_m, self._trail_m[-1]) if self._trail_m else math.inf
        if moved_m > _JUMP_M:
            self._trail_m.clear()
        if moved_m >= _TRAIL_STEP_M:
            self._trail_m.append(rounded(xy_m))

    def summary(self) -> dict[str, Any] | None:
        if not self._position:
            return None
        age_s = time.monotonic() - self._heard_s
        return self._position | {"age_s": age_s, "trail_m": [*self._trail_m], "others_m": []}


class Stepped:
    """Of several agents, the first is followed."""

    def __init__(self) -> None:
        self._watch, self._heard_s = Watch(), 0.0

    def hear_pose(self, message: Any) -> None:
        step, rows = topics.POSE.read(message)
        checked_m(rows[:, :2][~np.isnan(rows[:, :2])])
        self._watch.place(step, topics.read_poses(rows))
        self._heard_s = time.monotonic()

    def hear_destination(self, message: Any) -> None:
        self._watch.aim(*topics.DESTINATION.read(message))

    def goal_m(self) -> list[float] | None:
        goal_m = self._watch.goal_m
        return rounded(goal_m) if (np.abs(goal_m) < _FAR_M).all() else None

    def summary(self) -> dict[str, Any] | None:
        watch = self._watch
        if not (len(watch.places_m) and np.isfinite(watch.places_m[0]).all()):
            return None
        others_m = watch.places_m[1 : 1 + _MAX_OTHERS]
        return {
            "xy_m": watch.places_m[0].tolist(),
            "yaw_rad": _known(yaw_rad_from_bearing(watch.poses.bearing_deg[0])),
            "doubt": None,
            "age_s": time.monotonic() - self._heard_s,
            "trail_m": rounded(watch.route_m),
            "others_m": rounded(others_m[np.isfinite(others_m).all(axis=1)]),
        }


def _known(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
