"""Walks: the stretches that one body recorded with no long pause and no jump."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import shapely

from citynav.city.geodesy import LocalFrame, bearing_deg
from citynav.importers.source import Shot

JITTER_M = 2.0
_PAUSE_S, _DROPOUT_S = 900.0, 10.0
_LEAST_BREAK_M, _MOST_BREAK_M = 30.0, 200.0
_TRAVEL_M = 5.0
_CORNER_SHARE = 0.15  # of the spacing, by which a link may stray from an exact path


def glitches(shots: Sequence[Shot]) -> list[int]:
    """The rows of shots that the receiver threw far from the two on either side."""
    time_s, lat_deg, lng_deg = np.array([shot[2:5] for shot in shots]).T
    track = np.unique([shot.track for shot in shots], return_inverse=True)[1]
    return thrown_rows(track, time_s, places_m(lat_deg, lng_deg))


def thrown_rows(track: np.ndarray, time_s: np.ndarray, xy_m: np.ndarray) -> list[int]:
    walks, found = split_walks(track, time_s, xy_m), []
    for before, walk, after in zip(walks, walks[1:], walks[2:], strict=False):
        a, b, c = before[-1], walk[0], after[0]
        detour_m = min(math.dist(xy_m[a], xy_m[b]), math.dist(xy_m[b], xy_m[c]))
        thrown = detour_m > max(_LEAST_BREAK_M, 2 * math.dist(xy_m[a], xy_m[c]))
        at_once = len(walk) == 1 or (
            time_s[b] == time_s[walk[-1]] and not steps_m(xy_m[walk]).any()
        )
        if thrown and at_once and track[a] == track[c]:
            found += walk.tolist()
    return found


def frame_of(lat_deg: np.ndarray, lng_deg: np.ndarray) -> LocalFrame:
    return LocalFrame(np.median(lat_deg), lng_deg[len(lng_deg) // 2])


def places_m(lat_deg: np.ndarray, lng_deg: np.ndarray, origin: int | None = None) -> np.ndarray:
    """East and north `[N, 2]` in `frame_of`, or from the row `origin`."""
    if origin is None:
        return frame_of(lat_deg, lng_deg).to_xy_m(lat_deg, lng_deg)
    return LocalFrame(lat_deg[origin], lng_deg[origin]).to_xy_m(lat_deg, lng_deg)


def split_walks(track: np.ndarray, time_s: np.ndarray, xy_m: np.ndarray) -> list[np.ndarray]:
    """The rows of each walk, in order. Shots with no time are in none."""
    timed = np.flatnonzero(~np.isnan(time_s))
    timed = timed[np.lexsort((time_s[timed], track[timed]))]
    walks = []
    for rows in runs(timed, track[timed]):
        lengths_m, steps_s = steps_m(xy_m[rows]), np.diff(time_s[rows])
        moving = lengths_m >= JITTER_M
        usual_m = float(np.median(lengths_m[moving])) if moving.any() else 0.0
        # A few seconds without shots are crossed at about the speed before or after them.
        speeds = np.pad(lengths_m / np.where(steps_s > 0, steps_s, np.inf), 1)
        crossed_m = 1.5 * np.maximum(speeds[:-2], speeds[2:]) * steps_s
        usual_s = np.median(steps_s) if len(steps_s) else 0.0
        dropout = (steps_s <= _DROPOUT_S) & (steps_s > 1.5 * usual_s)
        limit_m = np.clip(dropout * crossed_m, break_m(usual_m), _MOST_BREAK_M)
        walks += np.split(rows, np.flatnonzero((lengths_m > limit_m) | (steps_s > _PAUSE_S)) + 1)
    return walks


def break_m(usual_m: float) -> float:
    """The longest step that is still a street, where steps are usually that long."""
    return min(max(3 * usual_m, _LEAST_BREAK_M), _MOST_BREAK_M)


def runs(values: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """`values`, split wherever the label changes."""
    return np.split(values, np.flatnonzero(np.diff(labels)) + 1) if len(values) else []


def thinned(path_m: np.ndarray, spacing_m: float) -> np.ndarray:
    """Each shot that comes nearer than the next to being `spacing_m` from the last one kept."""
    kept, points = [0], path_m.tolist()
    for shot in range(1, len(points)):
        here_m = math.dist(points[kept[-1]], points[shot])
        if here_m >= spacing_m / 2:
            is_last = shot == len(points) - 1
            next_m = math.inf if is_last else math.dist(points[kept[-1]], points[shot + 1])
            if here_m >= spacing_m or here_m + next_m >= 2 * spacing_m:
                kept.append(shot)
    return np.array(kept)


def thinned_between_corners(path_m: np.ndarray, spacing_m: float) -> np.ndarray:
    """As `thinned`, for a path that is exact enough for its corners to be kept."""
    line = shapely.linestrings(np.column_stack([path_m, np.arange(len(path_m))]))
    line = shapely.simplify(line, _CORNER_SHARE * spacing_m, preserve_topology=False)
    along_m = np.r_[0, steps_m(path_m).cumsum()]
    corners_m = along_m[shapely.get_coordinates(line, include_z=True)[:, 2].astype(int)]
    marks_m = [
        np.linspace(start_m, end_m, max(round((end_m - start_m) / spacing_m), 1) + 1)
        for start_m, end_m in pairwise(corners_m)
    ]
    return np.unique(along_m.searchsorted(np.concatenate(marks_m)).clip(max=len(path_m) - 1))


def travel_deg(path_m: np.ndarray, shots: np.ndarray) -> np.ndarray:
    """The direction of travel at those shots of a walk, `[S]`; NaN where it goes nowhere."""
    behind_m, ahead_m = (_away_m(path_m, shots, way, _TRAVEL_M) for way in (-1, 1))
    short = ~(behind_m.any(axis=1) | ahead_m.any(axis=1))
    behind_m[short], ahead_m[short] = (_away_m(path_m, shots[short], w, JITTER_M) for w in (-1, 1))
    back = (behind_m * ahead_m).sum(axis=1) > 0.5 * np.hypot(*behind_m.T) * np.hypot(*ahead_m.T)
    offset_m = np.where(back[:, None], -behind_m, ahead_m - behind_m)
    return np.where(offset_m.any(axis=1), bearing_deg(offset_m), np.nan)


def _away_m(path_m: np.ndarray, shots: np.ndarray, way: int, least_m: float) -> np.ndarray:
    """The offset `[S, 2]` of the first shot that way that is that far from each, or zero."""
    found_m, left, other = np.zeros((len(shots), 2)), np.arange(len(shots)), shots
    while len(left):
        inside = (other + way >= 0) & (other + way < len(path_m))
        left, other = left[inside], other[inside] + way
        offset_m = path_m[other] - path_m[shots[left]]
        far = np.hypot(*offset_m.T) >= least_m
        found_m[left[far]] = offset_m[far]
        left, other = left[~far], other[~far]
    return found_m


def steps_m(path_m: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.diff(path_m, axis=0), axis=1)
