"""The courier task: goals and rewards for agents that something else moves."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from numba import njit
from pydantic import Field

from citynav.city.store import City
from citynav.envs.seeding import Stream, agent_generators, stream_seed
from citynav.envs.streets import MotionSettings
from citynav.envs.tasks.coins import Coins
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.goal_codes import CodeSettings, goal_code
from citynav.envs.tasks.goals import GoalSettings, goal_nodes
from citynav.envs.world import Poses


class TaskSettings(CodeSettings, GoalSettings, MotionSettings):
    early_reward_radius_m: float = Field(default=200.0, ge=0)
    """Early rewards grow from nothing at this distance to the whole reward at the goal radius."""
    coin_share: float = Field(default=0.0, ge=0, le=1)
    """Share of the nodes on which a coin lies at the start of an episode."""
    coin_reward: float = Field(default=1.0, ge=-1e6, le=1e6)
    """For picking up a coin."""


class TaskStep(NamedTuple):
    """What the task says about one step. After an arrival the goal is already the next one."""

    goal_node: np.ndarray  # [B]
    goal_code: np.ndarray  # float32 [B, K]
    reward: np.ndarray  # float32 [B], early rewards and coins included
    goal_reward: np.ndarray  # float32 [B], paid on arrival only
    terminal: np.ndarray  # bool [B]: nothing more can be earned, which is never so in a city


class CourierTask:
    """With `only_goal`, every agent is sent to that node, again and again.

    With `within`, bool `[N]`, goals lie only at those nodes.
    """

    def __init__(
        self,
        city: City,
        settings: TaskSettings,
        agents: int,
        seed: int,
        curriculum: Curriculum | None = None,
        start_step: int = 0,
        only_goal: int | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        graph = self._graph = city.graph
        self._settings = settings
        self._curriculum = curriculum or Curriculum()
        self._steps = start_step
        self._span_m = float(np.hypot(*np.ptp(graph.xy_m, axis=0)))
        self._links = nx.to_scipy_sparse_array(graph.to_networkx(), format="csr")
        self._code = goal_code(city, settings)
        self.agents, self.goal_size = agents, self._code.size
        self._goals, self.only_goal = goal_nodes(graph, settings), only_goal
        if within is not None:
            self._goals &= within
        self._goal = np.zeros(agents, np.int64)
        self._goal_code = np.zeros((agents, self._code.size), np.float32)
        self._worth = np.zeros(agents, np.float32)
        self._closest_m = np.zeros(agents)
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        agents, share = self.agents, self._settings.coin_share
        self._rngs = agent_generators(seed, agents)
        coins_seed = stream_seed(seed, Stream.COINS)
        self._coins = Coins(len(self._graph), agents, share, coins_seed) if share else None

    def step(self, poses: Poses) -> TaskStep:
        """Pay for reaching `poses`, then give a goal to each agent that has arrived or is new."""
        radius_m, early_m = self._settings.goal_radius_m, self._settings.early_reward_radius_m
        xy_m = self._graph.xy_m
        distance_m = np.linalg.norm(poses.xy_m - xy_m[self._goal], axis=1)
        arrived = ~poses.first & (distance_m <= radius_m)
        goal_reward = self._worth * arrived
        # Paying only for a new closest approach also pays each node at most once.
        early = ~poses.first & ~arrived & (distance_m < np.minimum(self._closest_m, early_m))
        reward = goal_reward.copy()
        reward[early] = self._worth[early] * (early_m - distance_m[early]) / (early_m - radius_m)
        self._closest_m = np.fmin(self._closest_m, distance_m)
        if self._coins:
            reward[self._coins.collect(poses)] += self._settings.coin_reward

        needy = np.flatnonzero(poses.first | arrived)
        if len(needy):
            for agent in needy.tolist():
                self._assign_goal(agent, poses.node[agent])
            self._goal_code[needy] = self._code.of(self._goal[needy])
        self._steps += len(poses.node)
        never = np.zeros_like(arrived)
        return TaskStep(self._goal.copy(), self._goal_code.copy(), reward, goal_reward, never)

    def _assign_goal(self, agent: int, node: int) -> None:
        distance_m = self._graph.distances_m(self._graph.xy_m[node])
        only_goal = self.only_goal
        goal = self._draw_goal(agent, node, distance_m) if only_goal is None else only_goal
        self._goal[agent], self._closest_m[agent] = goal, distance_m[goal]
        self._worth[agent] = _hops(self._links.indptr, self._links.indices, node, goal)

    def _draw_goal(self, agent: int, node: int, distance_m: np.ndarray) -> int:
        piece = self._graph.piece
        allowed = self._goals & (distance_m > self._settings.goal_radius_m) & (piece == piece[node])
        range_m = self._curriculum.goal_range_m(self._steps, self._span_m)
        allowed &= distance_m <= max(range_m, distance_m[allowed].min())
        # A lot for every node: agents with one seed then get the same goals wherever they stand.
        lots = self._rngs[agent].random(len(piece))
        return int(np.where(allowed, lots, -1).argmax())


@njit(cache=True)
def _hops(start: np.ndarray, neighbour: np.ndarray, source: int, target: int) -> int:
    """Length of the shortest path between two nodes of one piece."""
    hops = np.full(len(start) - 1, -1, np.int32)
    queue = np.empty(len(start) - 1, np.int32)
    hops[source], queue[0], head, tail = 0, source, 0, 1
    while hops[target] < 0 and head < tail:
        node = queue[head]
        head += 1
        for row in range(start[node], start[node + 1]):
            if hops[neighbour[row]] < 0:
                hops[neighbour[row]], queue[tail] = hops[node] + 1, neighbour[row]
                tail += 1
    return hops[target]
