"""Other pictures of a city's streets: its own further visits, or a second import."""

import tempfile
from collections.abc import Container
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
from scipy.spatial import KDTree

from citynav.city.drift import drift_m
from citynav.city.geodesy import EARTH_RADIUS_M
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.city.store import VISITS, City, open_city
from citynav.errors import CitynavError

GPS_ERROR_M, MAX_TOLERANCE_M = 8.0, 20.0
_CANDIDATES = 8
_ACROSS_M = 4.0  # what it costs a candidate to lie on a street at right angles
_STOREY_M = 4.0
_TIE_M = 1e-3


@dataclass(frozen=True, eq=False)
class Visit:
    source: City  # the other import
    node: np.ndarray  # [N], the source's node for each of the city's; -1 where there is none

    @property
    def covered(self) -> np.ndarray:
        """Bool `[N]`."""
        return self.node >= 0

    @property
    def coverage(self) -> float:
        """The share of the city's nodes that have a picture."""
        return float(self.covered.mean())

    def views(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """RGB uint8 `[B, H, W, 3]` at the city's `nodes` `[B]`; black where there is no picture."""
        matched = self.node[nodes]
        views = self.source.views(np.maximum(matched, 0), bearing_deg)
        views[matched < 0] = 0
        return views

    def has_seen(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """Bool `[B]`: whether most of each of those `views` is what a camera saw."""
        matched = self.node[nodes]
        return (matched >= 0) & self.source.has_seen(np.maximum(matched, 0), bearing_deg)


def own_visits(city: City, held_out: Container[int] = ()) -> list[Visit]:
    """Those in the city's folder, which are numbered from 2, but for the numbers `held_out`."""
    numbered = enumerate(city.visit_folders, 2)
    return [open_visit(city, folder) for number, folder in numbered if number not in held_out]


def visit_of(city: City, source: City) -> Visit:
    """It may cover nothing. One of the city's own visits matches by id, and others by position."""
    node = _by_id(city.graph, source.graph) if source.path.resolve().parent.name == VISITS else None
    node = match_nodes(city.graph, source.graph) if node is None else node
    if source.seen is not None:
        node = np.where(source.seen[node].any(axis=1), node, -1)
    return Visit(source, node)


def _by_id(graph: StreetGraph, source: StreetGraph) -> np.ndarray | None:
    """As `match_nodes`, if each of the source's nodes is one of the graph's, in the same place."""
    _, rows, theirs = np.intersect1d(graph.ids, source.ids, return_indices=True)
    apart_m = np.linalg.norm(_on_globe_m(graph)[rows] - _on_globe_m(source)[theirs], axis=1)
    if len(theirs) < len(source) or (apart_m >= SAME_PLACE_M).any():
        return None
    node = np.full(len(graph), -1)
    node[rows] = theirs
    return node


def open_visit(city: City, folder: str | PathLike[str]) -> Visit:
    """The city in `folder` as other pictures of `city`, of which it must cover some part."""
    source = open_city(folder, city.view)
    visit = visit_of(city, source)
    if not visit.covered.any():
        gap_m = KDTree(_on_globe_m(source.graph)).query(_on_globe_m(city.graph))[0].min()
        gap_m = 2 * EARTH_RADIUS_M * np.arcsin(min(gap_m / (2 * EARTH_RADIUS_M), 1))
        gap = f"{gap_m:.0f} m" if gap_m < 1000 else f"{gap_m / 1000:,.1f} km"
        limit_m = tolerance_m(source.graph)
        cause = f"must be within {limit_m:.0f} m" if gap_m > limit_m else "on another level"
        raise CitynavError(
            f"{folder} covers none of {city.path}: its nearest picture is {gap} away, and {cause}"
        )
    return visit


def with_pictures_of(visit: Visit, city: City) -> City:
    """`city` with the visit's panoramas at its nodes, and black ones where there are none.

    They are copied to a temporary file, so use `Visit.views` where views from nodes are enough.
    """
    columns = visit.source.panoramas.swapaxes(1, 2)
    with tempfile.TemporaryFile() as file:
        for node in visit.node:
            file.write(columns[node].tobytes() if node >= 0 else bytes(columns[0].size))
        file.flush()
        copied = np.memmap(file, np.uint8, "r", shape=(len(visit.node), *columns.shape[1:]))
    graph = replace(city.graph, heading_deg=visit.source.graph.heading_deg[visit.node])
    seen = visit.source.seen
    seen = None if seen is None else seen[visit.node] * visit.covered[:, None]
    return replace(city, graph=graph, panoramas=copied.swapaxes(1, 2), seen=seen)


def tolerance_m(source: StreetGraph) -> float:
    """How far from a node its picture may be: half the pictures' spacing, and GPS's error."""
    length_m = np.linalg.norm(_links_m(source)[1], axis=1)
    spacing_m = float(np.median(length_m)) if len(length_m) else 0.0
    return min(spacing_m / 2 + GPS_ERROR_M, MAX_TOLERANCE_M)


def match_nodes(graph: StreetGraph, source: StreetGraph) -> np.ndarray:
    """The node of `source` for each of `graph`'s, `[N]`, or -1.

    It is the nearest within the tolerance, once any smooth drift between the two is taken out.
    Tunnels match only tunnels. Where streets cross or nodes coincide, the streets' directions and
    altitudes decide.
    """
    if (shift_m := drift_m(graph, source)) is not None:
        xy_m = graph.frame.to_xy_m(source.lat_deg, source.lng_deg) + shift_m
        lat_deg, lng_deg = graph.frame.to_lat_lng(xy_m)
        source = replace(source, lat_deg=lat_deg, lng_deg=lng_deg)
    distance_m, candidate = _candidates(graph, source)
    (axis, lean), (source_axis, source_lean) = _directions(graph), _directions(source)
    cost_m = distance_m + _ACROSS_M / 2 * abs(axis[:, None] - source_axis[candidate])
    cost_m += _TIE_M * abs(lean[:, None] - source_lean[candidate])
    cost_m += _TIE_M**2 * (graph.ids[:, None] != source.ids[candidate])
    found = np.isfinite(distance_m[:, 0])
    if graph.altitude_m is not None and source.altitude_m is not None and found.any():
        rise_m = np.nan_to_num(source.altitude_m[candidate] - graph.altitude_m[:, None])
        # Two receivers seldom agree on sea level.
        cost_m += _STOREY_M * (abs(rise_m - np.median(rise_m[found, 0])) > _STOREY_M)
    return np.where(found, candidate[np.arange(len(graph)), cost_m.argmin(axis=1)], -1)


def _candidates(graph: StreetGraph, source: StreetGraph) -> tuple[np.ndarray, np.ndarray]:
    """Distances and nodes `[N, 8]`, nearest first. A missing one is infinitely far."""
    limit_m = tolerance_m(source)

    def points_m(of: StreetGraph) -> np.ndarray:
        # A fourth axis puts tunnels out of the streets' reach.
        return np.column_stack([_on_globe_m(of), 2 * limit_m * of.underground])

    tree = KDTree(points_m(source))
    distance_m, node = tree.query(points_m(graph), _CANDIDATES, distance_upper_bound=limit_m)
    return distance_m, node % len(source)


def _on_globe_m(graph: StreetGraph) -> np.ndarray:
    """From the Earth's centre, `[N, 3]`, which owes nothing to either import's local frame."""
    lat, lng = np.radians(graph.lat_deg), np.radians(graph.lng_deg)
    unit = np.cos(lat) * np.cos(lng), np.cos(lat) * np.sin(lng), np.sin(lat)
    return EARTH_RADIUS_M * np.stack(unit, axis=1)


def _links_m(graph: StreetGraph) -> tuple[np.ndarray, np.ndarray]:
    """The start `[L]` and the offset `[L, 2]` of each link that has a direction, both ways."""
    start, end = np.concatenate([graph.edges, graph.edges[:, ::-1]]).T
    offset_m = graph.xy_m[end] - graph.xy_m[start]
    kept = np.linalg.norm(offset_m, axis=1) >= SAME_PLACE_M
    return start[kept], offset_m[kept]


def _directions(graph: StreetGraph) -> tuple[np.ndarray, np.ndarray]:
    """Complex `[N]`: the mean of each node's links at twice their angle, and at their angle.

    Doubling makes opposite links agree, so the first is the axis of the node's street.
    """
    start, offset_m = _links_m(graph)
    unit = np.exp(1j * np.arctan2(offset_m[:, 1], offset_m[:, 0]))
    sums = np.zeros((len(graph), 2), complex)
    np.add.at(sums, start, np.stack([unit**2, unit], axis=1))
    axis, lean = sums.T / np.maximum(np.bincount(start, minlength=len(graph)), 1)
    return axis, lean
