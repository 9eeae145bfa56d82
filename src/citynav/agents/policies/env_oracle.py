"""The oracle as a policy for one of our Gymnasium environments, whose true state it reads."""

from functools import lru_cache
from typing import Any

import numpy as np

from citynav.agents.policies.grid_oracle import best_actions, solvable
from citynav.envs.grid.board import Board
from citynav.envs.grid.simulation import GridSimulation
from citynav.envs.gym.bases import BatchEnv, OneOfBatch
from citynav.envs.gym.streetlearn import StreetLearnEnv
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.simulation import Simulation
from citynav.envs.streets import BIN_DEG
from citynav.errors import CitynavError


class EnvOracle:
    """Takes the best action wherever the environment's agents are, whoever brought them there."""

    def __init__(self, env: Any) -> None:
        self._env, self._planner = getattr(env, "unwrapped", env), None
        self._parts = [EnvOracle(each) for each in getattr(self._env, "envs", [])]
        if not (self._parts or isinstance(self._env, BatchEnv | OneOfBatch | StreetLearnEnv)):
            raise CitynavError(
                f"the oracle needs an environment of citynav's in this process, not {env!r}"
            )
        now = getattr(self._env, "simulation", None)
        if isinstance(now, Simulation):
            self._planner = Planner(now.city.graph, now.task_settings, len(now.poses.node))
        if isinstance(now, GridSimulation) and not solvable(
            now.batch.board, 1, now.world.episode_steps
        ):
            raise CitynavError("this board has no oracle: it is too large, or has random obstacles")

    def reset(self, mask: object = None) -> None:
        """It has nothing to forget, since it sees for itself when an episode starts."""

    def act(self, observation: object = None, reward: object = 0.0, done: object = False) -> Any:
        """An action, or `[B]` of them in a vector environment. The arguments are not needed."""
        if self._parts:
            return np.array([part.act() for part in self._parts])
        if isinstance(self._env, StreetLearnEnv):
            return self._env.oracle_action()
        now = self._env.simulation
        actions = _in_city(now, self._planner) if self._planner else _on_board(now)
        return actions if isinstance(self._env, BatchEnv) else int(actions[0])


def _in_city(now: Simulation, planner: Planner) -> np.ndarray:
    poses, ways = now.poses, now.ways()
    stale = poses.first
    if ways is None:  # a plan suits one agent's 16 bearings, and it may have missed a start
        bins = (poses.bearing_deg - planner.offset_deg) / BIN_DEG
        stale = stale | (abs(bins - np.rint(bins)) > 1e-6)
    regrets = planner.follow(poses.node, poses.bearing_deg, stale, now.task_step.goal_node, ways)
    return action_regrets(regrets).argmin(axis=1)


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
