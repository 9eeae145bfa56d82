"""Choosing keyframes about a spacing apart along each sequence, and decoding their pictures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import IO, NamedTuple

import cv2
import networkx as nx
import numpy as np
from scipy.spatial import KDTree

from citynav.city.cameras.patches import Patch
from citynav.city.cameras.pictures import PictureError
from citynav.city.geodesy import wrap_deg
from citynav.city.graph import SAME_PLACE_M
from citynav.city.keyframes import Packed
from citynav.city.view_sizes import DEFAULT_BAND, Band
from citynav.importers.assembly.sequences import (
    Shots,
    break_m,
    runs,
    steps_m,
    thinned,
    thinned_between_corners,
    travel_deg,
)
from citynav.importers.source import Decode, Recording, Skipped
from citynav.machine import in_parallel

_SPIKE_DEG = 30.0
_NEW_SHARE = 0.5  # of a picture's span, by which a further one must be turned
_NEIGHBOURS = 10
_AHEAD_COS = 0.7
_WIDTH, _HEIGHT = 256, 48
COLUMNS, _ROWS, EDGES_PER_COLUMN = 64, 6, 24
_NO_ROWS = np.zeros(0, int)


@dataclass(frozen=True)
class Keyframes:
    """S keyframes, sequence after sequence, of N shots."""

    shots: Shots
    row: np.ndarray  # [S], the shot that gives each its place
    sequence: np.ndarray  # [S]
    owner: np.ndarray  # [N], the keyframe that each shot is nearest along its sequence, or -1
    links: np.ndarray  # [L, 2], keyframes that are linked though they are not in a row
    spacing_m: float

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def xy_m(self) -> np.ndarray:
        return self.shots.xy_m[self.row]

    @cached_property
    def sequences(self) -> list[np.ndarray]:
        return runs(np.arange(len(self)), self.sequence)

    @cached_property
    def usual_m(self) -> float:
        """The usual distance from one keyframe to the next."""
        lengths_m = steps_m(self.xy_m)[np.diff(self.sequence) == 0]
        return float(np.median(lengths_m)) if len(lengths_m) else self.spacing_m

    @cached_property
    def believable(self) -> np.ndarray:
        """Bool `[N]`: a heading that is no placeholder and no spike, or was taken standing."""
        return _is_believable(self.shots)

    def only(self, kept: np.ndarray, bridge: bool = False) -> "Keyframes":
        """Those of the mask `[S]`. With `bridge`, a sequence goes on across a short gap."""
        keyframes, number = np.flatnonzero(kept), np.r_[np.where(kept, kept.cumsum() - 1, -1), -1]
        far = steps_m(self.xy_m[keyframes]) > (break_m(self.usual_m) if bridge else -1)
        ends = (np.diff(self.sequence[keyframes]) != 0) | ((np.diff(keyframes) > 1) & far)
        sequence, links = np.r_[0, ends.cumsum()][: len(keyframes)], number[self.links]
        links = links[(links >= 0).all(axis=1)]
        return replace(
            self, row=self.row[keyframes], sequence=sequence, owner=number[self.owner], links=links
        )

    def nearest_first(self, rows: np.ndarray) -> np.ndarray:
        """Those shots, by keyframe, and then by their distance from it."""
        own = self.row[self.owner[rows]]
        distance_m = np.hypot(*(self.shots.xy_m[rows] - self.shots.xy_m[own]).T)
        return rows[np.lexsort((abs(rows - own), distance_m, self.owner[rows]))]

    def main_rows(self, usable: np.ndarray) -> np.ndarray:
        """Each camera's nearest shot of the mask `[N]` at each keyframe, in their order."""
        rows = self.nearest_first(np.flatnonzero(usable & (self.owner >= 0)))
        return rows[np.sort(np.unique(self.slot(rows), return_index=True)[1])]

    def slot(self, rows: np.ndarray) -> np.ndarray:
        """A number that the shots of one camera at one keyframe share."""
        return self.shots.camera[rows] * (len(self) + 1) + self.owner[rows]

    def turned_rows(self, main: np.ndarray) -> np.ndarray:
        """Further flat shots at the keyframes, which face where the `main` ones do not."""
        shots = self.shots
        pairs = zip(self.slot(main).tolist(), shots.heading_deg[main], strict=True)
        faced = {slot: [deg] for slot, deg in pairs}
        rows = np.flatnonzero((self.owner >= 0) & (shots.span_deg < 360) & self.believable)
        rows = rows[np.isin(self.slot(rows), list(faced))]
        first_deg = np.array([faced[slot][0] for slot in self.slot(rows).tolist()])
        turn_deg = abs(wrap_deg(shots.heading_deg[rows] - first_deg))
        rows, found = self.nearest_first(rows[turn_deg > _NEW_SHARE * shots.span_deg[rows]]), []
        for row, slot in zip(rows.tolist(), self.slot(rows).tolist(), strict=True):
            deg, least_deg = shots.heading_deg[row], _NEW_SHARE * shots.span_deg[row]
            if all(abs((deg - other + 180) % 360 - 180) > least_deg for other in faced[slot]):
                faced[slot].append(deg)
                found.append(row)
        return np.array(found, int)

    def travel_deg(self, rows: np.ndarray) -> np.ndarray:
        """The direction of travel at those shots; NaN where their order is unknown."""
        wanted, found_deg = np.zeros(len(self.shots), bool), np.full(len(self.shots), np.nan)
        wanted[rows] = True
        for sequence in self.shots.sequences():
            at = np.flatnonzero(wanted[sequence])
            found_deg[sequence[at]] = travel_deg(self.shots.xy_m[sequence], at)
        return found_deg[rows]

    def ahead_deg(self, rows: np.ndarray, middle_deg: np.ndarray) -> np.ndarray:
        """Where a robot would look in those shots: along a sphere's travel, or at the middle."""
        travel_deg = self.travel_deg(rows)
        is_sphere = (self.shots.span_deg[rows] == 360) & np.isfinite(travel_deg)
        return np.where(is_sphere, travel_deg, middle_deg)


