"""The world and the task together, as the `streetlearn` and `courier` nodes run them."""

from typing import Protocol

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit, with_pictures_of
from citynav.envs.roaming import RoamingSettings, RoamingWorld
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streets import ForwardRule
from citynav.envs.tasks.courier import CourierTask, TaskSettings, TaskStep
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.world import Poses, StreetWorld, WorldSettings


class AnySimulation(Protocol):
    """A city or GridWorld. `poses` and `task_step` describe the present step."""

    poses: Poses
    task_step: TaskStep

    def reset(self, seed: int) -> None: ...

    def step(self, actions: np.ndarray) -> None: ...

    def views(self) -> np.ndarray: ...


def street_world(
    city: City,
    settings: WorldSettings,
    starts: np.ndarray,
    seed: int,
    forward: ForwardRule,
    roaming: RoamingSettings | None,
    streets: np.ndarray | None = None,
) -> StreetWorld:
    if roaming:
        return RoamingWorld(city, settings, starts, seed, roaming, streets)
    return StreetWorld(city.graph, settings, starts, seed, forward)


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
        self.city = city
        self._start_step = start_step
        # Views from between nodes are made of whole panoramas, which must lie at the city's nodes.
        shown = with_pictures_of(visit, city) if visit and roaming else city
        self._visit = None if roaming else visit
        streets = start_nodes(city, task)
        starts = streets if within is None else start_nodes(city, task, within)
        self._world = street_world(shown, world, starts, seed, task.forward, roaming, streets)
        self._task = CourierTask(
            city, task, world.agents, seed, curriculum, start_step, only_goal, within
        )
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self._task.reseed(stream_seed(seed, Stream.GOALS, self._start_step))
        self._judge(self._world.reset(stream_seed(seed, Stream.WORLD, self._start_step)))

    def step(self, actions: np.ndarray) -> None:
        self._judge(self._world.step(actions))

    def views(self) -> np.ndarray:
        """RGB uint8 `[B, H, W, 3]`."""
        if self._visit:
            return self._visit.views(self.poses.node, self.poses.bearing_deg)
        return self._world.views(self.city)

    def _judge(self, poses: Poses) -> None:
        self.poses, self.task_step = poses, self._task.step(poses)
