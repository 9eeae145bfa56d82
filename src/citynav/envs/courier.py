"""The courier task: goals and rewards for agents that something else moves."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from numba import njit
from pydantic import Field
from scipy import ndimage

from citynav.city.store import City
from citynav.envs.curriculum import Curriculum
from citynav.envs.goal_codes import LandmarkCode
from citynav.envs.seeding import agent_generators
from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.settings import Settings


class TaskSettings(Settings):
    goal_radius_m: float = Field(default=100.0, ge=1)
    """An agent this near its goal has arrived."""
    early_reward_radius_m: float = Field(default=200.0, ge=0)
    """Early rewards grow from nothing at this distance to the whole reward at the goal radius."""
    landmark_alpha_per_m: float = Field(default=0.002, ge=1e-5, le=1)
    """How fast a landmark's share of the goal code falls with its distance from the goal."""


class Deliveries(NamedTuple):
    """What the task says about one step. After an arrival the goal is already the next one."""

    goal_node: np.ndarray  # [B]
    goal_code: np.ndarray  # float32 [B, K]
    reward: np.ndarray  # float32 [B], early rewards included
    goal_reward: np.ndarray  # float32 [B], paid on arrival only


def start_nodes(city: City, goal_radius_m: float) -> np.ndarray:
    """The nodes of pieces so wide that, from anywhere in them, some goal is still to be reached."""
    graph = city.graph
    pieces = np.arange(graph.piece.max() + 1)
    span_m = np.max(
        [
            ndimage.maximum(axis, graph.piece, pieces) - ndimage.minimum(axis, graph.piece, pieces)
            for axis in graph.xy_m.T
        ],
        axis=0,
    )
    if span_m.max() <= 2 * goal_radius_m:
        raise CitynavError(
            f"{city.path} is too small: its streets span {span_m.max():.0f} m, and must span twice"
            f" task.goal_radius_m ({goal_radius_m:g} m); lower that, or use a larger city"
        )
    return np.flatnonzero(span_m[graph.piece] > 2 * goal_radius_m)


class CourierTask:
    def __init__(
        self,
        city: City,
        settings: TaskSettings,
        agents: int,
        seed: int,
        curriculum: Curriculum | None = None,
        start_step: int = 0,
    ) -> None:
        graph = self._graph = city.graph
        self._settings = settings
        self._curriculum = curriculum or Curriculum()
        self._steps = start_step
        self._span_m = float(np.hypot(*np.ptp(graph.xy_m, axis=0)))
        self._links = nx.to_scipy_sparse_array(graph.to_networkx(), format="csr")
        self._code = LandmarkCode(city, settings.landmark_alpha_per_m)
        self._goal = np.zeros(agents, np.int64)
        self._goal_code = np.zeros((agents, self._code.size), np.float32)
        self._worth = np.zeros(agents, np.float32)
        self._closest_m = np.zeros(agents)
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        self._rngs = agent_generators(seed, len(self._goal))

    def step(self, poses: Poses) -> Deliveries:
        """Pay for reaching `poses`, then give a goal to each agent that has arrived or is new."""
        radius_m, early_m = self._settings.goal_radius_m, self._settings.early_reward_radius_m
        xy_m = self._graph.xy_m
        distance_m = np.linalg.norm(xy_m[poses.node] - xy_m[self._goal], axis=1)
        arrived = ~poses.first & (distance_m <= radius_m)
        goal_reward = self._worth * arrived
        # Paying only for a new closest approach also pays each node at most once.
        early = ~poses.first & ~arrived & (distance_m < np.minimum(self._closest_m, early_m))
        reward = goal_reward.copy()
        reward[early] = self._worth[early] * (early_m - distance_m[early]) / (early_m - radius_m)
        self._closest_m = np.minimum(self._closest_m, distance_m)

        needy = np.flatnonzero(poses.first | arrived)
        if len(needy):
            for agent in needy.tolist():
                self._assign_goal(agent, poses.node[agent])
            self._goal_code[needy] = self._code(self._goal[needy])
        self._steps += len(poses.node)
        return Deliveries(self._goal.copy(), self._goal_code.copy(), reward, goal_reward)

    def _assign_goal(self, agent: int, node: int) -> None:
        graph = self._graph
        distance_m = graph.distances_m(graph.xy_m[node])
        allowed = (distance_m > self._settings.goal_radius_m) & (graph.piece == graph.piece[node])
        range_m = self._curriculum.goal_range_m(self._steps, self._span_m)
        allowed &= distance_m <= max(range_m, distance_m[allowed].min())
        # A lot for every node: agents with one seed then get the same goals wherever they stand.
        lots = self._rngs[agent].random(len(graph))
        goal = self._goal[agent] = int(np.where(allowed, lots, -1).argmax())
        self._worth[agent] = _hops(self._links.indptr, self._links.indices, node, goal)
        self._closest_m[agent] = distance_m[goal]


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
