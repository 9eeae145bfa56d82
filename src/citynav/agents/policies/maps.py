"""All that the mapped agent knows of one city, as it is kept in a checkpoint."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from citynav.city.checks import check_graph
from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.tasks.goal_codes import goal_code
from citynav.envs.tasks.task import TaskSettings
from citynav.perception.features import BEARINGS, DESCRIPTOR_SIZE, CityFeatures

_SKETCH_SIZE, _CHUNK_NODES = 8, 4096
_GRAPH_FIELDS = ("lat_deg", "lng_deg", "heading_deg", "edges", "altitude_m")
_KINDS = [(np.int8, 4), (np.float32, 2), *[(np.int64, 1)] * 2, *[(np.float64, 2)] * 2]


@dataclass(frozen=True, eq=False)
class CityMap:
    graph: StreetGraph
    table: np.ndarray  # int8 [L, N, 32, 128], the descriptors of each visit
    clusters: tuple[np.ndarray, np.ndarray, np.ndarray]  # as `place_index.cluster` gives them
    code_projection: np.ndarray  # [K, 8]; a random one keeps the nodes' goal codes apart
    code_sketches: np.ndarray  # [N, 8]
    seen: np.ndarray | None = None  # bool [L, N, 32], unless every pose was seen

    @classmethod
    def of(cls, city: City, task: TaskSettings, features: CityFeatures) -> "CityMap":
        code, nodes = goal_code(city, task), np.arange(len(city.graph))
        projection = np.random.default_rng(0).standard_normal((code.size, _SKETCH_SIZE))
        chunks = np.array_split(nodes, -(-len(nodes) // _CHUNK_NODES))
        sketches = np.concatenate([code.of(chunk) @ projection for chunk in chunks])
        clusters = features.centroids, features.start, features.rows
        seen = None if features.seen is None or features.seen[0].all() else features.seen
        return cls(city.graph, features.table, clusters, projection, sketches, seen)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "CityMap":
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        ids = np.arange(len(arrays["lat_deg"])).astype(str)
        graph = StreetGraph(ids, **{name: arrays[name] for name in _GRAPH_FIELDS if name in arrays})
        clusters = arrays["centroids"], arrays["start"], arrays["rows"]
        codes = arrays["code_projection"], arrays["code_sketches"]
        found = cls(graph, arrays["table"], clusters, *codes, arrays.get("seen"))
        found._check()
        return found

    def tensors(self) -> dict[str, Tensor]:
        arrays = {name: getattr(self.graph, name) for name in _GRAPH_FIELDS}
        arrays |= dict(zip(("centroids", "start", "rows"), self.clusters, strict=True))
        arrays |= {
            name: getattr(self, name)
            for name in ("table", "code_projection", "code_sketches", "seen")
        }
        return {name: torch.tensor(array) for name, array in arrays.items() if array is not None}

    def goal_node(self, code: np.ndarray) -> int:
        """The node that a goal `code` `[K]` describes."""
        return int(abs(self.code_sketches - code @ self.code_projection).sum(axis=1).argmin())

    def _check(self) -> None:
        """Compiled code follows these numbers without looking."""
        check_graph(self.graph)
        nodes, (centroids, start, rows) = len(self.graph), self.clusters
        codes = self.code_projection, self.code_sketches
        kinds = [(each.dtype, each.ndim) for each in (self.table, *self.clusters, *codes)]
        if kinds != _KINDS or not len(rows) or start[0] or (np.diff(start) < 0).any():
            raise ValueError("the parts of its map do not fit together")
        shapes = self.table.shape[1:], centroids.shape, self.code_sketches.shape
        wanted = (
            (nodes, BEARINGS, DESCRIPTOR_SIZE),
            (len(start) - 1, DESCRIPTOR_SIZE),
            (nodes, self.code_projection.shape[1]),
        )
        counted = (start, len(rows) + 1), (rows, self.table[..., 0].size)
        seen = self.seen
        if seen is not None and (
            (seen.shape, seen.dtype) != (self.table.shape[:3], bool) or not seen.any()
        ):
            raise ValueError("the poses that were seen do not fit its map")
        if shapes != wanted or any(((each < 0) | (each >= end)).any() for each, end in counted):
            raise ValueError("the parts of its map do not fit together")
