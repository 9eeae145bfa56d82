"""GridWorld: its settings, its rules for a batch of boards, and its original interface."""

import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import click
import numpy as np
from pydantic import Field, model_validator
from typing_extensions import Self

from citynav.settings import Settings, validate

_MAX_SIDE = 256
_MAX_OBSTACLES = 1024
MOVES = np.array([(0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)])  # stay, up, down, left, right
_OPPOSITE = np.array([0, 2, 1, 4, 3])
_OBSTACLE_CODE, _GOAL_CODE, _OFF_GRID_CODE = 7, 8, 9
_DIRECTIONS = "O^v<>"

Cell = tuple[int, int]


class Obstacle(Settings):
    x: int
    """The obstacle's column at the start, from 0 at the left."""
    y: int
    """The obstacle's row at the start, from 0 at the top."""
    dir: int = Field(default=0, ge=0, le=4)
    """The obstacle's direction: 0 still, 1 up, 2 down, 3 left, 4 right."""
    method: str = "reflect"
    """`reflect` turns round at walls, `random` draws each direction, and any other keeps it."""
    include_state: bool = True
    """Whether an absolute state lists this obstacle."""


class Rewards(Settings):
    obstacle: float = -1.0
    """The reward for ending a step on an obstacle."""
    goal: float = 1.0
    """The reward for ending a step on the goal, unless an obstacle is on it."""
    alive: float = -0.1
    """The reward that is added to every step."""
    unavailable: float = -1.0
    """The reward for walking into a wall, or for an unknown action."""


class Board(Settings):
    width: int = Field(default=7, ge=1, le=_MAX_SIDE)
    """The number of columns."""
    height: int = Field(default=7, ge=1, le=_MAX_SIDE)
    """The number of rows."""
    state_mode: Literal["relative", "absolute"] = "relative"
    """A window around the agent, or its cell and a list of the obstacles."""
    relative_state_width: int = Field(default=2, ge=0, le=_MAX_SIDE)
    """How many cells the window reaches in each direction."""
    start: Cell = (0, 0)
    """The start's x and y, from the top left."""
    goal: Cell | None = None
    """The goal's x and y; if null, the bottom right."""
    start_method: Literal["left_top", "random"] = "left_top"
    """`left_top` uses `start`, and `random` draws a free cell."""
    goal_method: Literal["right_bottom", "random"] = "right_bottom"
    """`right_bottom` uses `goal`, and `random` draws a free cell."""
    goal_included_in_state: bool = True
    """Whether the state shows the goal."""
    dir_included_in_state: bool = True
    """Whether the state shows the obstacles' directions."""
    empty_code: Literal[0, 6] = 0
    """The number for an empty cell in the window."""
    obstacles: tuple[Obstacle, ...] = Field(default=(), max_length=_MAX_OBSTACLES)
    """A list of obstacles, each with `x`, `y`, `dir`, `method` and `include_state`."""
    rewards: Rewards = Rewards()

    @property
    def fixed_start(self) -> Cell | None:
        return None if self.start_method == "random" else self.start

    @property
    def fixed_goal(self) -> Cell | None:
        if self.goal_method == "random":
            return None
        return self.goal or (self.width - 1, self.height - 1)

    @property
    def surroundings_size(self) -> int:
        """The length of a state without the goal's offset."""
        if self.state_mode == "relative":
            return (2 * self.relative_state_width + 1) ** 2
        listed = sum(obstacle.include_state for obstacle in self.obstacles)
        return 2 + listed * (2 + self.dir_included_in_state)

    @property
    def surroundings_values(self) -> range:
        least, greatest = (0, 9) if self.state_mode == "relative" else self.state_range
        return range(least, greatest + 1)

    @property
    def state_size(self) -> int:
        return self.surroundings_size + 2 * self.goal_included_in_state

    @property
    def state_range(self) -> tuple[int, int]:
        """The least and the greatest number in a state."""
        reach = max(self.width, self.height) - 1
        return -reach, max(reach, 9)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        ends = [("start", self.fixed_start), ("goal", self.fixed_goal)]
        for name, cell in [*ends, *(("obstacle", (o.x, o.y)) for o in self.obstacles)]:
            if cell and not (0 <= cell[0] < self.width and 0 <= cell[1] < self.height):
                raise ValueError(f"{name} {list(cell)} is off the {self.width}x{self.height} grid")
        taken = {(o.x, o.y) for o in self.obstacles} | {cell for _, cell in ends if cell}
        if self.width * self.height - len(taken) < sum(cell is None for _, cell in ends):
            raise ValueError("the grid has no free cell for a random start or goal")
        return self


