"""Visits, which are other pictures of a city's streets, and how much of the streets they show."""

import tempfile
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from citynav.city.geodesy import EARTH_RADIUS_M, bearing_deg, wrap_deg
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.city.store import VISITS, City, open_city
from citynav.errors import CitynavError

# Registering a second import, in `drift_m`.
_MAX_DRIFT_M = 23.0  # of most of an import; parts of it may lie further off
_NEGLIGIBLE_M = 2.0
_STEP_M = 3.0  # between the shifts that are tried, and the points that stand for a street
_TURN_M = 9.0  # half of how far apart two streets count for crossing at right angles
_TUNNEL_M = 1000.0
_SAMPLES = 400
_SHIFT_COST = 0.1  # of the largest shift, where a street that meets none costs 1
# Each round's reach, and the length of street over which the error is taken to stay alike.
_REACH_M, _STIFF_M = (24, 24, 20, 16, 14, 12, 9, 9, 7), (300, 150, 80, 50, 30, 20, 15, 10, 10)
_RIVAL_M = 6.0
_ANCHOR = 1e-5  # holds still what no street constrains

# Matching its nodes.
GPS_ERROR_M, MAX_TOLERANCE_M = 8.0, 20.0
_CANDIDATES = 8
_ACROSS_M = 4.0  # what it costs a candidate to lie on a street at right angles
_STOREY_M = 4.0
_TIE_M = 1e-3

# Coverage.
_STRAIGHT_ON_DEG = 35.0
_STRETCHES = 5
_POINTS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")


@dataclass(frozen=True, eq=False)
class Visit:
    """Another city's pictures, matched to the nodes of this one."""

    source: City  # the other import
    node: np.ndarray  # [N], the source's node for each of the city's; -1 where there is none

    @property
    def covered(self) -> np.ndarray:
        """Bool `[N]`: which of the city's nodes have a picture."""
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
    """Open the visits in the city's folder, numbered from 2, except those `held_out`."""
    numbered = enumerate(city.visit_folders, 2)
    return [open_visit(city, folder) for number, folder in numbered if number not in held_out]


def visit_of(city: City, source: City) -> Visit:
    """Match `source` to `city`: by id if it is a stored visit, and else by position.

    The result may cover no node.
    """
    node = _by_id(city.graph, source.graph) if source.path.resolve().parent.name == VISITS else None
    node = match_nodes(city.graph, source.graph) if node is None else node
    if source.seen is not None:
        node = np.where(source.seen[node].any(axis=1), node, -1)
    return Visit(source, node)


def open_visit(city: City, folder: str | PathLike[str]) -> Visit:
    """Open the city in `folder` as a visit of `city`, of which it must cover some part."""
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
    """Copy `city` with the visit's panoramas at its nodes, and black ones where there are none.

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


def _by_id(graph: StreetGraph, source: StreetGraph) -> np.ndarray | None:
    """Match nodes by id, or return None unless all of the source's are the graph's own."""
    _, rows, theirs = np.intersect1d(graph.ids, source.ids, return_indices=True)
    apart_m = np.linalg.norm(_on_globe_m(graph)[rows] - _on_globe_m(source)[theirs], axis=1)
    if len(theirs) < len(source) or (apart_m >= SAME_PLACE_M).any():
        return None
    node = np.full(len(graph), -1)
    node[rows] = theirs
    return node


def tolerance_m(source: StreetGraph) -> float:
    """How far from a node its picture may be: half the pictures' spacing, and GPS's error."""
    length_m = np.linalg.norm(_links_m(source)[1], axis=1)
    spacing_m = float(np.median(length_m)) if len(length_m) else 0.0
    return min(
        spacing_m / 2  # Matching its nodes.
        + GPS_ERROR_M,
        MAX_TOLERANCE_M,
    )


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
    """Earth-centred positions `[N, 3]`, which depend on neither import's local frame."""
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


class _Streets(NamedTuple):
    """P points on a graph's links."""

    node: np.ndarray  # [P], the nearer end
    points_m: np.ndarray  # [P, 5]: east and north, the link's axis, and whether it is a tunnel
    across: np.ndarray  # [P, 2], unit vectors

    @classmethod
    def of(cls, graph: StreetGraph, xy_m: np.ndarray) -> "_Streets":
        offset_m = xy_m[graph.edges[:, 1]] - xy_m[graph.edges[:, 0]]
        length_m = np.linalg.norm(offset_m, axis=1)
        counts = np.ceil(length_m / _STEP_M).clip(max=64).astype(int) * (length_m >= SAME_PLACE_M)
        link = np.arange(len(counts)).repeat(counts)
        share = (np.arange(len(link)) - (counts.cumsum() - counts)[link] + 0.5) / counts[link]
        node = graph.edges[link, (share > 0.5).astype(int)]
        angle = np.arctan2(offset_m[link, 1], offset_m[link, 0])
        on_link_m = xy_m[graph.edges[link, 0]] + share[:, None] * offset_m[link]
        axis_m = _TURN_M * np.cos(2 * angle), _TURN_M * np.sin(2 * angle)
        points_m = np.column_stack([on_link_m, *axis_m, _TUNNEL_M * graph.underground[node]])
        return cls(node, points_m, np.column_stack([-np.sin(angle), np.cos(angle)]))


