"""What a city looks like from anywhere on its streets, by the descriptors stored at its nodes."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from citynav.city.corridors import Corridors
from citynav.city.geodesy import bearing_deg_from_yaw, yaw_rad_from_bearing
from citynav.city.graph import StreetGraph
from citynav.perception.features import BEARINGS
from citynav.perception.retrieval import FEW_LISTS, PlaceIndex, dot, search

_REACH_M = 15.0  # along a link, beyond which a node's picture says nothing


class Matches(NamedTuple):
    """Stored views that look like a new one, the most similar first."""

    node: np.ndarray  # [M]
    yaw_rad: np.ndarray  # [M]
    similarity: np.ndarray  # [M]


class ViewMap:
    """`table` `[L, N, 32, 128]` has the descriptors of L visits, and zeros where none was seen.

    `clusters` are those of `place_index.cluster`, and may name rows beyond these visits.
    """

    def __init__(
        self,
        graph: StreetGraph,
        table: np.ndarray,
        clusters: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> None:
        self.graph, self._table = graph, np.ascontiguousarray(table)
        self._corridors = Corridors(graph, np.arange(len(graph)))
        self.poses_seen = int(table.any(axis=(0, 3)).sum())
        centroids, start, rows = clusters
        is_own = rows < table[..., 0].size
        self._rows, start = rows[is_own], np.r_[0, is_own.cumsum()][start]
        self.views = len(self._rows)
        vectors = self._table.reshape(-1, table.shape[-1])[self._rows]
        self._index = PlaceIndex.of(centroids, start, vectors)

    def compare(self, poses: np.ndarray, descriptor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For `poses` `[P, 3]`: the similarity to the view, and the metres from a centre line.

        The similarity is NaN where no camera saw that way.
        """
        ends, share, aside_m = self._corridors.footing(poses[:, :2])
        length_m = np.linalg.norm(np.subtract(*self.graph.xy_m[ends.T]), axis=1)
        weights = np.column_stack([1 - share, share])
        weights[(1 - weights) * length_m[:, None] > _REACH_M] = 0
        bearing = bearing_deg_from_yaw(poses[:, 2]) * (BEARINGS / 360)
        return _similarities(self._table, ends, weights, bearing, descriptor), aside_m

    def matches(self, descriptor: np.ndarray, count: int) -> Matches:
        found, similarity = search(self._index, descriptor, count, FEW_LISTS)
        node, bearing = np.divmod(self._rows[found] % (len(self.graph) * BEARINGS), BEARINGS)
        return Matches(node, yaw_rad_from_bearing(bearing * (360 / BEARINGS)), similarity)


@njit(cache=True, nogil=True)
def _similarities(
    table: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
    bearing: np.ndarray,
    descriptor: np.ndarray,
) -> np.ndarray:
    """To a blend of the two bearings at each end of a link, in the visit that matches best."""
    found, blend = np.full(len(ends), np.nan), np.empty(table.shape[-1], np.float32)
    for pose in range(len(ends)):
        before, past = int(bearing[pose]), bearing[pose] % 1
        for visit in table:
            blend[:], present = 0, 0.0
            for end in range(2):
                for turn in range(2):
                    vector = visit[ends[pose, end], (before + turn) % BEARINGS]
                    weight = weights[pose, end] * (past if turn else 1 - past)
                    present += weight * _add_unit(blend, vector, weight)
            if present >= 0.3:
                similarity = dot(blend, descriptor) / math.sqrt(dot(blend, blend))
                if not similarity <= found[pose]:
                    found[pose] = similarity
    return found


@njit(cache=True, fastmath=True)
def _add_unit(blend: np.ndarray, vector: np.ndarray, weight: float) -> bool:
    """Whether there was a descriptor to add."""
    square = np.float32(0)
    for value in vector:
        square += np.float32(value) * np.float32(value)
    if square:
        scale = np.float32(weight / math.sqrt(square))
        for i in range(len(vector)):
            blend[i] += scale * np.float32(vector[i])
    return bool(square)
