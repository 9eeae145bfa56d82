"""Finding where sequences run along one street, and moving them onto each other.

The corrections change slowly along a sequence.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from citynav.importers.assembly.keyframes import COLUMNS, EDGES_PER_COLUMN, Keyframes, Thumbnail
from citynav.importers.assembly.sequences import steps_m, thinned

_LEAST_SHARED_COLUMNS = 6
_BATCH = 2048
MOST_REACH_M = 55.0
_PARALLEL_COS = np.cos(np.radians(28))
_CELL_M, _MOST_IN_CELL, _NEIGHBOURS = 20.0, 10, 48
_WINDOW, _SHIFTS = np.arange(-3, 4), np.arange(-5, 6)
_ALIKE, _UNLIKE, _PEAK = 0.25, 0.16, 0.15
_LEAST_RUN, _INDEPENDENT_POINTS = 5, 40
_TOUCH_M = 2.0
_MOST_SWING_PER_M, _MOST_DRIFT_PER_M = 0.25, 0.1
_CONTROL_M = 10.0
_LEAST_ERROR_M, _EXACT_M = 2.0, 0.3
_CORRELATION_M = 400.0
_REACH_DEVIATIONS = 3.5
_TOLERANCES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.1)  # as shares of the error, by round
_LEAST_TOLERANCE_M, _TWIN_M = 1.0, 6.0
_DOUBTFUL_M, _DOUBTFUL_POINTS = (7.0, 25.0), 8


class Looks:
    """What was seen from each keyframe, by bearing, less what its camera sees everywhere."""

    def __init__(
        self,
        keyframes: Keyframes,
        rows: np.ndarray,
        heading_deg: np.ndarray,
        thumbnails: Mapping[int, Thumbnail],
    ) -> None:
        self._edges = np.zeros((len(keyframes), COLUMNS, EDGES_PER_COLUMN), np.int8)
        self._shown = np.zeros((len(keyframes), COLUMNS), bool)
        for camera in np.unique(keyframes.shots.camera[rows]):
            own = rows[keyframes.shots.camera[rows] == camera].tolist()
            usual = np.mean([thumbnails[row].edges for row in own[:: len(own) // 500 + 1]], axis=0)
            for row in own:
                edges, shown = thumbnails[row]
                columns = (
                    np.flatnonzero(shown) + round(heading_deg[row] * COLUMNS / 360)
                ) % COLUMNS
                self._edges[keyframes.owner[row], columns] = (edges - usual)[shown].clip(-127, 127)
                self._shown[keyframes.owner[row], columns] = True
        self._energy = np.einsum("sck,sck->sc", self._edges, self._edges, dtype=np.float32)

    def likeness(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of pairs of keyframes, from -1 to 1; NaN if they show too little of the same bearings."""
        pairs, back = np.unique(a.ravel() * len(self._shown) + b.ravel(), return_inverse=True)
        found = np.full(len(pairs), np.nan)
        for start in range(0, len(pairs), _BATCH):
            i, j = np.divmod(pairs[start : start + _BATCH], len(self._shown))
            shared = self._shown[i] & self._shown[j]
            scale = np.sqrt((self._energy[i] * shared).sum(1) * (self._energy[j] * shared).sum(1))
            at = np.flatnonzero((shared.sum(axis=1) >= _LEAST_SHARED_COLUMNS) & (scale > 100))
            dot = np.einsum("pck,pck->p", self._edges[i[at]], self._edges[j[at]], dtype=np.int32)
            found[start + at] = dot / scale[at]
        return found[back].reshape(a.shape)


