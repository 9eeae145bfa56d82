"""The instruction games' routes: drawn for any city and put into English, or read from a file."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.city.store import City
from citynav.city.tables import LATITUDE, LONGITUDE, Column, read_table
from citynav.envs.streets import street_exits
from citynav.errors import CitynavError
from citynav.files import replace_file, spreadsheet_text

_LEAST_LINK_M = 1e-3  # a sparse matrix may take a length of zero for no link
_SIGHT_M = 8.0  # bearings are taken over at least this, as a junction's own links can be tiny
_STRAIGHT_DEG, _TURN_DEG, _SHARP_DEG = 30.0, 55.0, 135.0
_COMPASS = ("north", "northeast", "east", "southeast", "south", "southwest", "west", "northwest")
MAX_ROUTES, MAX_INSTRUCTIONS = 100_000, 100
_SHORTEST_M, _LONGEST_M = 100.0, 1000.0
_MOST_LINKS = 300  # so that a route fits an episode where nodes stand close together
_TRIES = 1000
_COLUMNS = (
    Column(("route", "routeindex", "trajectory", "trajectoryindex", "trajectoryid"), 1e15),
    Column(("waypoint", "waypointindex", "step"), 1e15),
    LATITUDE,
    LONGITUDE,
    Column(("heading", "headingdeg", "yaw"), 360),
    Column(("length", "lengthm", "distance"), 1e9),
    Column(("pano", "panoid", "id", "node")),
    Column(("instruction", "instructions", "text"), prose=True),
)


class Waypoint(NamedTuple):
    node: int
    heading_deg: float  # of its thumbnail, and of an agent that starts here
    length_m: float  # to the next waypoint; at the goal, of the whole route
    text: str


Route = tuple[Waypoint, ...]  # the start first and the goal last


def plain_text(text: str) -> str:
    """One line, with no tab to split a file's row and no bar to split an observation."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip().replace("|", "/")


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


def describe(paths: Paths, nodes: list[int], max_instructions: int) -> Route:
    """The route along `nodes`, which ends early if it would take more instructions."""
    walk = _Walk(paths, nodes)
    stops = [0, *walk.decisions(), len(nodes) - 1][: max_instructions + 1]
    route = []
    for here, there in pairwise(stops):
        length_m = round(float(walk.along_m[there] - walk.along_m[here]), 1)
        end = " to your destination" if there == stops[-1] else ""
        text = f"{walk.order(here)} and go {_rounded_m(length_m)} m{end}."
        route.append(Waypoint(nodes[here], _heading(walk.out_deg[here]), length_m, text))
    goal, whole_m = stops[-1], round(float(walk.along_m[stops[-1]]), 1)
    return *route, Waypoint(nodes[goal], _heading(walk.in_deg[goal]), whole_m, "You have arrived.")


class _Walk:
    """A path's geometry. Its methods take a place along the path, and not a node."""

    def __init__(self, paths: Paths, nodes: list[int]) -> None:
        self._paths, self._nodes = paths, nodes
        xy_m = paths.graph.xy_m[nodes]
        self.along_m = np.append(0, np.linalg.norm(np.diff(xy_m, axis=0), axis=1).cumsum())
        self._after = np.searchsorted(self.along_m, self.along_m + _SIGHT_M).clip(0, len(nodes) - 1)
        self._before = (np.searchsorted(self.along_m, self.along_m - _SIGHT_M) - 1).clip(0)
        self.in_deg = bearing_deg(xy_m - xy_m[self._before])
        self.out_deg = bearing_deg(xy_m[self._after] - xy_m)
        self._turn_deg = wrap_deg(self.out_deg - self.in_deg)
        self._names = [plain_text(paths.street_name(a, b)) for a, b in pairwise(nodes)]

    def decisions(self) -> list[int]:
        """Where an instruction is due. Of several within sight, the sharpest turn stands."""
        chosen: list[int] = []
        inside = np.minimum(self.along_m, self.along_m[-1] - self.along_m) >= _SIGHT_M / 2
        due = (at for at in np.flatnonzero(inside).tolist() if self._verb(at))
        for at in sorted(due, key=lambda at: -abs(self._turn_deg[at])):
            if not any(self._before[at] < other < self._after[at] for other in chosen):
                chosen.append(at)
        return sorted(chosen)

    def order(self, at: int) -> str:
        name = self._names[self._after[at] - 1]
        if at == 0:
            verb, link = f"Head {_COMPASS[round(self.out_deg[0] / 45) % 8]}", "on"
        else:
            verb = self._verb(at)
            link = "to stay on" if name == self._names[self._before[at]] else "onto"
        return f"{verb} {link} {name}" if name else verb

    def _verb(self, at: int) -> str:
        """Empty where the way on is plain."""
        turn_deg = self._turn_deg[at]
        side = "right" if turn_deg > 0 else "left"
        if abs(turn_deg) >= _TURN_DEG:
            return f"Turn sharp {side}" if abs(turn_deg) >= _SHARP_DEG else f"Turn {side}"
        ends, exits_deg = self._paths.exits(self._nodes[at])
        if len(ends) > 2:
            if abs(turn_deg) >= _STRAIGHT_DEG:
                return f"Bear {side}"
            others_deg = wrap_deg(exits_deg[~np.isin(ends, self._nodes)] - self.in_deg[at])
            rivals_deg = others_deg[abs(others_deg) < _STRAIGHT_DEG]
            if len(rivals_deg):
                return _fork(turn_deg, rivals_deg)
        name = self._names[at]
        renamed = name != self._names[at - 1] and name != self._names[self._before[at]]
        return "Continue" if name and renamed and name == self._names[self._after[at] - 1] else ""


