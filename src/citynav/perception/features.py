"""A city's descriptors, computed once, and what training needs to make errors in them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from array_api_compat import array_namespace

from citynav.files import reading_stored

DESCRIPTOR_SIZE = 128
BEARINGS = 32

Array = Any  # NumPy's or PyTorch's


@dataclass(frozen=True, eq=False)
class CityFeatures:
    """Of N nodes in L layers: the city's own pictures, each visit's, then each lane's.

    A lane is a place beside the node, for agents that roam.
    """

    table: np.ndarray  # int8 [L, N, 32, 128], by bearing from north; see `quantise`
    covered: np.ndarray  # bool [L, N]
    lanes_m: np.ndarray  # [lanes, N, 2]; the first lane is the node itself, and is layer 0
    kept: np.ndarray  # [M], the cosine between each of M changed views and its original
    errors: np.ndarray  # [M, 128], the rest of that changed view's descriptor
    lookalikes: np.ndarray  # [N, 32, 8], rows of a flattened layer that belong to other nodes
    centroids: np.ndarray  # these three are those of `place_index.cluster`
    start: np.ndarray
    rows: np.ndarray
    # These two are None where every picture is a whole panorama.
    seen: np.ndarray | None = None  # bool [L, N, 32]; the table is zero at the other poses
    blank: np.ndarray | None = None  # [128], the descriptor of a black view

    @classmethod
    def read(cls, path: Path) -> "CityFeatures":
        with reading_stored(path):
            return cls(**safetensors.numpy.load_file(path))

    def to_bytes(self) -> bytes:
        arrays = {k: np.ascontiguousarray(v) for k, v in vars(self).items() if v is not None}
        return safetensors.numpy.save(arrays)

    @property
    def visits(self) -> int:
        """How many layers are sets of pictures, the city's own included."""
        return len(self.table) - len(self.lanes_m) + 1

    @property
    def indexed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What a `PlaceIndex` of them is made of."""
        return self.centroids, self.start, self.table.reshape(-1, DESCRIPTOR_SIZE)[self.rows]

    def at(self, layer: Array, node: Array, bearing_deg: Array) -> Array:
        """Unit descriptors `[B, 128]`, blended from those of the two nearest bearings."""
        bearing = bearing_deg * (BEARINGS / 360)
        left, share = floor_index(bearing), _float32(bearing % 1)[:, None]
        before, after = (self.table[layer, node, (left + turn) % BEARINGS] for turn in (0, 1))
        return unit(before * (1 - share) + after * share)


def quantise(descriptors: np.ndarray) -> np.ndarray:
    """Int8 vectors that point the same ways. Their lengths mean nothing."""
    peaks = abs(descriptors).max(axis=-1, keepdims=True).clip(min=1e-9)
    return np.rint(descriptors * (127 / peaks)).astype(np.int8)


def unit(vectors: Array) -> Array:
    vectors = _float32(vectors)
    return vectors / ((vectors * vectors).sum(-1)[..., None] ** 0.5).clip(min=1e-9)


def floor_index(values: Array) -> Array:
    xp = array_namespace(values)
    return xp.astype(xp.floor(values), xp.int64)


def _float32(values: Array) -> Array:
    xp = array_namespace(values)
    return xp.astype(values, xp.float32, copy=False)