class ControlPoints(NamedTuple):
    """K keyframes, about 10 m apart or more, sequence after sequence."""

    keyframe: np.ndarray
    sequence: np.ndarray
    recording: np.ndarray
    xy_m: np.ndarray

    def moved(self, point: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """The points that many further on, or the last of their sequences."""
        first, after = (
            self.sequence.searchsorted(self.sequence[point], side) for side in ("left", "right")
        )
        return np.clip(point + steps, first, after - 1)


class LoopClosures(NamedTuple):
    """M pairs of control points, each beside the other on a parallel course."""

    a: np.ndarray
    b: np.ndarray
    way: np.ndarray  # 1 if they go the same way, else -1
    normal: np.ndarray  # [M, 2], to the right of a
    offset_m: np.ndarray  # of b from a, along the normal


class Verdicts(NamedTuple):
    """What the pictures say of M closures."""

    twin: np.ndarray  # the point near b that shows what a does, or -1
    differs: np.ndarray  # bool: they show different streets


def find_closures(points: ControlPoints, xy_m: np.ndarray, reach_m: float) -> LoopClosures:
    """With the points at `xy_m` `[K, 2]`."""
    every = np.arange(len(xy_m))
    ahead, behind = points.moved(every, 1), points.moved(every, -1)
    step_m = np.maximum(*(np.hypot(*(xy_m[other] - xy_m).T) for other in (ahead, behind)))
    chord_m = xy_m[ahead] - xy_m[behind]
    # The wider chord steadies the course of a noisy receiver.
    course = chord_m + 0.5 * (xy_m[points.moved(every, 2)] - xy_m[points.moved(every, -2)])
    course *= (np.hypot(*chord_m.T) > 0.7 * step_m)[:, None] / (np.hypot(*course.T)[:, None] + 1e-9)
    targets = _earliest(xy_m)
    tree = KDTree(xy_m[targets])
    near = tree.query(xy_m, _NEIGHBOURS, distance_upper_bound=reach_m + np.median(step_m) / 2)[1]
    a, column = np.nonzero(near < len(targets))
    b = targets[near[a, column]]
    cos = np.einsum("mk,mk->m", course[a], course[b])
    kept = (abs(cos) > _PARALLEL_COS) & (
        (abs(a - b) > 2 + cos) | (points.sequence[a] != points.sequence[b])
    )
    a, b, way = a[kept], b[kept], np.sign(cos[kept]).astype(int)
    along = course[a] + way[:, None] * course[b]
    along /= np.hypot(*along.T)[:, None]
    normal, gap_m = along[:, ::-1] * [1, -1], xy_m[b] - xy_m[a]
    offset_m = (gap_m * normal).sum(axis=1)
    kept = (abs((gap_m * along).sum(axis=1)) <= 0.55 * step_m[b]) & (abs(offset_m) <= reach_m)
    return LoopClosures(a[kept], b[kept], way[kept], normal[kept], offset_m[kept])


def _earliest(xy_m: np.ndarray) -> np.ndarray:
    """The first few points in each square, so that a hundred laps cost no more each than five."""
    cell = np.unique(xy_m // _CELL_M @ [1, 1j], return_inverse=True)[1]
    order = np.argsort(cell, kind="stable")
    return order[np.arange(len(order)) - cell[order].searchsorted(cell[order]) < _MOST_IN_CELL]


def run_of(closures: LoopClosures) -> np.ndarray:
    """A number `[M]` that the closures of two passes share, as long as they stay side by side."""
    a, b, way, *_ = closures
    pairs = KDTree(np.stack([a, b, 10 * way], axis=1)).query_pairs(3, np.inf, output_type="ndarray")
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(a),) * 2))[1]


