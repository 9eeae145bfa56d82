"""Cutting level perspective views out of equirectangular panoramas."""

from typing import NamedTuple

import numpy as np
from numba import njit

from citynav.city.vectors import RUN_PIXELS, blend_with_next, prefetch

VIEW_SIZE = 84
FIELD_OF_VIEW_DEG = 60.0
VIEW_SHAPE = (VIEW_SIZE, VIEW_SIZE, 3)
_PIXELS = VIEW_SIZE * VIEW_SIZE
HALF_SIDE = np.tan(np.radians(FIELD_OF_VIEW_DEG / 2))  # of a view at a distance of one
VIEW_OFFSETS = HALF_SIDE * (2 * (np.arange(VIEW_SIZE) + 0.5) / VIEW_SIZE - 1)  # of its pixels


class Sampling(NamedTuple):
    """Where a view's pixels lie in a panorama whose middle column it faces."""

    column: np.ndarray  # [84], for each of the view's columns
    row: np.ndarray  # [84, 84]

    @classmethod
    def of(cls, height: int, width: int) -> "Sampling":
        px_per_deg, offsets = width / 360, VIEW_OFFSETS
        down_deg = np.degrees(np.arctan(offsets[:, None] / np.hypot(1, offsets)))
        return cls(
            np.degrees(np.arctan(offsets)) * px_per_deg + (width - 1) / 2,
            np.clip(down_deg * px_per_deg + (height - 1) / 2, 0, height - 1),
        )


class Projector:
    """Views of panoramas `[N, H, W, 3]` whose middle columns face `heading_deg` `[N]`.

    A view's column lies at one bearing, so the bilinear lookup splits in two: a blend of two
    panorama columns, which turning only shifts, then a vertical stretch that never changes.
    Panoramas that lie in memory column by column, as a city's do, are read without a copy.
    """

    def __init__(self, panoramas: np.ndarray, heading_deg: np.ndarray) -> None:
        count, height, width, _ = panoramas.shape
        self._columns = np.ascontiguousarray(panoramas.swapaxes(1, 2)).reshape(count, width, -1)
        self._heading_deg = heading_deg
        self._px_per_deg = width / 360
        self._ahead, row = Sampling.of(height, width)
        upper = np.minimum(row, height - 2).astype(np.uint32)
        self._upper_byte = (3 * (upper + height * np.arange(VIEW_SIZE))).astype(np.uint32).ravel()
        self._lower_weight = np.rint((row - upper) * 256).astype(np.uint16).repeat(3)

    def views(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """RGB uint8 `[B, 84, 84, 3]` from `nodes` `[B]` towards `bearing_deg` `[B]`."""
        if (nodes < 0).any():
            raise IndexError("nodes count from 0")
        shift = (bearing_deg - self._heading_deg[nodes]) % 360 * self._px_per_deg
        if not np.isfinite(shift).all():
            raise ValueError("bearings must be finite")
        blended = np.empty(VIEW_SIZE * self._columns.shape[2] + 2, np.uint8)
        stretch = self._upper_byte, self._lower_weight, blended
        views = _project(self._columns, nodes.astype(np.int64), shift, self._ahead, *stretch)
        return views.reshape(-1, *VIEW_SHAPE)


@njit(cache=True, nogil=True)
def _project(
    panoramas: np.ndarray,
    nodes: np.ndarray,
    shift: np.ndarray,
    ahead: np.ndarray,
    upper_byte: np.ndarray,
    lower_weight: np.ndarray,
    blended: np.ndarray,
) -> np.ndarray:
    """`blended` is scratch, for a view's columns at the panorama's height and 2 bytes more."""
    u64 = np.uint64  # unsigned indices need no test for being negative, and so are vectorised
    width, column_bytes, flat = panoramas.shape[1], u64(panoramas.shape[2]), panoramas.ravel()
    views = np.empty((len(nodes), 3 * _PIXELS), np.uint8)
    for i in range(len(nodes)):
        for j in range(VIEW_SIZE):
            column = int(shift[i] + ahead[j])
            share = np.uint16((shift[i] + ahead[j] - column) * 256 + 0.5)
            column -= width * (column >= width)
            left = u64(nodes[i] * width + column) * column_bytes
            right = u64(nodes[i] * width + (column + 1) * (column + 1 < width)) * column_bytes
            out = u64(j) * column_bytes
            for k in range(column_bytes):
                mixed = flat[left + k] * np.uint16(256 - share) + flat[right + k] * share
                blended[out + k] = np.uint16(mixed + 128) >> 8
        after = min(i + 1, len(nodes) - 1)
        coming = u64(nodes[after] * width + int(shift[after] + ahead[0]) % width) * column_bytes
        for pixel in range(0, _PIXELS, RUN_PIXELS):
            prefetch(flat.ctypes.data + coming + u64(4 * pixel))  # type: ignore[call-arg]
            blend_with_next(
                blended.ctypes.data,
                upper_byte.ctypes.data + u64(4 * pixel),
                lower_weight.ctypes.data + u64(6 * pixel),
                views.ctypes.data + u64(3 * (i * _PIXELS + pixel)),
            )
    return views
