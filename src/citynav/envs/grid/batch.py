"""GridWorld's rules, for a batch of boards at once."""

from typing import NamedTuple

import numpy as np

from citynav.envs.grid.board import Board, Rewards

MOVES = np.array([(0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)])  # stay, up, down, left, right
_OPPOSITE = np.array([0, 2, 1, 4, 3])
_OBSTACLE_CODE, _GOAL_CODE, _OFF_GRID_CODE = 7, 8, 9


class Outcome(NamedTuple):
    """Each field is `[B]`."""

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
        """`[B, board.state_size]`, laid out as the original's."""
        if self.board.state_mode == "relative":
            return np.hstack([self._window(), self.goal_offsets()])
        return np.hstack([self.agent_xy, self.goal_offsets(), self._listed_obstacles()])

    def surroundings(self) -> np.ndarray:
        """The states without the goal's offset."""
        if self.board.state_mode == "relative":
            return self._window()
        return np.hstack([self.agent_xy, self._listed_obstacles()])

    def goal_offsets(self) -> np.ndarray:
        """`[B, 2]`, or `[B, 0]` where the state leaves the goal out."""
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
        """Random ones `[R, *shape]` for the boards in `rows` `[R]`."""
        drawn = self.rng.integers(low, high, (len(rows), *shape))
        if self.own_rngs and drawn.size:
            for place, row in enumerate(rows.tolist()):
                if row in self.own_rngs:
                    drawn[place] = self.own_rngs[row].integers(low, high, shape)
        return drawn

    def _inside(self, xy: np.ndarray) -> np.ndarray:
        x, y = xy[..., 0], xy[..., 1]
        return (x >= 0) & (x < self.board.width) & (y >= 0) & (y < self.board.height)
