"""Decoding each picture once, into a temporary file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np

from citynav.city.cameras.patches import Patch
from citynav.city.cameras.pictures import PictureError
from citynav.city.keyframes import Packed
from citynav.city.parallel import in_parallel
from citynav.city.views.sizes import DEFAULT_BAND, Band
from citynav.importers.assembly.appearance import Thumbnail, thumbnail
from citynav.importers.assembly.shots import Shots
from citynav.importers.assembly.stops import Stops
from citynav.importers.source import Decode, Recording, Skipped

_NO_ROWS = np.zeros(0, int)


class Patches:
    """The patches and the keyframes of shots, by their rows. Only thumbnails stay in memory."""

    def __init__(
        self, file: IO[bytes], recordings: Sequence[Recording], shots: Shots, band: Band
    ) -> None:
        self._file, self._recordings, self._shots, self.band = file, recordings, shots, band
        self._offsets: dict[int, int] = {}
        self._keyframes: dict[int, tuple[int, int, Packed]] = {}  # where each JPEG is, and the rest
        self.thumbnails: dict[int, Thumbnail] = {}
        self.faults: dict[int, str] = {}

    def decode(self, rows: np.ndarray, keyframes_only: bool = False) -> None:
        """One pass over each recording that has any of them."""
        done = self._keyframes if keyframes_only else self._offsets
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
            self._keyframes[row] = start, self._file.write(packed.jpeg), packed._replace(jpeg=b"")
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
        start, size, packed = self._keyframes[row]
        self._file.seek(start)
        return packed._replace(jpeg=self._file.read(size))

    def _jobs(self, rows: np.ndarray) -> Iterator[partial]:
        for index in np.unique(self._shots.recording[rows]):
            own = rows[self._shots.recording[rows] == index]
            named = dict(zip(self._shots.name[own].tolist(), own.tolist(), strict=True))
            for name, decode in self._recordings[index].decoders(list(named)):
                yield partial(_decoded, named[name], decode, self.band)


def decode_stops(
    stops: Stops, patches: Patches, skipped: Skipped, also: np.ndarray = _NO_ROWS
) -> tuple[Stops, np.ndarray, np.ndarray]:
    """The stops that have a picture, and the rows of their main pictures and their turned ones.

    A damaged picture gives way to the next nearest, and if that is damaged too, all are tried.
    The rows `also` are decoded in the same pass.
    """
    usable = np.ones(len(stops.shots), bool)
    main = stops.main_rows(usable)
    turned = stops.turned_rows(main)
    patches.decode(np.r_[main, turned, also])
    for tries_all in (False, True):
        if not (damaged := [row for row in main.tolist() if row in patches.faults]):
            break
        if tries_all:
            rows = np.flatnonzero(stops.owner >= 0)
            patches.decode(rows[np.isin(stops.slot(rows), stops.slot(np.array(damaged)))])
        usable[list(patches.faults)] = False
        patches.decode(main := stops.main_rows(usable))
    for row, fault in sorted(patches.faults.items()):
        skipped[fault].append(stops.shots.id[row])
    shown, first = np.unique(stops.owner[main], return_index=True)
    own = stops.row.copy()
    own[shown] = main[first]
    stops = replace(stops, row=own).only(np.isin(np.arange(len(stops)), shown), bridge=True)
    return stops, main, turned[~np.isin(turned, [*patches.faults, *main])]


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
