"""GridWorld under its original interface."""

import time
from collections.abc import Sequence

import click
import numpy as np

from citynav.envs.grid.board import MOVES, Board, GridBatch, Rewards, draw_step
from citynav.settings import validate


class GridWorld:
    """One board. Cells are [x, y] from the top left; actions are stay, up, down, left, right.

    A pair in place of `state_mode` is the goal. The reward attributes and `DELAY`, the seconds for
    which a drawing is shown, may be changed at any time.
    """

    def __init__(
        self,
        width: int,
        height: int,
        state_mode: str | Sequence[int] = "relative",
        relative_state_width: int = 2,
        start: Sequence[int] = (0, 0),
        goal: Sequence[int] | None = None,
        start_method: str = "left_top",
        goal_method: str = "right_bottom",
        goal_included_in_state: bool = True,
        dir_included_in_state: bool = True,
        *,
        empty_code: int = 0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(state_mode, str) and np.shape(state_mode) == (2,):
            goal = state_mode
            state_mode = "relative"
        self.action_size = len(MOVES)
        self.obstacle_reward: float = -1
        self.goal_reward: float = 1
        self.alive_reward: float = -0.1
        self.unavailable_reward: float = -1
        self.DELAY: float = 1
        layout = {
            "width": width,
            "height": height,
            "state_mode": state_mode,
            "relative_state_width": relative_state_width,
            "start": start,
            "goal": goal,
            "start_method": start_method,
            "goal_method": goal_method,
            "goal_included_in_state": goal_included_in_state,
            "dir_included_in_state": dir_included_in_state,
            "empty_code": empty_code,
        }
        self._batch = GridBatch(validate(Board, layout), 1, np.random.default_rng(seed))
        self.reset()

    @property
    def state_size(self) -> int:
        return self._batch.board.state_size

    def add_obstacles(
        self,
        posx: int,
        posy: int,
        dir: int = 0,
        method: str = "reflect",
        include_state: bool = True,
    ) -> None:
        """Add one obstacle, and reset."""
        added = {"x": posx, "y": posy, "dir": dir, "method": method, "include_state": include_state}
        board = self._batch.board
        board = validate(Board, dict(board, obstacles=[*board.obstacles, added]))
        self._batch = GridBatch(board, 1, self._batch.rng)
        self.reset()

    def reset(self, *, seed: int | None = None) -> list[int]:
        """Put the agent and the obstacles back, and return the state."""
        if seed is not None:
            self._batch.rng = np.random.default_rng(seed)
        self._batch.reset()
        return self._batch.states()[0].tolist()

    def step(self, action: int, show: bool = False) -> tuple[list[int], float, bool]:
        """The next state, the reward, and whether the agent is on the goal."""
        rewards = Rewards(
            obstacle=self.obstacle_reward,
            goal=self.goal_reward,
            alive=self.alive_reward,
            unavailable=self.unavailable_reward,
        )
        outcome = self._batch.step(
            np.array([action if action in range(len(MOVES)) else -1]).ravel(), rewards
        )
        reward = float(outcome.reward[0])
        if show:
            click.clear()
            print(draw_step(self._batch, reward, action))
            time.sleep(self.DELAY)
        return self._batch.states()[0].tolist(), reward, bool(outcome.arrived[0])
