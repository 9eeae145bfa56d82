"""What a game is, and those of coins, for one agent."""

from typing import NamedTuple, Protocol

import numpy as np

from citynav.city.store import City
from citynav.envs.planner import NO_NODES
from citynav.envs.tasks.coins import Coins
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses
from citynav.errors import CitynavError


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
