"""Sharing out the pictures among the city's visits, and storing them with their credits."""

import csv
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np

from citynav.city.cameras.patches import Patch
from citynav.city.graph import StreetGraph
from citynav.city.keyframes import KeyframePoses
from citynav.city.store import MAX_VISITS, SEEN_BINS, City, Origin, write_city
from citynav.importers.assembly.graph import Streets
from citynav.importers.assembly.keyframes import Keyframes, Patches, Thumbnail, keyframes_of
from citynav.importers.assembly.sequences import Shots, frame_of, runs

_MOST_OVERLAP = 0.4  # of a pass's bearings, that a visit may have already
_LEAST_REPEAT = 3  # nodes in a row; a sequence that only crosses itself makes no visit
_SAME_PASS_STOPS = 3

Visit = dict[int, list[int]]
"""For each node that it covers, the rows of its pictures. The first gives the heading."""
SPACING_M = 2.5
CREDITS = "credits.csv"
_LINE_LENGTH = 120


class _Pass(NamedTuple):
    node: int
    rows: list[int]
    bearings: np.ndarray  # bool [64]


_Filling = dict[int, list[_Pass]]  # a visit's passes, by node


def _takes(filling: _Filling, new: _Pass) -> bool:
    """Adds the pass, unless its node has those bearings in this visit already."""
    had = np.any([each.bearings for each in filling.get(new.node, [])], axis=0)
    if is_new := _is_new(new.bearings, had):
        filling.setdefault(new.node, []).append(new)
    return is_new


def _is_new(bearings: np.ndarray, had: np.ndarray) -> bool:
    return bool((had & bearings).sum() <= _MOST_OVERLAP * bearings.sum())


def share_out(
    keyframes: Keyframes,
    streets: Streets,
    nodes: np.ndarray,
    rows: np.ndarray,
    heading_deg: np.ndarray,
    thumbnails: Mapping[int, Thumbnail],
) -> list[Visit]:
    """The first visit covers all `nodes`. Each recording has others for what it shows again."""
    first, repeats = _Filling(), defaultdict[int, list[_Filling]](list)
    for each in _passes(keyframes, streets, nodes, rows, heading_deg, thumbnails):
        own = repeats[keyframes.shots.recording[each.rows[0]]]
        if not any(_takes(filling, each) for filling in (first, *own)) and len(own) < MAX_VISITS:
            own.append({each.node: [each]})
    links, ranked = streets.graph.to_networkx(), []
    for order, (recording, own) in enumerate(sorted(repeats.items())):
        for depth, filling in enumerate(own, start=order == 0):
            for piece in list(nx.connected_components(links.subgraph(filling))):
                founders = keyframes.shots.recording[[first[node][0].rows[0] for node in piece]]
                if len(piece) < _LEAST_REPEAT and all(founders == recording):
                    for node in piece:
                        del filling[node]
            ranked += [(depth, recording, filling)] if filling else []
    fillings = [first, *(filling for *_, filling in sorted(ranked, key=lambda each: each[:2]))]
    for surplus in fillings[MAX_VISITS:]:
        for each in (each for passes in surplus.values() for each in passes):
            any(_takes(filling, each) for filling in fillings[1:MAX_VISITS])
    return [
        {node: [row for each in filling[node] for row in each.rows] for node in sorted(filling)}
        for filling in fillings[:MAX_VISITS]
    ]


def _passes(
    keyframes: Keyframes,
    streets: Streets,
    nodes: np.ndarray,
    rows: np.ndarray,
    heading_deg: np.ndarray,
    thumbnails: Mapping[int, Thumbnail],
) -> list[_Pass]:
    """By node, then in order. Keyframes that follow each other at one node are one pass."""

    def bearings(row: int) -> np.ndarray:
        shown = thumbnails[row].shown
        return np.roll(shown, round(heading_deg[row] * len(shown) / 360))

    pictures: dict[int, list[int]] = defaultdict(list)
    for row in rows.tolist():
        pictures[keyframes.owner[row]].append(row)
    at = np.flatnonzero(np.isin(streets.node, nodes))
    at, passes = at[np.argsort(streets.node[at], kind="stable")], []
    starts = (np.diff(streets.node[at]) != 0) | (np.diff(keyframes.sequence[at]) != 0)
    for own in runs(at, np.r_[0, (starts | (np.diff(at) > _SAME_PASS_STOPS)).cumsum()]):
        node = int(streets.node[own[0]])
        lead, *others = sorted(own.tolist(), key=lambda keyframe: keyframe != streets.founder[node])
        taken = list(pictures[lead])
        had = np.any([bearings(row) for row in taken], axis=0)
        for row in (row for keyframe in others for row in pictures[keyframe]):
            if _is_new(shown := bearings(row), had):
                taken.append(row)
                had |= shown
        passes.append(_Pass(node, taken, had))
    return passes


def flat_rows_to_store(keyframes: Keyframes) -> np.ndarray:
    """Pictures about `SPACING_M` apart near those keyframes. Spheres are stored only at them."""
    is_flat = keyframes.shots.span_deg < 360
    if not is_flat.any():
        return np.zeros(0, int)
    close = keyframes_of(keyframes.shots, SPACING_M)
    main = close.main_rows(is_flat & (keyframes.owner >= 0))
    return np.r_[main, close.turned_rows(main)]


