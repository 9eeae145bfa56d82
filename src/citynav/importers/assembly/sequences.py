"""The shots of all recordings as one table, and its sequences.

A sequence is a stretch that one body recorded with no long pause and no jump.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import shapely
from scipy.ndimage import median_filter

from citynav.city.geodesy import LocalFrame, bearing_deg
from citynav.errors import CitynavError
from citynav.importers.source import Reading, Recording, Shot, Skipped

_STRAY_M = 50_000.0
_SPOT_DEG = 1e-4
_STALE_SHOTS = 10
_DART_M, _DART_S, _LEAP_S, _LEAP_SPEEDS, _FASTEST_M_S = 15.0, 30.0, 2.0, 3.0, 100.0
_FEW = 5
JITTER_M = 2.0
_PAUSE_S, _DROPOUT_S = 900.0, 10.0
_LEAST_BREAK_M, _MOST_BREAK_M = 30.0, 200.0
_TRAVEL_M = 5.0
_CORNER_SHARE = 0.15  # of the spacing, by which a link may stray from an exact path


@dataclass(frozen=True)
class Shots:
    """A column `[N]` for each field of `Shot`. Tracks and cameras are numbered from 0."""

    id: np.ndarray
    name: np.ndarray
    credit: np.ndarray
    recording: np.ndarray
    track: np.ndarray
    camera: np.ndarray
    time_s: np.ndarray
    lat_deg: np.ndarray
    lng_deg: np.ndarray
    heading_deg: np.ndarray
    mount_deg: np.ndarray
    span_deg: np.ndarray
    error_m: np.ndarray
    odometry: np.ndarray  # [N, 3]
    camera_m: np.ndarray  # [N, 2]
    is_dead_reckoned: np.ndarray
    heading_may_be_altitude: np.ndarray
    xy_m: np.ndarray  # [N, 2]

    def __len__(self) -> int:
        return len(self.id)

    def name_from(self, row: int) -> str:
        return f"{self.id[row]} and the shots after it"

    def sequences(self) -> list[np.ndarray]:
        """The rows of each, in order. Shots with no time are in none."""
        return [
            sequence
            for rows in in_order(self.track, self.time_s)
            for sequence in np.split(rows, _breaks(self.time_s[rows], self.xy_m[rows]))
        ]

    def placed_at(self, xy_m: np.ndarray) -> "Shots":
        lat_deg, lng_deg = frame_of(self.lat_deg, self.lng_deg).to_lat_lng(xy_m)
        return replace(self, lat_deg=lat_deg, lng_deg=lng_deg, xy_m=places_m(lat_deg, lng_deg))

    def without(self, rows: Sequence[int] | np.ndarray, why: str, skipped: Skipped) -> "Shots":
        if not len(rows):
            return self
        skipped[why] += self.id[np.sort(rows)].tolist()
        kept = {each.name: np.delete(getattr(self, each.name), rows, 0) for each in fields(self)}
        if len(kept["id"]):
            kept["xy_m"] = places_m(kept["lat_deg"], kept["lng_deg"])
        return Shots(**kept)


def prefixes(recordings: Sequence[Recording]) -> list[str]:
    """What goes before the names of each recording's shots, so that no two ids are the same."""
    if len(recordings) == 1:
        return [""]
    found: dict[str, None] = {}
    tried: Counter[str] = Counter()
    for recording in recordings:
        name = recording.path.absolute().name
        prefix = f"{name}/"
        while prefix in found:
            tried[name] += 1
            prefix = f"{name}-{tried[name] + 1}/"
        found[prefix] = None
    return list(found)


def nothing_usable(recordings: Sequence[Recording], skipped: Skipped) -> CitynavError:
    paths = ", ".join(str(recording.path) for recording in recordings[:3]) or "the source"
    verb = "hold" if len(recordings) > 1 else "holds"
    return CitynavError("; ".join([f"{paths} {verb} no usable panorama", *skipped.lines()]))


