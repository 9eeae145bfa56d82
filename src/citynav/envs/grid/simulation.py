"""GridWorld in episodes, described in the terms of the city so that the same agent learns it."""

import numpy as np

from citynav.envs.grid.board import MOVES, Board, GridBatch, Outcome
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks.task import TaskStep
from citynav.envs.world import ANYWHERE, EVERYONE, Placements, Poses, WorldSettings, check_actions


class GridSimulation:
    """A node is a cell, counted row by row, and the goal code is the goal's offset.

    An episode ends on the goal or when its time is up. The action after that is ignored.
    """

    poses: Poses
    task_step: TaskStep

    def __init__(self, board: Board, world: WorldSettings, seed: int, start_step: int = 0) -> None:
        self.world, self._start_step = world, start_step
        self.batch = GridBatch(board, world.agents, np.random.default_rng(seed))
        self.reset(seed)

    def reset(self, seed: int) -> None:
        agents = self.world.agents
        self.batch.rng, self.batch.own_rngs = self._generator(seed), {}
        self.steps = np.zeros(agents, np.int64)
        self._settle(Outcome(np.zeros(agents), np.zeros(agents, bool)), np.ones(agents, bool))

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements = ANYWHERE) -> None:
        """A board's starts and goals are its own settings, so nothing can be `placed`."""
        if seed is not None:
            own = {row: rng for row, rng in self.batch.own_rngs.items() if not which[row]}
            self.batch.rng, self.batch.own_rngs = self._generator(seed), own
        self.steps = self.steps - 1  # no time passes on the other boards
        self._settle(Outcome(np.zeros(len(which)), self.task_step.terminal), which)

    def seed_alone(self, agent: int, seed: int) -> None:
        self.batch.own_rngs[agent] = self._generator(seed)

    def step(self, actions: np.ndarray) -> None:
        check_actions(actions, self.world.agents)
        self._settle(self.batch.step(actions, self.batch.board.rewards), self.poses.last)

    def views(self) -> np.ndarray:
        """The states without the goal's offset, int16 `[B, S]`."""
        return self.batch.surroundings().astype(np.int16)

    def observation(self, agents: slice = EVERYONE) -> np.ndarray:
        return self.batch.states()[agents]

    def obstacles(self) -> np.ndarray:
        """East, north and yaw `[O, 3]` of those on the first agent's board."""
        east, north = (MOVES[self.batch.obstacle_dir[0]] * (1, -1)).T
        return np.column_stack([self.batch.obstacle_xy[0] * (1, -1), np.arctan2(north, east)])

    def _generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng(stream_seed(seed, Stream.WORLD, self._start_step))

    def _settle(self, outcome: Outcome, first: np.ndarray) -> None:
        batch, board = self.batch, self.batch.board
        batch.reset(first)
        self.steps = np.where(first, 0, self.steps + 1)
        arrived = outcome.arrived & ~first
        last = arrived | (self.steps >= self.world.episode_steps)
        node, xy_m = batch.agent_xy @ (1, board.width), (batch.agent_xy * (1, -1)).astype(float)
        self.poses = Poses(node, np.zeros(len(first)), first, last, xy_m)
        self.task_step = TaskStep(
            goal_node=batch.goal_xy @ (1, board.width),
            goal_code=((batch.goal_xy - batch.agent_xy) * board.goal_included_in_state).astype(
                np.float32
            ),
            reward=np.where(first, 0, outcome.reward).astype(np.float32),
            goal_reward=(arrived * board.rewards.goal).astype(np.float32),
            terminal=arrived,
        )


def cell_xy_m(board: Board) -> np.ndarray:
    """East and north of each cell, `[cells, 2]`, taking a cell for a metre."""
    down, across = np.divmod(np.arange(board.width * board.height), board.width)
    return np.stack([across, -down], axis=1).astype(float)
