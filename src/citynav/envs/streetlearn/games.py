"""StreetLearn's games of coins and deliveries, and their oracle, for one agent."""

import math
from typing import Any, NamedTuple

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.goals import Curriculum, start_nodes
from citynav.envs.planner import NO_NODES, UNREACHABLE, HopCounts, Planner
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streetlearn.routes import Paths, Route
from citynav.envs.tasks import Coins, TaskRunner, TaskSettings
from citynav.envs.world import BIN_DEG, FORWARD, TURN_BINS, Poses, ahead
from citynav.errors import CitynavError

_RIGHT = TURN_BINS.tolist().index(1)


class Aim(NamedTuple):
    """The oracle's target: any of `nodes`, by a route that enters none of `avoided`."""

    nodes: np.ndarray
    avoided: np.ndarray = NO_NODES


class GameStep(NamedTuple):
    """What a game says about one step."""

    reward: float
    info: dict[str, Any]
    over: bool = False
    out_of_time: bool = False  # by a limit of the game's own
    goal_node: int | None = None
    # The nodes that the map colours, each as a list of them or as bool [N].
    coins: np.ndarray = NO_NODES
    path: np.ndarray = NO_NODES
    visited: np.ndarray = NO_NODES
    waypoints: np.ndarray = NO_NODES
    # What an instruction game shows the agent.
    route: Route = ()
    turn_deg: float = 0.0  # clockwise, towards the next node on the way


class CoinGame:
    """Coins and no goal. The other games add to it. If `exploring`, the last coin ends it."""

    def __init__(self, city: City, task: TaskSettings, exploring: bool = False) -> None:
        self._graph, self._settings, self._exploring = city.graph, task, exploring
        self.start_nodes = np.flatnonzero(city.graph.degree)
        if not len(self.start_nodes):
            raise CitynavError(f"{city.path} has no link to move along")

    def start(self, seed: int, drawn: Poses) -> Poses:
        """Begin an episode, at the pose that the world has drawn or at one of the game's own."""
        self._coins = Coins(len(self._graph), 1, self._settings.coin_share, seed)
        self._visited = np.zeros(len(self._graph), bool)
        return drawn

    def step(self, poses: Poses) -> GameStep:
        reward = float(self._coins.collect(poses)[0] * self._settings.coin_reward)
        self._visited[poses.node] = True
        left = int(np.count_nonzero(coins := self._coins.lying[0]))
        info = {"num_coins": self._coins.count, "num_coins_left": left}
        over = self._exploring and not left
        return GameStep(reward, info, over, coins=coins, visited=self._visited)

    def aims(self) -> list[Aim]:
        """Where the oracle should go next, the best first."""
        return [Aim(np.flatnonzero(self._coins.lying[0]))]

    def _distance_m(self, node: int, other: int) -> float:
        return math.dist(self._graph.xy_m[node], self._graph.xy_m[other])


class CourierGame(CoinGame):
    """The courier task, with StreetLearn's keys in `info`."""

    _steps: int  # these three are of the current goal
    _initial_m: float
    _closest_m: float

    def __init__(self, city: City, task: TaskSettings, curriculum: Curriculum) -> None:
        starts = start_nodes(city, task)
        super().__init__(city, task)
        self.start_nodes, self._paths, self._hops = starts, Paths(city.graph), HopCounts(city.graph)
        self._task = TaskRunner(city, task.model_copy(update={"coin_share": 0.0}), 1, 0, curriculum)

    def start(self, seed: int, drawn: Poses) -> Poses:
        self._task.reseed(seed)
        self._successes, self._spl_sum = 0, 0.0
        return super().start(stream_seed(seed, Stream.COINS), drawn)

    def step(self, poses: Poses) -> GameStep:
        node, range_m = int(poses.node[0]), self._task.goal_range_m
        task_step, coins = self._task.step(poses), super().step(poses)
        goal_node, goal_reward = int(task_step.goal_node[0]), float(task_step.goal_reward[0])
        if not poses.first[0]:
            self._trip_nodes.add(node)
        if goal_reward:
            self._successes, self._spl_sum = self._successes + 1, self._spl_sum + self._spl(node)
        if goal_reward or poses.first[0]:
            self._begin_trip(node, goal_node, range_m)
        self._steps += not poses.first[0]
        if (distance_m := self._distance_m(node, goal_node)) < self._settings.early_reward_radius_m:
            self._closest_m = min(self._closest_m, distance_m)
        next_id, turn_deg = self._paths.next_turn(node, goal_node, float(poses.bearing_deg[0]))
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
        return coins._replace(reward=reward, info=info, goal_node=goal_node, path=self._path)

    def aims(self) -> list[Aim]:
        distance_m = self._graph.distances_m(self._graph.xy_m[self._goal_node])
        return [Aim(np.flatnonzero(distance_m <= self._settings.goal_radius_m))]

    def _begin_trip(self, node: int, goal_node: int, range_m: float) -> None:
        self._goal_node, self._range_m, self._steps = goal_node, range_m, 0
        self._goal_hops = self._hops.between(node, goal_node)
        self._path = np.fromiter(self._paths.nodes_between(node, goal_node), int)
        self._initial_m = self._closest_m = self._distance_m(node, goal_node)
        self._trip_nodes: set[int] = set()

    def _spl(self, node: int) -> float:
        """The SPL of an arrival at `node`. StreetLearn takes the hops left off both lengths."""
        left = self._hops.between(node, self._goal_node)
        shortest = max(self._goal_hops - left, 1)
        return shortest / max(len(self._trip_nodes) - left, shortest)


class Oracle:
    """Takes the fewest actions to what a game aims at, and plans again only when that changes."""

    def __init__(self, graph: StreetGraph, task: TaskSettings) -> None:
        self._planner = Planner(graph, task, 1)
        self._planned: tuple[object, ...] = ()

    def action(self, aims: list[Aim], node: int, bearing_deg: float) -> int:
        """Head for the first of `aims` that can be reached. With none, turn on the spot."""
        offset_deg = round(bearing_deg % BIN_DEG, 6)
        for aim in aims:
            wanted = offset_deg, aim.nodes.tobytes(), aim.avoided.tobytes()
            if wanted != self._planned:
                self._planner.plan_to_any(0, aim.nodes, bearing_deg, aim.avoided)
                self._planned = wanted
            left = self._actions_left_after_each(node, bearing_deg)
            if min(left) < UNREACHABLE:
                return int(np.argmin(left))
        return _RIGHT

    def _actions_left_after_each(self, node: int, bearing_deg: float) -> list[int]:
        nodes = [node] * len(TURN_BINS)
        nodes[FORWARD] = ahead(self._planner.exits, node, bearing_deg)
        return [
            self._planner.actions_left(0, to, bearing_deg + bins * BIN_DEG)
            for to, bins in zip(nodes, TURN_BINS.tolist(), strict=True)
        ]
