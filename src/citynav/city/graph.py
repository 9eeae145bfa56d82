"""The street graph: where panoramas stand and which of them are linked."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import networkx as nx
import numpy as np

from citynav.city.geodesy import LocalFrame

SAME_PLACE_M = 0.5  # a shorter link has no meaningful direction
_CELL_M = 100.0


@dataclass(frozen=True, eq=False)
class StreetGraph:
    """An undirected graph of N nodes. Code refers to a node by its row; users, by its id."""

    ids: np.ndarray  # str [N]
    lat_deg: np.ndarray  # float64 [N]
    lng_deg: np.ndarray  # float64 [N]
    heading_deg: np.ndarray  # float64 [N], the bearing of the panorama's middle column
    edges: np.ndarray  # int32 [E, 2], each link once
    altitude_m: np.ndarray | None = None  # float64 [N], where the source tells it
    in_tunnel: np.ndarray | None = None  # bool [N], likewise
    street_name: np.ndarray | None = None  # object [E], likewise; "" for a link that has none

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def frame(self) -> LocalFrame:
        return LocalFrame.around(self.lat_deg, self.lng_deg)

    @cached_property
    def xy_m(self) -> np.ndarray:
        """East and north of each node in `frame`, `[N, 2]`."""
        return self.frame.to_xy_m(self.lat_deg, self.lng_deg)

    @cached_property
    def degree(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self))

    @cached_property
    def underground(self) -> np.ndarray:
        """Bool `[N]`."""
        return np.zeros(len(self), bool) if self.in_tunnel is None else self.in_tunnel

    @cached_property
    def piece(self) -> np.ndarray:
        """The connected piece that each node lies in, `[N]`, numbered from 0."""
        piece = np.empty(len(self), np.int32)
        for index, nodes in enumerate(nx.connected_components(self.to_networkx())):
            piece[list(nodes)] = index
        return piece

    @cached_property
    def cell(self) -> np.ndarray:
        """The 100 m square that each node lies in, `[N]`."""
        return self.cells(_CELL_M)

    def cells(self, side_m: float) -> np.ndarray:
        """The square that each node lies in, `[N]`, numbered from 0 with no gaps."""
        return np.unique(self.xy_m // side_m, axis=0, return_inverse=True)[1].ravel()

    @property
    def bbox(self) -> tuple[float, float, float, float]:
        """South, west, north and east, in degrees."""
        west, east = self.lng_deg[[self.xy_m[:, 0].argmin(), self.xy_m[:, 0].argmax()]]
        return float(self.lat_deg.min()), float(west), float(self.lat_deg.max()), float(east)

    def distances_m(self, xy_m: np.ndarray, nodes: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Straight-line distance from one point `[2]` to some `nodes`, or to every one."""
        east_m, north_m = self.xy_m[nodes].T
        return np.sqrt((east_m - xy_m[0]) ** 2 + (north_m - xy_m[1]) ** 2)

    def to_networkx(self) -> nx.Graph:
        graph = nx.empty_graph(len(self))
        graph.add_edges_from(self.edges.tolist())
        return graph

    def subgraph(self, nodes: Iterable[int]) -> "StreetGraph":
        """These nodes, in their present order, and the links between them."""
        kept = np.array(sorted(nodes), np.int64)
        new_row = np.full(len(self), -1, np.int32)
        new_row[kept] = np.arange(len(kept))
        edges = new_row[self.edges]
        inside = (edges >= 0).all(axis=1)
        return StreetGraph(
            self.ids[kept],
            self.lat_deg[kept],
            self.lng_deg[kept],
            self.heading_deg[kept],
            edges[inside],
            None if self.altitude_m is None else self.altitude_m[kept],
            None if self.in_tunnel is None else self.in_tunnel[kept],
            None if self.street_name is None else self.street_name[inside],
        )


def street_names(names: Iterable[str]) -> np.ndarray | None:
    """A graph's `street_name`, from each link's."""
    array = np.array(list(names), object)
    return array if any(array) else None


def undirected_edges(links: Iterable[tuple[int, int]]) -> np.ndarray:
    """Each link once, `[E, 2]`, whichever way round and however often it is listed."""
    pairs = np.sort(np.fromiter(chain.from_iterable(links), np.int64).reshape(-1, 2), axis=1)
    low, high = pairs[pairs[:, 0] != pairs[:, 1]].T
    return np.column_stack(np.divmod(np.unique(low << 32 | high), 1 << 32)).astype(np.int32)
