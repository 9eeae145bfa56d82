"""The courier game, with StreetLearn's record of each delivery."""

import math

import numpy as np

from citynav.city.store import City
from citynav.envs.hop_counts import HopCounts
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streetlearn.games import Aim, CoinGame, Turn
from citynav.envs.streetlearn.paths import Paths, PathsTo
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses


class CourierGame:
    _steps: int  # these three are of the current goal
    _initial_m: float
    _closest_m: float

    def __init__(self, city: City, task: TaskSettings, curriculum: Curriculum) -> None:
        self._graph, self._settings = city.graph, task
        self.start_nodes = start_nodes(city, task)
        self._task = TaskRunner(city, task.model_copy(update={"coin_share": 0.0}), 1, 0, curriculum)
        self._coins = CoinGame(city, task, exploring=False)
        self._paths, self._hops = Paths(city.graph), HopCounts(city.graph)

    def reseed(self, seed: int) -> None:
        self._task.reseed(seed)
        self._coins.reseed(stream_seed(seed, Stream.COINS))

    def start(self, drawn: Poses) -> Poses:
        self._successes, self._spl_sum = 0, 0.0
        return drawn

    def step(self, poses: Poses) -> Turn:
        node, range_m = int(poses.node[0]), self._task.goal_range_m
        task_step, coins = self._task.step(poses), self._coins.step(poses)
        goal_node, goal_reward = int(task_step.goal_node[0]), float(task_step.goal_reward[0])
        if not poses.first[0]:
            self._visited.add(node)
        if goal_reward:
            self._successes, self._spl_sum = self._successes + 1, self._spl_sum + self._spl(node)
        if goal_reward or poses.first[0]:
            self._set_out(node, goal_node, range_m)
        self._steps += not poses.first[0]
        if (distance_m := self._distance_m(node)) < self._settings.early_reward_radius_m:
            self._closest_m = min(self._closest_m, distance_m)
        next_id, turn_deg = self._to_goal.next_turn(node, float(poses.bearing_deg[0]))
        info = coins.info | {
            "current_goal_id": str(self._graph.ids[goal_node]),
            "reward_current_goal": self._goal_hops,
            "initial_distance_to_goal": self._initial_m,
            "allowed_goal_distance": self._range_m,
            "min_distance_reached": self._closest_m,
            "num_steps_this_goal": self._steps,
            "next_pano_id": next_id,
            "bearing_to_next_pano": turn_deg,
            "goal_reward": goal_reward,
            "num_successes": self._successes,
            "spl": self._spl_sum / (self._successes + 1),
            "spl_without_last_goal": self._spl_sum / max(self._successes, 1),
        }
        reward = float(task_step.reward[0]) + coins.reward
        return Turn(reward, False, goal_node, info, coins.marks._replace(path=self._path))

    def aims(self) -> list[Aim]:
        distance_m = self._graph.distances_m(self._graph.xy_m[self._goal_node])
        return [Aim(np.flatnonzero(distance_m <= self._settings.goal_radius_m))]

    def _set_out(self, node: int, goal_node: int, range_m: float) -> None:
        self._goal_node, self._range_m = goal_node, range_m
        self._goal_hops = self._hops.between(node, goal_node)
        self._to_goal = PathsTo(self._paths, goal_node)
        self._path = np.fromiter(self._to_goal.nodes_from(node), int)
        self._initial_m = self._closest_m = self._distance_m(node)
        self._steps = 0
        self._visited: set[int] = set()

    def _spl(self, node: int) -> float:
        """Of a delivery at `node`. StreetLearn takes the hops that are left off both lengths."""
        left = self._hops.between(node, self._goal_node)
        shortest = max(self._goal_hops - left, 1)
        return shortest / max(len(self._visited) - left, shortest)

    def _distance_m(self, node: int) -> float:
        return math.dist(self._graph.xy_m[node], self._graph.xy_m[self._goal_node])
