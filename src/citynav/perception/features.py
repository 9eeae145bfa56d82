"""A city's descriptors, computed once, and the poses at which a camera saw anything."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from array_api_compat import array_namespace

from citynav.city.store import City
from citynav.city.views.seen import nearest_bin
from citynav.city.visits import Visit
from citynav.errors import CitynavError
from citynav.files import reading_stored

DESCRIPTOR_SIZE = 128
BEARINGS = 32

Array = Any  # NumPy's or PyTorch's


@dataclass(frozen=True, eq=False)
class CityFeatures:
    """Of N nodes in L layers: the city's own pictures, then each visit's."""

    table: np.ndarray  # int8 [L, N, 32, 128], by bearing from north; see `quantise`
    covered: np.ndarray  # bool [L, N]
    kept: np.ndarray  # [M], the cosine between each of M changed views and its original
    errors: np.ndarray  # [M, 128], the rest of that changed view's descriptor
    lookalikes: np.ndarray  # [N, 32, 8], rows of a flattened layer that belong to other nodes
    centroids: np.ndarray  # these three are those of `retrieval.cluster`
    start: np.ndarray
    rows: np.ndarray
    # These two are None where every picture is a whole panorama.
    seen: np.ndarray | None = None  # bool [L, N, 32]; the table is zero at the other poses
    blank: np.ndarray | None = None  # [128], the descriptor of a black view

    @classmethod
    def read(cls, path: Path) -> "CityFeatures":
        with reading_stored(path):
            stored, names = safetensors.numpy.load_file(path), {each.name for each in fields(cls)}
            return cls(**{name: stored[name] for name in names & stored.keys()})

    def to_bytes(self) -> bytes:
        arrays = {k: np.ascontiguousarray(v) for k, v in vars(self).items() if v is not None}
        return safetensors.numpy.save(arrays)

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


class SeenPoses:
    """`by_visit` is bool `[V, N, 32]`, by bearing from north. Visit 0 is the city's own."""

    def __init__(self, by_visit: np.ndarray) -> None:
        self.by_visit = by_visit
        self._rows = np.flatnonzero(by_visit)

    @classmethod
    def of(cls, city: City, visits: Sequence[Visit]) -> "SeenPoses | None":
        """None if they all have whole panoramas."""
        if all(each.seen is None for each in (city, *(visit.source for visit in visits))):
            return None
        node, bearing = np.indices((len(city.graph), BEARINGS))
        layers: list[City | Visit] = [city, *visits]
        by_visit = np.stack([each.has_seen(node, bearing * 360 / BEARINGS) for each in layers])
        if not by_visit.any():
            raise CitynavError(f"{city.path} has no picture to learn from: nothing in it was seen")
        return cls(by_visit)

    def has(self, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """Bool `[V, B]`."""
        return self.by_visit[:, node, nearest_bin(bearing_deg, BEARINGS)]

    def visit_for(
        self, wanted: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
    ) -> np.ndarray:
        """The `wanted` visits `[B]`, or the next that saw each pose; -1 if none did."""
        has, count = self.has(node, bearing_deg), len(self.by_visit)
        later = (np.arange(count)[:, None] - wanted) % count
        return np.where(has.any(axis=0), np.where(has, later, count).argmin(axis=0), -1)

    def pick(self, draw: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The visit, node and bearing in degrees of a seen pose, for each `draw` from 0 to 1."""
        rows = self._rows[(draw * len(self._rows)).astype(np.int64)]
        visit, node, bearing = np.unravel_index(rows, self.by_visit.shape)
        return visit, node, bearing * 360 / BEARINGS


def views_of(
    layers: Sequence[City | Visit], layer: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
) -> np.ndarray:
    """RGB uint8 `[B, H, W, 3]`, each from its own one of the `layers`."""
    views = layers[0].views(node, bearing_deg)
    for number, each in enumerate(layers[1:], 1):
        shown = layer == number
        views[shown] = each.views(node[shown], bearing_deg[shown])
    return views
