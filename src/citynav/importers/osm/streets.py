"""A street graph from OpenStreetMap's ways. Two ways meet only where they share a node."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from citynav.city.build import check_node_count
from citynav.city.geodesy import LocalFrame, bearing_deg
from citynav.city.graph import StreetGraph, street_names, undirected_edges
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.osm.file import OsmFile, open_osm
from citynav.importers.source import MAX_UNCUT_NODES, Reading, Skipped, Source
from citynav.progress import progress_bar

MIN_SPACING_M = 1.0
_PRIVATE = "private roads, which --private-roads takes"
_UNPLACED = "parts of ways whose nodes the file lacks"
_QUERY = "end an Overpass query with `out geom;`"
_MAIN = ("motorway", "trunk", "primary", "secondary", "tertiary")
_STREETS = {*_MAIN, *(f"{kind}_link" for kind in _MAIN)}
_STREETS |= {"residential", "unclassified", "living_street", "pedestrian", "service", "road"}
_PATHS = {"footway", "path", "cycleway", "track"}
_NO_THROUGH_WAY = {"driveway", "parking_aisle", "drive-through", "emergency_access"}
_FOR_WALKING = {"footway", "path", "pedestrian"}
_PUBLIC_MODES = ("foot", "bicycle", "vehicle", "motor_vehicle", "motorcar")
_CLOSED = {"private", "no"}
_OPEN = {"yes", "designated", "official", "permissive", "destination"}


def read_streets(path: Path, how: Reading) -> Source:
    if how.spacing < MIN_SPACING_M:
        raise CitynavError(f"--spacing must be at least {MIN_SPACING_M:g} m for OpenStreetMap")
    skipped = Skipped()
    with reading(path):
        file = open_osm(path)
        # OpenStreetMap's own nodes are counted first, as a graph takes ten times the memory.
        points: set[int] = set()
        for way in _streets(file, how, Skipped(), "counting streets"):
            points.update(file.node_ids(way))
            _check_count(path, len(points))
        del points
        ways = _ways(file, how, skipped)
        if not ways:
            cause = _why_no_streets(file, how, skipped)
            raise CitynavError("; ".join([f"{path} holds no streets{cause}", *skipped.lines()]))
    return Source(_resampled(path, ways, how), skipped=skipped)


def _streets(file: OsmFile, how: Reading, skipped: Skipped, task: str) -> Iterator[Any]:
    for way in progress_bar(file.ways(), task, unit=" ways"):
        if not is_street(way.tags, how.footpaths):
            continue
        if how.private_roads or not is_private(way.tags):
            yield way
        else:
            skipped[_PRIVATE].append(f"way {way.id}")


def _ways(file: OsmFile, how: Reading, skipped: Skipped) -> nx.Graph:
    """OpenStreetMap's own nodes with their `place`, and links with `tunnel` and `name`."""
    ways = nx.Graph()
    for way in _streets(file, how, skipped, "reading streets"):
        nodes = file.nodes(way)
        if not (nodes and all(place for _, place in nodes)):
            skipped[_UNPLACED].append(f"way {way.id}")
        for (a, a_place), (b, b_place) in pairwise(nodes):
            if a_place and b_place and a != b:
                ways.add_nodes_from([(a, {"place": a_place}), (b, {"place": b_place})])
                name = way.tags.get("name") or ways.get_edge_data(a, b, {}).get("name", "")
                ways.add_edge(a, b, tunnel=way.tags.get("tunnel") == "yes", name=name)
    return ways


def _why_no_streets(file: OsmFile, how: Reading, skipped: Skipped) -> str:
    if _UNPLACED in skipped:
        return f" with positions: {_QUERY}"
    if _PRIVATE in skipped:
        return " that are open to the public"
    if not any(True for _ in file.ways()):
        return ": it has no ways at all"
    if not any(len(way.tags) for way in file.ways()):
        return f": its ways have no tags, as after `out skel` or `out ids`; {_QUERY}"
    return "" if how.footpaths else "; --footpaths takes paths too"


