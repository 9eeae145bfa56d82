"""A batch of agents moving through a city's streets, and the rules of their five actions."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np
from numba import njit
from pydantic import Field

from citynav.city.geodesy import bearing_deg
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.seeding import agent_generators
from citynav.errors import CitynavError
from citynav.perception.features import LEAST_SCALE, MOST_SCALE
from citynav.settings import Settings

FORWARD = 0
TURN_BINS = np.array([0, -1, -3, 1, 3])  # forward, left, far left, right, far right
ACTIONS = len(TURN_BINS)
HEADING_BINS = 16
BIN_DEG = 360 / HEADING_BINS
FORWARD_CONE_DEG = 60.0  # forward takes a link within this, whatever the camera's field is
MAX_AGENTS = 1024
EVERYONE = slice(None)
_REACH_HOPS, _REACH_ALTITUDE_M = 3, 2.0

ForwardRule = Literal["central", "nearest"]


class MotionSettings(Settings):
    forward: ForwardRule = "central"
    """Where forward leads: along the `central` link (the paper), or to StreetLearn's `nearest`."""


class WorldSettings(Settings):
    agents: int = Field(default=1, ge=1, le=MAX_AGENTS)
    """Agents stepped together; one unroll of each makes a training batch."""
    episode_steps: int = Field(default=1000, ge=1, le=10**9)
    """Actions in an episode, after which the agent starts again somewhere else."""
    stagger_steps: int = Field(default=0, ge=0, le=10**9)
    """First episodes are shortened by multiples of this, to end at different times."""
    photo_error_scale: float = Field(default=MOST_SCALE, ge=LEAST_SCALE, le=100)
    """The largest scale of the simulated descriptor errors when training on photographs."""

    def error_scale(self, city: City) -> float:
        return self.photo_error_scale if city.imagery == "photo" else MOST_SCALE


class Exits(NamedTuple):
    """The directed edges out of each node n: rows `start[n]` to `start[n + 1]`, nearest first."""

    start: np.ndarray
    node: np.ndarray
    bearing_deg: np.ndarray
    takes_nearest: bool


def street_exits(graph: StreetGraph, forward: ForwardRule = "central") -> Exits:
    """Where each node leads: along its links, or under the `nearest` rule up to three of them.

    A link shorter than `SAME_PLACE_M` has no meaningful direction. The nodes that it joins
    share their other links instead, so an agent passes through them as through one.
    """
    streets, xy_m = graph.to_networkx(), graph.xy_m
    length_m = np.linalg.norm(xy_m[graph.edges[:, 0]] - xy_m[graph.edges[:, 1]], axis=1)
    places = nx.connected_components(nx.Graph(graph.edges[length_m < SAME_PLACE_M].tolist()))
    shared = {node: nx.node_boundary(streets, place) for place in places for node in place}
    linked = [list(shared.get(node, streets[node])) for node in streets]
    if forward == "nearest":
        linked = [_within_reach(graph, linked, node) for node in streets]
    pairs = [(node, to) for node in streets for to in linked[node]]
    start, end = np.array(pairs, np.int64).reshape(-1, 2).T
    offset_m = xy_m[end] - xy_m[start]
    order = np.lexsort((np.linalg.norm(offset_m, axis=1), start))
    rows = np.searchsorted(start, np.arange(len(graph) + 1))
    return Exits(rows, end[order], bearing_deg(offset_m[order]), forward == "nearest")


def _within_reach(graph: StreetGraph, linked: list[list[int]], node: int) -> list[int]:
    """The nodes within three hops. Past the first hop, they must be at about the same altitude."""
    altitude_m, xy_m = graph.altitude_m, graph.xy_m
    reached = fringe = set(linked[node])
    for _ in range(_REACH_HOPS - 1):
        fringe = {
            to
            for via in fringe
            for to in linked[via]
            if altitude_m is None or abs(altitude_m[to] - altitude_m[node]) < _REACH_ALTITUDE_M
        }
        reached = reached | fringe
    return [to for to in sorted(reached) if math.dist(xy_m[to], xy_m[node]) >= SAME_PLACE_M]


