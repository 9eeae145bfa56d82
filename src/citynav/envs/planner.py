"""Fewest-action routes, turns included. The oracle follows them and the expert teaches them.

Turns are multiples of 22.5 degrees and moving keeps the bearing, so an agent only ever faces
the 16 bearings that its first one allows. A plan is a search over nodes and those 16.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.sparse import csr_array

from citynav.city.graph import StreetGraph
from citynav.envs.goals import NO_GOAL, StartSettings
from citynav.envs.world import (
    BIN_DEG,
    FORWARD,
    HEADING_BINS,
    TURN_BINS,
    Exits,
    ahead,
    street_exits,
    ways_on,
)

UNREACHABLE = np.iinfo(np.uint16).max
NO_NODES = np.zeros(0, np.int64)
_BINS = np.arange(HEADING_BINS)
_TURNS = tuple((TURN_BINS[TURN_BINS != 0] % HEADING_BINS).tolist())
_EVERY_FACING = 2**HEADING_BINS - 1
# Actions needed to turn clockwise by 0 to 15 bins.
TURNS_TO = np.array([0, 1, 2, 1, 2, 3, 2, 3, 4, 3, 2, 3, 2, 1, 2, 1])
# [action, bins]: actions wasted by beginning a turn of that many bins with that action.
WASTE = (1 + TURNS_TO[(_BINS - TURN_BINS[:, None]) % HEADING_BINS] - TURNS_TO).astype(np.float32)
WASTE[FORWARD] = np.where(_BINS == 0, 0, np.inf)
_PIVOTS = 16
_UNSEEN = np.iinfo(np.int32).max


class _Entries(NamedTuple):
    """The directed edges into each node. Those of node n are rows `start[n]` to `start[n + 1]`."""

    start: np.ndarray
    node: np.ndarray  # where each comes from
    exit_row: np.ndarray  # its row among the exits

    @classmethod
    def of(cls, exits: Exits) -> "_Entries":
        order, nodes = np.argsort(exits.node, kind="stable"), np.arange(len(exits.start))
        start = np.searchsorted(exits.node[order], nodes)
        leaving = nodes[:-1].repeat(np.diff(exits.start))
        return cls(*(array.astype(np.uint32) for array in (start, leaving[order], order)))


class Planner:
    """Plans fewest-action routes. Each slot holds one goal's plan, at 32 bytes a node."""

    def __init__(self, graph: StreetGraph, task: StartSettings, slots: int) -> None:
        self._graph = graph
        self._goal_radius_m = task.goal_radius_m
        self.exits = street_exits(graph, task.forward)
        self._entries = _Entries.of(self.exits)
        self._actions_left = np.empty((slots, len(graph), HEADING_BINS), np.uint16)
        self.offset_deg = np.zeros(slots)
        self.goal_node = np.full(slots, -1)

    def plan(self, slot: int, goal_node: int, bearing_deg: float) -> None:
        """Plan routes to a goal from everywhere, for an agent that can face `bearing_deg`."""
        near = self._graph.distances_m(self._graph.xy_m[goal_node]) <= self._goal_radius_m
        self.plan_to_any(slot, np.flatnonzero(near & (goal_node != NO_GOAL)), bearing_deg)
        self.goal_node[slot] = goal_node

    def plan_to_any(
        self, slot: int, arrivals: np.ndarray, bearing_deg: float, avoided: np.ndarray = NO_NODES
    ) -> None:
        """Plan routes to the nearest of the nodes `arrivals` that enter no node in `avoided`."""
        self.goal_node[slot], self.offset_deg[slot] = NO_GOAL, bearing_deg % BIN_DEG
        offset_deg, actions_left = self.offset_deg[slot], self._actions_left[slot]
        _search_backwards(self.exits, self._entries, arrivals, avoided, offset_deg, actions_left)

    def actions_left(self, slot: int, node: int, bearing_deg: float) -> int:
        """The fewest actions that reach the slot's goal."""
        facing = round((bearing_deg - self.offset_deg[slot]) / BIN_DEG) % HEADING_BINS
        return int(self._actions_left[slot, node, facing])

    def follow(
        self, node: np.ndarray, bearing_deg: np.ndarray, first: np.ndarray, goal_node: np.ndarray
    ) -> np.ndarray:
        """`turn_costs` `[B, 16]` for one agent in each slot, planning again where needed."""
        for slot in np.flatnonzero(first | (goal_node != self.goal_node)).tolist():
            self.plan(slot, goal_node[slot], bearing_deg[slot])
        return self.turn_costs(np.arange(len(node))[:, None], node, bearing_deg)[:, 0]

    def turn_costs(
        self, slots: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
    ) -> np.ndarray:
        """The cost to go of turning 0 to 15 bins clockwise and moving on, float32 `[B, G, 16]`.

        Each of B poses is judged against the G plans in `slots` `[B, G]`. The cost counts the
        actions lost compared with the best turn. It is infinite for a turn that faces no exit,
        and zero for every turn where the goal is out of reach.
        """
        facing = np.rint((bearing_deg[:, None] - self.offset_deg[slots]) / BIN_DEG)
        ends = ways_on(self.exits, node, bearing_deg)
        return _turn_costs(self._actions_left, slots, facing.astype(np.int64), node, ends)