def usable_shots(recordings: Sequence[Recording], how: Reading, skipped: Skipped) -> Shots:
    if not any(recording.shots for recording in recordings):
        raise nothing_usable(recordings, skipped)
    shots = _table(recordings)
    if how.heading == "travel":
        is_kept = np.array([each.is_city for each in recordings])[shots.recording]
        shots = replace(shots, heading_deg=np.where(is_kept, shots.heading_deg, np.nan))
    for find, why in (
        (_strays, f"over {_STRAY_M / 1000:.0f} km from the others"),
        (lambda own: wild_rows(own.track, own.time_s, own.xy_m), "far off their walk"),
        (_stale, "all on one stale position"),
        (_directionless, "no heading, and no travel to take one from"),
    ):
        if not len(shots := shots.without(find(shots), why, skipped)):
            raise nothing_usable(recordings, skipped)
    return shots


def _table(recordings: Sequence[Recording]) -> Shots:
    shots = [shot for recording in recordings for shot in recording.shots]
    told: dict[str, list[Any]] = {
        field: [shot[i] for shot in shots] for i, field in enumerate(Shot._fields)
    }
    recording = np.repeat(np.arange(len(recordings)), [len(each.shots) for each in recordings])

    def numbered(within: np.ndarray, labels: list[str]) -> np.ndarray:
        order = {label: index for index, label in enumerate(sorted(set(labels)))}
        codes = within * len(order) + [order[label] for label in labels]
        return np.unique(codes, return_inverse=True)[1]

    track = numbered(recording, told.pop("track"))
    camera = numbered(track, told.pop("camera"))
    name, credit = (np.array(told.pop(field), object) for field in ("name", "credit"))
    ids = np.array(prefixes(recordings), object)[recording] + name
    numbers = {field: np.array(values, float) for field, values in told.items()}
    xy_m = places_m(numbers["lat_deg"], numbers["lng_deg"])
    return Shots(ids, name, credit, recording, track, camera, xy_m=xy_m, **numbers)


def _strays(shots: Shots) -> np.ndarray:
    """Each spot has one vote on where the city is, however many shots were taken there."""
    spots = np.round(shots.lat_deg / _SPOT_DEG) + 1j * np.round(shots.lng_deg / _SPOT_DEG)
    rows = np.sort(np.unique(spots, return_index=True)[1])
    lat_deg, lng_deg = shots.lat_deg[rows], shots.lng_deg[rows]
    # The middle is a shot's own place: between two towns there may be none.
    middle = rows[(abs(lat_deg - np.median(lat_deg)) + abs(lng_deg - np.median(lng_deg))).argmin()]
    frame = LocalFrame(shots.lat_deg[middle], shots.lng_deg[middle])
    return np.flatnonzero(np.hypot(*frame.to_xy_m(shots.lat_deg, shots.lng_deg).T) > _STRAY_M)


def _stale(shots: Shots) -> list[int]:
    """A receiver without a fix repeats its last one, and then jumps to where it is."""
    sequences = [(rows, np.ptp(shots.xy_m[rows], axis=0).any()) for rows in shots.sequences()]
    moving = {shots.track[rows[0]] for rows, moves in sequences if moves}
    return [
        row
        for rows, moves in sequences
        if not moves and shots.track[rows[0]] in moving
        if len(set(shots.time_s[rows])) >= _STALE_SHOTS
        if shots.span_deg[rows[0]] == 360 or not np.ptp(shots.heading_deg[rows]) > 90
        for row in rows.tolist()
    ]


def _directionless(shots: Shots) -> np.ndarray:
    travels = np.zeros(len(shots), bool)
    for sequence in shots.sequences():
        reach_m = np.linalg.norm(shots.xy_m[sequence] - shots.xy_m[sequence[0]], axis=1).max()
        travels[sequence] = reach_m >= 2 * JITTER_M
    return np.flatnonzero(np.isnan(shots.heading_deg) & ~travels)


