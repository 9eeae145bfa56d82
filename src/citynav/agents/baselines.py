"""The oracles and the paper's heuristic. Unlike the agent they are told where they are."""

from functools import lru_cache
from typing import Any

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.envs.grid import MOVES, Board, GridBatch
from citynav.envs.gym import BatchEnv, OneOfBatch
from citynav.envs.planner import Planner, action_costs
from citynav.envs.simulation import GridSimulation, Simulation
from citynav.envs.streetlearn.gym import StreetLearnEnv
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import ACTIONS, BIN_DEG, FORWARD, Poses, ahead_of_each, street_exits
from citynav.errors import CitynavError

_JUNCTION_TURN_PROBABILITY = 0.95
_MAX_TABLE_CELLS = 50_000_000


class Oracle:
    """Reaches each goal in the fewest actions, turns included."""

    def __init__(self, graph: StreetGraph, task: TaskSettings, agents: int) -> None:
        self.planner = Planner(graph, task, agents)

    def act(self, poses: Poses, goal_node: np.ndarray) -> np.ndarray:
        costs_to_go = self.planner.follow(poses.node, poses.bearing_deg, poses.first, goal_node)
        return action_costs(costs_to_go).argmin(axis=1)


class Heuristic:
    """A random walk that turns at random when blocked, and with probability 0.95 at junctions."""

    def __init__(self, graph: StreetGraph, seed: int) -> None:
        self._exits = street_exits(graph)
        self._rng = np.random.default_rng(seed)

    def act(self, poses: Poses) -> np.ndarray:
        agents = len(poses.node)
        blocked = ahead_of_each(self._exits, poses.node, poses.bearing_deg) == poses.node
        at_junction = np.diff(self._exits.start)[poses.node] > 2
        turns = blocked | (at_junction & (self._rng.random(agents) < _JUNCTION_TURN_PROBABILITY))
        return np.where(turns, self._rng.integers(FORWARD + 1, ACTIONS, agents), FORWARD)


def solvable(board: Board, agents: int, horizon: int) -> bool:
    """Whether `best_actions` can solve the board: it is small, and has no random obstacles."""
    small = agents * horizon * board.width * board.height <= _MAX_TABLE_CELLS
    return small and all(obstacle.method != "random" for obstacle in board.obstacles)


def best_actions(board: Board, goal_xy: np.ndarray, horizon: int) -> np.ndarray:
    """The action with the highest undiscounted return, `[horizon, B, width, height]`.

    It is for an agent on that cell, that many steps into an episode. `goal_xy` is `[B, 2]`.
    """
    size, rewards = (board.width, board.height), board.rewards
    obstacles = GridBatch(board, 1, np.random.default_rng(0))
    blocked = np.zeros((horizon, *size), bool)
    for t in range(horizon):
        obstacles.move_obstacles()
        blocked[t][tuple(obstacles.obstacle_xy[0].T)] = True
    cells = np.indices(size).transpose(1, 2, 0)
    wanted = cells + MOVES[:, None, None]
    reached = wanted.clip(0, np.subtract(size, 1))
    bump_reward = (reached != wanted).any(axis=-1) * rewards.unavailable
    is_goal = (cells == goal_xy[:, None, None]).all(axis=-1)

    value = np.zeros(is_goal.shape)
    actions = np.empty((horizon, *is_goal.shape), np.int8)
    for t in reversed(range(horizon)):
        on_landing = np.where(
            blocked[t], rewards.obstacle + value, np.where(is_goal, rewards.goal, value)
        )
        worth = on_landing[:, reached[..., 0], reached[..., 1]] + bump_reward + rewards.alive
        value, actions[t] = worth.max(axis=1), worth.argmax(axis=1)
    return actions


class EnvOracle:
    """Takes the best action wherever the environment's agents are, whoever brought them there."""

    def __init__(self, env: Any) -> None:
        self._env, self._oracle = getattr(env, "unwrapped", env), None
        self._parts = [EnvOracle(each) for each in getattr(self._env, "envs", [])]
        if not (self._parts or isinstance(self._env, BatchEnv | OneOfBatch | StreetLearnEnv)):
            raise CitynavError(
                f"the oracle needs an environment of citynav's in this process, not {env!r}"
            )
        now: Any = getattr(self._env, "simulation", None)
        if isinstance(now, Simulation):
            self._oracle = Oracle(now.city.graph, now.task_settings, len(now.poses.node))
        is_grid = isinstance(now, GridSimulation)
        if is_grid and not solvable(now.batch.board, 1, now.world.episode_steps):
            raise CitynavError("this board has no oracle: it is too large, or has random obstacles")

    def reset(self, mask: object = None) -> None:
        """Does nothing, since the oracle sees for itself when an episode starts."""

    def act(self, observation: object = None, reward: object = 0.0, done: object = False) -> Any:
        """An action, or `[B]` of them in a vector environment. The arguments are not needed."""
        if self._parts:
            return np.array([part.act() for part in self._parts])
        if isinstance(self._env, StreetLearnEnv):
            return self._env.oracle_action()
        now = self._env.simulation
        actions = _in_city(now, self._oracle) if self._oracle else _on_board(now)
        return actions if isinstance(self._env, BatchEnv) else int(actions[0])


def _in_city(now: Simulation, oracle: Oracle) -> np.ndarray:
    # A plan holds for one agent's 16 bearings, and the oracle may have missed an episode's start.
    bins = (now.poses.bearing_deg - oracle.planner.offset_deg) / BIN_DEG
    stale = now.poses.first | (abs(bins - np.rint(bins)) > 1e-6)
    return oracle.act(now.poses._replace(first=stale), now.task_step.goal_node)


def _on_board(now: GridSimulation) -> np.ndarray:
    batch, horizon = now.batch, now.world.episode_steps
    agents = zip(
        batch.goal_xy.tolist(), now.steps.clip(max=horizon - 1), batch.agent_xy, strict=True
    )
    return np.array(
        [_table(batch.board, *goal, horizon)[t, 0, x, y] for goal, t, (x, y) in agents], int
    )


@lru_cache(64)
def _table(board: Board, goal_x: int, goal_y: int, horizon: int) -> np.ndarray:
    return best_actions(board, np.array([[goal_x, goal_y]]), horizon)
