"""The teacher's questions: from this pose, which way to that goal?"""

from typing import NamedTuple

import numpy as np
from numba import njit

from citynav.city.store import City
from citynav.envs.planner import Planner
from citynav.envs.streets import Ways
from citynav.envs.tasks.goals import goal_nodes, start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings

_PLANS = 256
_PLANNED_NODES = 4096  # for each set of questions, so that a larger city costs no more


class Questions(NamedTuple):
    goal_code: np.ndarray  # [P, K], of the pool
    asked: np.ndarray  # [B, G], rows of the pool
    turn_regrets: np.ndarray  # [B, G, 16]


class Drill:
    """Asks about a bounded, changing pool of goals, since each needs a plan of the whole city."""

    def __init__(self, city: City, task: TaskSettings, goals_per_view: int, seed: int) -> None:
        self._xy_radii = city.graph.xy_m / task.goal_radius_m
        self._goals_per_view = goals_per_view
        self._rng = np.random.default_rng(seed)
        nodes = start_nodes(city, task)
        self._nodes = nodes[goal_nodes(city.graph, task)[nodes]]
        self._code = TaskRunner(city, task).goal_code
        self._planner = Planner(city.graph, task, _PLANS)
        self._codes = np.empty((_PLANS, self._code.size), np.float32)
        for slot in range(_PLANS):
            self._replace(slot)

    def ask(self, node: np.ndarray, bearing_deg: np.ndarray, ways: Ways | None = None) -> Questions:
        """About G goals for each of B poses."""
        if self._rng.random() < _PLANNED_NODES / len(self._xy_radii):
            self._replace(int(self._rng.integers(_PLANS)))
        goal_xy = self._xy_radii[self._planner.goal_node].T.copy()
        draws = self._rng.random((len(node), self._goals_per_view))
        slots = _favour_near(self._xy_radii[node], goal_xy, draws)
        regrets = self._planner.turn_regrets(slots, node, bearing_deg, ways)
        return Questions(self._codes.copy(), slots, regrets)

    def _replace(self, slot: int) -> None:
        goal = self._rng.choice(self._nodes, 1)
        self._codes[slot] = self._code.of(goal)
        self._planner.plan(slot, goal.item(), self._rng.uniform(0, 360))


@njit(cache=True, nogil=True, error_model="numpy")
def _favour_near(pose_xy: np.ndarray, goal_xy: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Goals `[B, G]` for uniform `draws`. `pose_xy` `[B, 2]` and `goal_xy` `[2, P]` are in radii.

    Most goals are far, yet it is the last streets of a trip that differ between goals, so a
    goal's chance falls as its distance to the power 1.5.
    """
    slots, summed = np.empty(draws.shape, np.int64), np.empty(goal_xy.shape[1])
    for i in range(len(draws)):
        total = 0.0
        for goal in range(len(summed)):
            east, north = goal_xy[0, goal] - pose_xy[i, 0], goal_xy[1, goal] - pose_xy[i, 1]
            radii = np.sqrt(east**2 + north**2)
            total += 1 / (radii * np.sqrt(radii)) if radii > 1 else 1e-9
            summed[goal] = total
        for j in range(draws.shape[1]):
            slots[i, j] = np.searchsorted(summed, draws[i, j] * total)
    return slots