def action_costs(turn_costs: np.ndarray) -> np.ndarray:
    """The relative cost to go of each action, `[..., 5]`, from that of each turn, `[..., 16]`."""
    return (turn_costs[..., None, :] + WASTE).min(axis=-1)


@njit(cache=True, nogil=True)
def _search_backwards(
    exits: Exits,
    entries: _Entries,
    arrival_nodes: np.ndarray,
    avoided_nodes: np.ndarray,
    offset_deg: float,
    actions_left: np.ndarray,
) -> None:
    """Breadth first from the arrival nodes, filling `actions_left` `[N, 16]`.

    A node's facings are the bits of one number, and are searched together.
    """
    nodes, takes = len(actions_left), _facings_that_take(exits, offset_deg)
    reached, fresh = np.zeros(nodes, np.uint16), np.zeros(nodes, np.uint16)
    fringe, facings = np.empty(nodes, np.uint32), np.empty(nodes, np.uint16)
    waiting, count = np.empty(nodes + 1, np.uint32), len(arrival_nodes)
    for place, node in enumerate(arrival_nodes):
        waiting[place], reached[node], fresh[node] = node, _EVERY_FACING, _EVERY_FACING
    for node in avoided_nodes:
        reached[node] = _EVERY_FACING
    actions_left[:] = UNREACHABLE

    def reach(node: int, bits: int, count: int) -> int:
        bits &= ~reached[node]
        waiting[count] = node
        count += (bits != 0) & (fresh[node] == 0)
        reached[node] |= bits
        fresh[node] |= bits
        return count

    for cost in range(UNREACHABLE):
        size, count = count, 0
        if not size:
            break
        for i in range(size):
            fringe[i], facings[i], fresh[waiting[i]] = waiting[i], fresh[waiting[i]], 0
        for i in range(size):
            node, bits, turned = fringe[i], np.int64(facings[i]), 0
            for facing in range(HEADING_BINS):
                unless = np.uint16(0) if bits & 1 << facing else np.uint16(UNREACHABLE)
                actions_left[node, facing] &= np.uint16(cost) | unless
            for turn in _TURNS:
                turned |= bits << turn | bits >> HEADING_BINS - turn
            count = reach(node, turned & _EVERY_FACING, count)
            for row in range(entries.start[node], entries.start[node + 1]):
                count = reach(entries.node[row], bits & takes[entries.exit_row[row]], count)


@njit(cache=True, nogil=True)
def _facings_that_take(exits: Exits, offset_deg: float) -> np.ndarray:
    """For each exit, a bit for each facing with which forward goes that way."""
    takes = np.zeros(len(exits.node), np.uint16)
    for node in range(len(exits.start) - 1):
        for row in range(exits.start[node], exits.start[node + 1]):
            nearest = int((exits.bearing_deg[row] - offset_deg) / BIN_DEG + HEADING_BINS + 0.5)
            for facing in range(nearest - 1, nearest + 2):  # all that can have it in view
                facing &= HEADING_BINS - 1
                taken = ahead(exits, node, offset_deg + facing * BIN_DEG) == exits.node[row]
                takes[row] |= taken << facing
    return takes


