"""Cutting level perspective views out of equirectangular panoramas."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from pydantic import Field
from scipy.ndimage import uniform_filter1d

from citynav.city.view_sizes import (
    FIELD_OF_VIEW_DEG,
    MAX_FIELD_DEG,
    MAX_VIEW_PX,
    MIN_FIELD_DEG,
    MIN_VIEW_PX,
    VIEW_SIZE,
    Band,
)
from citynav.settings import Settings

_RUN_PIXELS = 16
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))

_MOSTLY = 0.65  # a view counts as seen if this share of its width was
_OF_THE_BEST = 0.8  # or this share of the most that a narrow camera sees


class ViewSettings(Settings):
    size_px: int = Field(default=VIEW_SIZE, ge=MIN_VIEW_PX, le=MAX_VIEW_PX)
    """The side of the agent's square view, in pixels."""
    field_of_view_deg: float = Field(default=FIELD_OF_VIEW_DEG, ge=MIN_FIELD_DEG, le=MAX_FIELD_DEG)
    """The view's angle. Above 67.5, the city must be made with `--view-field`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size_px, self.size_px, 3

    @property
    def offsets(self) -> np.ndarray:
        """The tangent `[size_px]` of each column's or row's angle from the view's middle."""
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


def tone_curves(count: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Draw uint8 lookup tables `[count, 3, 256]` that change exposure, gamma and colour.

    At strength 1 they do so by up to 30%, 20% and 8%.
    """

    def factor(most: float, channels: int = 1) -> np.ndarray:
        return (1 + most) ** (strength * rng.uniform(-1, 1, (count, channels, 1)))

    curves = np.linspace(0, 1, 256) ** factor(0.2) * factor(0.3) * factor(0.08, 3)
    return np.rint(255 * curves.clip(max=1)).astype(np.uint8)


def views_seen(seen: np.ndarray, field_of_view_deg: float) -> np.ndarray:
    """Bool `[N, bins]`: whether the view towards each bearing of `City.seen` was mostly seen."""
    width = int(field_of_view_deg / 360 * seen.shape[1]) | 1
    share = uniform_filter1d((seen > 0).astype(np.float32), width, axis=1, mode="wrap")
    best = share.max(axis=1)
    usual = float(np.median(best[best > 0])) if best.any() else 1.0
    return share >= min(_MOSTLY, _OF_THE_BEST * usual)


def nearest_bin(bearing_deg: np.ndarray, bins: int) -> np.ndarray:
    """Round bearings to the nearest of `bins`, evenly spaced clockwise from north."""
    return np.rint(bearing_deg * (bins / 360)).astype(np.int64) % bins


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
        whole_runs = (0, -row.size % _RUN_PIXELS)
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
        for pixel in range(0, pixels, _RUN_PIXELS):
            _prefetch(flat.ctypes.data + coming + u64(4 * pixel))  # type: ignore[call-arg]
            _blend_with_next(
                blended.ctypes.data,
                upper_byte.ctypes.data + u64(4 * pixel),
                lower_weight.ctypes.data + u64(6 * pixel),
                views.ctypes.data + u64(3 * (i * pixels + pixel)),
            )


@intrinsic
def _prefetch(_typing: Any, address: types.Type) -> Any:
    """Ask for memory that will be read soon. It cannot fault, whatever the address."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        pointer = _I8.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), _I32(0), _I32(2), _I32(1)])

    return types.void(address), emit


@intrinsic
def _blend_with_next(
    _typing: Any, source: types.Type, offsets: types.Type, weights: types.Type, out: types.Type
) -> Any:
    """Blend `_RUN_PIXELS` scattered RGB pixels, each with the one after it in memory.

    All four are addresses: of bytes, of a uint32 offset into them for each pixel, of the next
    pixel's uint16 weight in 256 for each byte, and of the result. It reads 8 bytes at each.
    """

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        source, offsets, weights, out = arguments
        lanes = 3 * _RUN_PIXELS
        wide, narrow = ir.VectorType(_I16, lanes), ir.VectorType(_I8, lanes)

        def load(kind: ir.Type, address: ir.Value) -> ir.Value:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)

        pairs = ir.VectorType(_I64, _RUN_PIXELS)(None)
        for pixel in range(_RUN_PIXELS):
            offset = builder.zext(load(_I32, builder.add(offsets, _I64(4 * pixel))), _I64)
            pair = load(_I64, builder.add(source, offset))
            pairs = builder.insert_element(pairs, pair, _I32(pixel))
        pairs = builder.bitcast(pairs, ir.VectorType(_I8, 8 * _RUN_PIXELS))

        def channels(first: int) -> ir.Value:
            order = ir.VectorType(_I32, lanes)([k // 3 * 8 + k % 3 + first for k in range(lanes)])
            return builder.zext(builder.shuffle_vector(pairs, pairs, order), wide)

        share = load(wide, weights)
        rest = builder.sub(wide([256] * lanes), share)
        mixed = builder.add(builder.mul(channels(0), rest), builder.mul(channels(3), share))
        rounded = builder.lshr(builder.add(mixed, wide([128] * lanes)), wide([8] * lanes))
        builder.store(builder.trunc(rounded, narrow), builder.inttoptr(out, narrow.as_pointer()), 1)

    return types.void(source, offsets, weights, out), emit
