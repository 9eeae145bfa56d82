"""The number of links on the shortest path between two nodes, without searching the whole city."""

from heapq import heappop, heappush

import numpy as np
from numba import njit
from scipy.sparse import csr_array

from citynav.city.graph import StreetGraph

_PIVOTS = 16
_UNSEEN = np.iinfo(np.int32).max


class HopCounts:
    """A* search, bounded by each node's hops to a few far-flung pivots (Goldberg and Harrelson)."""

    def __init__(self, graph: StreetGraph) -> None:
        ends = np.vstack([graph.edges, graph.edges[:, ::-1]]).T.astype(np.int32)
        links = csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(graph),) * 2)
        self._links = links.indptr, links.indices
        self._to_pivots = np.empty((len(graph), _PIVOTS), np.int32)
        in_largest_piece = graph.piece == np.bincount(graph.piece).argmax()
        gap = self.from_node(int(in_largest_piece.argmax()))
        for pivot in range(_PIVOTS):
            self._to_pivots[:, pivot] = self.from_node(int(gap.argmax()))
            gap = np.minimum(gap, self._to_pivots[:, pivot])
        self._hops = np.full(len(graph), _UNSEEN, np.int32)

    def between(self, source: int, target: int) -> int:
        """It is -1 for nodes of different pieces."""
        return _search(*self._links, self._to_pivots, self._hops, int(source), int(target))

    def from_node(self, source: int) -> np.ndarray:
        """To every node, int32 `[N]`, with -1 likewise."""
        return _breadth_first(*self._links, source)


@njit(cache=True, nogil=True)
def _breadth_first(start: np.ndarray, neighbour: np.ndarray, source: int) -> np.ndarray:
    hops = np.full(len(start) - 1, -1, np.int32)
    queue = np.empty(len(start) - 1, np.int32)
    hops[source], queue[0], head, tail = 0, source, 0, 1
    while head < tail:
        node = queue[head]
        head += 1
        for row in range(start[node], start[node + 1]):
            if hops[neighbour[row]] < 0:
                hops[neighbour[row]], queue[tail] = hops[node] + 1, neighbour[row]
                tail += 1
    return hops


@njit(cache=True)
def _search(
    start: np.ndarray,
    neighbour: np.ndarray,
    to_pivots: np.ndarray,
    hops: np.ndarray,
    source: int,
    target: int,
) -> int:
    """`hops` is scratch space, which it leaves as it found it."""
    found, hops[source] = -1, 0
    # Among equally good nodes the furthest comes first: a grid has many shortest paths.
    queue, seen = [(0, 0, source)], [source]
    while queue:
        _, behind, node = heappop(queue)
        if node == target:
            found = -behind
            break
        for row in range(start[node], start[node + 1]):
            to: int = np.int64(neighbour[row])  # type: ignore[assignment]
            so_far, left = 1 - behind, 0
            if so_far < hops[to]:
                for pivot in range(_PIVOTS):
                    left = max(left, abs(to_pivots[to, pivot] - to_pivots[target, pivot]))
                hops[to] = so_far
                seen.append(to)
                heappush(queue, (so_far + left, -so_far, to))
    for node in seen:
        hops[node] = _UNSEEN
    return found