def rows_to_store(
    keyframes: Keyframes, flat: np.ndarray, main: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """The rows of `flat`, and else of `main`, at the keyframes that are `kept`, bool `[S]`."""
    flat = flat[keyframes.owner[flat] >= 0]
    rows = np.union1d(flat, main[~np.isin(keyframes.slot(main), keyframes.slot(flat))])
    rows = rows[kept[keyframes.owner[rows]]]
    return rows[np.lexsort((keyframes.shots.time_s[rows], keyframes.owner[rows]))]


def stored_by_visit(
    keyframes: Keyframes,
    rows: np.ndarray,
    heading_deg: np.ndarray,
    shift_m: np.ndarray,
    visits: Sequence[Visit],
) -> list[tuple[np.ndarray, KeyframePoses]]:
    """Those `rows` that go in each visit, and their poses.

    `heading_deg` `[N]` is by shot. `shift_m` `[S, 2]` is how far loop closures moved each keyframe.
    """
    shots, owner = keyframes.shots, keyframes.owner[rows]
    xy_m, bearing_deg = shots.xy_m[rows] + shift_m[owner], heading_deg[rows]
    run = shots.camera[rows] * len(keyframes) + keyframes.sequence[owner]
    poses = KeyframePoses(
        *frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(xy_m),
        bearing_deg,
        keyframes.ahead_deg(rows, bearing_deg),
        np.unique(run, return_inverse=True)[1],
    )
    number = _visit_numbers(keyframes, visits)[owner]
    return [
        (rows[number == visit], KeyframePoses(*(each[number == visit] for each in poses)))
        for visit in range(len(visits))
    ]


def _visit_numbers(keyframes: Keyframes, visits: Sequence[Visit]) -> np.ndarray:
    """Of each keyframe, `[S]`. One that is in no visit goes with its sequence's nearest.

    So a visit that is held out leaves none of its pass among the others' stored pictures.
    """
    number = np.full(len(keyframes), -1)
    for index, visit in enumerate(visits):
        number[keyframes.owner[[row for own in visit.values() for row in own]]] = index
    for sequence in keyframes.sequences:
        if len(used := sequence[number[sequence] >= 0]):
            number[sequence] = number[used[((used[1:] + used[:-1]) / 2).searchsorted(sequence)]]
    return number


def compose(patches: Sequence[Patch], headings_deg: np.ndarray) -> Patch:
    """Facing as the first does. Real pixels come first, then those nearest a picture's middle."""
    if len(patches) == 1:
        return patches[0]
    width = patches[0].seen.shape[1]
    central = (width - abs(np.arange(width) - (width - 1) / 2)).astype(np.float32)
    rgb, best = np.zeros_like(patches[0].rgb), np.zeros(patches[0].seen.shape, np.float32)
    for patch, shift in zip(patches, _shifts_px(headings_deg, width), strict=True):
        stretched = patch.rgb.max(axis=0).any(axis=1)
        rank = np.roll(np.where(patch.seen, width + central, stretched * central), shift, axis=1)
        np.copyto(rgb, np.roll(patch.rgb, shift, axis=1), where=(rank > best)[..., None])
        best = np.maximum(best, rank)
    return Patch(rgb, best > width)


def write_visit(
    folder: Path,
    graph: StreetGraph,
    landmarks: np.ndarray,
    visit: Visit,
    patches: Patches,
    heading_deg: np.ndarray,
    origin: Origin,
    add_to: Callable[[Path], None],
) -> City:
    """The visit's nodes of `graph`, as a city. `heading_deg` `[N]` is by the rows of shots."""
    width = patches.band.width_px
    seen, whole = np.empty((len(visit), SEEN_BINS), np.uint8), True
    bin_deg = np.arange(SEEN_BINS) * 360 / SEEN_BINS
    for node, rows in enumerate(visit.values()):
        shifts = zip(rows, _shifts_px(heading_deg[rows], width), strict=True)
        mask = np.any([np.roll(patches.seen(row), shift, axis=1) for row, shift in shifts], axis=0)
        columns = ((bin_deg - heading_deg[rows[0]] + 180) % 360 * width / 360).astype(int) % width
        seen[node] = np.round(mask[:, columns].sum(axis=0) * 360 / width)
        whole &= bool(mask.all())
    facing_deg = heading_deg[[rows[0] for rows in visit.values()]]
    graph = replace(graph.subgraph(visit), heading_deg=facing_deg)
    panoramas = (
        compose([patches[row] for row in rows], heading_deg[rows]).rgb for rows in visit.values()
    )
    shape, partly = patches.band.shape, None if whole else seen
    return write_city(folder, graph, landmarks, panoramas, shape, None, origin, 0, partly, add_to)


def _shifts_px(headings_deg: np.ndarray, width_px: int) -> list[int]:
    return np.round((headings_deg - headings_deg[0]) * width_px / 360).astype(int).tolist()


def credit_line(shots: Shots, visits: Sequence[Visit]) -> str:
    """Those with the most pictures, as far as one line holds them."""
    rows = [row for visit in visits for rows in visit.values() for row in rows]
    counts = Counter(" ".join(credit.split()) for credit in shots.credit[rows] if credit.strip())
    credits = [credit for credit, _ in counts.most_common()]
    if len(line := "; ".join(credits)) <= _LINE_LENGTH:
        return line
    fitting = max(1, int((np.cumsum([len(each) + 2 for each in credits]) <= _LINE_LENGTH).sum()))
    others = f" and {len(credits) - fitting:,} more" if len(credits) > fitting else ""
    return f"{'; '.join(credits[:fitting])[:_LINE_LENGTH]}{others} (see {CREDITS})"


def write_credits(folder: Path, shots: Shots, ids: np.ndarray, visits: Sequence[Visit]) -> None:
    """A row for each picture that is used. `ids` are the nodes'."""
    with (folder / CREDITS).open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(["picture", "node", "visit", "credit"])
        table.writerows(
            [_as_text(shots.id[row]), _as_text(ids[node]), number, _as_text(shots.credit[row])]
            for number, visit in enumerate(visits, start=1)
            for node, rows in visit.items()
            for row in rows
        )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    cell = "".join(letter if letter.isprintable() else " " for letter in cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