def judge(points: ControlPoints, closures: LoopClosures, looks: Looks | None) -> Verdicts:
    """Sequences of pictures are compared, at each of a few shifts along the street."""
    a, b, way, *_ = closures
    if looks is None or not len(a):
        return Verdicts(np.full(len(a), -1), np.zeros(len(a), bool))
    match = np.concatenate(
        [
            _window_likeness(points, a[part], b[part], way[part], looks)
            for part in np.array_split(np.arange(len(a)), len(a) // 10_000 + 1)
        ]
    )
    best, shift = match.max(axis=1), _SHIFTS[match.argmax(axis=1)]
    compared = best > -1
    peak = best - np.median(np.where(match > -1, match, best[:, None]), axis=1)
    alike = (best > _ALIKE) & (peak > _PEAK)
    run = run_of(closures)
    count = np.bincount(run, compared)[run]
    share = np.bincount(run, alike)[run] / np.maximum(count, 1)
    # Unlike pictures prove nothing where the light is so different that none are alike.
    pair = np.unique(points.recording[a] + 1j * points.recording[b], return_inverse=True)[1]
    telling = np.bincount(pair, alike) > 0.3 * np.bincount(pair, compared)
    telling = telling[pair] | (points.recording[a] == points.recording[b])
    unlike = np.bincount(run, best * compared)[run] < _UNLIKE * count
    differs = telling & unlike & (count >= 2 * _LEAST_RUN) & (share < 0.05)
    same = alike & (count >= _LEAST_RUN) & (share > 0.4)
    return Verdicts(np.where(same, points.moved(b, shift), -1), differs)


def _window_likeness(
    points: ControlPoints, a: np.ndarray, b: np.ndarray, way: np.ndarray, looks: Looks
) -> np.ndarray:
    """`[M, shifts]`, and -1 where there is too little to compare."""
    ours = points.moved(a[:, None, None], _WINDOW)
    theirs = points.moved(b[:, None, None], _SHIFTS[:, None] + way[:, None, None] * _WINDOW)
    likeness = looks.likeness(*np.broadcast_arrays(points.keyframe[ours], points.keyframe[theirs]))
    known = ~np.isnan(likeness) & (abs(ours - theirs) > 2)
    count = known.sum(axis=2)
    mean = np.where(known, likeness, 0).sum(axis=2) / np.maximum(count, 1)
    return np.where(count > len(_WINDOW) / 2, mean, -1)


def _deviation_m(apart_m: np.ndarray) -> float:
    """Four in five differences of two normal errors are within 1.8 deviations of one."""
    return float(np.quantile(apart_m, 0.8)) / 1.8


def _could_be_drift(
    points: ControlPoints, closures: LoopClosures, run: np.ndarray, step_m: np.ndarray
) -> np.ndarray:
    """Bool `[M]`. Winding paths cross too, but more steeply than an error wanders."""
    a, b, _, _, offset_m = closures
    each = np.arange(run.max() + 1)
    swing_m = ndimage.maximum(offset_m, run, each) - ndimage.minimum(offset_m, run, each)
    gentle = swing_m < _MOST_SWING_PER_M * np.bincount(run, step_m)
    comes_close = ndimage.minimum(abs(offset_m), run, each) < 2 * _TOUCH_M
    walked_m = np.r_[0, steps_m(points.xy_m).cumsum()]
    between_m = np.where(
        points.sequence[a] == points.sequence[b], abs(walked_m[a] - walked_m[b]), np.inf
    )
    return (gentle & comes_close)[run] & (abs(offset_m) < _TOUCH_M + _MOST_DRIFT_PER_M * between_m)


def measured_error_m(
    points: ControlPoints, closures: LoopClosures, verdicts: Verdicts
) -> np.ndarray:
    """The standard deviation of each recording's positions, or NaN with no street to tell it.

    Two passes are certainly of one street if they look alike, or lie on each other, or cross
    from side to side, or are the two sides of a turn on the spot. Parallel streets do none of it.
    """
    a, b, way, _, offset_m = closures
    error_m = np.full(points.recording.max() + 1, np.nan)
    if not len(a):
        return error_m
    run = run_of(closures)

    def count(mask: np.ndarray) -> np.ndarray:
        return np.bincount(run, mask)[run]

    length, touches = np.bincount(run)[run], abs(offset_m) < _TOUCH_M
    crosses = np.minimum(count(offset_m > _TOUCH_M), count(offset_m < -_TOUCH_M)) >= 2
    is_own = points.sequence[a] == points.sequence[b]
    turns = count(touches & (way < 0) & (abs(a - b) <= 4) & is_own) > 0
    certain = crosses | turns | (count(touches) > length / 2) | (count(verdicts.twin >= 0) > 0)
    certain &= (length >= _LEAST_RUN) & ~verdicts.differs
    along_m = np.hypot(*(points.xy_m[verdicts.twin] - points.xy_m[a]).T) * (verdicts.twin >= 0)
    step_m = np.hypot(*(points.xy_m[points.moved(a, 1)] - points.xy_m[a]).T)
    apart_m = np.maximum(abs(offset_m), along_m - 1.5 * step_m)
    independent = ~is_own | (abs(a - b) > _INDEPENDENT_POINTS)
    telling = _could_be_drift(points, closures, run, step_m) | (count(verdicts.twin >= 0) > 0)
    for recording in range(len(error_m)):
        ours, theirs = points.recording[a] == recording, points.recording[b] == recording
        own, every = apart_m[certain & ours & theirs], apart_m[certain & (ours | theirs)]
        is_exact = len(own) >= 4 * _LEAST_RUN and np.quantile(own, 0.8) < _TOUCH_M / 2
        if (telling & certain & (ours | theirs)).sum() < 2 * _LEAST_RUN:
            continue
        error_m[recording] = 0
        if is_exact or _deviation_m(every) < _TOUCH_M / 2:
            continue
        # Passes that never touch are the furthest apart, so those that the error explains count.
        for _ in range(2):
            likely = certain | (count(apart_m < 3 * error_m[recording]) > length / 2)
            likely &= (ours | theirs) & (length >= _LEAST_RUN) & ~verdicts.differs
            enough = (likely & independent).sum() >= 2 * _LEAST_RUN
            error_m[recording] = _deviation_m(apart_m[likely & (independent | ~enough)])
    return error_m


class Alignment(NamedTuple):
    xy_m: np.ndarray  # [S, 2], of the keyframes
    error_m: float  # that was corrected, as a standard deviation; 0 if no keyframe was moved
    doubtful: np.ndarray  # keyframes beside a pass that may be of the same street


def align(keyframes: Keyframes, looks: Looks | None) -> Alignment:
    """Iterated closest points, between passes that are parallel and do not look different."""
    spacing_m = _CONTROL_M if keyframes.usual_m < 0.7 * _CONTROL_M else _EXACT_M
    keyframe = np.concatenate(
        [sequence[thinned(keyframes.xy_m[sequence], spacing_m)] for sequence in keyframes.sequences]
    )
    points = ControlPoints(
        keyframe,
        keyframes.sequence[keyframe],
        keyframes.shots.recording[keyframes.row[keyframe]],
        keyframes.xy_m[keyframe],
    )
    closures = find_closures(points, points.xy_m, MOST_REACH_M)
    verdicts = judge(points, closures, looks)
    error_m = measured_error_m(points, closures, verdicts)[points.recording]
    told_m = keyframes.shots.error_m[keyframes.row[keyframe]]
    is_told = np.isnan(error_m) | (told_m == 0)  # as on a taught path, which must stay where it is
    error_m = np.where(is_told, np.nan_to_num(told_m), error_m).clip(_EXACT_M, MOST_REACH_M / 2)
    a, b = closures.a[verdicts.differs], closures.b[verdicts.differs]
    apart = (a[:, None] * len(keyframe) + points.moved(b[:, None], np.arange(-5, 6))).ravel()
    if (usual_m := float(np.quantile(error_m, 0.9))) < _LEAST_ERROR_M or not len(closures.a):
        return Alignment(keyframes.xy_m, 0.0, keyframe[_doubtful(points, closures, apart)])
    alike = verdicts.twin >= 0
    twins, prior = (closures.a[alike], verdicts.twin[alike]), _prior(points, error_m)
    moved_m = points.xy_m
    for share in _TOLERANCES:
        a, b = closures.a, closures.b
        tolerance_m = np.maximum(share * np.hypot(error_m[a], error_m[b]), _LEAST_TOLERANCE_M)
        allowed = ~np.isin(a * len(keyframe) + b, apart)
        # A long stretch side by side is better evidence of one street than a chance closure.
        run = run_of(closures)
        support = np.minimum(np.bincount(run)[run] / _DOUBTFUL_POINTS, 1)
        reach_m = _REACH_DEVIATIONS * np.where(
            support < 1, tolerance_m, np.hypot(error_m[a], error_m[b])
        )
        weight = allowed * support * _weight(closures.offset_m, tolerance_m, reach_m)
        moved_m = _solved(points, moved_m, prior, closures, weight, twins)
        closures = find_closures(points, moved_m, MOST_REACH_M)
    shift_m = np.empty_like(keyframes.xy_m)
    for sequence in keyframes.sequences:
        own = slice(*keyframe.searchsorted([sequence[0], sequence[-1] + 1]))
        shifts_m = (moved_m[own] - points.xy_m[own]).T
        shift_m[sequence] = np.transpose([np.interp(sequence, keyframe[own], a) for a in shifts_m])
    doubtful = keyframe[_doubtful(points, closures, apart)]
    return Alignment(keyframes.xy_m + shift_m, usual_m, doubtful)


def _weight(
    residual_m: np.ndarray, tolerance_m: np.ndarray | float, reach_m: np.ndarray | float
) -> np.ndarray:
    """Cauchy's, and none for what is too far to be an error."""
    return (abs(residual_m) < reach_m) / (tolerance_m**2 + residual_m**2)


def _prior(points: ControlPoints, error_m: np.ndarray) -> sparse.csr_array:
    """The precision `[2K, 2K]` of a Gauss-Markov error along each sequence."""
    kept = np.exp(-steps_m(points.xy_m).clip(min=1) / _CORRELATION_M) * (
        np.diff(points.sequence) == 0
    )
    fresh_m = error_m * np.sqrt(1 - np.r_[0, kept] ** 2)
    whiten = sparse.diags_array([1 / fresh_m, -kept / fresh_m[1:]], offsets=[0, -1])
    return sparse.csr_array(sparse.kron(whiten.T @ whiten, sparse.eye_array(2)))


def _solved(
    points: ControlPoints,
    now_m: np.ndarray,
    prior: sparse.csr_array,
    closures: LoopClosures,
    weight: np.ndarray,
    twins: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """Positions `[K, 2]` that close the closures across the street, and the twins both ways."""
    twin_weight = _weight(np.hypot(*(now_m[twins[0]] - now_m[twins[1]]).T), _TWIN_M, MOST_REACH_M)
    a, b = np.r_[closures.a, twins[0].repeat(2)], np.r_[closures.b, twins[1].repeat(2)]
    normal = np.r_[closures.normal, np.tile(np.eye(2), (len(twin_weight), 1))]
    root = np.sqrt(np.r_[weight, twin_weight.repeat(2)])
    a, b, normal = a[root > 0], b[root > 0], (normal * root[:, None])[root > 0]
    columns = np.stack([2 * a, 2 * a + 1, 2 * b, 2 * b + 1], axis=1).ravel()
    entries = np.c_[normal, -normal].ravel(), (np.arange(len(a)).repeat(4), columns)
    gaps = sparse.csr_array(entries, (len(a), now_m.size))
    system = sparse.csc_matrix(prior + gaps.T @ gaps)
    factors = splu(system, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    return points.xy_m - factors.solve(gaps.T @ (gaps @ points.xy_m.ravel())).reshape(-1, 2)


def _doubtful(points: ControlPoints, closures: LoopClosures, apart: np.ndarray) -> np.ndarray:
    """Points that stay near another pass for long, with no picture to say that it is another."""
    a, b, _, _, offset_m = closures
    near = (_DOUBTFUL_M[0] < abs(offset_m)) & (abs(offset_m) < _DOUBTFUL_M[1])
    near &= ~np.isin(a * len(points.keyframe) + b, apart)
    if not near.any():
        return a[near]
    run = run_of(LoopClosures(*(column[near] for column in closures)))
    return np.unique(np.maximum(a, b)[near][np.bincount(run)[run] >= _DOUBTFUL_POINTS])
