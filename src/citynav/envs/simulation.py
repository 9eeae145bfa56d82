"""A world and a task together, in a city or on GridWorld's board."""

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.goals import Curriculum, start_nodes
from citynav.envs.grid import MOVES, Board, GridBatch, Outcome
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks import TaskRunner, TaskSettings, TaskStep
from citynav.envs.world import (
    ANYWHERE,
    EVERYONE,
    Placements,
    Poses,
    StreetWorld,
    WorldSettings,
    check_actions,
)


class Simulation:
    """Agents in a city. `poses` and `task_step` describe the present step.

    `visit` replaces the city's pictures. `within`, bool `[N]`, limits starts and goals.
    """

    poses: Poses
    task_step: TaskStep

    def __init__(
        self,
        city: City,
        world: WorldSettings,
        task: TaskSettings,
        seed: int,
        curriculum: Curriculum | None = None,
        start_step: int = 0,
        only_goal: int | None = None,
        visit: Visit | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        self.city, self.task_settings, self._start_step = city, task, start_step
        starts = start_nodes(city, task, within)
        self._world = StreetWorld(city.graph, world, starts, seed, task.forward)
        self._visit = visit
        self._task = TaskRunner(
            city, task, world.agents, seed, curriculum, start_step, only_goal, within
        )
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self._task.reseed(stream_seed(seed, Stream.GOALS, self._start_step))
        self._judge(self._world.reset(stream_seed(seed, Stream.WORLD, self._start_step)))

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements = ANYWHERE) -> None:
        """Start the episodes of the agents marked in `which` `[B]` now, and leave the others."""
        if seed is not None:
            self._task.reseed(stream_seed(seed, Stream.GOALS, self._start_step), which)
            seed = stream_seed(seed, Stream.WORLD, self._start_step)
        self._task.order(placed.goal_node)
        self._judge(self._world.restart(which, seed, placed))

    def seed_alone(self, agent: int, seed: int) -> None:
        """From its next start, this agent draws what a lone agent does after `reset(seed)`."""
        self._task.seed_alone(agent, stream_seed(seed, Stream.GOALS, self._start_step))
        self._world.seed_alone(agent, stream_seed(seed, Stream.WORLD, self._start_step))

    def step(self, actions: np.ndarray) -> None:
        self._judge(self._world.step(actions))

    def catch_up(self, steps: int) -> None:
        self._task.catch_up(steps)

    def views(self, agents: slice = EVERYONE) -> np.ndarray:
        """RGB uint8 `[B, H, W, 3]`."""
        return self._world.views(self._visit or self.city, agents)

    def observation(self, agents: slice = EVERYONE) -> dict[str, np.ndarray]:
        """The observation, in the form that a Gymnasium vector environment gives."""
        return {"view": self.views(agents), "goal": self.task_step.goal_code[agents].copy()}

    def _judge(self, poses: Poses) -> None:
        self.task_step = self._task.step(poses)
        self.poses = self._world.end_episodes(self.task_step.terminal)


class GridSimulation:
    """Agents on GridWorld's boards, with the interface of `Simulation`.

    A node is a cell, counted row by row, and the goal code is the goal's offset. An episode ends
    on the goal or when its time is up. The action after that is ignored.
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
        self._observe(Outcome(np.zeros(agents), np.zeros(agents, bool)), np.ones(agents, bool))

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements = ANYWHERE) -> None:
        """Restart the marked agents. Nothing can be `placed`, as a board sets starts and goals."""
        if seed is not None:
            own = {row: rng for row, rng in self.batch.own_rngs.items() if not which[row]}
            self.batch.rng, self.batch.own_rngs = self._generator(seed), own
        self.steps = self.steps - 1  # no time passes on the other boards
        self._observe(Outcome(np.zeros(len(which)), self.task_step.terminal), which)

    def seed_alone(self, agent: int, seed: int) -> None:
        self.batch.own_rngs[agent] = self._generator(seed)

    def step(self, actions: np.ndarray) -> None:
        check_actions(actions, self.world.agents)
        self._observe(self.batch.step(actions, self.batch.board.rewards), self.poses.last)

    def views(self) -> np.ndarray:
        """The states without the goal's offset, int16 `[B, S]`."""
        return self.batch.surroundings().astype(np.int16)

    def observation(self, agents: slice = EVERYONE) -> np.ndarray:
        return self.batch.states()[agents]

    def obstacles(self) -> np.ndarray:
        """East, north and yaw `[O, 3]` of the obstacles on the first agent's board."""
        east, north = (MOVES[self.batch.obstacle_dir[0]] * (1, -1)).T
        return np.column_stack([self.batch.obstacle_xy[0] * (1, -1), np.arctan2(north, east)])

    def _generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng(stream_seed(seed, Stream.WORLD, self._start_step))

    def _observe(self, outcome: Outcome, first: np.ndarray) -> None:
        batch, board = self.batch, self.batch.board
        batch.reset(first)
        self.steps = np.where(first, 0, self.steps + 1)
        arrived = outcome.arrived & ~first
        last = arrived | (self.steps >= self.world.episode_steps)
        node, xy_m = batch.agent_xy @ (1, board.width), (batch.agent_xy * (1, -1)).astype(float)
        self.poses = Poses(node, np.zeros(len(first)), first, last, xy_m)
        offset = (batch.goal_xy - batch.agent_xy) * board.goal_included_in_state
        self.task_step = TaskStep(
            goal_node=batch.goal_xy @ (1, board.width),
            goal_code=offset.astype(np.float32),
            reward=np.where(first, 0, outcome.reward).astype(np.float32),
            goal_reward=(arrived * board.rewards.goal).astype(np.float32),
            terminal=arrived,
        )


AnySimulation = Simulation | GridSimulation


def cell_xy_m(board: Board) -> np.ndarray:
    """East and north of each cell, `[cells, 2]`, taking a cell for a metre."""
    down, across = np.divmod(np.arange(board.width * board.height), board.width)
    return np.stack([across, -down], axis=1).astype(float)
