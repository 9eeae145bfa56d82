"""Cutting a region out of a street graph. It stays light, since the command's help imports it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from citynav.errors import CitynavError

if TYPE_CHECKING:
    from citynav.city.graph import StreetGraph

MAX_CENTER_DISTANCE_M = 500.0


class Region(NamedTuple):
    """One of Mirowski et al. (2018), appendix D."""

    paper_nodes: int
    center: tuple[float, ...] | None = None
    depth: int | None = None
    bbox: tuple[float, ...] | None = None


REGIONS = {
    "wall-street": Region(6_917, (40.705510, -74.013589), 200),
    "nyu": Region(17_227, (40.731342, -73.996903), 200),
    "midtown": Region(16_185, (40.756889, -73.986147), 200),
    "central-park": Region(10_557, (40.773863, -73.971984), 200),
    "harlem": Region(14_589, (40.806379, -73.950124), 220),
    "london": Region(24_428, bbox=(51.500567, -0.139157, 51.526175, -0.080043)),
    "paris": Region(34_026, bbox=(48.839413, 2.2829247, 48.866578, 2.3653221)),
}


def region_cutter(
    source: Path,
    region: str | None,
    center: tuple[float, ...] | None,
    depth: int | None,
    max_nodes: int | None,
    bbox: tuple[float, ...] | None,
) -> Callable[[StreetGraph], StreetGraph]:
    """Checks the options at once, before the source is read."""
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
    if distances_m.min() > MAX_CENTER_DISTANCE_M:
        raise CitynavError(
            f"--center {_degrees(center)} is far from any node: {distances_m.min() / 1000:,.1f} km,"
            f" where {MAX_CENTER_DISTANCE_M:.0f} m is allowed; the nodes cover"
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
