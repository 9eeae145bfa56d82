"""Where a robot is by GPS and odometry alone, for runs that cannot tell it from a picture."""

import math
from collections import deque

import numpy as np

from citynav.robot.localiser import Estimate
from citynav.robot.odometry import Pose

_VOTERS, _BASELINE = 3, 30
_SPACING_M = 1.0


class GpsLocaliser:
    """The median of the last three fixes, so that no single one counts.

    Its heading is that which lays the odometry's recent path over theirs.
    """

    overruled_fixes = 0

    def __init__(self) -> None:
        self._fixes: deque[tuple[np.ndarray, float, Pose]] = deque(maxlen=_VOTERS)
        self._path: deque[tuple[complex, complex]] = deque(maxlen=_BASELINE)

    def fix(self, xy_m: np.ndarray, error_m: float, odometry: Pose) -> None:
        self._fixes.append((xy_m, max(error_m, 1.0), odometry))
        if len(self._fixes) == _VOTERS:
            here_m = complex(*np.median([each[0] for each in self._fixes], axis=0))
            driven_m = complex(*self._fixes[_VOTERS // 2][2][:2])
            if not self._path or abs(driven_m - self._path[-1][1]) >= _SPACING_M:
                self._path.append((here_m, driven_m))

    def estimate(self, odometry: Pose) -> Estimate | None:
        if len(self._fixes) < _VOTERS:
            return None
        places_m, errors_m, readings = zip(*self._fixes, strict=True)
        error_m = float(np.median(errors_m))
        turn_rad, turn_error_rad = self._turn_rad(error_m)
        since_m = np.array([complex(*odometry[:2]) - complex(*each[:2]) for each in readings])
        if turn_error_rad < 1:
            since_m *= np.exp(1j * turn_rad)
            places_m = places_m + np.column_stack([since_m.real, since_m.imag])
        error_m = math.hypot(error_m, min(turn_error_rad, 1) * abs(since_m[_VOTERS // 2]))
        pose = Pose.at(np.median(places_m, axis=0), odometry.yaw_rad + turn_rad)
        return Estimate(pose, np.diag([error_m, error_m, turn_error_rad]) ** 2)

    def _turn_rad(self, error_m: float) -> tuple[float, float]:
        """From the odometry's frame to the city's, and its standard deviation."""
        fixed_m, driven_m = (np.array(self._path) - np.mean(self._path, axis=0)).T
        spread_m = math.sqrt(np.mean(abs(driven_m) ** 2))
        turn_rad = float(np.angle(np.vdot(driven_m, fixed_m)))
        return turn_rad, min(error_m / max(spread_m, 1e-9), math.pi)
