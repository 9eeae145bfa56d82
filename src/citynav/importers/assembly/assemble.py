"""Making one city of any number of recordings."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from citynav.city.build import check_size
from citynav.city.graph import StreetGraph
from citynav.city.keyframes import write_keyframes
from citynav.city.places import NamedPlace, add_places, place_landmarks
from citynav.city.store import VISITS, City, Origin
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.assembly.graph import Streets, link_keyframes
from citynav.importers.assembly.headings import MotionCheck, probe_rows, unchecked_headings
from citynav.importers.assembly.keyframes import Keyframes, Patches, decode_keyframes, keyframes_of
from citynav.importers.assembly.loop_closures import Alignment, Looks, align
from citynav.importers.assembly.sequences import Shots, frame_of, nothing_usable, usable_shots
from citynav.importers.assembly.teaching import Teaching, teach_paths
from citynav.importers.assembly.visits import (
    MAX_VISITS,
    Visit,
    credit_line,
    flat_rows_to_store,
    rows_to_store,
    share_out,
    stored_by_visit,
    write_credits,
    write_visit,
)
from citynav.importers.source import Reading, Recording, Skipped

Cut = Callable[[StreetGraph], StreetGraph]

_MARGIN_PER_ERROR = 3.0
_warn = logging.getLogger(__name__).warning


def assemble_graph(
    recordings: Sequence[Recording], how: Reading, cut: Cut, skipped: Skipped
) -> StreetGraph:
    """Only the streets, for a city whose panoramas are rendered."""
    keyframes = keyframes_of(usable_shots(recordings, how, skipped), how.spacing)
    main = keyframes.main_rows(np.ones(len(keyframes.shots), bool))
    heading_deg = unchecked_headings(keyframes, main, how)
    streets = link_keyframes(keyframes, alignment := align(keyframes, None))
    _report(keyframes, alignment)
    return cut(replace(streets.graph, heading_deg=heading_deg[keyframes.row[streets.founder]]))


def assemble_city(
    recordings: Sequence[Recording], out: Path, how: Reading, cut: Cut, band: Band, skipped: Skipped
) -> City:
    """`skipped` holds what the readers left out, and gains what is left out here."""
    shots = usable_shots(recordings, how, skipped)
    keyframes, region, is_cut = _in_region(shots, how, cut)
    beside = out.resolve().parent
    beside.mkdir(parents=True, exist_ok=True)
    pictures = len(keyframes) + len(flat_rows_to_store(keyframes)) + len(region)
    needed = pictures * np.prod(band.shape)
    free = shutil.disk_usage(beside).free
    if needed > free:
        raise CitynavError(f"{out} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB are free")
    with tempfile.TemporaryFile(dir=beside) as file:
        patches = Patches(file, recordings, shots, band)
        teaching = teach_paths(recordings, shots, keyframes.owner >= 0, patches, how)
        check_placed(recordings, shots, teaching, how)
        if teaching:
            shots = teaching.corrected_shots(how)
            keyframes, region, is_cut = _in_region(shots, how, cut)
        keyframes, main, turned, flat = _decoded(keyframes, patches, how, skipped)
        if not len(keyframes):
            raise nothing_usable(recordings, skipped)
        check = MotionCheck(keyframes, patches, how)
        if retimed := check.retimed_shots():
            keyframes, region, is_cut = _in_region(shots := retimed, how, cut)
            keyframes, main, turned, flat = _decoded(keyframes, patches, how, Skipped())
            check = MotionCheck(keyframes, patches, how)
        heading_deg = check.headings_deg()
        alignment = align(keyframes, Looks(keyframes, main, heading_deg, patches.thumbnails))
        streets = link_keyframes(keyframes, alignment)
        # A second cut might count its hops from another middle, so the first stands if it can.
        same = np.flatnonzero(np.isin(streets.graph.ids, region.ids))
        stands = len(same) == len(region) and not alignment.error_m and not patches.faults
        graph = streets.graph.subgraph(same) if stands and is_cut else cut(streets.graph)
        check_size(graph)
        nodes, rows = np.flatnonzero(np.isin(streets.graph.ids, graph.ids)), np.r_[main, turned]
        visits = share_out(keyframes, streets, nodes, rows, heading_deg, patches.thumbnails)
        is_kept = np.isin(streets.node, nodes)
        whole = rows_to_store(keyframes, flat, main, is_kept)
        shift_m = alignment.xy_m - keyframes.xy_m
        photographs = stored_by_visit(keyframes, whole, heading_deg, shift_m, visits)
        shown = [
            _with_stored(visit, own, streets.node[keyframes.owner[own]])
            for visit, (own, _) in zip(visits, photographs, strict=True)
        ]
        _report(keyframes, alignment)
        if not teaching:
            _report_unused(keyframes, streets, shown, patches, how)
        landmarks, credit = place_landmarks(graph), credit_line(shots, shown)
        stored = streets.graph, landmarks

        def add_keyframes(index: int, draft: Path) -> None:
            own, poses = photographs[index]
            write_keyframes(draft, poses, map(patches.keyframe, own))

        def add_to(draft: Path) -> None:
            add_keyframes(0, draft)
            if teaching:
                teaching.write(draft, patches, np.r_[is_kept, False][keyframes.owner], how)
            if places := _named_places(recordings, shots, shift_m[keyframes.owner], bool(teaching)):
                add_places(draft, places)
            for index, visit in enumerate(visits[1:], start=1):
                folder, add = draft / VISITS / str(index + 1), partial(add_keyframes, index)
                write_visit(folder, *stored, visit, patches, heading_deg, Origin(credit), add)
            if credit:
                write_credits(draft, shots, streets.graph.ids, shown)

        origin = Origin(credit, skipped)
        return write_visit(out, *stored, visits[0], patches, heading_deg, origin, add_to)


def check_placed(
    recordings: Sequence[Recording], shots: Shots, teaching: Teaching | None, how: Reading
) -> None:
    """A recording with only odometry is placed by the pictures of another, or by --origin."""
    placed = shots.track[teaching.rows[~teaching.is_unplaced]] if teaching else []
    if how.origin and not len(placed):
        return  # there was nothing to join
    is_unplaced = (shots.is_dead_reckoned > 0) & ~np.isin(shots.track, placed)
    for index in np.unique(shots.recording[is_unplaced]):
        text = (
            f"{recordings[index].path} has no GPS and shares no view with the earlier recordings,"
            " so only --origin places it: begin it on a taught path, facing the way that was taught"
        )
        if not how.origin:
            raise CitynavError(text)
        _warn(text)


def _decoded(
    keyframes: Keyframes, patches: Patches, how: Reading, skipped: Skipped
) -> tuple[Keyframes, np.ndarray, np.ndarray, np.ndarray]:
    """What `decode_keyframes` gives, and the rows of the flat pictures to store, in one pass."""
    flat = flat_rows_to_store(keyframes)
    also = np.r_[flat, probe_rows(keyframes, how).ravel()]
    keyframes, main, turned = decode_keyframes(keyframes, patches, skipped, also)
    return keyframes, main, turned, flat[~np.isin(flat, list(patches.faults))]


def _named_places(
    recordings: Sequence[Recording], shots: Shots, shift_m: np.ndarray, is_taught: bool
) -> dict[str, NamedPlace]:
    """Of two with one name, the later counts. Each shot was moved by `shift_m` `[N, 2]`."""
    places: list[tuple[str, NamedPlace]] = []
    for index, recording in enumerate(recordings):
        places += recording.fixed_places.items()
        kept = np.flatnonzero(shots.recording == index)
        times_s = {shot.name: shot.time_s for shot in recording.shots}
        for name, shot in recording.places if len(kept) else ():
            row = kept[abs(shots.time_s[kept] - times_s[shot]).argmin()]  # its own may be dropped
            is_exact = is_taught and shots.error_m[row] == 0
            xy_m = shots.xy_m[row] + shift_m[row] * (not is_exact)
            lat_deg, lng_deg = frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(xy_m)
            bearing_deg = float(shots.heading_deg[row] - shots.mount_deg[row]) % 360
            faced = bearing_deg if is_exact and np.isfinite(bearing_deg) else None
            places.append((name, NamedPlace(float(lat_deg), float(lng_deg), faced)))
    return dict({name.casefold(): (name, at) for name, at in places}.values())


def _with_stored(visit: Visit, rows: np.ndarray, nodes: np.ndarray) -> Visit:
    """The visit, with the `rows` that are stored whole added at their `nodes`."""
    shown = {node: list(own) for node, own in visit.items()}
    for row, node in zip(rows.tolist(), nodes.tolist(), strict=True):
        if row not in shown.setdefault(node, []):
            shown[node].append(row)
    return shown


def _in_region(shots: Shots, how: Reading, cut: Cut) -> tuple[Keyframes, StreetGraph, bool]:
    """The keyframes worth decoding, the region by the tracks alone, and whether that is a part."""
    keyframes = keyframes_of(shots, how.spacing)
    streets = link_keyframes(keyframes, alignment := align(keyframes, None))
    check_size(region := cut(streets.graph))
    if len(region) == len(streets.graph):
        return keyframes, region, False
    inside = np.isin(streets.graph.ids, region.ids)[streets.node]
    margin_m = 1.5 * keyframes.usual_m + _MARGIN_PER_ERROR * alignment.error_m
    distance_m = KDTree(alignment.xy_m[inside]).query(alignment.xy_m)[0]
    return keyframes.only(distance_m <= margin_m), region, True


def _report(keyframes: Keyframes, alignment: Alignment) -> None:
    if alignment.error_m:
        _warn(
            f"positions are about {alignment.error_m:.0f} m astray, so passes of one street were"
            " moved onto each other; streets that lie closer together than"
            f" {4 * alignment.error_m:.0f} m and share no view may have been joined"
        )
    if len(alignment.doubtful):
        _warn(
            f"{len(alignment.doubtful):,} places, such as"
            f" {keyframes.shots.id[keyframes.row[alignment.doubtful[0]]]}, run close beside another"
            " pass and were kept apart: if both are one street, the city has a false loop there"
        )


def _report_unused(
    keyframes: Keyframes, streets: Streets, visits: list[Visit], patches: Patches, how: Reading
) -> None:
    used = sum(len(rows) for visit in visits for rows in visit.values())
    owners = np.delete(keyframes.owner, list(patches.faults))
    if spare := int(np.isin(streets.node[owners[owners >= 0]], list(visits[0])).sum()) - used:
        full = f", and a city holds {MAX_VISITS} visits" if len(visits) == MAX_VISITS else ""
        _warn(
            f"left out {spare:,} of {spare + used:,} shots as too close to others;"
            f" --spacing is {how.spacing:g} m{full}"
        )
