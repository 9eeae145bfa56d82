"""Routes along a city's streets, some of which may be closed."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import networkx as nx
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from citynav.city.corridors import Corridors
from citynav.city.geodesy import bearing_deg
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.errors import CitynavError

OFF_ROUTE_M = 12.0
_NEAR_STREET_M = 25.0
_UNSEEN_COST, _CLOSED_COST = 3.0, 1e6  # for a metre
_BEHIND_M, _AHEAD_M = 10.0, 30.0
_JUNCTION_M = 6.0


class Route:
    """A line `[K, 2]`, and how far along it a robot has come."""

    def __init__(self, points_m: np.ndarray) -> None:
        self.points_m = points_m
        self._steps_m = np.diff(points_m, axis=0, append=points_m[-1:])
        self._lengths_m = np.linalg.norm(self._steps_m, axis=1)
        self._starts_m = self._lengths_m.cumsum() - self._lengths_m
        self.along_m = 0.0

    @property
    def left_m(self) -> float:
        return float(self._starts_m[-1] - self.along_m)

    def track(self, xy_m: np.ndarray) -> float:
        """Note where the robot is, and give its distance from the line.

        The part near its last place is preferred, since a route may pass close by itself.
        """
        offsets_m, lengths_m = xy_m - self.points_m, self._lengths_m.clip(min=1e-9)
        share = ((offsets_m * self._steps_m).sum(axis=1) / lengths_m**2).clip(0, 1)
        aside_m = np.linalg.norm(offsets_m - share[:, None] * self._steps_m, axis=1)
        along_m = self._starts_m + share * self._lengths_m
        is_far = (along_m < self.along_m - _BEHIND_M) | (along_m > self.along_m + _AHEAD_M)
        nearest = (aside_m + OFF_ROUTE_M * is_far).argmin()
        self.along_m = float(along_m[nearest])
        return float(aside_m[nearest])

    def ahead(self, distances_m: Sequence[float] | np.ndarray) -> np.ndarray:
        """The points `[D, 2]` that lie so much further along, or else its end."""
        marks_m = self.along_m + np.asarray(distances_m)
        return np.column_stack(
            [np.interp(marks_m, self._starts_m, axis) for axis in self.points_m.T]
        )


class Router:
    """It prefers the directions in which a camera has seen a street, in the city or a visit."""

    def __init__(self, city: City, visits: Sequence[Visit] = ()) -> None:
        graph = self._graph = city.graph
        self._corridors = Corridors(graph, np.arange(len(graph)))
        self._start, self._end = np.concatenate([graph.edges, graph.edges[:, ::-1]]).T
        offsets_m = graph.xy_m[self._end] - graph.xy_m[self._start]
        layers: list[City | Visit] = [city, *visits]
        seen = np.any([each.has_seen(self._start, bearing_deg(offsets_m)) for each in layers], 0)
        self._lengths_m = np.linalg.norm(offsets_m, axis=1).clip(min=0.01)
        self._rates = np.where(seen, 1.0, _UNSEEN_COST)
        self._closed: dict[frozenset[int], list[int]] = {}  # each stretch's nodes, in order
        self._closed_links: set[tuple[int, int]] = set()
        self._plan: tuple[int, np.ndarray, np.ndarray] | None = None

    @property
    def closed(self) -> list[list[int]]:
        """The nodes of each closed stretch, from one junction to the next."""
        return list(self._closed.values())

    def stretch_at(self, xy_m: np.ndarray) -> list[int]:
        if np.isfinite(xy_m).all():
            ends, _, aside_m = self._corridors.footing(xy_m)
            if aside_m <= _NEAR_STREET_M:
                first, second = ends.tolist()
                onwards = self._to_junction(first, second)
                if onwards[-1] == first and self._graph.degree[first] == 2:  # a ring
                    return [first, *onwards]
                return [*reversed(self._to_junction(second, first)), *onwards]
        raise CitynavError(f"no street lies within {_NEAR_STREET_M:g} m")

    def set_closed(self, stretch: list[int], closed: bool) -> None:
        self._closed.pop(frozenset(stretch), None)
        if closed:
            self._closed[frozenset(stretch)] = stretch
        links = {link for each in self.closed for link in pairwise(each)}
        self._closed_links, self._plan = links | {link[::-1] for link in links}, None

    def closed_depth_m(self, xy_m: np.ndarray) -> float:
        """How far into a closed stretch a point lies. Its first metres belong to the junction."""
        if not (stretch := self._closed_stretch_at(xy_m)):
            return 0.0
        mouths = [end for end in (stretch[0], stretch[-1]) if self._graph.degree[end] > 2]
        depth_m = np.linalg.norm(self._graph.xy_m[mouths] - xy_m, axis=1).min(initial=np.inf)
        return max(float(depth_m) - _JUNCTION_M, 0.0)

    def route(self, xy_m: np.ndarray, goal: int) -> Route | None:
        """None if every way is closed. A robot that is in a closed stretch may leave it."""
        costs, onward = self._ways_to(goal)
        ends, share, _ = self._corridors.footing(xy_m)
        ends_m, link = self._graph.xy_m[ends], tuple(ends.tolist())
        foot_m = ends_m[0] + share * (ends_m[1] - ends_m[0])
        rate = _CLOSED_COST if link in self._closed_links else 1.0
        totals = costs[ends] + rate * np.linalg.norm(ends_m - foot_m, axis=1)
        if not np.isfinite(totals.min()):
            return None
        nodes = [link[totals.argmin()]]
        while nodes[-1] != goal:
            nodes.append(int(onward[nodes[-1]]))
        own = self._closed_stretch_at(xy_m) if self.closed_depth_m(xy_m) else []
        allowed = {*pairwise(own), *pairwise(reversed(own))}
        if self._closed_links.intersection(pairwise(nodes)) - allowed:
            return None
        return Route(np.vstack([foot_m, self._graph.xy_m[nodes]]))

    def _closed_stretch_at(self, xy_m: np.ndarray) -> list[int]:
        link = tuple(self._corridors.footing(xy_m).ends.tolist())
        found = (each for each in self.closed if {link, link[::-1]} & set(pairwise(each)))
        return next(found, []) if link in self._closed_links else []

    def _ways_to(self, goal: int) -> tuple[np.ndarray, np.ndarray]:
        """From each node, the cost of the best way and the next node on it."""
        if self._plan is None or self._plan[0] != goal:
            links = zip(self._start.tolist(), self._end.tolist(), strict=True)
            shut = [link in self._closed_links for link in links] if self._closed else False
            costs = self._lengths_m * np.where(shut, _CLOSED_COST, self._rates)
            backwards = csr_array((costs, (self._end, self._start)), (len(self._graph),) * 2)
            totals, onward = dijkstra(backwards, indices=goal, return_predecessors=True)
            self._plan = goal, totals, onward
        return self._plan[1:]

    @cached_property
    def _streets(self) -> nx.Graph:
        return self._graph.to_networkx()

    def _to_junction(self, behind: int, node: int) -> list[int]:
        start, nodes = behind, [node]
        while self._graph.degree[node] == 2 and node != start:
            behind, node = node, next(each for each in self._streets[node] if each != behind)
            nodes.append(node)
        return nodes