def drift_m(graph: StreetGraph, source: StreetGraph) -> np.ndarray | None:
    """Estimate the shifts `[M, 2]`, east and north, that lay `source`'s nodes on `graph`'s streets.

    Returns None if they lie there already, or are of other streets. The method is non-rigid ICP. A
    street gives the error across itself, and those that it meets give the error along it. The fit
    starts rigid and loosens, so that no single street jumps to a parallel one.
    """
    xy_m = graph.frame.to_xy_m(source.lat_deg, source.lng_deg)
    apart_m = KDTree(graph.xy_m).query(xy_m)[0]
    near = apart_m < 2 * _MAX_DRIFT_M
    if not near.any() or (apart_m < SAME_PLACE_M).sum() > min(near.sum(), len(graph)) / 2:
        return None
    fixed, moving = _Streets.of(graph, graph.xy_m), _Streets.of(source, xy_m)
    if not len(fixed.node) or not near[moving.node].any():
        return None
    tree = KDTree(fixed.points_m)
    start_m = _best_shift_m(tree, moving.points_m[near[moving.node]])
    shift_m, bending = np.tile(start_m, (len(source), 1)), _bending(source)
    for reach_m, stiff_m in zip(_REACH_M, _STIFF_M, strict=True):
        points_m = moving.points_m + np.pad(shift_m[moving.node], ((0, 0), (0, 3)))
        gap_m, found = tree.query(points_m)
        # A street that another of the source's fits much better is not this one's.
        rival_m = KDTree(points_m).query(fixed.points_m[found])[0]
        weight = (1 - (gap_m / reach_m) ** 2).clip(0) ** 2 * (gap_m < rival_m + _RIVAL_M)
        if not weight.any():
            return None
        across = fixed.across[found]
        wanted_m = (across * (fixed.points_m[found] - moving.points_m)[:, :2]).sum(axis=1)
        cells = np.arange(len(found)).repeat(2), (2 * moving.node[:, None] + (0, 1)).ravel()
        rows = sparse.csr_array((across.ravel(), cells), shape=(len(found), shift_m.size))
        weighted = rows.T @ sparse.diags(weight * _STEP_M)
        system = weighted @ rows + stiff_m**2 * bending + _ANCHOR * sparse.identity(shift_m.size)
        known = weighted @ wanted_m + _ANCHOR * np.tile(start_m, len(source))
        shift_m = spsolve(system.tocsc(), known).reshape(-1, 2)
    size_m = np.linalg.norm(shift_m[moving.node[weight > 0]], axis=1)
    return shift_m if size_m.max() > _NEGLIGIBLE_M and np.median(size_m) <= _MAX_DRIFT_M else None