class Outcome(NamedTuple):
    """The result of one step on B boards. Each field is `[B]`."""

    reward: np.ndarray
    arrived: np.ndarray


class GridBatch:
    """B copies of a board with M obstacles. Call `reset` before the first step."""

    def __init__(self, board: Board, agents: int, rng: np.random.Generator) -> None:
        self.board, self.rng = board, rng
        self.own_rngs: dict[int, np.random.Generator] = {}  # of boards that do not share `rng`
        obstacles = np.array([(o.x, o.y, o.dir) for o in board.obstacles], np.int64).reshape(-1, 3)
        self._home_xy, self._home_dir = obstacles[:, :2], obstacles[:, 2]
        self._reflects = np.array([o.method == "reflect" for o in board.obstacles], bool)
        self._wanders = np.array([o.method == "random" for o in board.obstacles], bool)
        self._listed = np.array([o.include_state for o in board.obstacles], bool)
        free = np.ones((board.width, board.height), bool)
        for cell in filter(None, [*self._home_xy.tolist(), board.fixed_start, board.fixed_goal]):
            free[tuple(cell)] = False
        self._free_cells = np.argwhere(free)
        self.agent_xy, self.start_xy, self.goal_xy = np.zeros((3, agents, 2), np.int64)
        self.obstacle_xy = np.tile(self._home_xy, (agents, 1, 1))  # [B, M, 2]
        self.obstacle_dir = np.tile(self._home_dir, (agents, 1))  # [B, M]

    def reset(self, which: np.ndarray | None = None) -> None:
        """Start again on the boards where `which` `[B]` is true, or on all."""
        rows = np.arange(len(self.agent_xy)) if which is None else np.flatnonzero(which)
        cells, start, goal = self._free_cells, self.board.fixed_start, self.board.fixed_goal
        if start is None or goal is None:
            drawn = self._integers(rows, 0, len(cells))
        self.start_xy[rows] = self.agent_xy[rows] = start or cells[drawn]
        if start is None and goal is None:
            drawn = (drawn + self._integers(rows, 1, len(cells))) % len(cells)
        self.goal_xy[rows] = goal or cells[drawn]
        self.obstacle_xy[rows], self.obstacle_dir[rows] = self._home_xy, self._home_dir

    def step(self, actions: np.ndarray, rewards: Rewards) -> Outcome:
        """Obstacles move, and then agents. An unknown action counts as walking into a wall."""
        self.move_obstacles()
        known = np.isin(actions, np.arange(len(MOVES)))
        wanted_xy = self.agent_xy + MOVES[np.where(known, actions, 0).astype(np.int64)]
        moved = known & self._inside(wanted_xy)
        self.agent_xy[moved] = wanted_xy[moved]
        hit = (self.obstacle_xy == self.agent_xy[:, None]).all(axis=2).any(axis=1)
        arrived = ~hit & (self.agent_xy == self.goal_xy).all(axis=1)
        reward = ~moved * rewards.unavailable + hit * rewards.obstacle + arrived * rewards.goal
        return Outcome(reward + rewards.alive, arrived)

    def move_obstacles(self) -> None:
        xy, direction = self.obstacle_xy, self.obstacle_dir
        xy += MOVES[direction] * self._inside(xy + MOVES[direction])[..., None]
        turning = self._reflects & ~self._inside(xy + MOVES[direction])
        direction[turning] = _OPPOSITE[direction[turning]]
        rows = np.arange(len(direction))
        direction[:, self._wanders] = self._integers(rows, 0, len(MOVES), self._wanders.sum())

    def states(self) -> np.ndarray:
        """The states `[B, board.state_size]`, laid out as in the original GridWorld."""
        if self.board.state_mode == "relative":
            return np.hstack([self._window(), self._goal_offsets()])
        return np.hstack([self.agent_xy, self._goal_offsets(), self._listed_obstacles()])

    def surroundings(self) -> np.ndarray:
        """The states without the goal's offset."""
        if self.board.state_mode == "relative":
            return self._window()
        return np.hstack([self.agent_xy, self._listed_obstacles()])

    def _goal_offsets(self) -> np.ndarray:
        """The offsets to the goals, `[B, 2]`, or `[B, 0]` where the state leaves the goal out."""
        return (self.goal_xy - self.agent_xy)[:, : 2 * self.board.goal_included_in_state]

    def _listed_obstacles(self) -> np.ndarray:
        rows = np.dstack([self.obstacle_xy - self.agent_xy[:, None], self.obstacle_dir])
        return rows[:, self._listed, : 2 + self.board.dir_included_in_state].reshape(len(rows), -1)

    def _window(self) -> np.ndarray:
        board, reach = self.board, self.board.relative_state_width
        down, across = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
        cells = self.agent_xy[:, None] + np.stack([across, down], axis=1)

        def holds(xy: np.ndarray) -> np.ndarray:
            return (cells == xy[:, None]).all(axis=2)

        codes = np.full(cells.shape[:2], board.empty_code)
        for i in range(len(board.obstacles)):
            code = self.obstacle_dir[:, i, None] if board.dir_included_in_state else _OBSTACLE_CODE
            codes = np.where(holds(self.obstacle_xy[:, i]), code, codes)
        if board.goal_included_in_state:
            codes[holds(self.goal_xy)] = _GOAL_CODE
        codes[~self._inside(cells)] = _OFF_GRID_CODE
        return codes

    def _integers(self, rows: np.ndarray, low: int, high: int, *shape: int) -> np.ndarray:
        """Random integers `[R, *shape]` for the boards in `rows` `[R]`."""
        drawn = self.rng.integers(low, high, (len(rows), *shape))
        if self.own_rngs and drawn.size:
            for place, row in enumerate(rows.tolist()):
                if row in self.own_rngs:
                    drawn[place] = self.own_rngs[row].integers(low, high, shape)
        return drawn

    def _inside(self, xy: np.ndarray) -> np.ndarray:
        x, y = xy[..., 0], xy[..., 1]
        return (x >= 0) & (x < self.board.width) & (y >= 0) & (y < self.board.height)


