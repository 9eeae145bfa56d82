"""Routes along a city's taught paths, and along its links where none was taught."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from citynav.city.geodesy import as_complex, bearing_deg
from citynav.city.paths.store import TaughtPaths
from citynav.city.store import City
from citynav.city.view_synthesis import Corridors
from citynav.city.visits import Visit
from citynav.errors import CitynavError
from citynav.importers.assembly.sequences import runs, thinned
from citynav.robot.odometry import Pose

OFF_ROUTE_M = 12.0
_END_M, _GRAPH_END_M = 0.12, 0.5  # from which a route, or one of its legs, counts as driven
_NEAR_STREET_M, _JUNCTION_M = 25.0, 6.0
_BEHIND_M, _AHEAD_M = 10.0, 30.0
# Costs of a metre: in a direction that no camera saw, against a taught one, in a closed street.
_UNSEEN_COST, _REVERSE_COST, _CLOSED_COST = 3.0, 6.0, 1e6
_GAP_COST, _TURN_COST_M = 2.0, 3.0  # for a metre between two paths, and for a radian
_CHANGE_M, _BRIDGE_M = 1.0, 2.5  # the widest gap between paths, and straight on from one's end
_SEGMENT_M, _ABREAST_M, _TAUGHT_NODE_M = 0.3, 0.5, 7.5
_RUN_IN_M, _JOINING_M, _BLOCKED_M = 2.0, 10.0, 1.5


class Goal(NamedTuple):
    xy_m: complex
    ends: tuple[int, ...]  # the segments by which a route may come to it
    run_in: tuple[int, ...] = ()  # those that must then follow, for a named place's own pass
    is_taught: bool = False


class Route:
    """A line `[K, 2]`, and how far along it a robot has come.

    It turns round at the points `u_turns`, and is driven one leg at a time.
    """

    def __init__(
        self, points_m: np.ndarray, is_taught: np.ndarray | None = None, u_turns: Sequence[int] = ()
    ) -> None:
        self.points_m, self._points = points_m, as_complex(points_m)
        self._steps = np.diff(self._points, append=self._points[-1:])
        self._starts_m = abs(self._steps).cumsum() - abs(self._steps)
        self._legs = [*pairwise([0, *u_turns, len(points_m) - 1])]
        is_taught = np.zeros(len(points_m), bool) if is_taught is None else is_taught
        left_graph_m = np.maximum.accumulate(np.where(is_taught, -np.inf, self._starts_m))
        self._is_taught = is_taught & (self._starts_m - left_graph_m > _JOINING_M)
        self.along_m, self._at = 0.0, 0

    @property
    def left_m(self) -> float:
        return float(self._starts_m[-1] - self.along_m)

    @property
    def leg_left_m(self) -> float:
        return float(self._starts_m[self._legs[0][1]] - self.along_m)

    @property
    def is_taught(self) -> bool:
        """Whether the robot is on a taught path, past the first metres in which it joins one."""
        return bool(self._is_taught[self._at])

    @property
    def is_at_end(self) -> bool:
        return self.left_m < (_END_M if self.is_taught else _GRAPH_END_M)

    @property
    def yaw_rad(self) -> float:
        behind, ahead = as_complex(self.ahead([-_SEGMENT_M, _SEGMENT_M]))
        return float(np.angle(ahead - behind))

    def track(self, xy_m: Sequence[float] | np.ndarray) -> float:
        """Notes where the robot is, and returns how far to the left of the line that is.

        The part near its last place is preferred, since a route may pass close by itself.
        """
        if self._legs[1:] and self.leg_left_m < _END_M:
            del self._legs[0]
        first, last = self._legs[0]
        leg = slice(first, max(last, first + 1))
        share, offsets = _project(self._points[leg], self._steps[leg], complex(xy_m[0], xy_m[1]))
        along_m = self._starts_m[leg] + share * abs(self._steps[leg])
        is_far = (along_m < self.along_m - _BEHIND_M) | (along_m > self.along_m + _AHEAD_M)
        nearest = int((abs(offsets) + OFF_ROUTE_M * is_far).argmin())
        self.along_m, self._at = float(along_m[nearest]), first + nearest
        offset = offsets[nearest]
        return math.copysign(abs(offset), (offset * self._steps[self._at].conj()).imag)

    def ahead(self, distances_m: Sequence[float] | np.ndarray) -> np.ndarray:
        """The points `[D, 2]` that lie so much further along, or else the end of the leg."""
        marks_m = (self.along_m + np.asarray(distances_m)).clip(*self._starts_m[[*self._legs[0]]])
        return np.column_stack(
            [np.interp(marks_m, self._starts_m, axis) for axis in self.points_m.T]
        )


def _project(
    starts: np.ndarray, steps: np.ndarray, place: complex
) -> tuple[np.ndarray, np.ndarray]:
    """How far along each segment a place lies, from 0 to 1, and its offset from there."""
    share = (((place - starts) * steps.conj()).real / (abs(steps) ** 2 + 1e-18)).clip(0, 1)
    return share, place - starts - share * steps


class _Segments(NamedTuple):
    """S directed segments. Places are complex numbers."""

    start: np.ndarray
    end: np.ndarray
    nodes: np.ndarray  # [S, 2], of the link that it is, or that it runs beside
    rate: np.ndarray  # its cost for a metre
    is_taught: np.ndarray
    is_loose: np.ndarray  # whether a taught pass ends with it

    @property
    def step(self) -> np.ndarray:
        return self.end - self.start


class Router:
    """Plans over directed segments, so that a turn has a cost and a pass keeps its direction.

    On links it prefers the directions in which a camera has seen a street, in the city or a visit.
    """

    def __init__(
        self, city: City, visits: Sequence[Visit] = (), paths: TaughtPaths | None = None
    ) -> None:
        graph = self._graph = city.graph
        self._corridors = Corridors(graph, np.arange(len(graph)))
        self._places, on_path = as_complex(graph.xy_m), np.zeros(len(graph), bool)
        parts = [self._along(paths)] if paths else []
        if parts:
            away_m, nearest = _tree(parts[0].start).query(graph.xy_m)
            on_path = away_m < _TAUGHT_NODE_M
            self._places = np.where(on_path, parts[0].start[nearest], self._places)
        # A link between two nodes of paths may cut through a building.
        links = graph.edges[~on_path[graph.edges].all(axis=1)]
        nodes = np.concatenate([links, links[:, ::-1]])
        start, end = self._places[nodes.T]
        facing_deg = bearing_deg(graph.xy_m[nodes[:, 1]] - graph.xy_m[nodes[:, 0]])
        layers: list[City | Visit] = [city, *visits]
        seen = np.any([each.has_seen(nodes[:, 0], facing_deg) for each in layers], axis=0)
        never = np.zeros(len(nodes), bool)
        parts.append(_Segments(start, end, nodes, np.where(seen, 1.0, _UNSEEN_COST), never, never))
        self._segments = _Segments(*map(np.concatenate, zip(*parts, strict=True)))
        self._changes = self._find_changes(on_path)
        self._closed: dict[frozenset[int], list[int]] = {}  # each stretch's nodes, in order
        self._obstacles: list[complex] = []
        self._update_costs()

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
        self._update_costs()

    def set_obstacles(self, places_m: Sequence[complex]) -> None:
        """Blocks the segments at these places for all later routes."""
        if list(places_m) != self._obstacles:
            self._obstacles = list(places_m)
            self._update_costs()

    def off_street_m(self, xy_m: np.ndarray) -> float:
        return float(abs(self._offsets(complex(*xy_m))[1]).min())

    def goal_at(self, xy_m: np.ndarray, node: int, yaw_rad: float | None = None) -> Goal:
        """The nearest spot of a taught path, or else the `node`.

        With a yaw it is on the pass that faced that way, since only there do the pictures show it.
        """
        segments, place = self._segments, complex(*xy_m)
        share, offsets = self._offsets(place)
        nearest = int(abs(offsets).argmin())
        if not segments.is_taught[nearest]:
            ends = np.flatnonzero(abs(segments.end - self._places[node]) < 1e-6)
            return Goal(self._places[node], tuple(ends.tolist()))
        is_near = segments.is_taught & (abs(offsets) < abs(offsets[nearest]) + _ABREAST_M)
        if yaw_rad is None or not (is_own := is_near & (segments.rate == 1)).any():
            spot = place - offsets[nearest]
            share, offsets = self._offsets(spot)
            is_abreast = (abs(offsets) < _ABREAST_M) & (share > 0) & (share < 1)
            ends = np.flatnonzero(segments.is_taught & (is_abreast | (abs(offsets) < 0.02)))
            return Goal(spot, tuple(ends.tolist()), is_taught=True)
        turn_rad = abs(np.angle(segments.step * np.exp(-1j * yaw_rad)))
        run_in = [int(np.where(is_own, abs(offsets) + turn_rad / 10, np.inf).argmin())]
        while abs(segments.step[run_in]).sum() < _RUN_IN_M and run_in[0]:
            before = run_in[0] - 1
            if segments.end[before] != segments.start[run_in[0]] or segments.rate[before] != 1:
                break
            run_in.insert(0, before)
        return Goal(place - offsets[run_in[-1]], (run_in[0],), tuple(run_in[1:]), True)

    def route(self, pose: Pose, goal: Goal) -> Route | None:
        """The cheapest route, or None if all are closed. A robot may leave a closed stretch."""
        segments, place = self._segments, complex(pose.x_m, pose.y_m)
        if not goal.ends:
            return None
        costs, onward = self._plan(goal.ends)
        share, offsets = self._offsets(place)
        nearest, projections = int(abs(offsets).argmin()), place - offsets
        near = np.flatnonzero(
            abs(offsets) <= abs(offsets[nearest]) + _ABREAST_M * segments.is_taught + 1e-6
        )
        steps, costs = segments.step[near], costs[near]
        costs = np.where(np.isin(near, goal.run_in), 0, costs)
        costs += (1 - share[near]) * self._costs[near] + _GAP_COST * abs(offsets[near])
        # Or it would start further on than it is, and take that for a sideways error.
        costs += _REVERSE_COST * abs((offsets[near] * np.exp(-1j * np.angle(steps))).real)
        turn_rad = abs(np.angle(steps * np.exp(-1j * pose.yaw_rad)))
        costs += _TURN_COST_M * turn_rad * segments.is_taught[near]
        for obstacle in self._obstacles:
            is_ahead = ((obstacle - projections[near]) * steps.conj()).real > 0
            costs[is_ahead & self._is_blocked(obstacle)[near]] = np.inf
        if not np.isfinite(costs.min()):
            return None
        way = [int(near[costs.argmin()])]
        while way[-1] not in goal.ends + goal.run_in:
            way.append(int(onward[way[-1]]))
        way += goal.run_in[goal.run_in.index(way[-1]) + 1 if way[-1] in goal.run_in else 0 :]
        if {*self._stretch[way[1:]].tolist()} - {-1, self._own_stretch(nearest, place)}:
            return None
        return self._line(np.array(way), projections[way[0]], goal)

    def _line(self, way: np.ndarray, first_point: complex, goal: Goal) -> Route:
        start, end, *_, is_taught, _ = (each[way] for each in self._segments)
        steps = end - start
        start[0] = first_point
        if goal.is_taught:
            last = end[-1:] - start[-1]
            end[-1] -= (1 - _project(start[-1:], last, goal.xy_m)[0][0]) * last[0]
        points = np.column_stack([start, end]).ravel()
        turns = (abs(np.angle(steps[1:] * steps[:-1].conj())) > 0.75 * math.pi) & is_taught[1:]
        is_new = np.r_[True, np.diff(points) != 0]
        u_turns = (is_new.cumsum() - 1)[2 * np.flatnonzero(turns & is_taught[:-1]) + 1]
        points_m = np.column_stack([points.real, points.imag])
        return Route(points_m[is_new], is_taught.repeat(2)[is_new], u_turns[u_turns > 0].tolist())

    def _offsets(self, place: complex) -> tuple[np.ndarray, np.ndarray]:
        return _project(self._segments.start, self._segments.step, place)

    def _along(self, paths: TaughtPaths) -> _Segments:
        """The segments of each pass in both directions, of which the reverse costs more."""
        places, passes = as_complex(paths.poses), runs(np.arange(len(paths)), paths.sequence)
        kept = [each[thinned(paths.poses[each, :2], _SEGMENT_M)] for each in passes]
        a, b = (np.concatenate([each[part] for each in kept]) for part in (np.s_[:-1], np.s_[1:]))
        along = ((places[b] - places[a]) * np.exp(-1j * paths.poses[b, 2])).real
        rate = np.where(np.r_[along, -along] > 0, 1.0, _REVERSE_COST)
        nodes = self._corridors.footing((paths.poses[a, :2] + paths.poses[b, :2]) / 2).ends
        is_loose = np.r_[~np.isin(b, a), ~np.isin(a, b)]
        start, end = places[np.r_[a, b]], places[np.r_[b, a]]
        return _Segments(start, end, np.tile(nodes, (2, 1)), rate, rate > 0, is_loose)

    def _find_changes(self, on_path: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each segment `a` from which a robot may go on by a segment `b`, and what that costs."""
        segments = self._segments
        links, count = np.flatnonzero(~segments.is_taught), len(segments.start)
        leaving, reaching = (
            csr_array((np.ones(len(links)), (links, node)), (count, len(self._graph)))
            for node in segments.nodes[links].T
        )
        at_nodes = np.array((reaching @ leaving.T).nonzero())
        starts, ends = (np.flatnonzero(segments.is_taught | on_path[n]) for n in segments.nodes.T)
        starts_tree, loose = _tree(segments.start[starts]), np.flatnonzero(segments.is_loose)
        pairs = []
        for own, reach_m in ((ends, _CHANGE_M), (loose, _BRIDGE_M)):
            found = _tree(segments.end[own]).sparse_distance_matrix(
                starts_tree, reach_m, output_type="ndarray"
            )
            pairs.append([own[found["i"]], starts[found["j"]]])
        a, b = np.unique(np.hstack([at_nodes, *pairs]), axis=1)
        gap, steps = segments.start[b] - segments.end[a], segments.step
        turn_rad, out_rad, in_rad = (
            abs(np.angle(after * before.conj()))
            for before, after in ((steps[a], steps[b]), (steps[a], gap), (gap, steps[b]))
        )
        kept = (abs(gap) <= _CHANGE_M) | (np.maximum(out_rad, in_rad) < math.pi / 8)
        turn_rad += (out_rad + in_rad - turn_rad) * (abs(gap) / _CHANGE_M).clip(max=1)
        costs = _GAP_COST * segments.rate[b] * abs(gap) + _TURN_COST_M * turn_rad
        costs *= segments.is_taught[a] | segments.is_taught[b]
        return a[kept], b[kept], costs[kept]

    def _update_costs(self) -> None:
        segments, count = self._segments, len(self._segments.start)
        self._stretch = np.full(count, -1)  # the closed one that each segment is in
        links = as_complex(np.sort(segments.nodes, axis=1))
        middles = segments.start + segments.step / 2
        for number, stretch in enumerate(self.closed):
            inside = np.isin(links, as_complex(np.sort([*pairwise(stretch)], axis=1)))
            # A path's junction need not lie at the graph's, and must stay open.
            inside &= ~segments.is_taught | (self._depth_m(stretch, middles) > 0)
            self._stretch[inside] = number
        rates = np.where(self._stretch >= 0, _CLOSED_COST, segments.rate)
        self._costs = abs(segments.step).clip(min=0.01) * rates
        a, b, costs = self._changes
        is_open = ~np.any([np.zeros(count), *map(self._is_blocked, self._obstacles)], axis=0)[b]
        entries = (costs + self._costs[b])[is_open], (b[is_open], a[is_open])
        backwards = csr_array(entries, (count, count))

        @lru_cache(2)
        def plan(ends: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
            """From the end of each segment, the cost of the best way and the next segment on it."""
            return dijkstra(backwards, indices=ends, return_predecessors=True, min_only=True)[:2]

        self._plan = plan

    def _is_blocked(self, obstacle: complex) -> np.ndarray:
        away_m = abs(self._offsets(obstacle)[1])
        return away_m <= away_m.min() + _BLOCKED_M * self._segments.is_taught + 1e-6

    def _depth_m(self, stretch: list[int], places: np.ndarray) -> np.ndarray:
        """How far places lie into a stretch, whose first metres belong to the junctions."""
        mouths = [end for end in (stretch[0], stretch[-1]) if self._graph.degree[end] > 2]
        length_m = abs(np.diff(self._places[stretch])).sum()
        depth_m = abs(places[:, None] - self._places[mouths]).min(axis=1, initial=np.inf)
        return depth_m - min(_JUNCTION_M, length_m / 3)

    def _own_stretch(self, segment: int, place: complex) -> int:
        number = int(self._stretch[segment])
        is_inside = number >= 0 and self._depth_m(self.closed[number], np.array([place]))[0] > 0
        return number if is_inside else -1

    def _to_junction(self, behind: int, node: int) -> list[int]:
        start, nodes = behind, [node]
        while self._graph.degree[node] == 2 and node != start:
            ends = self._graph.edges[(self._graph.edges == node).any(axis=1)].ravel().tolist()
            behind, node = node, next(each for each in ends if each not in (behind, node))
            nodes.append(node)
        return nodes


def _tree(places: np.ndarray) -> KDTree:
    return KDTree(np.column_stack([places.real, places.imag]))
