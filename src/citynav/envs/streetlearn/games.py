"""StreetLearn's games of coins and deliveries, and their oracle, for one agent."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.goals import Curriculum, start_nodes
from citynav.envs.planner import NO_NODES, UNREACHABLE, HopCounts, Planner
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streetlearn.routes import Paths, PathsTo
from citynav.envs.streets import BIN_DEG, FORWARD, TURN_BINS, ahead
from citynav.envs.tasks import Coins, TaskRunner, TaskSettings
from citynav.envs.world import Poses
from citynav.errors import CitynavError

_RIGHT = TURN_BINS.tolist().index(1)


class Guidance(NamedTuple):
    """What an instruction game shows the agent."""

    texts: tuple[str, ...] = ()
    thumbnails: tuple[tuple[int, float], ...] = ()  # the node and the bearing of each
    turn_deg: float = 0.0  # clockwise, towards the next node on the way


class Marks(NamedTuple):
    """The nodes that the map colours. Each field lists them, or is bool `[N]`."""

    coins: np.ndarray = NO_NODES
    path: np.ndarray = NO_NODES
    visited: np.ndarray = NO_NODES
    waypoints: np.ndarray = NO_NODES  # those still to be reached, but for the goal


class Aim(NamedTuple):
    """Nodes at any of which something is to be earned, and those to keep out of on the way."""

    nodes: np.ndarray
    avoided: np.ndarray = NO_NODES


class Turn(NamedTuple):
    reward: float
    over: bool
    goal_node: int | None
    info: dict[str, object]
    marks: Marks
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
        if poses.first[0]:
            self._visited = np.zeros(self._nodes, bool)
        self._visited[poses.node] = True
        marks = Marks(coins=self._coins.lying[0], visited=self._visited)
        left = int(np.count_nonzero(marks.coins))
        info = {"num_coins": self._coins.count, "num_coins_left": left}
        return Turn(reward, self._exploring and not left, None, dict(info), marks)

    def aims(self) -> list[Aim]:
        return [Aim(np.flatnonzero(self._coins.lying[0]))]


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


class Oracle:
    def __init__(self, graph: StreetGraph, task: TaskSettings) -> None:
        self._planner = Planner(graph, task, 1)
        self._planned: tuple[object, ...] = ()

    def action(self, aims: list[Aim], node: int, bearing_deg: float) -> int:
        """Towards the first of `aims` that can be reached. With none, it turns on the spot."""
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
