"""Cutting level perspective views out of equirectangular panoramas."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

VIEW_SIZE = 84
FIELD_OF_VIEW_DEG = 60.0
VIEW_SHAPE = (VIEW_SIZE, VIEW_SIZE, 3)
_PIXELS = VIEW_SIZE * VIEW_SIZE
_BAND = _PIXELS // 7  # pixels whose scratch fits the fastest cache
_RED_BLUE, _GREEN = np.uint32(0xFF00FF), np.uint32(0xFF00)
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
        self._lower_weight = np.rint((row - upper) * 256).astype(np.uint16).ravel()

    def views(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """RGB uint8 `[B, 84, 84, 3]` from `nodes` `[B]` towards `bearing_deg` `[B]`."""
        if (nodes < 0).any():
            raise IndexError("nodes count from 0")
        shift = (bearing_deg - self._heading_deg[nodes]) % 360 * self._px_per_deg
        if not np.isfinite(shift).all():
            raise ValueError("bearings must be finite")
        blended = np.zeros(VIEW_SIZE * self._columns.shape[2] + 8, np.uint8)
        views = _project(
            self._columns,
            nodes.astype(np.int64),
            shift,
            self._ahead,
            self._upper_byte,
            self._lower_weight,
            blended,
            np.ndarray(len(blended) - 7, np.uint64, blended.data, strides=(1,)),
        )
        return views.reshape(-1, *VIEW_SHAPE)


@intrinsic
def _prefetch(_typing: Any, address: types.Type) -> Any:
    """Ask for memory that will be read soon. It cannot fault, whatever the address."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        pointer, i32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), i32(0), i32(2), i32(1)])

    return types.void(address), emit


@njit(cache=True, nogil=True)
def _project(
    panoramas: np.ndarray,
    nodes: np.ndarray,
    shift: np.ndarray,
    ahead: np.ndarray,
    upper_byte: np.ndarray,
    lower_weight: np.ndarray,
    blended: np.ndarray,
    eight_bytes: np.ndarray,
) -> np.ndarray:
    """`eight_bytes[k]` reads `blended` from byte k on: a pixel and the one below, in one load.

    Only the middle loop jumps about, and meanwhile the next view's columns are fetched. The
    others run straight, and so are vectorised.
    """
    u32, u64 = np.uint32, np.uint64
    width, column_bytes, flat = panoramas.shape[1], u64(panoramas.shape[2]), panoramas.ravel()
    views, pairs = np.empty((len(nodes), 3 * _PIXELS), np.uint8), np.empty(_BAND, np.uint64)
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
        for start in range(0, _PIXELS, _BAND):
            for p in range(0, _BAND, 8):
                _prefetch(flat.ctypes.data + coming + u64(4 * (start + p)))  # type: ignore[call-arg]
                for q in range(p, p + 8):
                    pairs[u64(q)] = eight_bytes[upper_byte[u64(start + q)]]
            band, weights = views[i, 3 * start :], lower_weight[start:]
            for p in range(_BAND):
                above, below, share = u32(pairs[p]), u32(pairs[p] >> u64(24)), weights[p]
                rest = u32(256 - share)
                red_blue = u32((above & _RED_BLUE) * rest + (below & _RED_BLUE) * share + 0x800080)
                green = u32((above & _GREEN) * rest + (below & _GREEN) * share + 0x8000)
                band[3 * p], band[3 * p + 1] = red_blue >> 8, green >> 16
                band[3 * p + 2] = red_blue >> 24
    return views