def keyframes_of(shots: Shots, spacing_m: float) -> Keyframes:
    owner, chains, links = np.empty(len(shots), int), [], []
    for sequence in shots.sequences():
        along_m = np.r_[0, steps_m(shots.xy_m[sequence]).cumsum()]
        is_taught = (shots.error_m[sequence] == 0).mean() > 0.9 and along_m[-1] > spacing_m > 0
        kept = (thinned_between_corners if is_taught else thinned)(shots.xy_m[sequence], spacing_m)
        if shots.span_deg[sequence[0]] < 360:
            # Flat pictures from one spot are one keyframe, at the first of them.
            kept = np.unique(along_m.searchsorted(along_m[kept]))
        halfway_m = (along_m[kept][1:] + along_m[kept][:-1]) / 2
        owner[sequence] = sequence[kept[halfway_m.searchsorted(along_m)]]
        owner[sequence[kept]] = sequence[kept]
        chains.append(sequence[kept])
    untimed = np.flatnonzero(np.isnan(shots.time_s))
    for rows in runs(untimed, shots.recording[untimed]):
        found = chained(shots.xy_m[rows], spacing_m)
        owner[rows] = rows[found.owner]
        chains += [rows[chain] for chain in found.chains]
        links += [rows[list(link)] for link in found.links]
    chains.sort(key=lambda chain: shots.recording[chain[0]])
    row, keyframe = np.concatenate(chains), np.empty(len(shots), int)
    keyframe[row] = np.arange(len(row))
    sequence = np.repeat(np.arange(len(chains)), [len(chain) for chain in chains])
    linked = keyframe[np.array(links, int).reshape(-1, 2)]
    return Keyframes(shots, row, sequence, keyframe[owner], linked, spacing_m)


def _is_believable(shots: Shots) -> np.ndarray:
    order = np.lexsort((shots.time_s, shots.camera))
    heading_deg = shots.heading_deg[order]
    turn_deg = np.pad(wrap_deg(np.diff(heading_deg)), 1)
    into_deg, out_deg = turn_deg[:-1], turn_deg[1:]
    spike = (into_deg * out_deg < 0) & (np.minimum(abs(into_deg), abs(out_deg)) > _SPIKE_DEG)
    moved_m = np.pad(steps_m(shots.xy_m[order]), 1, constant_values=np.inf)
    standing = np.minimum(moved_m[:-1], moved_m[1:]) < SAME_PLACE_M / 10
    believable = np.empty(len(shots), bool)
    believable[order] = standing | np.isnan(shots.time_s[order]) | ~(spike | (heading_deg == 0))
    return believable & ~np.isnan(shots.heading_deg)


