"""GridWorld's best play, by exact dynamic programming."""

import numpy as np

from citynav.envs.grid.batch import MOVES, GridBatch
from citynav.envs.grid.board import Board

MAX_TABLE_CELLS = 50_000_000


def solvable(board: Board, agents: int, horizon: int) -> bool:
    """Random obstacles multiply the states past counting; the rest depend on time alone."""
    small = agents * horizon * board.width * board.height <= MAX_TABLE_CELLS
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
