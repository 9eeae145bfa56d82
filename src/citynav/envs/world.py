"""A batch of agents moving through a city's streets."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import Field

from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.seeding import agent_generators
from citynav.envs.streets import (
    ACTIONS,
    BIN_DEG,
    FORWARD,
    TURN_BINS,
    ForwardRule,
    ahead_of_each,
    street_exits,
)
from citynav.errors import CitynavError
from citynav.perception.features import LEAST_SCALE, MOST_SCALE
from citynav.settings import Settings

MAX_AGENTS = 1024
EVERYONE = slice(None)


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
    """Agents start at one of `start_nodes`, facing any way."""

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
        """From now on, this agent draws what a world of one does after `reset(seed)`."""
        [self._rngs[agent]] = agent_generators(seed, 1)

    def views(self, pictures: City | Visit, agents: slice = EVERYONE) -> np.ndarray:
        """RGB uint8 `[B, S, S, 3]`."""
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