class Chains(NamedTuple):
    """All by rows of the positions given."""

    chains: list[list[int]]  # the shots that are kept, along each street
    links: list[tuple[int, int]]  # between chains
    owner: np.ndarray  # [N], the kept shot that stands for each


def chained(xy_m: np.ndarray, spacing_m: float) -> Chains:
    """The shortest links that join the shots, and those that carry a street on from its end."""
    tree, covered, kept = KDTree(xy_m), np.zeros(len(xy_m), bool), []
    for row in np.lexsort(xy_m.T).tolist():
        if not covered[row]:
            kept.append(row)
            covered[tree.query_ball_point(xy_m[row], max(0.75 * spacing_m, SAME_PLACE_M))] = True
    rows, tree = np.array(kept), KDTree(xy_m[kept])
    distance_m, near = (each[:, 1:] for each in tree.query(xy_m[kept], _NEIGHBOURS + 1))
    limit_m = break_m(float(np.median(distance_m[:, 0])))
    nearby = nx.empty_graph(kept)
    a, b = np.nonzero(distance_m <= limit_m)
    nearby.add_weighted_edges_from(
        zip(rows[a].tolist(), rows[near[a, b]].tolist(), distance_m[a, b].tolist(), strict=True)
    )
    forest, links = nx.minimum_spanning_tree(nearby), []
    for end in [row for row in kept if forest.degree(row) == 1]:
        [before] = forest[end]
        onward_m = xy_m[end] - xy_m[before]
        ahead = [
            (link["weight"], other)
            for other, link in nearby[end].items()
            if (xy_m[other] - xy_m[end]) @ onward_m
            > _AHEAD_COS * link["weight"] * np.hypot(*onward_m)
        ]
        links += [(end, min(ahead)[1])] if ahead else []
    for row in kept:
        for other in list(forest[row])[2:]:
            forest.remove_edge(row, other)
            links.append((row, other))
    chains = [
        list(nx.dfs_preorder_nodes(forest, min(row for row in piece if forest.degree(row) < 2)))
        for piece in nx.connected_components(forest)
    ]
    return Chains(chains, links, rows[tree.query(xy_m)[1]])


class Thumbnail(NamedTuple):
    edges: np.ndarray  # uint8 [64, 24], by column: their strength in 6 rows and 4 orientations
    shown: np.ndarray  # bool [64]


def thumbnail(patch: Patch) -> Thumbnail:
    def shrunk(image: np.ndarray, width: int, height: int) -> np.ndarray:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)

    seen = shrunk(patch.seen.astype(np.uint8), _WIDTH, _HEIGHT)
    grey = shrunk(cv2.cvtColor(patch.rgb, cv2.COLOR_RGB2GRAY), _WIDTH, _HEIGHT).astype(np.float32)
    dx, dy = cv2.Sobel(grey, -1, 1, 0), cv2.Sobel(grey, -1, 0, 1)
    strength = abs(cv2.merge([dx, dy, 0.7 * (dx + dy), 0.7 * (dx - dy)]))
    strength *= (seen / (cv2.blur(np.hypot(dx, dy), (7, 7)) + 12))[..., None]
    edges = shrunk(strength, COLUMNS, _ROWS).swapaxes(0, 1).reshape(COLUMNS, -1)
    return Thumbnail(
        (100 * edges).clip(0, 255).astype(np.uint8),
        seen.max(axis=0).reshape(COLUMNS, -1).min(axis=1) > 0,
    )