def wild_rows(track: np.ndarray, time_s: np.ndarray, xy_m: np.ndarray) -> list[int]:
    """The fixes that lie briefly off their track, parted from it by a leap.

    A leap is a sudden move that is far faster than the travel beside it. Repeats of a fix count
    as one place, with the times at which the track came to it and left it.
    """
    found: list[int] = []
    for rows in in_order(track, time_s):
        for find in (_sidesteps, _darts, _loose_ends):
            spot = np.r_[0, (steps_m(xy_m[rows]) > 0).cumsum()]
            if spot[-1] > 1:
                first, clock_s = np.unique(spot, return_index=True)[1], spread_times_s(time_s[rows])
                came_s, left_s = clock_s[first], clock_s[np.r_[first[1:], 0] - 1]
                is_wild = find(xy_m[rows[first]], came_s, left_s, np.ptp(time_s[rows]) > 0)[spot]
                found, rows = found + rows[is_wild].tolist(), rows[~is_wild]
    return sorted(found)


def _darts(xy_m: np.ndarray, came_s: np.ndarray, left_s: np.ndarray, is_timed: bool) -> np.ndarray:
    """Bool `[P]`: of P places in a row, those on a way out and back of which one leg is a leap."""
    long = np.flatnonzero(steps_m(xy_m) > _DART_M)
    bends = np.unique(np.r_[bends_of(xy_m, JITTER_M), long, long + 1])
    legs_m, legs_s = steps_m(xy_m[bends]), np.diff(came_s[bends])
    speeds, moving = np.pad(legs_m / legs_s, 1), legs_m / (came_s[bends[1:]] - left_s[bends[:-1]])
    leaps = speeds[1:-1] * ((np.diff(bends) == 1) | (legs_s <= _LEAP_S))
    far, is_wild = np.flatnonzero(legs_m > _DART_M), np.zeros(len(xy_m), bool)
    for lag in range(1, 2 * _FEW):
        out, back = far[:-lag], far[lag:]
        start, end = bends[out], bends[back + 1]
        gap_m, both_m = np.hypot(*(xy_m[end] - xy_m[start]).T), legs_m[np.array([out, back])]
        is_brief = (
            is_timed & (came_s[end] - left_s[start] <= _DART_S) & (both_m > gap_m).any(axis=0)
        )
        # It takes a wider detour to tell a lone fix whose times say nothing.
        is_lone = (end - start == 2) & (both_m > 2 * gap_m.clip(_DART_M)).all(axis=0)
        usual = np.maximum(speeds[out], speeds[back + 2])
        is_dart = (is_brief | is_lone) & (usual > 0)
        is_dart &= np.maximum(leaps[out], leaps[back]) > _LEAP_SPEEDS * usual
        is_dart &= np.minimum(moving[out], moving[back]) > 1.5 * usual
        for first, last in zip(start[is_dart], end[is_dart], strict=True):
            is_wild[first + 1 : last] = True
    return is_wild


def _sidesteps(
    xy_m: np.ndarray, came_s: np.ndarray, left_s: np.ndarray, is_timed: bool
) -> np.ndarray:
    """Bool `[P]`: the places that go on beside the track, between a leap and its opposite."""
    moves_m, lengths_m = np.diff(xy_m, axis=0), steps_m(xy_m)
    speeds, is_wild = lengths_m / np.diff(came_s), np.zeros(len(xy_m), bool)
    usual = median_filter(speeds, 2 * _FEW + 1, mode="mirror")
    is_leap = is_timed & (lengths_m > _LEAST_BREAK_M) & (speeds > _LEAP_SPEEDS * usual)
    for out, back in pairwise(np.flatnonzero(is_leap)):
        is_brief = came_s[back + 1] - left_s[out] <= _DART_S
        if is_brief and not is_wild[out] and moves_m[out] @ moves_m[back] < 0:
            is_wild[out + 1 : back + 1] = True
    return is_wild


