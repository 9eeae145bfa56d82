"""GridWorld as text."""

import numpy as np

from citynav.envs.grid.batch import GridBatch

_DIRECTIONS = "O^v<>"


def draw_board(batch: GridBatch, row: int = 0) -> str:
    board = batch.board
    cells = np.full((board.width, board.height), "#")
    for xy, direction in zip(batch.obstacle_xy[row], batch.obstacle_dir[row], strict=True):
        cells[tuple(xy)] = _DIRECTIONS[direction]
    for letter, xy in zip("SGA", (batch.start_xy, batch.goal_xy, batch.agent_xy), strict=True):
        cells[tuple(xy[row])] = letter
    rule = "-" * (2 * board.width + 2)
    return "\n".join([rule, *(f"|{' '.join(line)} |" for line in cells.T), rule])


def draw_step(batch: GridBatch, reward: float, action: int) -> str:
    """The first board, under its state and the reward and action that led there."""
    board, state = batch.board, batch.states()[0].tolist()
    symbol = _DIRECTIONS[int(action)] if action in range(len(_DIRECTIONS)) else "?"
    outcome = f"reward:{reward}, action:{symbol}"
    if board.state_mode == "absolute":
        lines = [f"state:{state}, {outcome}"]
    else:
        side = 2 * board.relative_state_width + 1
        window = [
            "".join(f"{code} " for code in line)
            for line in batch.surroundings().reshape(side, side)
        ]
        offset = [str(state[-2:])] if board.goal_included_in_state else []
        lines = ["state:", *window, *offset, outcome]
    return "\n".join([*lines, draw_board(batch)])
