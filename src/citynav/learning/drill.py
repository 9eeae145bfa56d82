"""The teacher's questions: from this pose, which way to that goal?"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from citynav.agents.planner import Planner
from citynav.city.store import City
from citynav.envs.courier import TaskSettings
from citynav.envs.goal_codes import goal_code
from citynav.envs.goals import goal_nodes, start_nodes
from citynav.envs.streets import Ways

_PLANS = 256
_NEARNESS_POWER = 1.5


class Questions(NamedTuple):
    goal_code: np.ndarray  # [B, G, K]
    turn_regrets: np.ndarray  # [B, G, 16]


class Drill:
    """Asks about a bounded, changing pool of goals, since each needs a plan of the whole city."""

    def __init__(self, city: City, task: TaskSettings, goals_per_view: int, seed: int) -> None:
        self._xy_m, self._goal_radius_m = city.graph.xy_m, task.goal_radius_m
        self._goals_per_view = goals_per_view
        self._rng = np.random.default_rng(seed)
        nodes = start_nodes(city, task)
        self._nodes = nodes[goal_nodes(city.graph, task)[nodes]]
        self._code = goal_code(city, task)
        self._planner = Planner(city.graph, task, _PLANS)
        for slot in range(_PLANS):
            self._replace(slot)

    def ask(self, node: np.ndarray, bearing_deg: np.ndarray, ways: Ways | None = None) -> Questions:
        """About G goals for each of B poses."""
        self._replace(int(self._rng.integers(_PLANS)))
        goal_node = self._planner.goal_node
        # Most goals are far, yet it is the last streets of a trip that differ between goals.
        radii = cdist(self._xy_m[node], self._xy_m[goal_node]) / self._goal_radius_m
        chance = np.where(radii > 1, np.maximum(radii, 1) ** -_NEARNESS_POWER, 1e-9).cumsum(axis=1)
        draws = self._rng.random((len(node), self._goals_per_view)) * chance[:, -1:]
        slots = (draws[:, :, None] > chance[:, None]).sum(axis=2)
        regrets = self._planner.turn_regrets(slots, node, bearing_deg, ways)
        return Questions(self._code.of(goal_node)[slots], regrets)

    def _replace(self, slot: int) -> None:
        self._planner.plan(slot, self._rng.choice(self._nodes), self._rng.uniform(0, 360))