def _fork(turn_deg: float, rivals_deg: np.ndarray) -> str:
    if (rivals_deg > turn_deg).all():
        return "Keep left"
    return "Keep right" if (rivals_deg < turn_deg).all() else "Take the middle way"


def _heading(exact_deg: float) -> float:
    return round(float(exact_deg), 1) % 360


def _rounded_m(length_m: float) -> int:
    return max(round(length_m), 1) if length_m < 20 else round(length_m / 10) * 10


def generate_routes(city: City, count: int, seed: int, max_instructions: int) -> list[Route]:
    """Shortest paths between random nodes. A larger `count` only adds routes at the end."""
    paths, rng = Paths(city.graph), np.random.default_rng(seed)
    starts = np.flatnonzero(city.graph.degree)
    routes = []
    for _ in range(count):
        tries = rng.choice(starts, _TRIES).tolist() if len(starts) else []
        drawn = (_draw(paths, start, rng, max_instructions) for start in tries)
        if (route := next(filter(None, drawn), None)) is None:
            raise CitynavError(f"{city.path} is too small for routes: none takes two links")
        routes.append(route)
    return routes


def _draw(
    paths: Paths, start: int, rng: np.random.Generator, max_instructions: int
) -> Route | None:
    """None if the agent would start where its goal already counts."""
    distance_m, back = paths.towards(start, _LONGEST_M)
    reached = np.flatnonzero(np.isfinite(distance_m))
    least_m = min(_SHORTEST_M, distance_m[reached].max())
    nodes = [int(rng.choice(reached[distance_m[reached] >= least_m]))]
    while nodes[-1] != start:
        nodes.append(int(back[nodes[-1]]))
    if len(nodes) < 3:
        return None
    route = describe(paths, nodes[::-1][: _MOST_LINKS + 1], max_instructions)
    return None if start in paths.neighbours(route[-1].node) else route


class _Row(NamedTuple):
    line: int
    route: int
    place: int  # along the route
    waypoint: Waypoint


def read_routes(path: Path, city: City) -> list[Route]:
    by_route = groupby(_rows(path, city), lambda row: row.route)
    return [_route(path, city, list(rows)) for _, rows in by_route]


def write_routes(path: Path, city: City, routes: Iterable[Route]) -> None:
    """With no header and no quoting, as StreetLearn reads neither."""
    graph = city.graph
    lines = (
        f"{number}\t{index}\t{graph.lat_deg[node]:.7f}\t{graph.lng_deg[node]:.7f}"
        f"\t{heading_deg:.1f}\t{length_m:.1f}\t{spreadsheet_text(graph.ids[node])}\t{text}\n"
        for number, route in enumerate(routes)
        for index, (node, heading_deg, length_m, text) in enumerate(route)
    )
    replace_file(path, "".join(lines).encode())


def _rows(path: Path, city: City) -> Iterator[_Row]:
    ids = city.graph.ids.tolist()
    nodes = {name: node for node, each in enumerate(ids) for name in (spreadsheet_text(each), each)}
    for line, (route, index, _, _, heading_deg, length_m, pano, text) in read_table(path, _COLUMNS):
        where = f"{path}, line {line}"
        if route % 1 or index % 1:
            raise CitynavError(f"{where}: route {route:g} and waypoint {index:g} must be whole")
        if length_m < 0:
            raise CitynavError(f"{where}: length is {length_m:g}, which is below zero")
        if pano not in nodes:
            raise CitynavError(
                f"{where}: {city.path} has no pano {pano!r}; the routes are of another city,"
                " or leave this region"
            )
        waypoint = Waypoint(nodes[pano], heading_deg % 360, length_m, plain_text(text))
        yield _Row(line, int(route), int(index), waypoint)


def _route(path: Path, city: City, rows: list[_Row]) -> Route:
    if len(rows) < 2:
        raise CitynavError(
            f"{path}, line {rows[0].line}: route {rows[0].route} has one row, and needs a start"
            " and a goal on rows that follow each other"
        )
    for before, row in pairwise(rows):
        where = f"{path}, line {row.line}"
        if row.place <= before.place:
            raise CitynavError(
                f"{where}: waypoint {row.place} of route {row.route} follows waypoint"
                f" {before.place}; list each once, in order"
            )
        if city.graph.piece[row.waypoint.node] != city.graph.piece[before.waypoint.node]:
            raise CitynavError(f"{where}: no street of {city.path} leads here from the row above")
    return tuple(row.waypoint for row in rows)
