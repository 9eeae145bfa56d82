"""The shots of all recordings as one table, without those that cannot serve."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from citynav.errors import CitynavError
from citynav.importers.assembly.walks import JITTER_M, places_m, split_walks, thrown_rows
from citynav.importers.source import Reading, Recording, Shot, Skipped

_STRAY_M = 50_000.0
_SPOT_DEG = 1e-4
_STALE_SHOTS = 10
_LEAP_M, _LEAP_M_PER_S = 500.0, 100.0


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
    xy_m: np.ndarray  # [N, 2]

    def __len__(self) -> int:
        return len(self.id)

    def walks(self) -> list[np.ndarray]:
        return split_walks(self.track, self.time_s, self.xy_m)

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
        shots = replace(shots, heading_deg=np.full(len(shots), np.nan))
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
    walks = [(walk, np.ptp(shots.xy_m[walk], axis=0).any()) for walk in shots.walks()]
    moving = {shots.track[walk[0]] for walk, moves in walks if moves}
    left_by_a_leap = {
        walk[0] for (walk, _), (after, _) in pairwise(walks) if _leaps(shots, walk[-1], after[0])
    }
    firsts = {shots.track[walk[0]]: walk[0] for walk, _ in reversed(walks)}
    cold_starts = left_by_a_leap & set(firsts.values())
    return [
        row
        for walk, moves in walks
        if not moves and shots.track[walk[0]] in moving
        if len(set(shots.time_s[walk])) >= _STALE_SHOTS or walk[0] in cold_starts
        if shots.span_deg[walk[0]] == 360 or not np.ptp(shots.heading_deg[walk]) > 90
        for row in walk.tolist()
    ]


def _leaps(shots: Shots, start: int, end: int) -> bool:
    """Whether no vehicle could have gone from one shot to the other."""
    reach_m = max(_LEAP_M, _LEAP_M_PER_S * (shots.time_s[end] - shots.time_s[start]))
    return math.dist(shots.xy_m[start], shots.xy_m[end]) > reach_m


def _directionless(shots: Shots) -> np.ndarray:
    travels = np.zeros(len(shots), bool)
    for walk in shots.walks():
        reach_m = np.linalg.norm(shots.xy_m[walk] - shots.xy_m[walk[0]], axis=1).max()
        travels[walk] = reach_m >= 2 * JITTER_M
    return np.flatnonzero(np.isnan(shots.heading_deg) & ~travels)