def draw_board(batch: GridBatch, row: int = 0) -> str:
    board = batch.board
    cells = np.full((board.width, board.height), "#")
    for xy, direction in zip(batch.obstacle_xy[row], batch.obstacle_dir[row], strict=True):
        cells[tuple(xy)] = _DIRECTIONS[direction]
    for letter, xy in zip("SGA", (batch.start_xy, batch.goal_xy, batch.agent_xy), strict=True):
        cells[tuple(xy[row])] = letter
    rule = "-" * (2 * board.width + 2)
    return "\n".join([rule, *(f"|{' '.join(line)} |" for line in cells.T), rule])


def _draw_step(batch: GridBatch, reward: float, action: int) -> str:
    """Draw the first board, under its state and the reward and action that led there."""
    board, state = batch.board, batch.states()[0].tolist()
    symbol = _DIRECTIONS[int(action)] if action in range(len(_DIRECTIONS)) else "?"
    outcome = f"reward:{reward}, action:{symbol}"
    if board.state_mode == "absolute":
        lines = [f"state:{state}, {outcome}"]
    else:
        side = 2 * board.relative_state_width + 1
        cells = batch.surroundings().reshape(side, side)
        window = ["".join(f"{code} " for code in line) for line in cells]
        offset = [str(state[-2:])] if board.goal_included_in_state else []
        lines = ["state:", *window, *offset, outcome]
    return "\n".join([*lines, draw_board(batch)])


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
        known = action if action in range(len(MOVES)) else -1
        outcome = self._batch.step(np.ravel(known), rewards)
        reward = float(outcome.reward[0])
        if show:
            click.clear()
            print(_draw_step(self._batch, reward, action))
            time.sleep(self.DELAY)
        return self._batch.states()[0].tolist(), reward, bool(outcome.arrived[0])
