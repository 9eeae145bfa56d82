"""Building the task that the settings name, and running it for a loop or a node alike."""

from collections.abc import Mapping

import numpy as np

from citynav.city.store import City
from citynav.envs.seeding import agent_generators
from citynav.envs.tasks.courier import CourierTask
from citynav.envs.tasks.goal_codes import GoalCode
from citynav.envs.tasks.goals import Curriculum
from citynav.envs.tasks.task import NO_GOAL, Task, TaskSettings, TaskStep
from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.user_classes import blaming, load_class

_DTYPES = np.int64, np.float32, np.float32, np.float32, np.bool_


def task_class(settings: TaskSettings) -> type[Task]:
    if settings.kind == "courier":
        return CourierTask
    return load_class(settings.kind, Task)  # type: ignore[type-abstract]


class TaskRunner:
    """Takes a `Task`'s arguments. It counts steps for the curriculum, and checks a user's task."""

    def __init__(
        self,
        city: City,
        settings: TaskSettings,
        agents: int = 1,
        seed: int = 0,
        curriculum: Curriculum | None = None,
        start_step: int = 0,
        only_goal: int | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        kind, self._name, self.agents = task_class(settings), settings.kind, agents
        with blaming(self._name, "cannot be built"):
            self._task = kind(
                city, settings, agents, seed, curriculum, start_step, only_goal, within
            )
            self._goal_size = np.shape(self._task.encode_goals(np.zeros(1, np.int64)))[1]

    @property
    def goal_code(self) -> GoalCode:
        return GoalCode(self._goal_size, self._encode)

    @property
    def goal_range_m(self) -> float:
        """How far away the curriculum lets a goal of the next step be."""
        return self._task._goal_range_m()

    def reseed(self, seed: int, which: np.ndarray | None = None) -> None:
        """Start afresh, or only give new generators to the agents marked in `which` `[B]`."""
        if which is None:
            self._task._reseed(seed)
            return
        fresh = agent_generators(seed, self.agents)
        for agent in np.flatnonzero(which):
            self._task.rngs[agent] = fresh[agent]

    def seed_alone(self, agent: int, seed: int) -> None:
        self._task._seed_alone(agent, seed)

    def order(self, goals: Mapping[int, int]) -> None:
        """The next goal that each of these agents draws is that node."""
        self._task._next_goals = dict(goals)

    def catch_up(self, steps: int) -> None:
        """Count at least so many steps: other actors' bring the curriculum on too."""
        self._task._steps = max(self._task._steps, steps)

    def step(self, poses: Poses) -> TaskStep:
        if self._name == "courier":
            told = self._task.step(poses)
        else:
            with blaming(self._name, "failed in a step"):
                told = self._checked(self._task.step(Poses(*map(np.array, poses))))
        if self._task._next_goals:
            raise CitynavError(f"{self._name} cannot be given a goal: it does not call draw_goal")
        self._task._steps += self.agents
        return told

    def _encode(self, nodes: np.ndarray) -> np.ndarray:
        return np.asarray(self._task.encode_goals(nodes), np.float32)

    def _checked(self, given: TaskStep) -> TaskStep:
        """A copy, in the types that the topics and the rollouts have."""
        if not isinstance(given, TaskStep):
            raise CitynavError(f"{self._name}: step must return self.outcome(...), or a TaskStep")
        for name, values in given._asdict().items():
            shape = (self.agents, self._goal_size) if name == "goal_code" else (self.agents,)
            if np.shape(values) != shape:
                raise CitynavError(f"{self._name}: {name} is {np.shape(values)}, not {shape}")
            if not np.isfinite(values).all():
                raise CitynavError(f"{self._name}: {name} is not finite")
        told = TaskStep(*map(np.array, given, _DTYPES))
        if not NO_GOAL <= told.goal_node.min() <= told.goal_node.max() < len(self._task.city.graph):
            raise CitynavError(f"{self._name}: a goal_node is neither a node of the city nor -1")
        if told.terminal.any() and not self._task.ends_episodes:
            raise CitynavError(f"{self._name} says terminal: give its class ends_episodes = True")
        return told
