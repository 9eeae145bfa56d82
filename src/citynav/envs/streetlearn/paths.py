"""Shortest paths in metres along a city's links."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.envs.streets import street_exits

_LEAST_LINK_M = 1e-3  # a sparse matrix may take a length of zero for no link


class Paths:
    def __init__(self, graph: StreetGraph) -> None:
        self.graph, self._exits = graph, street_exits(graph)
        a, b = np.concatenate([graph.edges, graph.edges[:, ::-1]]).T
        length_m = np.linalg.norm(graph.xy_m[a] - graph.xy_m[b], axis=1).clip(_LEAST_LINK_M)
        self._length_m = csr_matrix((length_m, (a, b)), shape=(len(graph), len(graph)))
        named = () if graph.street_name is None else enumerate(graph.street_name)
        self._names = {frozenset(graph.edges[link].tolist()): name for link, name in named}

    def towards(self, node: int, limit_m: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
        """Each node's distance to `node`, `[N]`, and its next node on the way, or below zero."""
        return dijkstra(self._length_m, indices=node, return_predecessors=True, limit=limit_m)

    def exits(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that the streets from `node` lead to, and their bearings."""
        rows = slice(*self._exits.start[node : node + 2])
        return self._exits.node[rows], self._exits.bearing_deg[rows]

    def neighbours(self, node: int) -> set[int]:
        """Those linked to it, or to a node in the same place."""
        linked = self._length_m.indices[slice(*self._length_m.indptr[node : node + 2])]
        return {*linked.tolist(), *self.exits(node)[0].tolist()}

    def street_name(self, a: int, b: int) -> str:
        return self._names.get(frozenset((a, b)), "")


class PathsTo:
    """The shortest path from every node to one `target`."""

    def __init__(self, paths: Paths, target: int) -> None:
        self._graph, self._next = paths.graph, paths.towards(target)[1]

    def nodes_from(self, node: int) -> Iterator[int]:
        while node >= 0:
            yield node
            node = int(self._next[node])

    def next_turn(self, node: int, facing_deg: float) -> tuple[str, float]:
        """The next node's id and the clockwise turn towards it; "" and 0 at the target."""
        xy_m = self._graph.xy_m
        for to in self.nodes_from(node):
            if math.dist(xy_m[to], xy_m[node]) >= SAME_PLACE_M:
                turn_deg = wrap_deg(bearing_deg(xy_m[to] - xy_m[node]) - facing_deg)
                return str(self._graph.ids[to]), float(turn_deg)
        return "", 0.0
