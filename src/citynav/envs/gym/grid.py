"""GridWorld under Gymnasium's contracts."""

from typing import Any

import numpy as np
from gymnasium import spaces

from citynav.envs.grid.board import Board, draw_board
from citynav.envs.grid.simulation import GridSimulation
from citynav.envs.gym.bases import BatchEnv, OneOfBatch, episode_length
from citynav.envs.world import WorldSettings
from citynav.settings import validate


class GridVectorEnv(BatchEnv):
    """`num_envs` boards. `board` takes the fields of `Board`."""

    metadata = BatchEnv.metadata | {"render_modes": ["ansi"]}
    simulation: GridSimulation

    def __init__(
        self,
        num_envs: int = 1,
        episode_steps: int | None = None,
        render_mode: str | None = None,
        *,
        max_episode_steps: int | None = None,
        **board: Any,
    ) -> None:
        layout = validate(Board, board, ["episode_steps", "render_mode"])
        episode_steps = episode_length(episode_steps, max_episode_steps, 50)
        world = validate(WorldSettings, {"agents": num_envs, "episode_steps": episode_steps})
        space = spaces.Box(*layout.state_range, (layout.state_size,), np.int64)
        super().__init__(GridSimulation(layout, world, seed=0), space, render_mode)

    def _frames(self) -> list[str]:
        return [draw_board(self.simulation.batch, row) for row in range(self.num_envs)]


class GridEnv(OneOfBatch):
    """One board. Takes the vector environment's arguments, but for `num_envs`."""

    metadata = OneOfBatch.metadata | {"render_modes": ["ansi"]}

    def __init__(self, **options: Any) -> None:
        super().__init__(GridVectorEnv(1, **options))
