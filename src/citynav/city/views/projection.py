"""Cutting level perspective views out of equirectangular panoramas."""

from typing import NamedTuple

import numpy as np
from numba import njit
from pydantic import Field

from citynav.city.views.simd import RUN_PIXELS, blend_with_next, prefetch
from citynav.city.views.sizes import (
    FIELD_OF_VIEW_DEG,
    MAX_FIELD_DEG,
    MAX_VIEW_PX,
    MIN_FIELD_DEG,
    MIN_VIEW_PX,
    VIEW_SIZE,
    Band,
)
from citynav.settings import Settings


class ViewSettings(Settings):
    size_px: int = Field(default=VIEW_SIZE, ge=MIN_VIEW_PX, le=MAX_VIEW_PX)
    """The side of the square picture that the agent sees."""
    field_of_view_deg: float = Field(default=FIELD_OF_VIEW_DEG, ge=MIN_FIELD_DEG, le=MAX_FIELD_DEG)
    """Across that picture. More than 67.5 takes a city that was made with `--view-field`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size_px, self.size_px, 3

    @property
    def offsets(self) -> np.ndarray:
        """Of its columns or rows from its middle, `[size_px]`, at a distance of one."""
        half_side = np.tan(np.radians(self.field_of_view_deg / 2))
        return half_side * (2 * (np.arange(self.size_px) + 0.5) / self.size_px - 1)


PAPER_VIEW = ViewSettings()


class Sampling(NamedTuple):
    """Where a view's pixels lie in a panorama whose middle column it faces."""

    column: np.ndarray  # [S], for each of the view's columns
    row: np.ndarray  # [S, S]

    @classmethod
    def of(cls, height: int, width: int, view: ViewSettings) -> "Sampling":
        Band(width, height).require_field(view.field_of_view_deg)
        px_per_deg, offsets = width / 360, view.offsets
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

    def __init__(
        self, panoramas: np.ndarray, heading_deg: np.ndarray, view: ViewSettings = PAPER_VIEW
    ) -> None:
        count, height, width, channels = panoramas.shape
        # The compiled loop checks no address, so all that it relies on is checked here.
        if (count, channels, panoramas.dtype) != (len(heading_deg), 3, np.uint8):
            raise ValueError("there must be one uint8 RGB panorama for each heading")
        if min(height, width) < 2:
            raise ValueError("a panorama must be at least 2 pixels a side")
        self._columns = np.ascontiguousarray(panoramas.swapaxes(1, 2)).reshape(count, width, -1)
        self._heading_deg, self._shape = heading_deg, view.shape
        self._px_per_deg = width / 360
        self._ahead, row = Sampling.of(height, width, view)
        upper = np.minimum(row, height - 2).astype(np.uint32)
        upper_byte = (3 * (upper + height * np.arange(view.size_px))).astype(np.uint32)
        lower_weight = np.rint((row - upper) * 256).astype(np.uint16)
        whole_runs = (0, -row.size % RUN_PIXELS)
        self._upper_byte = np.pad(upper_byte.ravel(), whole_runs)
        self._lower_weight = np.pad(lower_weight.ravel(), whole_runs).repeat(3)

    def views(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """RGB uint8 `[B, S, S, 3]` from `nodes` `[B]` towards `bearing_deg` `[B]`."""
        if nodes.dtype == bool or (nodes < 0).any():
            raise IndexError("nodes count from 0")
        shift = (bearing_deg - self._heading_deg[nodes]) % 360 * self._px_per_deg
        if not np.isfinite(shift).all():
            raise ValueError("bearings must be finite")
        blended = np.empty(len(self._ahead) * self._columns.shape[2] + 2, np.uint8)
        stretch = self._upper_byte, self._lower_weight, blended
        views = np.empty((len(nodes), len(self._lower_weight)), np.uint8)
        _project(self._columns, nodes.astype(np.int64), shift, self._ahead, *stretch, views)
        return np.ascontiguousarray(views[:, : 3 * len(self._ahead) ** 2]).reshape(-1, *self._shape)


@njit(cache=True, nogil=True)
def _project(
    panoramas: np.ndarray,
    nodes: np.ndarray,
    shift: np.ndarray,
    ahead: np.ndarray,
    upper_byte: np.ndarray,
    lower_weight: np.ndarray,
    blended: np.ndarray,
    views: np.ndarray,
) -> None:
    """Fills `views` `[B, 3 * P]`, where P is a view's pixels, rounded up to whole runs.

    `blended` is scratch, for a view's columns at the panorama's height and 2 bytes more.
    """
    u64 = np.uint64  # unsigned indices need no test for being negative, and so are vectorised
    width, column_bytes, flat = panoramas.shape[1], u64(panoramas.shape[2]), panoramas.ravel()
    pixels = len(upper_byte)
    for i in range(len(nodes)):
        for j in range(len(ahead)):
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
        for pixel in range(0, pixels, RUN_PIXELS):
            prefetch(flat.ctypes.data + coming + u64(4 * pixel))  # type: ignore[call-arg]
            blend_with_next(
                blended.ctypes.data,
                upper_byte.ctypes.data + u64(4 * pixel),
                lower_weight.ctypes.data + u64(6 * pixel),
                views.ctypes.data + u64(3 * (i * pixels + pixel)),
            )
