"""Fewest-action routes, turns included. The oracle follows them and the teacher teaches them.

Turns are multiples of 22.5 degrees and moving keeps the bearing, so an agent only ever faces
the 16 bearings that its first one allows. A plan is a search over nodes and those 16.
"""

import numpy as np
from numba import njit

from citynav.city.graph import StreetGraph
from citynav.city.projection import FIELD_OF_VIEW_DEG
from citynav.envs.courier import TaskSettings
from citynav.envs.streets import (
    BIN_DEG,
    FORWARD,
    HEADING_BINS,
    TURN_BINS,
    Exits,
    Ways,
    ahead,
    street_exits,
    ways_on,
)

_UNREACHABLE = np.iinfo(np.uint16).max
_BINS = np.arange(HEADING_BINS)
_TURNS = tuple(TURN_BINS[TURN_BINS != 0].tolist())
_OUT_OF_SIGHT_DEG = 179 - FIELD_OF_VIEW_DEG / 2  # from straight behind, with a degree to spare
# Actions needed to turn clockwise by 0 to 15 bins.
_TURNS_TO = np.array([0, 1, 2, 1, 2, 3, 2, 3, 4, 3, 2, 3, 2, 1, 2, 1])
# [action, bins]: actions wasted by beginning a turn of that many bins with that action.
_WASTE = (1 + _TURNS_TO[(_BINS - TURN_BINS[:, None]) % HEADING_BINS] - _TURNS_TO).astype(np.float32)
_WASTE[FORWARD] = np.where(_BINS == 0, 0, np.inf)


class Planner:
    """Holds one plan in each of its slots: 32 bytes a node and slot."""

    def __init__(self, graph: StreetGraph, task: TaskSettings, slots: int) -> None:
        self._graph = graph
        self._goal_radius_m = task.goal_radius_m
        self.exits = street_exits(graph, task.forward)
        order = np.argsort(self.exits.node, kind="stable")
        self._entry_start = np.searchsorted(self.exits.node[order], np.arange(len(graph) + 1))
        self._entry_node = np.repeat(np.arange(len(graph)), np.diff(self.exits.start))[order]
        self._entry_bearing_deg = self.exits.bearing_deg[order]
        self._actions_left = np.empty((slots, len(graph), HEADING_BINS), np.uint16)
        self._offset_deg = np.zeros(slots)
        self.goal_node = np.full(slots, -1)

    def plan(self, slot: int, goal_node: int, bearing_deg: float) -> None:
        """Plan routes to a goal from everywhere, for an agent that can face `bearing_deg`."""
        self.goal_node[slot], self._offset_deg[slot] = goal_node, bearing_deg % BIN_DEG
        near = self._graph.distances_m(self._graph.xy_m[goal_node]) <= self._goal_radius_m
        _search_backwards(
            self.exits,
            self._entry_start,
            self._entry_node,
            self._entry_bearing_deg,
            np.flatnonzero(near),
            self._offset_deg[slot],
            self._actions_left[slot],
        )

    def actions_left(self, slot: int, node: int, bearing_deg: float) -> int:
        """The fewest actions that reach the slot's goal."""
        facing = round((bearing_deg - self._offset_deg[slot]) / BIN_DEG) % HEADING_BINS
        return int(self._actions_left[slot, node, facing])

    def follow(
        self,
        node: np.ndarray,
        bearing_deg: np.ndarray,
        first: np.ndarray,
        goal_node: np.ndarray,
        ways: Ways | None = None,
    ) -> np.ndarray:
        """`turn_regrets` `[B, 16]` for one agent in each slot, planning again where needed."""
        for slot in np.flatnonzero(first | (goal_node != self.goal_node)).tolist():
            self.plan(slot, goal_node[slot], bearing_deg[slot])
        return self.turn_regrets(np.arange(len(node))[:, None], node, bearing_deg, ways)[:, 0]

    def turn_regrets(
        self, slots: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray, ways: Ways | None = None
    ) -> np.ndarray:
        """Actions lost by turning 0 to 15 bins clockwise and moving on, float32 `[B, G, 16]`.

        Each of B poses is judged against the G plans in `slots` `[B, G]`. The regret is infinite
        for a turn that faces no exit, and zero for every turn where the goal is out of reach.
        `ways` are those of agents that do not follow the links.
        """
        facing = np.rint((bearing_deg[:, None] - self._offset_deg[slots]) / BIN_DEG)
        ends, cost = ways or ways_on(self.exits, node, bearing_deg)
        return _turn_regrets(self._actions_left, slots, facing.astype(np.int64), ends, cost)


def action_regrets(turn_regrets: np.ndarray) -> np.ndarray:
    """Actions lost by taking each action, `[..., 5]`, from turn regrets `[..., 16]`."""
    return (turn_regrets[..., None, :] + _WASTE).min(axis=-1)


@njit(cache=True, nogil=True)
def _search_backwards(
    exits: Exits,
    entry_start: np.ndarray,
    entry_node: np.ndarray,
    entry_bearing_deg: np.ndarray,
    arrival_nodes: np.ndarray,
    offset_deg: float,
    actions_left: np.ndarray,
) -> None:
    """Breadth first from the arrival nodes, filling `actions_left` `[N, 16]`."""
    actions_left[:] = _UNREACHABLE
    queue = np.empty(actions_left.size, np.uint32)
    head = tail = 0
    for node in arrival_nodes:
        for facing in range(HEADING_BINS):
            actions_left[node, facing], queue[tail] = 0, node * HEADING_BINS + facing
            tail += 1
    while head < tail:
        node, facing = queue[head] // HEADING_BINS, queue[head] % HEADING_BINS
        head += 1
        cost = actions_left[node, facing] + 1
        if cost == _UNREACHABLE:
            break
        for turn in _TURNS:
            before = (facing + turn) & (HEADING_BINS - 1)
            if actions_left[node, before] == _UNREACHABLE:
                actions_left[node, before], queue[tail] = cost, node * HEADING_BINS + before
                tail += 1
        bearing_deg = offset_deg + facing * BIN_DEG
        for row in range(entry_start[node], entry_start[node + 1]):
            before = entry_node[row]
            in_sight = abs(abs(entry_bearing_deg[row] - bearing_deg) - 180) > _OUT_OF_SIGHT_DEG
            unseen = in_sight and actions_left[before, facing] == _UNREACHABLE
            if unseen and ahead(exits, before, bearing_deg) == node:
                actions_left[before, facing], queue[tail] = cost, before * HEADING_BINS + facing
                tail += 1


@njit(cache=True, nogil=True)
def _turn_regrets(
    actions_left: np.ndarray,
    slots: np.ndarray,
    facing: np.ndarray,
    ends: np.ndarray,
    cost: np.ndarray,
) -> np.ndarray:
    regrets = np.full((*slots.shape, HEADING_BINS), np.inf, np.float32)
    for i in range(len(slots)):
        for g in range(slots.shape[1]):
            least = np.inf
            for turn in range(HEADING_BINS):
                faced = (facing[i, g] + turn) % HEADING_BINS
                for e in range(ends.shape[2]):
                    left = actions_left[slots[i, g], ends[i, turn, e], faced]
                    if left != _UNREACHABLE:
                        actions = _TURNS_TO[turn] + cost[i, turn, e] + left
                        regrets[i, g, turn] = min(regrets[i, g, turn], actions)
                least = min(least, regrets[i, g, turn])
            for turn in range(HEADING_BINS):
                regrets[i, g, turn] = regrets[i, g, turn] - least if least < np.inf else 0
    return regrets
