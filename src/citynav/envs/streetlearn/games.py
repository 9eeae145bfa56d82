"""What a game is, and those of coins and of the courier, for one agent."""

from typing import NamedTuple, Protocol

import numpy as np

from citynav.city.store import City
from citynav.envs.planner import NO_NODES
from citynav.envs.tasks.coins import Coins
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses
from citynav.errors import CitynavError


class Guidance(NamedTuple):
    """What an instruction game shows the agent."""

    texts: tuple[str, ...] = ()
    thumbnails: tuple[tuple[int, float], ...] = ()  # the node and the bearing of each
    waypoints: tuple[int, ...] = ()  # the nodes of those still to be reached, but for the goal
    turn_deg: float = 0.0  # clockwise, towards the next node on the way


class Aim(NamedTuple):
    """Nodes at any of which something is to be earned, and those to keep out of on the way."""

    nodes: np.ndarray
    avoided: np.ndarray = NO_NODES


class Turn(NamedTuple):
    reward: float
    over: bool
    goal_node: int | None
    info: dict[str, object]
    guidance: Guidance = Guidance()
    out_of_time: bool = False  # by a limit of the game's own


class Game(Protocol):
    start_nodes: np.ndarray

    def reseed(self, seed: int) -> None: ...

    def start(self, drawn: Poses) -> Poses:
        """Begin an episode, at the pose that the world has drawn or at one of the game's own."""

    def step(self, poses: Poses) -> Turn: ...

    def aims(self) -> list[Aim]:
        """Where to go next, the best first."""


class CoinGame:
    """Coins and no goal. If `exploring`, the last coin ends the episode."""

    def __init__(self, city: City, task: TaskSettings, exploring: bool) -> None:
        self._nodes, self._task, self._exploring = len(city.graph), task, exploring
        self.start_nodes = np.flatnonzero(city.graph.degree)
        if not len(self.start_nodes):
            raise CitynavError(f"{city.path} has no link to move along")

    def reseed(self, seed: int) -> None:
        self._coins = Coins(self._nodes, 1, self._task.coin_share, seed)

    def start(self, drawn: Poses) -> Poses:
        return drawn

    def step(self, poses: Poses) -> Turn:
        reward = float(self._coins.collect(poses)[0] * self._task.coin_reward)
        left = int(self._coins.left()[0])
        info = {"num_coins": self._coins.count, "num_coins_left": left}
        return Turn(reward, self._exploring and not left, None, dict(info))

    def aims(self) -> list[Aim]:
        return [Aim(self._coins.nodes(0))]


class CourierGame:
    def __init__(self, city: City, task: TaskSettings, curriculum: Curriculum) -> None:
        self._graph, self._goal_radius_m = city.graph, task.goal_radius_m
        self._task = TaskRunner(city, task, 1, 0, curriculum)
        self.start_nodes = start_nodes(city, task)

    def reseed(self, seed: int) -> None:
        self._task.reseed(seed)
        self._successes = 0

    def start(self, drawn: Poses) -> Poses:
        return drawn

    def step(self, poses: Poses) -> Turn:
        task_step = self._task.step(poses)
        goal_node, goal_reward = int(task_step.goal_node[0]), float(task_step.goal_reward[0])
        self._successes += goal_reward > 0
        self._goal_node = goal_node
        info = {
            "current_goal_id": str(self._graph.ids[goal_node]),
            "goal_reward": goal_reward,
            "num_successes": self._successes,
        }
        return Turn(float(task_step.reward[0]), False, goal_node, info)

    def aims(self) -> list[Aim]:
        distance_m = self._graph.distances_m(self._graph.xy_m[self._goal_node])
        return [Aim(np.flatnonzero(distance_m <= self._goal_radius_m))]