def _best_shift_m(fixed: KDTree, points_m: np.ndarray) -> np.ndarray:
    """The one shift `[2]` that lays most of the points on streets; of equals, the smallest."""
    sample_m = points_m[:: len(points_m) // _SAMPLES + 1]
    steps = int(_MAX_DRIFT_M / _STEP_M)
    shifts_m = _STEP_M * (np.indices((2 * steps + 1,) * 2).reshape(2, -1).T - steps)
    shifts_m = shifts_m[np.linalg.norm(shifts_m, axis=1) <= _MAX_DRIFT_M]
    moved_m = sample_m + np.pad(shifts_m, ((0, 0), (0, 3)))[:, None]
    reach_m = _MAX_DRIFT_M / 2
    misfit = (fixed.query(moved_m, distance_upper_bound=reach_m)[0] / reach_m).clip(max=1)
    size = np.linalg.norm(shifts_m, axis=1) / _MAX_DRIFT_M
    return shifts_m[(misfit.mean(axis=1) + _SHIFT_COST * size).argmin()]


def _bending(graph: StreetGraph) -> sparse.csr_array:
    """The Laplacian `[2 N, 2 N]` that sums a shift's squared gradient along the streets."""
    start, end = graph.edges.T
    length_m = np.linalg.norm(graph.xy_m[end] - graph.xy_m[start], axis=1).clip(min=SAME_PLACE_M)
    links = sparse.coo_array((1 / length_m, (start, end)), shape=(len(graph),) * 2)
    links = links + links.T
    return sparse.csr_array(sparse.kron(sparse.diags(links.sum(axis=1)) - links, np.eye(2)))


class Coverage:
    """Which streets a city's cameras saw, and in which directions.

    A way is a directed edge: first each of the graph's E edges, then each reversed. It was seen if
    the view along it from its first node was.
    """

    def __init__(self, city: City, visits: Sequence[Visit]) -> None:
        self._graph, self._visits = city.graph, visits
        self._layers: list[City | Visit] = [city, *visits]
        self.start, self.end = np.concatenate([city.graph.edges, city.graph.edges[:, ::-1]]).T
        offset_m = city.graph.xy_m[self.end] - city.graph.xy_m[self.start]
        self.length_m, self.edge_deg = np.linalg.norm(offset_m, axis=1), bearing_deg(offset_m)
        self._is_street = self.length_m >= SAME_PLACE_M
        self._seen = self._has_seen(self.start, self.edge_deg) | ~self._is_street
        self.ways_seen = self._seen.reshape(2, -1).sum(axis=0)  # [E], from 0 to 2

    def summary(self) -> dict[str, Any]:
        """The figures that `city info --json` prints."""
        shares = [1.0, *(visit.coverage for visit in self._visits)]
        return {
            "visits": len(shares),
            "visit_coverage": {str(number): share for number, share in enumerate(shares, 1)},
            "nodes_seen": _shares(self._ways_at_nodes(), np.ones(len(self._graph))),
            "street_length_seen": _shares(self.ways_seen, self.length_m[: len(self.ways_seen)]),
            "record_next": [self._describe(ways) for ways in self.stretches()],
        }

    def stretches(self) -> list[list[int]]:
        """The longest runs of directed edges that were seen only in reverse, longest first."""
        missing = np.flatnonzero(~self._seen & (np.tile(self.ways_seen, 2) == 1)).tolist()
        leaving, onward = defaultdict(list), {}
        for way in missing:
            leaving[self.start[way]].append(way)
        for way in missing:
            others = leaving[self.end[way]]
            turn_deg = abs(wrap_deg(self.edge_deg[others] - self.edge_deg[way]))
            is_bend = self._graph.degree[self.end[way]] == 2
            if others and (is_bend or turn_deg.min() < _STRAIGHT_ON_DEG):
                onward[way] = others[turn_deg.argmin()]
        left, followed, found = set(missing), set(onward.values()), []
        for first in sorted(missing, key=followed.__contains__):  # a ring starts anywhere
            ways, way = [], first
            while way in left:
                left.remove(way)
                ways.append(way)
                way = onward.get(way, -1)
            found += [ways] if ways else []
        return sorted(found, key=lambda ways: -self.length_m[ways].sum())[:_STRETCHES]

    def _has_seen(self, nodes: np.ndarray, towards_deg: np.ndarray) -> np.ndarray:
        return np.any([each.has_seen(nodes, towards_deg) for each in self._layers], axis=0)

    def _ways_at_nodes(self) -> np.ndarray:
        """`[N]`: 2 if the view along each of a node's links was seen, 1 if some, and 0 if none.

        A dead end's street is taken to go on, and a node with no link to lie along its heading.
        """
        count = len(self._graph)
        node, edge_deg = self.start[self._is_street], self.edge_deg[self._is_street]
        alone = np.setdiff1d(np.arange(count), node)
        node, edge_deg = np.r_[node, alone], np.r_[edge_deg, self._graph.heading_deg[alone]]
        ends = np.bincount(node)[node] == 1
        node, edge_deg = np.r_[node, node[ends]], np.r_[edge_deg, edge_deg[ends] + 180]
        seen = np.bincount(node, self._has_seen(node, edge_deg), count)
        return (seen > 0).astype(int) + (seen == np.bincount(node))

    def _describe(self, ways: list[int]) -> dict[str, Any]:
        graph, first, last = self._graph, self.start[ways[0]], self.end[ways[-1]]
        names = [] if graph.street_name is None else np.tile(graph.street_name, 2)[ways].tolist()
        setting_out_deg = float(self.edge_deg[ways[0]])
        return {
            "from": [round(float(each[first]), 6) for each in (graph.lat_deg, graph.lng_deg)],
            "to": [round(float(each[last]), 6) for each in (graph.lat_deg, graph.lng_deg)],
            "length_m": round(float(self.length_m[ways].sum()), 1),
            "bearing_deg": round(setting_out_deg) % 360,
            "direction": _POINTS[round(setting_out_deg / 45) % 8],
            "street": ", ".join(dict.fromkeys(filter(None, names))) or None,
        }


def _shares(ways: np.ndarray, weight: np.ndarray) -> dict[str, float]:
    sums = np.bincount(ways, weight, 3)
    none, one, both = sums / max(sums.sum(), 1e-9)
    return {"both_ways": float(both), "one_way": float(one), "not_at_all": float(none)}