@njit(cache=True, nogil=True)
def _turn_costs(
    actions_left: np.ndarray,
    slots: np.ndarray,
    facing: np.ndarray,
    node: np.ndarray,
    ends: np.ndarray,
) -> np.ndarray:
    costs_to_go = np.full((*slots.shape, HEADING_BINS), np.inf, np.float32)
    for i in range(len(slots)):
        for g in range(slots.shape[1]):
            least = np.inf
            for turn in range(HEADING_BINS):
                end, faced = ends[i, turn], (facing[i, g] + turn) % HEADING_BINS
                left = actions_left[slots[i, g], end, faced]
                if end != node[i] and left != UNREACHABLE:
                    costs_to_go[i, g, turn] = TURNS_TO[turn] + left
                    least = min(least, costs_to_go[i, g, turn])
            for turn in range(HEADING_BINS):
                costs_to_go[i, g, turn] = costs_to_go[i, g, turn] - least if least < np.inf else 0
    return costs_to_go


class HopCounts:
    """Counts links on shortest paths, by A* with distant pivots (Goldberg and Harrelson)."""

    def __init__(self, graph: StreetGraph) -> None:
        ends = np.vstack([graph.edges, graph.edges[:, ::-1]]).T.astype(np.int32)
        links = csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(graph),) * 2)
        self._links = links.indptr, links.indices
        self._to_pivots = np.empty((len(graph), _PIVOTS), np.int32)
        in_largest_piece = graph.piece == np.bincount(graph.piece).argmax()
        gap = self.from_node(int(in_largest_piece.argmax()))
        for pivot in range(_PIVOTS):
            self._to_pivots[:, pivot] = self.from_node(int(gap.argmax()))
            gap = np.minimum(gap, self._to_pivots[:, pivot])
        self._hops = np.full(len(graph), _UNSEEN, np.int32)

    def between(self, source: int, target: int) -> int:
        """The fewest links between two nodes, or -1 if no path joins them."""
        return _search(*self._links, self._to_pivots, self._hops, int(source), int(target))

    def from_node(self, source: int) -> np.ndarray:
        """The fewest links from one node to every node, int32 `[N]`."""
        return _breadth_first(*self._links, source)


@njit(cache=True, nogil=True)
def _breadth_first(start: np.ndarray, neighbour: np.ndarray, source: int) -> np.ndarray:
    hops = np.full(len(start) - 1, -1, np.int32)
    queue = np.empty(len(start) - 1, np.int32)
    hops[source], queue[0], head, tail = 0, source, 0, 1
    while head < tail:
        node = queue[head]
        head += 1
        for row in range(start[node], start[node + 1]):
            if hops[neighbour[row]] < 0:
                hops[neighbour[row]], queue[tail] = hops[node] + 1, neighbour[row]
                tail += 1
    return hops


@njit(cache=True)
def _search(
    start: np.ndarray,
    neighbour: np.ndarray,
    to_pivots: np.ndarray,
    hops: np.ndarray,
    source: int,
    target: int,
) -> int:
    """Count the links to a node by A*. `hops` is scratch space, which is left as it was found."""
    found, hops[source] = -1, 0
    # Among equally good nodes the furthest comes first: a grid has many shortest paths.
    queue, seen = [(0, 0, source)], [source]
    while queue:
        _, behind, node = heappop(queue)
        if node == target:
            found = -behind
            break
        for row in range(start[node], start[node + 1]):
            to: int = np.int64(neighbour[row])  # type: ignore[assignment]
            so_far, left = 1 - behind, 0
            if so_far < hops[to]:
                for pivot in range(_PIVOTS):
                    left = max(left, abs(to_pivots[to, pivot] - to_pivots[target, pivot]))
                hops[to] = so_far
                seen.append(to)
                heappush(queue, (so_far + left, -so_far, to))
    for node in seen:
        hops[node] = _UNSEEN
    return found
