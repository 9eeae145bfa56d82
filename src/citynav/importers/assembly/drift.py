"""Moving passes of one street onto each other, by corrections that change slowly along a walk."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from citynav.importers.assembly.appearance import Looks
from citynav.importers.assembly.meetings import (
    MOST_REACH_M,
    Knots,
    Meetings,
    find_meetings,
    judge,
    measured_error_m,
    run_of,
)
from citynav.importers.assembly.stops import Stops
from citynav.importers.assembly.walks import steps_m, thinned

_KNOT_M = 10.0
_LEAST_ERROR_M, _EXACT_M = 2.0, 0.3
_CORRELATION_M = 400.0
_REACH_DEVIATIONS = 3.5
_TOLERANCES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.1)  # as shares of the error, by round
_LEAST_TOLERANCE_M, _TWIN_M = 1.0, 6.0
_DOUBTFUL_M, _DOUBTFUL_KNOTS = (7.0, 25.0), 8


class Alignment(NamedTuple):
    xy_m: np.ndarray  # [S, 2], of the stops
    error_m: float  # that was corrected, as a standard deviation; 0 if no stop was moved
    doubtful: np.ndarray  # stops beside a pass that may be of the same street


def align(stops: Stops, looks: Looks | None) -> Alignment:
    """Iterated closest points, between passes that are parallel and do not look different."""
    spacing_m = _KNOT_M if stops.usual_m < 0.7 * _KNOT_M else _EXACT_M
    stop = np.concatenate([walk[thinned(stops.xy_m[walk], spacing_m)] for walk in stops.walks])
    knots = Knots(stop, stops.walk[stop], stops.shots.recording[stops.row[stop]], stops.xy_m[stop])
    meetings = find_meetings(knots, knots.xy_m, MOST_REACH_M)
    verdicts = judge(knots, meetings, looks)
    error_m = measured_error_m(knots, meetings, verdicts)[knots.recording]
    told_m = stops.shots.error_m[stops.row[stop]]
    is_told = np.isnan(error_m) | (told_m == 0)  # as on a taught path, which must stay where it is
    error_m = np.where(is_told, np.nan_to_num(told_m), error_m).clip(_EXACT_M, MOST_REACH_M / 2)
    a, b = meetings.a[verdicts.differs], meetings.b[verdicts.differs]
    apart = (a[:, None] * len(stop) + knots.moved(b[:, None], np.arange(-5, 6))).ravel()
    if (usual_m := float(np.quantile(error_m, 0.9))) < _LEAST_ERROR_M or not len(meetings.a):
        return Alignment(stops.xy_m, 0.0, stop[_doubtful(knots, meetings, apart)])
    alike = verdicts.twin >= 0
    twins, prior = (meetings.a[alike], verdicts.twin[alike]), _prior(knots, error_m)
    moved_m = knots.xy_m
    for share in _TOLERANCES:
        a, b = meetings.a, meetings.b
        tolerance_m = np.maximum(share * np.hypot(error_m[a], error_m[b]), _LEAST_TOLERANCE_M)
        allowed = ~np.isin(a * len(stop) + b, apart)
        # A long stretch side by side is better evidence of one street than a chance meeting.
        run = run_of(meetings)
        support = np.minimum(np.bincount(run)[run] / _DOUBTFUL_KNOTS, 1)
        reach_m = _REACH_DEVIATIONS * np.where(
            support < 1, tolerance_m, np.hypot(error_m[a], error_m[b])
        )
        weight = allowed * support * _weight(meetings.offset_m, tolerance_m, reach_m)
        moved_m = _solved(knots, moved_m, prior, meetings, weight, twins)
        meetings = find_meetings(knots, moved_m, MOST_REACH_M)
    shift_m = np.empty_like(stops.xy_m)
    for walk in stops.walks:
        own = slice(*stop.searchsorted([walk[0], walk[-1] + 1]))
        shift_m[walk] = np.stack(
            [np.interp(walk, stop[own], axis) for axis in (moved_m[own] - knots.xy_m[own]).T], 1
        )
    return Alignment(stops.xy_m + shift_m, usual_m, stop[_doubtful(knots, meetings, apart)])


def _weight(
    residual_m: np.ndarray, tolerance_m: np.ndarray | float, reach_m: np.ndarray | float
) -> np.ndarray:
    """Cauchy's, and none for what is too far to be an error."""
    return (abs(residual_m) < reach_m) / (tolerance_m**2 + residual_m**2)


def _prior(knots: Knots, error_m: np.ndarray) -> sparse.csr_array:
    """The precision `[2K, 2K]` of a Gauss-Markov error along each walk."""
    kept = np.exp(-steps_m(knots.xy_m).clip(min=1) / _CORRELATION_M) * (np.diff(knots.walk) == 0)
    fresh_m = error_m * np.sqrt(1 - np.r_[0, kept] ** 2)
    whiten = sparse.diags_array([1 / fresh_m, -kept / fresh_m[1:]], offsets=[0, -1])
    return sparse.csr_array(sparse.kron(whiten.T @ whiten, sparse.eye_array(2)))


def _solved(
    knots: Knots,
    now_m: np.ndarray,
    prior: sparse.csr_array,
    meetings: Meetings,
    weight: np.ndarray,
    twins: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """Positions `[K, 2]` that close the meetings across the street, and the twins both ways."""
    twin_weight = _weight(np.hypot(*(now_m[twins[0]] - now_m[twins[1]]).T), _TWIN_M, MOST_REACH_M)
    a, b = np.r_[meetings.a, twins[0].repeat(2)], np.r_[meetings.b, twins[1].repeat(2)]
    normal = np.r_[meetings.normal, np.tile(np.eye(2), (len(twin_weight), 1))]
    root = np.sqrt(np.r_[weight, twin_weight.repeat(2)])
    a, b, normal = a[root > 0], b[root > 0], (normal * root[:, None])[root > 0]
    columns = np.stack([2 * a, 2 * a + 1, 2 * b, 2 * b + 1], axis=1).ravel()
    entries = np.c_[normal, -normal].ravel(), (np.arange(len(a)).repeat(4), columns)
    gaps = sparse.csr_array(entries, (len(a), now_m.size))
    system = sparse.csc_matrix(prior + gaps.T @ gaps)
    factors = splu(system, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    return knots.xy_m - factors.solve(gaps.T @ (gaps @ knots.xy_m.ravel())).reshape(-1, 2)


def _doubtful(knots: Knots, meetings: Meetings, apart: np.ndarray) -> np.ndarray:
    """Knots that stay near another pass for long, with no picture to say that it is another."""
    a, b, _, _, offset_m = meetings
    near = (_DOUBTFUL_M[0] < abs(offset_m)) & (abs(offset_m) < _DOUBTFUL_M[1])
    near &= ~np.isin(a * len(knots.stop) + b, apart)
    if not near.any():
        return a[near]
    run = run_of(Meetings(*(column[near] for column in meetings)))
    return np.unique(np.maximum(a, b)[near][np.bincount(run)[run] >= _DOUBTFUL_KNOTS])
