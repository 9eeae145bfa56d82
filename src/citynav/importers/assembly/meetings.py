"""Where walks run beside each other, and what that tells of the error of their positions."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from citynav.importers.assembly.appearance import Looks
from citynav.importers.assembly.walks import steps_m

MOST_REACH_M = 55.0
_PARALLEL_COS = np.cos(np.radians(28))
_CELL_M, _MOST_IN_CELL, _NEIGHBOURS = 20.0, 10, 48
_SEQUENCE, _SHIFTS = np.arange(-3, 4), np.arange(-5, 6)
_ALIKE, _UNLIKE, _PEAK = 0.25, 0.16, 0.15
_LEAST_RUN, _INDEPENDENT_KNOTS = 5, 40
_TOUCH_M = 2.0
_MOST_SWING_PER_M, _MOST_DRIFT_PER_M = 0.25, 0.1


class Knots(NamedTuple):
    """K stops, about 10 m apart or more, walk after walk."""

    stop: np.ndarray
    walk: np.ndarray
    recording: np.ndarray
    xy_m: np.ndarray

    def moved(self, knot: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """The knots that many further on, or the last of their walks."""
        first, after = (self.walk.searchsorted(self.walk[knot], side) for side in ("left", "right"))
        return np.clip(knot + steps, first, after - 1)


class Meetings(NamedTuple):
    """M pairs of knots, each beside the other on a parallel course."""

    a: np.ndarray
    b: np.ndarray
    way: np.ndarray  # 1 if they go the same way, else -1
    normal: np.ndarray  # [M, 2], to the right of a
    offset_m: np.ndarray  # of b from a, along the normal


class Verdicts(NamedTuple):
    """What the pictures say of M meetings."""

    twin: np.ndarray  # the knot near b that shows what a does, or -1
    differs: np.ndarray  # bool: they show different streets


def find_meetings(knots: Knots, xy_m: np.ndarray, reach_m: float) -> Meetings:
    """With the knots at `xy_m` `[K, 2]`."""
    every = np.arange(len(xy_m))
    ahead, behind = knots.moved(every, 1), knots.moved(every, -1)
    step_m = np.maximum(*(np.hypot(*(xy_m[other] - xy_m).T) for other in (ahead, behind)))
    chord_m = xy_m[ahead] - xy_m[behind]
    # The wider chord steadies the course of a noisy receiver.
    course = chord_m + 0.5 * (xy_m[knots.moved(every, 2)] - xy_m[knots.moved(every, -2)])
    course *= (np.hypot(*chord_m.T) > 0.7 * step_m)[:, None] / (np.hypot(*course.T)[:, None] + 1e-9)
    targets = _earliest(xy_m)
    tree = KDTree(xy_m[targets])
    near = tree.query(xy_m, _NEIGHBOURS, distance_upper_bound=reach_m + np.median(step_m) / 2)[1]
    a, column = np.nonzero(near < len(targets))
    b = targets[near[a, column]]
    cos = np.einsum("mk,mk->m", course[a], course[b])
    kept = (abs(cos) > _PARALLEL_COS) & ((abs(a - b) > 2 + cos) | (knots.walk[a] != knots.walk[b]))
    a, b, way = a[kept], b[kept], np.sign(cos[kept]).astype(int)
    along = course[a] + way[:, None] * course[b]
    along /= np.hypot(*along.T)[:, None]
    normal, gap_m = along[:, ::-1] * [1, -1], xy_m[b] - xy_m[a]
    offset_m = (gap_m * normal).sum(axis=1)
    kept = (abs((gap_m * along).sum(axis=1)) <= 0.55 * step_m[b]) & (abs(offset_m) <= reach_m)
    return Meetings(a[kept], b[kept], way[kept], normal[kept], offset_m[kept])


def _earliest(xy_m: np.ndarray) -> np.ndarray:
    """The first few knots in each square, so that a hundred laps cost no more each than five."""
    cell = np.unique(xy_m // _CELL_M @ [1, 1j], return_inverse=True)[1]
    order = np.argsort(cell, kind="stable")
    return order[np.arange(len(order)) - cell[order].searchsorted(cell[order]) < _MOST_IN_CELL]


def run_of(meetings: Meetings) -> np.ndarray:
    """A number `[M]` that the meetings of two passes share, as long as they stay side by side."""
    a, b, way, *_ = meetings
    pairs = KDTree(np.stack([a, b, 10 * way], axis=1)).query_pairs(3, np.inf, output_type="ndarray")
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(a),) * 2))[1]


def judge(knots: Knots, meetings: Meetings, looks: Looks | None) -> Verdicts:
    """Sequences of pictures are compared, at each of a few shifts along the street."""
    a, b, way, *_ = meetings
    if looks is None or not len(a):
        return Verdicts(np.full(len(a), -1), np.zeros(len(a), bool))
    match = np.concatenate(
        [
            _sequence_likeness(knots, a[part], b[part], way[part], looks)
            for part in np.array_split(np.arange(len(a)), len(a) // 10_000 + 1)
        ]
    )
    best, shift = match.max(axis=1), _SHIFTS[match.argmax(axis=1)]
    compared = best > -1
    peak = best - np.median(np.where(match > -1, match, best[:, None]), axis=1)
    alike = (best > _ALIKE) & (peak > _PEAK)
    run = run_of(meetings)
    count = np.bincount(run, compared)[run]
    share = np.bincount(run, alike)[run] / np.maximum(count, 1)
    # Unlike pictures prove nothing where the light is so different that none are alike.
    pair = np.unique(knots.recording[a] + 1j * knots.recording[b], return_inverse=True)[1]
    telling = np.bincount(pair, alike) > 0.3 * np.bincount(pair, compared)
    telling = telling[pair] | (knots.recording[a] == knots.recording[b])
    unlike = np.bincount(run, best * compared)[run] < _UNLIKE * count
    differs = telling & unlike & (count >= 2 * _LEAST_RUN) & (share < 0.05)
    same = alike & (count >= _LEAST_RUN) & (share > 0.4)
    return Verdicts(np.where(same, knots.moved(b, shift), -1), differs)


def _sequence_likeness(
    knots: Knots, a: np.ndarray, b: np.ndarray, way: np.ndarray, looks: Looks
) -> np.ndarray:
    """`[M, shifts]`, and -1 where there is too little to compare."""
    ours = knots.moved(a[:, None, None], _SEQUENCE)
    theirs = knots.moved(b[:, None, None], _SHIFTS[:, None] + way[:, None, None] * _SEQUENCE)
    likeness = looks.likeness(*np.broadcast_arrays(knots.stop[ours], knots.stop[theirs]))
    known = ~np.isnan(likeness) & (abs(ours - theirs) > 2)
    count = known.sum(axis=2)
    mean = np.where(known, likeness, 0).sum(axis=2) / np.maximum(count, 1)
    return np.where(count > len(_SEQUENCE) / 2, mean, -1)


def _deviation_m(apart_m: np.ndarray) -> float:
    """Four in five differences of two normal errors are within 1.8 deviations of one."""
    return float(np.quantile(apart_m, 0.8)) / 1.8


def _could_be_drift(
    knots: Knots, meetings: Meetings, run: np.ndarray, step_m: np.ndarray
) -> np.ndarray:
    """Bool `[M]`. Winding paths cross too, but more steeply than an error wanders."""
    a, b, _, _, offset_m = meetings
    each = np.arange(run.max() + 1)
    swing_m = ndimage.maximum(offset_m, run, each) - ndimage.minimum(offset_m, run, each)
    gentle = swing_m < _MOST_SWING_PER_M * np.bincount(run, step_m)
    comes_close = ndimage.minimum(abs(offset_m), run, each) < 2 * _TOUCH_M
    walked_m = np.r_[0, steps_m(knots.xy_m).cumsum()]
    between_m = np.where(knots.walk[a] == knots.walk[b], abs(walked_m[a] - walked_m[b]), np.inf)
    return (gentle & comes_close)[run] & (abs(offset_m) < _TOUCH_M + _MOST_DRIFT_PER_M * between_m)


def measured_error_m(knots: Knots, meetings: Meetings, verdicts: Verdicts) -> np.ndarray:
    """The standard deviation of each recording's positions, or NaN with no street to tell it.

    Two passes are certainly of one street if they look alike, or lie on each other, or cross
    from side to side, or are the two sides of a turn on the spot. Parallel streets do none of it.
    """
    a, b, way, _, offset_m = meetings
    error_m = np.full(knots.recording.max() + 1, np.nan)
    if not len(a):
        return error_m
    run = run_of(meetings)

    def count(mask: np.ndarray) -> np.ndarray:
        return np.bincount(run, mask)[run]

    length, touches = np.bincount(run)[run], abs(offset_m) < _TOUCH_M
    crosses = np.minimum(count(offset_m > _TOUCH_M), count(offset_m < -_TOUCH_M)) >= 2
    turns = count(touches & (way < 0) & (abs(a - b) <= 4) & (knots.walk[a] == knots.walk[b])) > 0
    certain = crosses | turns | (count(touches) > length / 2) | (count(verdicts.twin >= 0) > 0)
    certain &= (length >= _LEAST_RUN) & ~verdicts.differs
    along_m = np.hypot(*(knots.xy_m[verdicts.twin] - knots.xy_m[a]).T) * (verdicts.twin >= 0)
    step_m = np.hypot(*(knots.xy_m[knots.moved(a, 1)] - knots.xy_m[a]).T)
    apart_m = np.maximum(abs(offset_m), along_m - 1.5 * step_m)
    independent = (knots.walk[a] != knots.walk[b]) | (abs(a - b) > _INDEPENDENT_KNOTS)
    telling = _could_be_drift(knots, meetings, run, step_m) | (count(verdicts.twin >= 0) > 0)
    for recording in range(len(error_m)):
        ours, theirs = knots.recording[a] == recording, knots.recording[b] == recording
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
