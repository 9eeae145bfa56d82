"""Aligning the passes of taught paths with GPS and with each other, in a pose graph.

Odometry gives each pass its shape, and GPS only its place. Passes that face one way are tied by
loop closures. Opposite ones share no view, so they are taken to run along the same line.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from citynav.city.geodesy import as_complex, between, compose, wrap_rad
from citynav.city.paths.registration import Reference, search, shift_between

EARTH = -1  # as a constraint's start, it stands for the origin
_BIAS_ERRORS = np.array([0.02, 0.002, 0.02])  # of lengths, of the turn in a metre, and of turns
_DAMPING = 1e-6

_GPS_LASTS_M = 100.0  # GPS errors are correlated over about this distance
_HEADING_KEYFRAMES = 150  # around each, over which the odometry is first turned onto the track
# Odometry's errors along, across and of the heading after a metre, and for each radian turned.
_BY_WHEELS, _BY_PICTURES = (0.02, 0.01, 0.003, 0.02), (0.2, 0.03, 0.01, 0.03)
_STRIDE, _THUMBNAIL_PX, _LEAST_LIKENESS = 3, (24, 18), 0.4
_LEAST_INLIERS, _LEAST_SHARE, _AGREED_M, _FURTHEST_M = 20, 0.4, 0.4, 3.0
# A loop closure's errors, and their growth with each metre between its keyframes.
_CLOSURE_ERROR, _CLOSURE_ERROR_A_M = np.array([(0.2, 0.05, 0.01), (1.0, 0.1, 0.01)])
_MOST_DRIFT, _USUAL_DRIFT = 0.15, 0.03  # of the way between two keyframes
_LANE_ERROR_M, _MOST_GAP_M, _PARALLEL_COS = 0.6, 8.0, 0.95
_AGREEING_CLOSURES = 3


class Constraints(NamedTuple):
    """M measurements of the motion from a pose `start` to a pose `end`."""

    start: np.ndarray
    end: np.ndarray
    motion: np.ndarray  # [M, 3]
    weight: np.ndarray  # [M, 3, 3], which turns its error into standard deviations
    odometer: np.ndarray  # [M], whose bias it has, or -1
    may_be_wrong: np.ndarray  # bool [M]

    @classmethod
    def of(
        cls,
        start: np.ndarray | int,
        end: np.ndarray,
        motion: np.ndarray,
        error: np.ndarray,
        odometer: np.ndarray | int = -1,
        may_be_wrong: bool = False,
    ) -> "Constraints":
        """Make constraints from independent standard deviations `[M, 3]`, which may be infinite."""
        each = np.zeros(len(end), int)
        motion, weight = motion + each[:, None], np.eye(3) / (error + each[:, None])[:, None]
        return cls(start + each, end, motion, weight, odometer + each, each + may_be_wrong > 0)

    @classmethod
    def joined(cls, parts: Sequence["Constraints"]) -> "Constraints":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def optimise(
    poses: np.ndarray, constraints: Constraints, widths: Sequence[float], has_scale: np.ndarray
) -> np.ndarray:
    """Refine `poses` `[K, 3]` by a Gauss-Newton step for each of the `widths` of Cauchy's loss.

    Each odometer's errors of turning are fitted too, since they add up along a path. So is its
    error of scale, if it `has_scale`.
    """
    start, end, motion, weight, odometer, may_be_wrong = constraints
    count, odometers = len(poses), len(has_scale)
    start = np.where(start == EARTH, count, start)
    poses, bias = np.vstack([poses, np.zeros(3)]), np.zeros((odometers, 3))
    by_bias = np.zeros((len(end), 3, 3))
    by_bias[:, :2, 0], by_bias[:, 2, 2] = motion[:, :2], motion[:, 2]
    by_bias[:, 2, 1] = motion[:, 0]
    by_bias[~has_scale[odometer], :, 0] = by_bias[odometer < 0] = 0
    blocks = np.stack([start, end, count + 1 + odometer.clip(0)], axis=1)
    columns = np.repeat(3 * blocks, 3, axis=1) + np.tile(np.arange(3), 3)
    cells = np.arange(3 * len(end)).repeat(9), columns.repeat(3, axis=0).ravel()
    stiffness = np.r_[[_DAMPING] * poses.size, np.tile(_BIAS_ERRORS**-2, odometers)]
    for width in widths:
        found = between(poses[start], poses[end])
        error = found - motion - np.einsum("mij,mj->mi", by_bias, bias[odometer])
        error[:, 2] = wrap_rad(error[:, 2])
        error = np.einsum("mij,mj->mi", weight, error)
        trust = (1 + may_be_wrong * (error**2).sum(axis=1) / width**2) ** -0.5
        by_start, by_end = _jacobians(poses[start, 2], found)
        by_start[start == count] = 0
        entries = trust[:, None, None] * weight @ np.concatenate([by_start, by_end, -by_bias], 2)
        jacobian = sparse.csr_array((entries.ravel(), cells), (error.size, len(stiffness)))
        gradient = jacobian.T @ (trust[:, None] * error).ravel()
        gradient[poses.size :] += stiffness[poses.size :] * bias.ravel()
        system = sparse.csc_matrix(jacobian.T @ jacobian + sparse.diags(stiffness))
        factors = splu(system, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        step = factors.solve(gradient).reshape(-1, 3)
        poses, bias = poses - step[: count + 1], bias - step[count + 1 :]
    return poses[:count]


def _jacobians(yaw_rad: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The derivatives `[M, 3, 3]` of motions `[M, 3]` by their starts and by their ends."""
    cos, sin, zero = np.cos(yaw_rad), np.sin(yaw_rad), np.zeros_like(yaw_rad)
    by_end = np.array([[cos, sin, zero], [-sin, cos, zero], [zero, zero, zero + 1]])
    by_end = by_end.transpose(2, 0, 1)
    by_start = -by_end
    by_start[:, 0, 2], by_start[:, 1, 2] = motion[:, 1], -motion[:, 0]
    return by_start, by_end