class Patches:
    """The patches and the whole pictures of shots, by their rows. Thumbnails stay in memory."""

    def __init__(
        self, file: IO[bytes], recordings: Sequence[Recording], shots: Shots, band: Band
    ) -> None:
        self._file, self._recordings, self._shots, self.band = file, recordings, shots, band
        self._offsets: dict[int, int] = {}
        self._packed: dict[int, tuple[int, int, Packed]] = {}  # where each JPEG is, and the rest
        self.thumbnails: dict[int, Thumbnail] = {}
        self.faults: dict[int, str] = {}

    def decode(self, rows: np.ndarray, keyframes_only: bool = False) -> None:
        """One pass over each recording that has any of them."""
        done = self._packed if keyframes_only else self._offsets
        rows = np.array(sorted(set(rows.tolist()) - {*done, *self.faults}), int)
        for row, result in in_parallel(self._jobs(rows), len(rows), "converting"):
            if isinstance(result, str):
                self.faults[row] = result
                continue
            patch, small, packed = result
            if not keyframes_only:
                self._offsets[row], self.thumbnails[row] = self._file.seek(0, 2), small
                self._file.write(patch.rgb.tobytes() + np.packbits(patch.seen).tobytes())
            start = self._file.seek(0, 2)
            self._packed[row] = start, self._file.write(packed.jpeg), packed._replace(jpeg=b"")
        for row in set(rows.tolist()) - {*done, *self.faults}:
            self.faults[row] = "damaged pictures"

    def __getitem__(self, row: int) -> Patch:
        self._file.seek(self._offsets[row])
        rgb = np.frombuffer(self._file.read(math.prod(self.band.shape)), np.uint8)
        return Patch(rgb.reshape(self.band.shape), self.seen(row))

    def seen(self, row: int) -> np.ndarray:
        pixels = math.prod(self.band)
        self._file.seek(self._offsets[row] + 3 * pixels)
        bits = np.frombuffer(self._file.read(math.ceil(pixels / 8)), np.uint8)
        return np.unpackbits(bits, count=pixels).reshape(self.band.shape[:2]).view(bool)

    def keyframe(self, row: int) -> Packed:
        start, size, packed = self._packed[row]
        self._file.seek(start)
        return packed._replace(jpeg=self._file.read(size))

    def _jobs(self, rows: np.ndarray) -> Iterator[partial]:
        for index in np.unique(self._shots.recording[rows]):
            own = rows[self._shots.recording[rows] == index]
            named = dict(zip(self._shots.name[own].tolist(), own.tolist(), strict=True))
            for name, decode in self._recordings[index].decoders(list(named)):
                yield partial(_decoded, named[name], decode, self.band)


def decode_keyframes(
    keyframes: Keyframes, patches: Patches, skipped: Skipped, also: np.ndarray = _NO_ROWS
) -> tuple[Keyframes, np.ndarray, np.ndarray]:
    """The keyframes that have a picture, and the rows of their main pictures and their turned ones.

    A damaged picture gives way to the next nearest, and if that is damaged too, all are tried.
    The rows `also` are decoded in the same pass.
    """
    usable = np.ones(len(keyframes.shots), bool)
    main = keyframes.main_rows(usable)
    turned = keyframes.turned_rows(main)
    patches.decode(np.r_[main, turned, also])
    for tries_all in (False, True):
        if not (damaged := [row for row in main.tolist() if row in patches.faults]):
            break
        if tries_all:
            rows = np.flatnonzero(keyframes.owner >= 0)
            patches.decode(rows[np.isin(keyframes.slot(rows), keyframes.slot(np.array(damaged)))])
        usable[list(patches.faults)] = False
        patches.decode(main := keyframes.main_rows(usable))
    for row, fault in sorted(patches.faults.items()):
        skipped[fault].append(keyframes.shots.id[row])
    shown, first = np.unique(keyframes.owner[main], return_index=True)
    own = keyframes.row.copy()
    own[shown] = main[first]
    has_picture = np.isin(np.arange(len(keyframes)), shown)
    keyframes = replace(keyframes, row=own).only(has_picture, bridge=True)
    return keyframes, main, turned[~np.isin(turned, [*patches.faults, *main])]


def _decoded(
    row: int, decode: Decode, band: Band
) -> tuple[int, tuple[Patch, Thumbnail, Packed] | str]:
    try:
        patch = decode(band)
    except PictureError as error:
        return row, str(error)
    # Judged within one height, so that a city keeps the same nodes whatever view it is made for.
    margin = round((band.height_deg - DEFAULT_BAND.height_deg) * band.width_px / 720)
    rgb, seen = (each[margin : band.height_px - margin] for each in (patch.rgb, patch.seen))
    if not rgb.any():
        return row, "nothing to see near the horizon"
    assert patch.source
    return row, (patch._replace(source=None), thumbnail(Patch(rgb, seen)), Packed.of(patch.source))
