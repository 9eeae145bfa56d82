"""The street graph: where panoramas stand, which are linked, and cutting out a region."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from citynav.city.geodesy import LocalFrame
from citynav.errors import CitynavError

if TYPE_CHECKING:  # `citynav --help` imports this module, and networkx is slow to import
    import networkx as nx

SAME_PLACE_M = 0.5  # a shorter link has no meaningful direction
_CELL_M = 100.0
_MAX_CENTER_DISTANCE_M = 500.0


@dataclass(frozen=True, eq=False)
class StreetGraph:
    """An undirected graph of N nodes. Code refers to a node by its row; users, by its id."""

    ids: np.ndarray  # str [N]
    lat_deg: np.ndarray  # float64 [N]
    lng_deg: np.ndarray  # float64 [N]
    heading_deg: np.ndarray  # float64 [N], the bearing of the panorama's middle column
    edges: np.ndarray  # int32 [E, 2], each link once
    altitude_m: np.ndarray | None = None  # float64 [N], if the source has altitudes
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
        """Bool `[N]`: `in_tunnel`, or all false if the source marks no tunnels."""
        return np.zeros(len(self), bool) if self.in_tunnel is None else self.in_tunnel

    @cached_property
    def piece(self) -> np.ndarray:
        """The connected piece that each node lies in, `[N]`, numbered from 0."""
        import networkx as nx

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
        import networkx as nx

        graph = nx.empty_graph(len(self))
        graph.add_edges_from(self.edges.tolist())
        return graph

    def subgraph(self, nodes: Iterable[int]) -> StreetGraph:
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
    """Turn a name for each link into `StreetGraph.street_name`, or None if all are empty."""
    array = np.array(list(names), object)
    return array if any(array) else None


def undirected_edges(links: Iterable[tuple[int, int]]) -> np.ndarray:
    """Each link once, `[E, 2]`, whichever way round and however often it is listed."""
    pairs = np.sort(np.fromiter(chain.from_iterable(links), np.int64).reshape(-1, 2), axis=1)
    low, high = pairs[pairs[:, 0] != pairs[:, 1]].T
    return np.column_stack(np.divmod(np.unique(low << 32 | high), 1 << 32)).astype(np.int32)


class _Region(NamedTuple):
    """One of the regions in Mirowski et al. (2018), appendix D."""

    paper_nodes: int
    center: tuple[float, ...] | None = None
    depth: int | None = None
    bbox: tuple[float, ...] | None = None


REGIONS = {
    "wall-street": _Region(6_917, (40.705510, -74.013589), 200),
    "nyu": _Region(17_227, (40.731342, -73.996903), 200),
    "midtown": _Region(16_185, (40.756889, -73.986147), 200),
    "central-park": _Region(10_557, (40.773863, -73.971984), 200),
    "harlem": _Region(14_589, (40.806379, -73.950124), 220),
    "london": _Region(24_428, bbox=(51.500567, -0.139157, 51.526175, -0.080043)),
    "paris": _Region(34_026, bbox=(48.839413, 2.2829247, 48.866578, 2.3653221)),
}


def region_cutter(
    source: Path,
    region: str | None,
    center: tuple[float, ...] | None,
    depth: int | None,
    max_nodes: int | None,
    bbox: tuple[float, ...] | None,
) -> Callable[[StreetGraph], StreetGraph]:
    """Check the options before the source is read, and return the function that cuts."""
    if region:
        if center or bbox:
            raise CitynavError("--region takes the place of --center and --bbox")
        _, center, paper_depth, bbox = REGIONS[region]
        depth = paper_depth if depth is None else depth
    by_hops = depth is not None or max_nodes is not None
    if center is not None and not by_hops:
        raise CitynavError("--center needs --depth or --max-nodes")
    if bbox is not None and bbox[0] > bbox[2]:
        raise CitynavError("--bbox has its south above its north: the order is S,W,N,E")

    def cut(graph: StreetGraph) -> StreetGraph:
        try:
            graph = graph if bbox is None else cut_box(graph, bbox)
            if not by_hops:
                return graph
            start = middle_node(graph) if center is None else nearest_node(graph, center)
            return cut_around(graph, start, depth, max_nodes)
        except CitynavError as error:
            if region:
                raise CitynavError(f"{source} does not cover --region {region}: {error}") from error
            raise

    return cut


def cut_box(graph: StreetGraph, bbox: tuple[float, ...]) -> StreetGraph:
    """The nodes inside south, west, north, east. West above east spans the antimeridian."""
    south, west, north, east = bbox
    width_deg = east - west if west <= east else east - west + 360
    inside = (south <= graph.lat_deg) & (graph.lat_deg <= north)
    inside &= (graph.lng_deg - west) % 360 <= width_deg
    if not inside.any():
        raise CitynavError(f"--bbox holds no node: the source covers {_degrees(graph.bbox)}")
    return graph.subgraph(np.flatnonzero(inside).tolist())


def nearest_node(graph: StreetGraph, center: tuple[float, ...]) -> int:
    """The node nearest a latitude and longitude."""
    distances_m = graph.distances_m(graph.frame.to_xy_m(*center))
    if distances_m.min() > _MAX_CENTER_DISTANCE_M:
        raise CitynavError(
            f"--center {_degrees(center)} is far from any node: {distances_m.min() / 1000:,.1f} km,"
            f" where {_MAX_CENTER_DISTANCE_M:.0f} m is allowed; the nodes cover"
            f" {_degrees(graph.bbox)}"
        )
    return int(distances_m.argmin())


def middle_node(graph: StreetGraph) -> int:
    """The node nearest the middle of the largest connected piece."""
    nodes = np.flatnonzero(graph.piece == np.bincount(graph.piece).argmax())
    return int(nodes[graph.distances_m(graph.xy_m[nodes].mean(axis=0))[nodes].argmin()])


def cut_around(
    graph: StreetGraph, center: int, depth: int | None = None, max_nodes: int | None = None
) -> StreetGraph:
    """The `max_nodes` nodes nearest `center` by hops, none more than `depth` hops away."""
    import networkx as nx

    hops = nx.single_source_shortest_path_length(graph.to_networkx(), center, cutoff=depth)
    # Ties go by id, so that the order of a file's rows does not change the region.
    return graph.subgraph(sorted(hops, key=lambda node: (hops[node], graph.ids[node]))[:max_nodes])


def _degrees(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.6f}" for value in values)
