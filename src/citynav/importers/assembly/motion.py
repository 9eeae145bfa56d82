"""Comparing pictures by their edges, which outlast a change of light."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from citynav.importers.assembly.keyframes import Thumbnail

_WIDTH, _HEIGHT = 256, 48
_ZOOMS = (0.7, 0.85, 1.0, 1.15, 1.3, 1.5, 1.75)
_LEAST_MATCH = 0.3


class Turn(NamedTuple):
    """From one picture to the next. It is all NaN if they do not match."""

    turn_deg: float = math.nan  # clockwise
    zoom: float = math.nan  # above 1 if a flat camera moved the way that it faces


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
