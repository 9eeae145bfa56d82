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

from citynav.city.geodesy import LocalFrame, bearing_deg
from citynav.errors import CitynavError
from citynav.importers.source import Reading, Recording, Shot, Skipped

_STRAY_M = 50_000.0
_SPOT_DEG = 1e-4
_STALE_SHOTS = 10
_LEAP_M, _LEAP_M_PER_S = 500.0, 100.0
JITTER_M = 2.0
_PAUSE_S, _DROPOUT_S, _THROWN_S = 900.0, 10.0, 20.0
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

    def sequences(self) -> list[np.ndarray]:
        return split_sequences(self.track, self.time_s, self.xy_m)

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
        (_glitches, "far off their walk"),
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
    offsets_m = places_m(shots.lat_deg, shots.lng_deg, middle)
    return np.flatnonzero(np.linalg.norm(offsets_m, axis=1) > _STRAY_M)


def _glitches(shots: Shots) -> list[int]:
    return thrown_rows(shots.track, shots.time_s, shots.xy_m)


def _stale(shots: Shots) -> list[int]:
    """A receiver without a fix repeats its last one, and then jumps to where it is."""
    sequences = [
        (sequence, np.ptp(shots.xy_m[sequence], axis=0).any()) for sequence in shots.sequences()
    ]
    moving = {shots.track[sequence[0]] for sequence, moves in sequences if moves}
    left_by_a_leap = {
        sequence[0]
        for (sequence, _), (after, _) in pairwise(sequences)
        if _leaps(shots, sequence[-1], after[0])
    }
    firsts = {shots.track[sequence[0]]: sequence[0] for sequence, _ in reversed(sequences)}
    cold_starts = left_by_a_leap & set(firsts.values())
    return [
        row
        for sequence, moves in sequences
        if not moves and shots.track[sequence[0]] in moving
        if len(set(shots.time_s[sequence])) >= _STALE_SHOTS or sequence[0] in cold_starts
        if shots.span_deg[sequence[0]] == 360 or not np.ptp(shots.heading_deg[sequence]) > 90
        for row in sequence.tolist()
    ]


def _leaps(shots: Shots, start: int, end: int) -> bool:
    """Whether no vehicle could have gone from one shot to the other."""
    reach_m = max(_LEAP_M, _LEAP_M_PER_S * (shots.time_s[end] - shots.time_s[start]))
    return math.dist(shots.xy_m[start], shots.xy_m[end]) > reach_m


def _directionless(shots: Shots) -> np.ndarray:
    travels = np.zeros(len(shots), bool)
    for sequence in shots.sequences():
        reach_m = np.linalg.norm(shots.xy_m[sequence] - shots.xy_m[sequence[0]], axis=1).max()
        travels[sequence] = reach_m >= 2 * JITTER_M
    return np.flatnonzero(np.isnan(shots.heading_deg) & ~travels)


def glitches(shots: Sequence[Shot]) -> list[int]:
    """The rows of shots that the receiver threw far from the two on either side."""
    time_s, lat_deg, lng_deg = np.array([shot[2:5] for shot in shots]).T
    track = np.unique([shot.track for shot in shots], return_inverse=True)[1]
    return thrown_rows(track, time_s, places_m(lat_deg, lng_deg))


def thrown_rows(track: np.ndarray, time_s: np.ndarray, xy_m: np.ndarray) -> list[int]:
    sequences, found = split_sequences(track, time_s, xy_m), []
    for before, sequence, after in zip(sequences, sequences[1:], sequences[2:], strict=False):
        a, b, c = before[-1], sequence[0], after[0]
        detour_m = min(math.dist(xy_m[a], xy_m[b]), math.dist(xy_m[sequence[-1]], xy_m[c]))
        thrown = detour_m > max(_LEAST_BREAK_M, 2 * math.dist(xy_m[a], xy_m[c]))
        at_once = len(sequence) == 1 or (
            time_s[b] == time_s[sequence[-1]] and not steps_m(xy_m[sequence]).any()
        )
        is_brief = 0 < time_s[c] - time_s[a] <= _THROWN_S
        if thrown and (at_once or is_brief) and track[a] == track[c]:
            found += sequence.tolist()
    return found


def frame_of(lat_deg: np.ndarray, lng_deg: np.ndarray) -> LocalFrame:
    return LocalFrame(np.median(lat_deg), lng_deg[len(lng_deg) // 2])


def places_m(lat_deg: np.ndarray, lng_deg: np.ndarray, origin: int | None = None) -> np.ndarray:
    """East and north `[N, 2]` in `frame_of`, or from the row `origin`."""
    if origin is None:
        return frame_of(lat_deg, lng_deg).to_xy_m(lat_deg, lng_deg)
    return LocalFrame(lat_deg[origin], lng_deg[origin]).to_xy_m(lat_deg, lng_deg)


def split_sequences(track: np.ndarray, time_s: np.ndarray, xy_m: np.ndarray) -> list[np.ndarray]:
    """The rows of each sequence, in order. Shots with no time are in none."""
    timed = np.flatnonzero(~np.isnan(time_s))
    timed = timed[np.lexsort((time_s[timed], track[timed]))]
    sequences = []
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
        sequences += np.split(
            rows, np.flatnonzero((lengths_m > limit_m) | (steps_s > _PAUSE_S)) + 1
        )
    return sequences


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