def _loose_ends(
    xy_m: np.ndarray, came_s: np.ndarray, left_s: np.ndarray, is_timed: bool
) -> np.ndarray:
    """Bool `[P]`: the first few places before a leap, or the last few after one."""
    lengths_m, seconds = steps_m(xy_m), np.diff(np.r_[left_s[0], came_s[1:]])
    speeds, is_wild = lengths_m / seconds, np.zeros(len(xy_m), bool)
    # A longer wait may be a ride to another place, but a cold receiver's first fix can be anywhere.
    is_leap = seconds <= 3 * np.median(seconds)
    is_leap[0] |= speeds[0] > _FASTEST_M_S
    is_leap &= is_timed & (lengths_m > _LEAST_BREAK_M)
    for way in (slice(None), slice(None, None, -1)):
        few = max(_FEW, seconds[way].cumsum().searchsorted(_DART_S))
        for step in np.flatnonzero(is_leap[way][: min(few, len(xy_m) // 3)]):
            if speeds[way][step] > _LEAP_SPEEDS * np.quantile(speeds[way][step + 1 :], 0.9):
                is_wild[way][: step + 1] = True
    return is_wild


def frame_of(lat_deg: np.ndarray, lng_deg: np.ndarray) -> LocalFrame:
    return LocalFrame(np.median(lat_deg), lng_deg[len(lng_deg) // 2])


def places_m(lat_deg: np.ndarray, lng_deg: np.ndarray) -> np.ndarray:
    """East and north `[N, 2]`, in `frame_of` them."""
    return frame_of(lat_deg, lng_deg).to_xy_m(lat_deg, lng_deg)


def _breaks(time_s: np.ndarray, xy_m: np.ndarray) -> np.ndarray:
    """The indices of a track's shots that follow a long pause or a jump."""
    lengths_m, steps_s = steps_m(xy_m), np.diff(time_s)
    moving = lengths_m >= JITTER_M
    usual_m = float(np.median(lengths_m[moving])) if moving.any() else 0.0
    # A few seconds without shots are crossed at about the speed before or after them.
    speeds = np.pad(lengths_m / np.where(steps_s > 0, steps_s, np.inf), 1)
    crossed_m = 1.5 * np.maximum(speeds[:-2], speeds[2:]) * steps_s
    usual_s = np.median(steps_s) if len(steps_s) else 0.0
    dropout = (steps_s <= _DROPOUT_S) & (steps_s > 1.5 * usual_s)
    limit_m = np.clip(dropout * crossed_m, break_m(usual_m), _MOST_BREAK_M)
    return np.flatnonzero((lengths_m > limit_m) | (steps_s > _PAUSE_S)) + 1


def break_m(usual_m: float) -> float:
    """The longest step that is still a street, where steps are usually that long."""
    return min(max(3 * usual_m, _LEAST_BREAK_M), _MOST_BREAK_M)


def in_order(labels: np.ndarray, time_s: np.ndarray) -> list[np.ndarray]:
    """The rows of each label, by time. Those with no time are left out."""
    timed = np.flatnonzero(~np.isnan(time_s))
    timed = timed[np.lexsort((time_s[timed], labels[timed]))]
    return runs(timed, labels[timed])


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
    along_m = np.r_[0, steps_m(path_m).cumsum()]
    corners_m = along_m[bends_of(path_m, _CORNER_SHARE * spacing_m)]
    marks_m = [
        np.linspace(start_m, end_m, max(round((end_m - start_m) / spacing_m), 1) + 1)
        for start_m, end_m in pairwise(corners_m)
    ]
    return np.unique(along_m.searchsorted(np.concatenate(marks_m)).clip(max=len(path_m) - 1))


def bends_of(path_m: np.ndarray, tolerance_m: float) -> np.ndarray:
    """The indices of the ends and corners of a path `[N, 2]`."""
    line = shapely.linestrings(np.column_stack([path_m, np.arange(len(path_m))]))
    line = shapely.simplify(line, tolerance_m, preserve_topology=False)
    return shapely.get_coordinates(line, include_z=True)[:, 2].astype(int)


def travel_deg(path_m: np.ndarray, shots: np.ndarray) -> np.ndarray:
    """The direction of travel at those shots of a sequence, `[S]`; NaN where it goes nowhere."""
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


def spread_times_s(time_s: np.ndarray) -> np.ndarray:
    """Sorted times `[N]` made to rise strictly. If they are all the same, a shot is a second."""
    distinct_s, first = np.unique(time_s, return_index=True)
    usual_s = np.median(np.diff(distinct_s)) if len(first) > 1 else len(time_s)
    ends = np.r_[first, len(time_s)], np.r_[distinct_s, distinct_s[-1] + usual_s]
    return np.interp(np.arange(len(time_s)), *ends)
