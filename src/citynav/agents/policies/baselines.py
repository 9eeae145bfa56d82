"""The paper's two baselines. Unlike the agent they are told where they are."""

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.streets import ACTIONS, FORWARD, ahead_of_each, street_exits
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses

_JUNCTION_TURN_CHANCE = 0.95


class Oracle:
    """Reaches each goal in the fewest actions, turns included."""

    def __init__(self, graph: StreetGraph, task: TaskSettings, agents: int) -> None:
        self._planner = Planner(graph, task, agents)

    def act(self, poses: Poses, goal_node: np.ndarray) -> np.ndarray:
        regrets = self._planner.follow(poses.node, poses.bearing_deg, poses.first, goal_node)
        return action_regrets(regrets).argmin(axis=1)


class Heuristic:
    """A random walk that turns at random when blocked, and with probability 0.95 at junctions."""

    def __init__(self, graph: StreetGraph, seed: int) -> None:
        self._exits = street_exits(graph)
        self._rng = np.random.default_rng(seed)

    def act(self, poses: Poses) -> np.ndarray:
        agents = len(poses.node)
        blocked = ahead_of_each(self._exits, poses.node, poses.bearing_deg) == poses.node
        at_junction = np.diff(self._exits.start)[poses.node] > 2
        turns = blocked | (at_junction & (self._rng.random(agents) < _JUNCTION_TURN_CHANCE))
        return np.where(turns, self._rng.integers(FORWARD + 1, ACTIONS, agents), FORWARD)
