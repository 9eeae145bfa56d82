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
from citynav.envs.world import street_exits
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


def _plain_text(text: str) -> str:
    """One line, with no tab to split a file's row and no bar to split an observation."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip().replace("|", "/")


class Paths:
    """The shortest paths in metres along a city's links, and the names of its streets."""

    def __init__(self, graph: StreetGraph) -> None:
        self.graph, self._exits = graph, street_exits(graph)
        a, b = np.concatenate([graph.edges, graph.edges[:, ::-1]]).T
        length_m = np.linalg.norm(graph.xy_m[a] - graph.xy_m[b], axis=1).clip(_LEAST_LINK_M)
        self._length_m = csr_matrix((length_m, (a, b)), shape=(len(graph), len(graph)))
        named = () if graph.street_name is None else enumerate(graph.street_name)
        self._names = {frozenset(graph.edges[link].tolist()): name for link, name in named}
        self._target, self._next_node = -1, np.zeros(0)  # of the latest search, which is reused

    def towards(self, node: int, limit_m: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
        """Each node's distance to `node`, `[N]`, and its next node on the way, or below zero."""
        return dijkstra(self._length_m, indices=node, return_predecessors=True, limit=limit_m)

    def exits(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that the streets from `node` lead to, and their bearings."""
        rows = slice(*self._exits.start[node : node + 2])
        return self._exits.node[rows], self._exits.bearing_deg[rows]

    def neighbours(self, node: int) -> set[int]:
        """The nodes linked to `node`, or to another in the same place."""
        linked = self._length_m.indices[slice(*self._length_m.indptr[node : node + 2])]
        return {*linked.tolist(), *self.exits(node)[0].tolist()}

    def street_name(self, a: int, b: int) -> str:
        return self._names.get(frozenset((a, b)), "")

    def nodes_between(self, node: int, target: int) -> Iterator[int]:
        if target != self._target:
            self._target, self._next_node = target, self.towards(target)[1]
        return _follow(self._next_node, node)

    def next_turn(self, node: int, target: int, facing_deg: float) -> tuple[str, float]:
        """The next node's id and the clockwise turn towards it; "" and 0 at the target."""
        xy_m = self.graph.xy_m
        for to in self.nodes_between(node, target):
            if math.dist(xy_m[to], xy_m[node]) >= SAME_PLACE_M:
                turn_deg = wrap_deg(bearing_deg(xy_m[to] - xy_m[node]) - facing_deg)
                return str(self.graph.ids[to]), float(turn_deg)
        return "", 0.0


def _follow(next_node: np.ndarray, node: int) -> Iterator[int]:
    while node >= 0:
        yield node
        node = int(next_node[node])


def describe(paths: Paths, nodes: list[int], max_instructions: int) -> Route:
    """The route along `nodes`, which ends early if it would take more instructions."""
    directions = _Directions(paths, nodes)
    stops = [0, *directions.decisions(), len(nodes) - 1][: max_instructions + 1]
    route = []
    for here, there in pairwise(stops):
        length_m = round(float(directions.along_m[there] - directions.along_m[here]), 1)
        end = " to your destination" if there == stops[-1] else ""
        text = f"{directions.order(here)} and go {_rounded_m(length_m)} m{end}."
        route.append(Waypoint(nodes[here], _heading(directions.out_deg[here]), length_m, text))
    goal, whole_m = stops[-1], round(float(directions.along_m[stops[-1]]), 1)
    return *route, Waypoint(
        nodes[goal], _heading(directions.in_deg[goal]), whole_m, "You have arrived."
    )


class _Directions:
    """Finds and words the turns of a path. `at` is an index into the path, and not a node."""

    def __init__(self, paths: Paths, nodes: list[int]) -> None:
        self._paths, self._nodes = paths, nodes
        xy_m = paths.graph.xy_m[nodes]
        self.along_m = np.append(0, np.linalg.norm(np.diff(xy_m, axis=0), axis=1).cumsum())
        self._after = np.searchsorted(self.along_m, self.along_m + _SIGHT_M).clip(0, len(nodes) - 1)
        self._before = (np.searchsorted(self.along_m, self.along_m - _SIGHT_M) - 1).clip(0)
        self.in_deg = bearing_deg(xy_m - xy_m[self._before])
        self.out_deg = bearing_deg(xy_m[self._after] - xy_m)
        self._turn_deg = wrap_deg(self.out_deg - self.in_deg)
        self._names = [_plain_text(paths.street_name(a, b)) for a, b in pairwise(nodes)]

    def decisions(self) -> list[int]:
        """The indices that get an instruction. Of several within sight, the sharpest turn does."""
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
        """The words for the turn, or "" where none is needed."""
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
    """A route to a random node, or None if it would end next to its start."""
    distance_m, back = paths.towards(start, _LONGEST_M)
    reached = np.flatnonzero(np.isfinite(distance_m))
    least_m = min(_SHORTEST_M, distance_m[reached].max())
    nodes = list(_follow(back, int(rng.choice(reached[distance_m[reached] >= least_m]))))
    if len(nodes) < 3:
        return None
    route = describe(paths, nodes[::-1][: _MOST_LINKS + 1], max_instructions)
    return None if start in paths.neighbours(route[-1].node) else route


def write_routes(path: Path, city: City, routes: Iterable[Route]) -> None:
    """Write StreetLearn's format, which has no header and no quoting."""
    graph = city.graph
    lines = (
        f"{number}\t{index}\t{graph.lat_deg[node]:.7f}\t{graph.lng_deg[node]:.7f}"
        f"\t{heading_deg:.1f}\t{length_m:.1f}\t{spreadsheet_text(graph.ids[node])}\t{text}\n"
        for number, route in enumerate(routes)
        for index, (node, heading_deg, length_m, text) in enumerate(route)
    )
    replace_file(path, "".join(lines).encode())


def read_routes(path: Path, city: City) -> list[Route]:
    """Read a file in StreetLearn's format, in which each route's rows follow each other."""
    ids, piece, routes = city.graph.ids.tolist(), city.graph.piece, []
    nodes = {name: node for node, each in enumerate(ids) for name in (spreadsheet_text(each), each)}
    for number, rows in groupby(read_table(path, _COLUMNS), lambda row: row[1][0]):
        route, previous = list[Waypoint](), -math.inf
        for line, (_, index, _, _, heading_deg, length_m, pano, text) in rows:
            where = f"{path}, line {line}"
            if number % 1 or index % 1:
                raise CitynavError(
                    f"{where}: route {number:g} and waypoint {index:g} must be whole"
                )
            if length_m < 0:
                raise CitynavError(f"{where}: length is {length_m:g}, which is below zero")
            if pano not in nodes:
                raise CitynavError(
                    f"{where}: {city.path} has no pano {pano!r}; the routes are of another city,"
                    " or leave this region"
                )
            if index <= previous:
                raise CitynavError(
                    f"{where}: waypoint {int(index)} of route {int(number)} follows waypoint"
                    f" {int(previous)}; list each once, in order"
                )
            if route and piece[nodes[pano]] != piece[route[-1].node]:
                raise CitynavError(
                    f"{where}: no street of {city.path} leads here from the row above"
                )
            route.append(Waypoint(nodes[pano], heading_deg % 360, length_m, _plain_text(text)))
            previous = index
        if len(route) < 2:
            raise CitynavError(
                f"{where}: route {int(number)} has one row, and needs a start and a goal on rows"
                " that follow each other"
            )
        routes.append(tuple(route))
    return routes
