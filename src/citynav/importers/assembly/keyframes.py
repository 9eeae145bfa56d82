"""Choosing the pictures that a city keeps whole, and giving each its pose and its visit."""

from collections.abc import Sequence

import numpy as np

from citynav.city.geodesy import wrap_deg
from citynav.city.keyframes import KeyframePoses
from citynav.importers.assembly.passes import Visit
from citynav.importers.assembly.stops import Stops, stops_of
from citynav.importers.assembly.walks import frame_of, runs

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


def keyframe_rows(stops: Stops, flat: np.ndarray, main: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The rows of `flat` at the stops that are `kept`, bool `[S]`, and else the `main` ones."""
    flat = flat[stops.owner[flat] >= 0]
    rows = np.union1d(flat, main[~np.isin(stops.slot(main), stops.slot(flat))])
    rows = rows[kept[stops.owner[rows]]]
    return rows[np.lexsort((stops.shots.time_s[rows], stops.owner[rows]))]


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
    bearing_deg = _bearings_deg(stops, rows, main, heading_deg)
    poses = KeyframePoses(
        *frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(xy_m),
        bearing_deg,
        stops.ahead_deg(rows, bearing_deg),
        np.unique(shots.camera[rows] * len(stops) + stops.walk[owner], return_inverse=True)[1],
    )
    number = _visit_numbers(stops, visits)[owner]
    return [
        (rows[number == visit], KeyframePoses(*(each[number == visit] for each in poses)))
        for visit in range(len(visits))
    ]


def _bearings_deg(
    stops: Stops, rows: np.ndarray, main: np.ndarray, heading_deg: np.ndarray
) -> np.ndarray:
    """Each is corrected as the main picture of its camera and its stop was.

    Where that got its camera's usual offset, or faces another way, the recorded angle between
    the two holds. Otherwise it is the angle by which the travel turned.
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
    recorded_deg = wrap_deg(shots.heading_deg[rows] - shots.heading_deg[beside])
    is_turned = stops.believable[beside] & (abs(recorded_deg) > shots.span_deg[rows] / 2)
    is_recorded = stops.believable[rows] & (is_usual[beside] | is_turned)
    travel_deg = np.nan_to_num(stops.travel_deg(rows) - stops.travel_deg(beside))
    return (heading_deg[beside] + np.where(is_recorded, recorded_deg, travel_deg)) % 360


def _visit_numbers(stops: Stops, visits: Sequence[Visit]) -> np.ndarray:
    """Of each stop, `[S]`. One that is in no visit goes with the nearest of its walk, if any is.

    So a visit that is held out leaves none of its pass among the others' keyframes.
    """
    number = np.full(len(stops), -1)
    for index, visit in enumerate(visits):
        number[stops.owner[[row for own in visit.values() for row in own]]] = index
    for walk in stops.walks:
        if len(used := walk[number[walk] >= 0]):
            number[walk] = number[used[((used[1:] + used[:-1]) / 2).searchsorted(walk)]]
    return number
