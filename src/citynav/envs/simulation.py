"""A world and a task together. The `streetlearn` and `courier` nodes run one half each."""

from typing import Any, Protocol

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit, with_pictures_of
from citynav.envs.roaming import RoamingSettings, RoamingWorld
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streets import Ways
from citynav.envs.tasks.goals import Curriculum, start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import StartSettings, TaskSettings, TaskStep
from citynav.envs.world import ANYWHERE, EVERYONE, Placements, Poses, StreetWorld, WorldSettings


class AnySimulation(Protocol):
    """A city or GridWorld. `poses` and `task_step` describe the present step."""

    poses: Poses
    task_step: TaskStep

    def reset(self, seed: int) -> None: ...

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements = ANYWHERE) -> None:
        """Start the episodes of the agents marked in `which` `[B]` now, and leave the others."""

    def seed_alone(self, agent: int, seed: int) -> None:
        """From its next start, this agent draws what a lone agent does after `reset(seed)`."""

    def step(self, actions: np.ndarray) -> None: ...

    def views(self) -> np.ndarray: ...

    def observation(self, agents: slice = EVERYONE) -> Any:
        """As a Gymnasium vector environment gives it."""


def street_world(
    city: City,
    settings: WorldSettings,
    task: StartSettings,
    roaming: RoamingSettings | None,
    seed: int,
    within: np.ndarray | None = None,
) -> StreetWorld:
    """Agents start where the task has goals for them, and `within` some nodes, bool `[N]`."""
    streets = start_nodes(city, task)
    starts = streets if within is None else start_nodes(city, task, within)
    if roaming:
        return RoamingWorld(city, settings, starts, seed, roaming, streets)
    return StreetWorld(city.graph, settings, starts, seed, task.forward)


class Simulation:
    """`visit` replaces the city's pictures. `within`, bool `[N]`, limits starts and goals."""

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
        roaming: RoamingSettings | None = None,
        visit: Visit | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        self.city, self.task_settings, self._start_step = city, task, start_step
        # Views from between nodes are made of whole panoramas, which must lie at the city's nodes.
        shown = with_pictures_of(visit, city) if visit and roaming else city
        self._visit = None if roaming else visit
        self._world = street_world(shown, world, task, roaming, seed, within)
        self._task = TaskRunner(
            city, task, world.agents, seed, curriculum, start_step, only_goal, within
        )
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self._task.reseed(stream_seed(seed, Stream.GOALS, self._start_step))
        self._judge(self._world.reset(stream_seed(seed, Stream.WORLD, self._start_step)))

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements = ANYWHERE) -> None:
        if seed is not None:
            self._task.reseed(stream_seed(seed, Stream.GOALS, self._start_step), which)
            seed = stream_seed(seed, Stream.WORLD, self._start_step)
        self._task.order(placed.goal_node)
        self._judge(self._world.restart(which, seed, placed))

    def seed_alone(self, agent: int, seed: int) -> None:
        self._task.seed_alone(agent, stream_seed(seed, Stream.GOALS, self._start_step))
        self._world.seed_alone(agent, stream_seed(seed, Stream.WORLD, self._start_step))

    def step(self, actions: np.ndarray) -> None:
        self._judge(self._world.step(actions))

    def catch_up(self, steps: int) -> None:
        self._task.catch_up(steps)

    def views(self, agents: slice = EVERYONE) -> np.ndarray:
        """RGB uint8 `[B, H, W, 3]`."""
        if self._visit:
            return self._visit.views(self.poses.node[agents], self.poses.bearing_deg[agents])
        return self._world.views(self.city, agents)

    def observation(self, agents: slice = EVERYONE) -> dict[str, np.ndarray]:
        return {"view": self.views(agents), "goal": self.task_step.goal_code[agents].copy()}

    def ways(self) -> Ways | None:
        return self._world.ways()

    def _judge(self, poses: Poses) -> None:
        self.task_step = self._task.step(poses)
        self.poses = self._world.end_episodes(self.task_step.terminal)
