"""Choosing the pictures that a city keeps whole, and giving each its pose and its visit."""

from collections.abc import Sequence

import numpy as np

from citynav.city.assembly.passes import Visit
from citynav.city.assembly.shots import Shots
from citynav.city.assembly.stops import Stops, stops_of
from citynav.city.assembly.walks import frame_of, runs
from citynav.city.geodesy import wrap_deg
from citynav.city.keyframes import KeyframePoses

SPACING_M = 2.5
_SAME_CORRECTION_DEG = 1.0


def flat_keyframe_rows(stops: Stops) -> np.ndarray:
    """Pictures about `SPACING_M` apart near those stops. Spheres are kept only at the stops."""
    is_flat = stops.shots.span_deg < 360
    if not is_flat.any():
        return np.zeros(0, int)
    close = stops_of(stops.shots, SPACING_M)
    main = close.main_rows(is_flat & (stops.owner >= 0))
    return np.r_[main, close.turned_rows(main)]


def keyframes_by_visit(
    stops: Stops,
    rows: np.ndarray,
    main: np.ndarray,
    heading_deg: np.ndarray,
    shift_m: np.ndarray,
    visits: Sequence[Visit],
) -> list[tuple[np.ndarray, KeyframePoses]]:
    """Those `rows` that go in each visit, and their poses.

    Of `heading_deg` `[N]` the `main` rows were checked. `shift_m` `[S, 2]` is how far each stop was
    moved onto the other passes.
    """
    shots, owner = stops.shots, stops.owner[rows]
    xy_m = shots.xy_m[rows] + shift_m[owner]
    bearing_deg, travel_deg = _bearings_deg(stops, rows, main, heading_deg), stops.travel_deg(rows)
    is_sphere = (shots.span_deg[rows] == 360) & np.isfinite(travel_deg)
    poses = KeyframePoses(
        *frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(xy_m),
        bearing_deg,
        np.where(is_sphere, travel_deg, bearing_deg),
        np.unique(shots.camera[rows] * len(stops) + stops.walk[owner], return_inverse=True)[1],
    )
    number = _visit_numbers(shots, rows, visits)
    return [
        (rows[number == visit], KeyframePoses(*(each[number == visit] for each in poses)))
        for visit in range(len(visits))
    ]


def _bearings_deg(
    stops: Stops, rows: np.ndarray, main: np.ndarray, heading_deg: np.ndarray
) -> np.ndarray:
    """Each is corrected as the main picture of its camera and its stop was.

    It takes the camera's usual offset where that did, and otherwise its angle to the travel.
    """
    shots = stops.shots
    main_at = dict(zip(stops.slot(main).tolist(), main.tolist(), strict=True))
    beside = np.array(
        [main_at.get(*each) for each in zip(stops.slot(rows).tolist(), rows, strict=True)]
    )
    offset_deg = wrap_deg(heading_deg - shots.heading_deg)
    is_usual, known = np.zeros(len(shots), bool), main[np.isfinite(offset_deg[main])]
    known = known[np.argsort(shots.camera[known], kind="stable")]
    for own in runs(known, shots.camera[known]):
        usual_deg = np.sort(offset_deg[own])[len(own) // 2]
        is_usual[own] = abs(wrap_deg(offset_deg[own] - usual_deg)) < _SAME_CORRECTION_DEG
    turn_deg = np.nan_to_num(stops.travel_deg(rows) - stops.travel_deg(beside))
    is_recorded = is_usual[beside] & stops.believable[rows] & (rows != beside)
    recorded_deg = shots.heading_deg[rows] + offset_deg[beside]
    return np.where(is_recorded, recorded_deg, heading_deg[beside] + turn_deg) % 360


def _visit_numbers(shots: Shots, rows: np.ndarray, visits: Sequence[Visit]) -> np.ndarray:
    """That of the same track's picture which was taken nearest in time; -1 if no visit has one.

    So a visit that is held out leaves none of its pass among the others' keyframes.
    """
    order, number = np.lexsort((shots.time_s, shots.track)), np.full(len(shots), -1)
    for index, visit in enumerate(visits):
        number[[row for own in visit.values() for row in own]] = index
    for own in runs(order, shots.track[order]):
        if len(used := np.flatnonzero(number[own] >= 0)):
            nearest = ((used[1:] + used[:-1]) / 2).searchsorted(np.arange(len(own)))
            number[own] = number[own[used[nearest]]]
    return number[rows]