def heading_bin(bearing_deg: np.ndarray) -> np.ndarray:
    """Which of the 16 sectors, counted clockwise from north, holds each bearing."""
    return (bearing_deg // BIN_DEG).astype(np.int64) % HEADING_BINS


@njit(cache=True, forceinline=True)
def ahead(exits: Exits, node: int, bearing_deg: float) -> int:
    """The node that forward leads to, which is `node` itself if no exit lies within the cone."""
    best, best_deg = node, FORWARD_CONE_DEG / 2
    for row in range(exits.start[node], exits.start[node + 1]):
        off_deg = exits.bearing_deg[row] - bearing_deg
        off_deg = abs(off_deg - 360 * np.rint(off_deg / 360))
        if off_deg < best_deg:
            if exits.takes_nearest:
                return exits.node[row]
            best, best_deg = exits.node[row], off_deg
    return best


@njit(cache=True)
def ahead_of_each(exits: Exits, nodes: np.ndarray, bearings_deg: np.ndarray) -> np.ndarray:
    """The node `[B]` that forward leads to from each of `nodes` and `bearings_deg` `[B]`."""
    return np.array([ahead(exits, nodes[i], bearings_deg[i]) for i in range(len(nodes))])


def ways_on(exits: Exits, nodes: np.ndarray, bearings_deg: np.ndarray) -> np.ndarray:
    """Where forward leads from `nodes` `[B]` after turning 0 to 15 bins clockwise, `[B, 16]`."""
    turned_deg = bearings_deg[:, None] + np.arange(HEADING_BINS) * BIN_DEG
    ends = ahead_of_each(exits, nodes.repeat(HEADING_BINS), turned_deg.ravel())
    return ends.reshape(-1, HEADING_BINS)


class Poses(NamedTuple):
    """Where B agents stand. Each field leads with `[B]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    first: np.ndarray  # the agent has just been placed
    last: np.ndarray  # the episode's time is up: the next action is ignored
    xy_m: np.ndarray  # [B, 2], metres east and north


class Placements(NamedTuple):
    """The starts and first goals that a user has chosen, by agent. All others are random."""

    node: Mapping[int, int] = {}
    bearing_deg: Mapping[int, float] = {}
    goal_node: Mapping[int, int] = {}


ANYWHERE = Placements()


def check_actions(actions: np.ndarray, agents: int) -> None:
    valid = actions.dtype.kind in "iu" and ((actions >= 0) & (actions < ACTIONS)).all()
    if actions.shape != (agents,) or not valid:
        raise CitynavError(f"expected {agents} whole actions from 0 to 4, got {actions}")


class StreetWorld:
    """Moves a batch of agents on a street graph. They start at `start_nodes`, facing any way."""

    poses: Poses

    def __init__(
        self,
        graph: StreetGraph,
        settings: WorldSettings,
        start_nodes: np.ndarray,
        seed: int,
        forward: ForwardRule = "central",
    ) -> None:
        self._exits = street_exits(graph, forward)
        self._settings, self._node_xy_m = settings, graph.xy_m
        self._start_nodes = start_nodes
        self.reset(seed)

    def reset(self, seed: int) -> Poses:
        agents, steps = self._settings.agents, self._settings.episode_steps
        self._rngs = agent_generators(seed, agents)
        self._steps_left = steps - np.arange(agents) * self._settings.stagger_steps % (steps + 1)
        return self._place(np.zeros(agents, np.int64), np.zeros(agents), np.ones(agents, bool))

    def step(self, actions: np.ndarray) -> Poses:
        """Apply `actions` `[B]`. An agent whose last pose ended its episode starts a new one."""
        node, bearing_deg = self.poses.node, self.poses.bearing_deg
        check_actions(actions, len(node))
        node = np.where(actions == FORWARD, ahead_of_each(self._exits, node, bearing_deg), node)
        ended = self.poses.last
        self._steps_left = np.where(ended, self._settings.episode_steps, self._steps_left - 1)
        return self._place(node, (bearing_deg + TURN_BINS[actions] * BIN_DEG) % 360, ended)

    def end_episodes(self, which: np.ndarray) -> Poses:
        """The next action of the agents marked in `which` `[B]` starts a new episode."""
        self.poses = self.poses._replace(last=self.poses.last | which)
        return self.poses

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements) -> Poses:
        """Start the episodes of the agents marked in `which` `[B]` now, and leave the others."""
        if seed is not None:
            fresh = agent_generators(seed, len(which))
            for agent in np.flatnonzero(which):
                self._rngs[agent] = fresh[agent]
        node, bearing_deg, _, last, _ = self.poses
        self._steps_left = np.where(which, self._settings.episode_steps, self._steps_left)
        self._place(node.copy(), bearing_deg.copy(), which, placed)
        return self.end_episodes(last & ~which)

    def seed_alone(self, agent: int, seed: int) -> None:
        """Reseed one agent, so that it draws what a lone agent does after `reset(seed)`."""
        [self._rngs[agent]] = agent_generators(seed, 1)

    def views(self, pictures: City | Visit, agents: slice = EVERYONE) -> np.ndarray:
        """The agents' views, RGB uint8 `[B, S, S, 3]`."""
        return pictures.views(self.poses.node[agents], self.poses.bearing_deg[agents])

    def _place(
        self,
        node: np.ndarray,
        bearing_deg: np.ndarray,
        first: np.ndarray,
        placed: Placements = ANYWHERE,
    ) -> Poses:
        for agent in np.flatnonzero(first).tolist():
            node[agent] = self._rngs[agent].choice(self._start_nodes)
            bearing_deg[agent] = self._rngs[agent].uniform(0, 360)
            node[agent] = placed.node.get(agent, node[agent])
            bearing_deg[agent] = placed.bearing_deg.get(agent, bearing_deg[agent])
        self.poses = Poses(node, bearing_deg, first, self._steps_left == 0, self._node_xy_m[node])
        return self.poses
