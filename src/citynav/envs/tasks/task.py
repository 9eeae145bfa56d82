"""What a task is: it watches B agents that a world moves, and gives them goals and rewards."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, field_validator

from citynav.city.store import City
from citynav.envs.seeding import agent_generators
from citynav.envs.streets import MotionSettings
from citynav.envs.tasks.goal_codes import CodeSettings, goal_code
from citynav.envs.tasks.goals import Curriculum, GoalSettings, goal_nodes
from citynav.envs.world import Poses
from citynav.user_classes import checked_name

NO_GOAL = -1
_MOST_LOTS, _CANDIDATES = 4096, 256  # a city of more nodes than lots first tries some at random


class StartSettings(GoalSettings, MotionSettings):
    """What the world must know of the task: how agents move, and where there are goals."""


class TaskSettings(CodeSettings, StartSettings):
    kind: str = "courier"
    """The paper's, or your own subclass of `citynav.Task` as MODULE:CLASS."""
    early_reward_radius_m: float = Field(default=200.0, ge=0)
    """Early rewards grow from nothing at this distance to the whole reward at the goal radius."""
    coin_share: float = Field(default=0.0, ge=0, le=1)
    """Share of the nodes on which a coin lies at the start of an episode."""
    coin_reward: float = Field(default=1.0, ge=-1e6, le=1e6)
    """For picking up a coin."""

    @field_validator("kind", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        return checked_name("task.kind", given, "courier")


class TaskStep(NamedTuple):
    """What the task says about one step. After an arrival the goal is already the next one."""

    goal_node: np.ndarray  # [B], where the oracle heads; -1 for no goal
    goal_code: np.ndarray  # float32 [B, K], all that the agent is told of its goal
    reward: np.ndarray  # float32 [B], which is learned from
    goal_reward: np.ndarray  # float32 [B], the part of it that is scored
    terminal: np.ndarray  # bool [B]: nothing more can be earned, and the episode ends


class Task(ABC):
    """The base of every task in a city. Write `step`, and set any state up in `reset`.

    It has the `city`, the `settings` under `task`, the number of `agents`, and in `rngs` a NumPy
    generator for each agent.
    """

    ends_episodes: ClassVar[bool] = False
    """Whether `step` may say `terminal`. The world then waits for the task at every step."""

    def __init__(
        self,
        city: City,
        settings: TaskSettings,
        agents: int,
        seed: int,
        curriculum: Curriculum | None = None,
        start_step: int = 0,
        only_goal: int | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        """Every goal is `only_goal` if that is given, and lies `within` some nodes, bool `[N]`."""
        self.city, self.settings, self.agents = city, settings, agents
        self._code, self._goals = goal_code(city, settings), goal_nodes(city.graph, settings)
        if within is not None:
            self._goals &= within
        self._curriculum, self._steps = curriculum or Curriculum(), start_step
        self._span_m = float(np.hypot(*np.ptp(city.graph.xy_m, axis=0)))
        self._only_goal, self._next_goals = only_goal, dict[int, int]()
        self._reseed(seed)

    def reset(self) -> None:  # noqa: B027
        """Called before the first step, and whenever all agents start again from a new seed."""

    @abstractmethod
    def step(self, poses: Poses) -> TaskStep:
        """Judge where the agents now stand. Those with `poses.first` have just been placed."""

    def encode_goals(self, nodes: np.ndarray) -> np.ndarray:
        """The codes `[G, K]`, from 0 to 1, of goals at `nodes` `[G]`: those of `task.goal_code`."""
        return self._code.of(nodes)

    def draw_goal(self, agent: int, node: int) -> int:
        """A random goal for an agent at `node`: in reach, and further than the goal radius.

        It obeys held-out squares, the curriculum, and a goal that `reset` was asked for.
        """
        if (given := self._next_goals.pop(agent, self._only_goal)) is not None:
            return given
        # Either way, agents with one seed get the same goals wherever they stand.
        nodes, rng = len(self.city.graph), self.rngs[agent]
        range_m = self._goal_range_m()
        if nodes > _MOST_LOTS:
            candidates = rng.integers(nodes, size=_CANDIDATES)
            fits = np.isfinite(distance_m := self._goal_distances_m(node, candidates))
            if (fits := fits & (distance_m <= range_m)).any():
                return int(candidates[fits.argmax()])
        distance_m = self._goal_distances_m(node, slice(None))
        fits = np.isfinite(distance_m) & (distance_m <= max(range_m, distance_m.min()))
        return int(np.where(fits, rng.random(nodes), -1).argmax())

    def outcome(
        self,
        reward: ArrayLike,
        goal_node: ArrayLike = NO_GOAL,
        goal_reward: ArrayLike | None = None,
        terminal: ArrayLike = False,
    ) -> TaskStep:
        """For `step` to return. Each is `[B]` or one number. `goal_reward` defaults to `reward`."""
        scored = reward if goal_reward is None else goal_reward
        goal, *rest = (
            np.broadcast_to(a, self.agents) for a in (goal_node, reward, scored, terminal)
        )
        return TaskStep(goal, self.encode_goals(goal) * (goal >= 0)[:, None], *rest)

    def _goal_range_m(self) -> float:
        return self._curriculum.goal_range_m(self._steps, self._span_m)

    def _goal_distances_m(self, node: int, goals: np.ndarray | slice) -> np.ndarray:
        """Infinite for those that cannot be its goal."""
        graph = self.city.graph
        distance_m = graph.distances_m(graph.xy_m[node], goals)
        allowed = self._goals[goals] & (graph.piece[goals] == graph.piece[node])
        return np.where(allowed & (distance_m > self.settings.goal_radius_m), distance_m, np.inf)

    def _reseed(self, seed: int) -> None:
        self._seed, self.rngs = seed, agent_generators(seed, self.agents)
        self.reset()

    def _seed_alone(self, agent: int, seed: int) -> None:
        [self.rngs[agent]] = agent_generators(seed, 1)
