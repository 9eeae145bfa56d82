"""Cutting level perspective views out of equirectangular panoramas."""

import numpy as np
from numba import njit

VIEW_SIZE = 84
FIELD_OF_VIEW_DEG = 60.0
VIEW_SHAPE = (VIEW_SIZE, VIEW_SIZE, 3)
HALF_SIDE = np.tan(np.radians(FIELD_OF_VIEW_DEG / 2))  # of a view at a distance of one
VIEW_OFFSETS = HALF_SIDE * (2 * (np.arange(VIEW_SIZE) + 0.5) / VIEW_SIZE - 1)  # of its pixels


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
        offsets = VIEW_OFFSETS
        self._ahead = np.degrees(np.arctan(offsets)) * self._px_per_deg + (width - 1) / 2
        down_deg = np.degrees(np.arctan(offsets / np.hypot(1, offsets[:, None])))
        rows = np.clip(down_deg * self._px_per_deg + (height - 1) / 2, 0, height - 1)
        self._upper = np.minimum(rows, height - 2).astype(np.uint16)
        self._lower_weight = np.rint((rows - self._upper) * 256).astype(np.uint16)

    def views(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """RGB uint8 `[B, 84, 84, 3]` from `nodes` `[B]` towards `bearing_deg` `[B]`."""
        shift = (bearing_deg - self._heading_deg[nodes]) % 360 * self._px_per_deg
        if not np.isfinite(shift).all():
            raise ValueError("bearings must be finite")
        # With 16 bits for each channel, one 64-bit multiplication weights a whole pixel.
        channels = np.zeros(self._columns.shape[2] + 1, np.uint16)
        pixels = np.ndarray(len(channels) // 3, np.uint64, channels.data, strides=(6,))
        views = _project(
            self._columns,
            nodes.astype(np.int64),
            shift[:, None] + self._ahead,
            self._upper,
            self._lower_weight,
            channels,
            pixels,
        )
        return views.reshape(-1, *VIEW_SHAPE)


@njit(cache=True, nogil=True)
def _project(
    panoramas: np.ndarray,
    nodes: np.ndarray,
    columns: np.ndarray,
    upper: np.ndarray,
    lower_weight: np.ndarray,
    channels: np.ndarray,
    pixels: np.ndarray,
) -> np.ndarray:
    """`channels` and `pixels` are two readings of the same scratch column."""
    width, u64 = panoramas.shape[1], np.uint64
    views = np.empty((len(nodes), VIEW_SIZE * VIEW_SIZE * 3), np.uint8)
    for i in range(len(nodes)):
        for j in range(VIEW_SIZE):
            column = int(columns[i, j])
            left = panoramas[nodes[i], column % width]
            right = panoramas[nodes[i], (column + 1) % width]
            share = np.uint16(round((columns[i, j] - column) * 256))
            for k in range(len(left)):
                channels[k] = (
                    np.uint16(left[k] * np.uint16(256 - share) + right[k] * share + 128) >> 8
                )
            for r in range(VIEW_SIZE):
                row, weight = u64(upper[j, r]), u64(lower_weight[j, r])
                pixel = pixels[row] * (u64(256) - weight) + pixels[row + u64(1)] * weight
                pixel += u64(0x0080_0080_0080)
                for channel in range(3):
                    views[i, u64((r * VIEW_SIZE + j) * 3 + channel)] = pixel >> u64(
                        8 + 16 * channel
                    )
    return views