class Passes(NamedTuple):
    """K keyframes, in the order in which each body took them."""

    body: np.ndarray  # [K]; the odometry of one body is in one frame
    odometry: np.ndarray  # [K, 3]
    by_wheels: np.ndarray  # bool [K]; otherwise it is from the pictures
    xy_m: np.ndarray  # [K, 2], as recorded
    error_m: np.ndarray  # [K], of that; infinite where it is only the odometry again
    mounts: np.ndarray  # [K, 3], the camera's pose on the body
    reference: Callable[[int], Reference]

    @property
    def along_m(self) -> np.ndarray:
        return np.r_[0, abs(np.diff(as_complex(self.odometry))).cumsum()]

    def driven_m(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The distance driven between keyframes, which is infinite between bodies."""
        along_m = self.along_m
        return np.where(self.body[a] == self.body[b], abs(along_m[a] - along_m[b]), np.inf)


def align_passes(passes: Passes) -> tuple[np.ndarray, list[int]]:
    """Return the body's poses `[K, 3]`, and the later bodies that nothing ties to the rest."""
    poses, fixed = _first_guess(passes), [_odometry(passes), _positions(passes)]
    closures = _closures(passes, *_lookalikes(passes, poses))
    poses, anchors = _attached(passes, poses, closures)
    fixed.append(Constraints.of(EARTH, anchors, poses[anchors], np.full(3, 1e-3)))
    # With nothing to give the scale, a smaller map would fit better.
    fit = partial(optimise, has_scale=np.bincount(passes.body, np.isfinite(passes.error_m)) > 0)
    poses = fit(poses, Constraints.joined([*fixed, closures]), (300, 100, 30, 10, 3, 3))
    for width in (8.0, 4.0, 2.0, 1.0, 0.5):
        if width == 1:
            nearby = _closures(passes, *_neighbours(passes, poses, closures.end))
            closures = Constraints.joined([closures, nearby])
        lanes = _lanes(passes, poses, closures.end, width)
        poses = fit(poses, Constraints.joined([*fixed, closures, lanes]), (3, 3))
    return poses, passes.body[anchors[anchors > 0]].tolist()


def _first_guess(passes: Passes) -> np.ndarray:
    poses = passes.odometry.copy()
    for body in np.unique(passes.body):
        own = passes.body == body
        steps, recorded = (np.gradient(as_complex(each[own])) for each in (poses, passes.xy_m))
        turns = gaussian_filter1d(recorded * steps.conj(), _HEADING_KEYFRAMES)
        poses[own] = np.column_stack([passes.xy_m[own], poses[own, 2] + np.angle(turns)])
    return poses


def _odometry(passes: Passes) -> Constraints:
    start = np.flatnonzero(np.diff(passes.body) == 0)
    motion = between(passes.odometry[start], passes.odometry[start + 1])
    rates = np.where(passes.by_wheels[start, None], _BY_WHEELS, _BY_PICTURES)
    error = rates[:, :3] * np.sqrt(abs(as_complex(motion)) + 0.01)[:, None]
    error[:, 2] = np.hypot(error[:, 2], rates[:, 3] * motion[:, 2])
    return Constraints.of(start, start + 1, motion, error, passes.body[start])


def _positions(passes: Passes) -> Constraints:
    step_m = np.gradient(passes.along_m).clip(0.01, 1)
    error_m = passes.error_m * np.sqrt(_GPS_LASTS_M / step_m)
    error = np.column_stack([error_m, error_m, np.full(len(error_m), np.inf)])
    positions = np.pad(passes.xy_m, ((0, 0), (0, 1)))
    return Constraints.of(EARTH, np.arange(len(error)), positions, error)


def _is_revisit(passes: Passes, a: np.ndarray, b: np.ndarray, gap_m: np.ndarray) -> np.ndarray:
    return passes.driven_m(a, b) > 3 * gap_m + 5


def _slack_m(passes: Passes, a: np.ndarray, b: np.ndarray, drift: float) -> np.ndarray:
    """How far apart drift may have put two keyframes that show the same place."""
    by_position_m = 4 * np.hypot(passes.error_m[a], passes.error_m[b])
    return 1 + np.minimum(by_position_m, drift * passes.driven_m(a, b))


def _lookalikes(passes: Passes, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Propose loop closures: for some keyframes, the most similar earlier one within reach."""
    greys = (passes.reference(index).view.grey for index in range(len(poses)))
    small = [cv2.resize(each, _THUMBNAIL_PX, interpolation=cv2.INTER_AREA) for each in greys]
    looks = (np.array(small) - np.mean(small, axis=0, dtype=np.float32)).reshape(len(small), -1)
    looks /= np.linalg.norm(looks, axis=1, keepdims=True) + 1e-6
    found, places_m = [], as_complex(poses)
    for later in range(_STRIDE, len(poses), _STRIDE):
        likeness = looks[:later] @ looks[later]
        a = np.flatnonzero(likeness > _LEAST_LIKENESS)
        b, gap_m = np.full(len(a), later), abs(places_m[a] - places_m[later])
        is_near = gap_m < _FURTHEST_M + _slack_m(passes, a, b, _MOST_DRIFT)
        a = a[is_near & (passes.driven_m(a, b) > 20)]
        found += [(a[likeness[a].argmax()], later)] if len(a) else []
    return tuple(np.array(found, int).reshape(-1, 2).T)  # type: ignore[return-value]


def _neighbours(passes: Passes, poses: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each keyframe with no closure near it, the nearest earlier one that faces its way."""
    facing = np.column_stack([poses[:, :2], 4 * np.cos(poses[:, 2]), 4 * np.sin(poses[:, 2])])
    a, b = KDTree(facing).query_pairs(_FURTHEST_M, output_type="ndarray").T
    gap_m = np.linalg.norm(facing[a] - facing[b], axis=1)
    order = np.flatnonzero(_is_revisit(passes, a, b, gap_m) & ~_is_beside(b, done))
    order = order[np.argsort(gap_m[order])]
    firsts = order[np.unique(b[order] // _STRIDE, return_index=True)[1]]
    return a[firsts], b[firsts]


def _is_beside(keyframes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(keyframes, others[:, None] + np.arange(-_STRIDE, _STRIDE + 1))


def _closures(passes: Passes, a: np.ndarray, b: np.ndarray) -> Constraints:
    """Keep the pairs `a`, `b` that register against each other both ways, with one result."""
    found = []
    for pair in zip(a.tolist(), b.tolist(), strict=True):
        one, other = map(passes.reference, pair)
        there = _firm_match(one, other)
        if there is None or (back := _firm_match(other, one)) is None:
            continue
        agrees = abs(as_complex(compose(there, back))) < _AGREED_M
        if agrees and abs(as_complex(there)) - _FURTHEST_M < _AGREED_M:
            start, end = passes.mounts[list(pair)]
            cameras = (there + between(back, np.zeros(3))) / 2
            found.append((*pair, *compose(compose(start, cameras), between(end, np.zeros(3)))))
    table = np.array(found).reshape(-1, 5)
    motion, (a, b) = table[:, 2:], table[:, :2].T.astype(int)
    error = _CLOSURE_ERROR + np.outer(abs(as_complex(motion)), _CLOSURE_ERROR_A_M)
    return Constraints.of(a, b, motion, error, may_be_wrong=True)


def _firm_match(reference: Reference, other: Reference) -> np.ndarray | None:
    match = search(reference, other.view, shift_between(reference.view, other.view)[1])
    least = max(_LEAST_INLIERS, _LEAST_SHARE * len(reference.points))
    return match.camera[:3] if match and match.inliers >= least else None


def _attached(
    passes: Passes, poses: np.ndarray, closures: Constraints
) -> tuple[np.ndarray, np.ndarray]:
    """Move each body that has only odometry to where most of its loop closures put it.

    Returns the poses, and the first keyframe of each such body that has to stay where it is.
    """
    anchors = []
    for body in np.unique(passes.body[np.isinf(passes.error_m)]):
        own = passes.body == body
        ties = own[closures.end] & ~own[closures.start]
        has = poses[closures.end[ties]]
        wanted = compose(poses[closures.start], closures.motion)[ties]
        moved = compose(wanted[:, None], between(has[:, None], has))
        away_m = abs(as_complex(has)[:, None] - as_complex(has))
        agree = (abs(as_complex(moved - wanted)) < 1 + _MOST_DRIFT * away_m).sum(axis=1)
        if agree.max(initial=0) >= _AGREEING_CLOSURES:
            poses[own] = compose(wanted[agree.argmax()], between(has[agree.argmax()], poses[own]))
        else:
            anchors.append(own.argmax())
    return poses, np.array(anchors, int)


def _lanes(passes: Passes, poses: np.ndarray, done: np.ndarray, width_m: float) -> Constraints:
    """Pull together keyframes that lie abreast on parallel courses and have no loop closure."""
    some = np.arange(0, len(poses), _STRIDE)
    a, b = some[KDTree(poses[some, :2]).query_pairs(_MOST_GAP_M, output_type="ndarray").T]
    ahead_m, aside_m, turn_rad = between(poses[a], poses[b]).T
    kept = (abs(np.cos(turn_rad)) > _PARALLEL_COS) & (abs(ahead_m) < 0.8)
    kept &= abs(aside_m) < np.minimum(_slack_m(passes, a, b, _USUAL_DRIFT), 3 * width_m)
    kept &= _is_revisit(passes, a, b, abs(aside_m))
    kept &= (abs(wrap_rad(turn_rad)) > 1) | ~_is_beside(b, done)
    error = np.full((kept.sum(), 3), np.inf)
    error[:, 1] = _LANE_ERROR_M * np.hypot(1, aside_m[kept] / width_m)
    return Constraints.of(a[kept], b[kept], np.zeros(3), error)
