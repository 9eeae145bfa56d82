"""Carrying a robot's path across the resets and jumps of its odometry, and the gaps of its GPS."""

import numpy as np
from scipy.ndimage import median_filter

from citynav.city.geodesy import as_complex, wrap_deg
from citynav.importers.bags.clocks import MOST_GAP_S

_LEAST_JUMP_M, _LEAST_JUMP_M_PER_S = 1.0, 8.0
_MOST_CORRECTION_M = 10.0  # a longer jump to a map's zero is a restart, and no loop that closed
_FACING_ZERO_DEG = 20.0
_FITTED_M, _LEAST_SPREAD_M, _MOST_BRIDGED_M = 40.0, 4.0, 100.0


def dead_reckoned(
    xy_m: np.ndarray, odometry_m: np.ndarray, is_known: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Positions `[W, 2]` for the rows `wanted`, or NaN, by odometry laid on the fixes nearby."""
    places, odometry = as_complex(xy_m), as_complex(odometry_m)
    along_m = np.r_[0, np.nan_to_num(abs(np.diff(odometry))).cumsum()]
    found, known = np.full(len(places), complex(np.nan, np.nan)), np.flatnonzero(is_known)
    for gap in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1) if len(wanted) else ():
        start_m, end_m = along_m[gap[[0, -1]]]
        near = known[abs(along_m[known] - along_m[known].clip(start_m, end_m)) < _FITTED_M]
        if (
            end_m - start_m > _MOST_BRIDGED_M
            or len(near) < 2
            or odometry[near].std() < _LEAST_SPREAD_M
        ):
            continue
        told, own = places[near].mean(), odometry[near].mean()
        turn = np.exp(1j * np.angle(np.vdot(odometry[near] - own, places[near] - told)))
        laid = told + (odometry - own) * turn
        found[gap] = laid[gap] + np.interp(gap, near, (places - laid)[near])
    return np.column_stack([found.real, found.imag])[wanted]


def without_resets(
    times_s: np.ndarray, xy_m: np.ndarray, yaw_deg: np.ndarray, is_odom: bool
) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
    """Positions `[N, 2]` and yaws `[N]`, and the rows that follow a reset and a correction.

    Odometry is continuous (REP 105), so what follows any jump in it is moved to where the robot
    was. In a map a jump is a correction, which is kept, unless it is a long one back to zero.
    """
    if len(times_s) < 3:
        return xy_m, yaw_deg, [], []
    place_m, yaw_deg = xy_m[:, 0] + 1j * xy_m[:, 1], yaw_deg.copy()
    steps_m, steps_s = abs(np.diff(place_m)), np.diff(times_s).clip(min=1e-3)
    speeds = median_filter(steps_m / steps_s, 7, mode="mirror")
    reach_m = _LEAST_JUMP_M + 2 * speeds * np.minimum(steps_s, MOST_GAP_S)
    at_zero = (abs(place_m[1:]) < reach_m) & ~(abs(wrap_deg(yaw_deg[1:])) > _FACING_ZERO_DEG)
    sudden = (steps_s <= MOST_GAP_S) & (steps_m > _LEAST_JUMP_M_PER_S * steps_s)
    to_zero = at_zero & (abs(place_m[:-1]) > abs(place_m[1:]) + _LEAST_JUMP_M)
    resets, corrections = [], []
    for last in np.flatnonzero((steps_m > reach_m) & (sudden | to_zero)).tolist():
        row = last + 1
        if not (is_odom or (to_zero[last] and steps_m[last] > _MOST_CORRECTION_M)):
            corrections.append(row)
            continue
        resets.append(row)
        onward_m = 0j
        if last and steps_s[last] <= MOST_GAP_S:
            onward_m = (place_m[last] - place_m[last - 1]) * steps_s[last] / steps_s[last - 1]
        turn_deg = np.nan_to_num(yaw_deg[last] - yaw_deg[row])
        turned_m = (place_m[row:] - place_m[row]) * np.exp(1j * np.radians(turn_deg))
        place_m[row:] = place_m[last] + onward_m + turned_m
        yaw_deg[row:] += turn_deg
    return np.stack([place_m.real, place_m.imag], axis=1), yaw_deg, resets, corrections
