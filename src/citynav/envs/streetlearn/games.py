"""The games, for one agent."""

from typing import NamedTuple, Protocol

import numpy as np

from citynav.city.store import City
from citynav.envs.tasks.coins import Coins
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses
from citynav.errors import CitynavError


class Turn(NamedTuple):
    reward: float
    over: bool
    goal_node: int | None
    info: dict[str, object]


class Game(Protocol):
    start_nodes: np.ndarray

    def reseed(self, seed: int) -> None: ...

    def step(self, poses: Poses) -> Turn: ...


class CoinGame:
    """Coins and no goal. If `exploring`, the last coin ends the episode."""

    def __init__(self, city: City, task: TaskSettings, exploring: bool) -> None:
        self._nodes, self._task, self._exploring = len(city.graph), task, exploring
        self.start_nodes = np.flatnonzero(city.graph.degree)
        if not len(self.start_nodes):
            raise CitynavError(f"{city.path} has no link to move along")

    def reseed(self, seed: int) -> None:
        self._coins = Coins(self._nodes, 1, self._task.coin_share, seed)

    def step(self, poses: Poses) -> Turn:
        reward = float(self._coins.collect(poses)[0] * self._task.coin_reward)
        left = int(self._coins.left()[0])
        info = {"num_coins": self._coins.count, "num_coins_left": left}
        return Turn(reward, self._exploring and not left, None, dict(info))


class CourierGame:
    def __init__(self, city: City, task: TaskSettings, curriculum: Curriculum) -> None:
        self._ids = city.graph.ids
        self._task = TaskRunner(city, task, 1, 0, curriculum)
        self.start_nodes = start_nodes(city, task)

    def reseed(self, seed: int) -> None:
        self._task.reseed(seed)
        self._successes = 0

    def step(self, poses: Poses) -> Turn:
        task_step = self._task.step(poses)
        goal_node, goal_reward = int(task_step.goal_node[0]), float(task_step.goal_reward[0])
        self._successes += goal_reward > 0
        info = {
            "current_goal_id": str(self._ids[goal_node]),
            "goal_reward": goal_reward,
            "num_successes": self._successes,
        }
        return Turn(float(task_step.reward[0]), False, goal_node, info)
