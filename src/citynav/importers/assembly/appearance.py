"""Comparing pictures by their edges, which outlast a change of light."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np

from citynav.city.cameras.patches import Patch
from citynav.importers.assembly.stops import Stops

_WIDTH, _HEIGHT = 256, 48
_COLUMNS, _ROWS, _ORIENTATIONS = 64, 6, 4
_LEAST_SHARED_COLUMNS = 6
_BATCH = 2048
_ZOOMS = (0.7, 0.85, 1.0, 1.15, 1.3, 1.5, 1.75)
_LEAST_MATCH = 0.3


class Thumbnail(NamedTuple):
    grey: np.ndarray  # int8 [48, w], of even contrast: the middle w of 256 columns
    edges: np.ndarray  # uint8 [64, 24], by column: their strength in 6 rows and 4 orientations
    shown: np.ndarray  # bool [64]


class Turn(NamedTuple):
    """From one picture to the next. It is all NaN if they do not match."""

    turn_deg: float = math.nan  # clockwise
    zoom: float = math.nan  # above 1 if a flat camera moved the way that it faces


def thumbnail(patch: Patch) -> Thumbnail:
    def shrunk(image: np.ndarray, width: int, height: int) -> np.ndarray:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)

    seen = shrunk(patch.seen.astype(np.uint8), _WIDTH, _HEIGHT)
    grey = shrunk(cv2.cvtColor(patch.rgb, cv2.COLOR_RGB2GRAY), _WIDTH, _HEIGHT).astype(np.float32)
    detail = grey - cv2.blur(grey, (9, 9))
    detail *= seen / (cv2.blur(abs(detail), (9, 9)) + 2)
    dx, dy = cv2.Sobel(grey, -1, 1, 0), cv2.Sobel(grey, -1, 0, 1)
    strength = abs(cv2.merge([dx, dy, 0.7 * (dx + dy), 0.7 * (dx - dy)]))
    strength *= (seen / (cv2.blur(np.hypot(dx, dy), (7, 7)) + 12))[..., None]
    edges = shrunk(strength, _COLUMNS, _ROWS).swapaxes(0, 1).reshape(_COLUMNS, -1)
    half = max(int(abs(np.flatnonzero(seen.any(axis=0)) - _WIDTH / 2 + 0.5).max(initial=0) + 1), 4)
    return Thumbnail(
        (30 * detail[:, _WIDTH // 2 - half :][:, : 2 * half]).clip(-127, 127).astype(np.int8),
        (100 * edges).clip(0, 255).astype(np.uint8),
        seen.max(axis=0).reshape(_COLUMNS, -1).min(axis=1) > 0,
    )


def turn_between(before: Thumbnail, after: Thumbnail) -> Turn:
    a, b = before.grey.astype(np.float32), after.grey.astype(np.float32)
    if a.shape != b.shape or np.array_equal(a, b):
        return Turn()
    return _turn_of_spheres(a, b) if a.shape[1] == _WIDTH else _turn_of_flat(a, b)


def _turn_of_spheres(a: np.ndarray, b: np.ndarray) -> Turn:
    a, b = (each - each.mean(axis=1, keepdims=True) for each in (a, b))
    match = np.fft.irfft((np.fft.rfft(a) * np.fft.rfft(b).conj()).sum(axis=0))
    match /= np.linalg.norm(a) * np.linalg.norm(b) + 1e-6
    best = int(match.argmax())
    rival = np.roll(match, -best)[_WIDTH // 16 : -_WIDTH // 16].max()
    if match[best] < max(_LEAST_MATCH / 3, 1.3 * rival):
        return Turn()
    return Turn((best * 360 / _WIDTH + 180) % 360 - 180, 1.0)


def _turn_of_flat(a: np.ndarray, b: np.ndarray) -> Turn:
    """The middle of the later picture is sought in the earlier one, at several sizes."""
    width, found = a.shape[1], []
    middle = b[_HEIGHT // 4 : -_HEIGHT // 4, width // 4 : width - width // 4]
    if middle.std(axis=1).mean() < 1:
        return Turn()
    for zoom in _ZOOMS:
        zoomed = cv2.resize(a, None, fx=zoom, fy=zoom)
        top = (len(zoomed) - len(middle)) // 2
        rows = zoomed[max(top - 2, 0) : top + len(middle) + 2]
        match = cv2.matchTemplate(rows, middle, cv2.TM_CCOEFF_NORMED).max(axis=0)
        shift_px = (match.argmax() - (len(match) - 1) / 2) / zoom
        found.append((match.max(), shift_px * 360 / _WIDTH, zoom))
    best, turn_deg, zoom = max(found)
    return Turn(turn_deg, zoom) if best > _LEAST_MATCH else Turn()


class Looks:
    """What was seen from each stop, by bearing, less what its camera sees everywhere."""

    def __init__(
        self,
        stops: Stops,
        rows: np.ndarray,
        heading_deg: np.ndarray,
        thumbnails: Mapping[int, Thumbnail],
    ) -> None:
        self._edges = np.zeros((len(stops), _COLUMNS, _ROWS * _ORIENTATIONS), np.int8)
        self._shown = np.zeros((len(stops), _COLUMNS), bool)
        for camera in np.unique(stops.shots.camera[rows]):
            own = rows[stops.shots.camera[rows] == camera].tolist()
            usual = np.mean([thumbnails[row].edges for row in own[:: len(own) // 500 + 1]], axis=0)
            for row in own:
                _, edges, shown = thumbnails[row]
                columns = (
                    np.flatnonzero(shown) + round(heading_deg[row] * _COLUMNS / 360)
                ) % _COLUMNS
                self._edges[stops.owner[row], columns] = (edges - usual)[shown].clip(-127, 127)
                self._shown[stops.owner[row], columns] = True
        self._energy = np.einsum("sck,sck->sc", self._edges, self._edges, dtype=np.float32)

    def likeness(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of pairs of stops, from -1 to 1; NaN if they show too little of the same bearings."""
        pairs, back = np.unique(a.ravel() * len(self._shown) + b.ravel(), return_inverse=True)
        found = np.full(len(pairs), np.nan)
        for start in range(0, len(pairs), _BATCH):
            i, j = np.divmod(pairs[start : start + _BATCH], len(self._shown))
            shared = self._shown[i] & self._shown[j]
            scale = np.sqrt((self._energy[i] * shared).sum(1) * (self._energy[j] * shared).sum(1))
            at = np.flatnonzero((shared.sum(axis=1) >= _LEAST_SHARED_COLUMNS) & (scale > 100))
            dot = np.einsum("pck,pck->p", self._edges[i[at]], self._edges[j[at]], dtype=np.int32)
            found[start + at] = dot / scale[at]
        return found[back].reshape(a.shape)