def _resampled(path: Path, ways: nx.Graph, how: Reading) -> StreetGraph:
    """Keeps junctions, ends and tunnel portals, and spaces the nodes between them evenly."""
    lat_deg, lng_deg = np.array([place for _, place in ways.nodes(data="place")]).T
    frame = LocalFrame.around(lat_deg, lng_deg)
    xy_m = dict(zip(ways, frame.to_xy_m(lat_deg, lng_deg), strict=True))
    stretches = []
    for chain in _chains(ways):
        line_m = np.array([xy_m[node] for node in chain])
        along_m = np.append(0, np.linalg.norm(np.diff(line_m, axis=0), axis=1).cumsum())
        steps = max(round(along_m[-1] / how.spacing), 3 if chain[0] == chain[-1] else 1)
        stretches.append((chain, line_m, along_m, steps))
    ends = {chain[end] for chain, *_ in stretches for end in (0, -1)}
    _check_count(path, nodes := len(ends) + sum(steps - 1 for *_, steps in stretches))
    if how.is_whole:
        check_node_count(nodes)
    rows: dict[str, int] = {}
    names: dict[tuple[int, int], str] = {}  # by link, the lower row first
    poses, in_the_open = [], set()
    for chain, line_m, along_m, steps in stretches:
        stops_m = np.linspace(0, along_m[-1], steps + 1)
        points_m = np.stack([np.interp(stops_m, along_m, axis) for axis in line_m.T], axis=1)
        between = (f"n{chain[0]}-{chain[1]}-{step}" for step in range(1, steps))
        ids = [f"n{chain[0]}", *between, f"n{chain[-1]}"]
        headings_deg = bearing_deg(np.gradient(points_m, axis=0))
        for node_id, point_m, heading_deg in zip(ids, points_m, headings_deg, strict=True):
            if node_id not in rows:
                rows[node_id] = len(rows)
                poses.append((*point_m, heading_deg))
        # A name may change between two nodes: a link takes the one at its middle.
        parts = np.searchsorted(along_m[1:-1], (stops_m[:-1] + stops_m[1:]) / 2)
        for (a, b), part in zip(pairwise(rows[node_id] for node_id in ids), parts, strict=True):
            names[min(a, b), max(a, b)] = ways.edges[chain[part], chain[part + 1]]["name"]
        if not ways.edges[chain[:2]]["tunnel"]:
            in_the_open.update(ids)
    table, edges = np.array(poses), undirected_edges(names)
    return StreetGraph(
        np.array(list(rows)),
        *frame.to_lat_lng(table[:, :2]),
        heading_deg=table[:, 2].copy(),
        edges=edges,
        in_tunnel=np.array([node_id not in in_the_open for node_id in rows]),
        street_name=street_names(names[a, b] for a, b in edges.tolist()),
    )


def _chains(ways: nx.Graph) -> Iterator[list[int]]:
    """Each stretch of street between junctions, ends and portals once, and each lone ring."""
    stops = {
        node
        for node, links in ways.adjacency()
        if len(links) != 2 or len({link["tunnel"] for link in links.values()}) > 1
    }
    walked: set[tuple[int, int]] = set()
    for start in [*sorted(stops), *sorted(ways)]:
        for second in sorted(ways[start]):
            if (start, second) in walked:
                continue
            chain = [start, second]
            while chain[-1] not in stops and chain[-1] != start:
                chain.append(next(node for node in ways[chain[-1]] if node != chain[-2]))
            walked.update(pairwise(chain), pairwise(reversed(chain)))
            yield chain


def _check_count(path: Path, nodes: int) -> None:
    if nodes > MAX_UNCUT_NODES:
        raise CitynavError(
            f"{path} has streets for more than the {MAX_UNCUT_NODES:,} nodes allowed:"
            " cut the city out with `osmium extract`"
        )


def is_street(tags: Mapping[str, str], footpaths: bool) -> bool:
    kind = tags.get("highway")
    if kind in _PATHS:
        wanted = footpaths and tags.get("footway") != "sidewalk"
    else:
        wanted = kind in _STREETS and tags.get("service") not in _NO_THROUGH_WAY
    return wanted and tags.get("area") != "yes" and tags.get("indoor", "no") == "no"


def is_private(tags: Mapping[str, str]) -> bool:
    """A tag for one way of travelling, such as `foot=yes`, overrides the general `access`."""
    access = _values(tags, "access")
    closed = bool(access & _CLOSED and not access & _OPEN) or (
        tags.get("highway") in _FOR_WALKING and tags.get("foot") == "private"
    )
    return closed and not any(_values(tags, mode) & _OPEN for mode in _PUBLIC_MODES)


def _values(tags: Mapping[str, str], key: str) -> set[str]:
    return {value.strip() for value in tags.get(key, "").lower().split(";")}
