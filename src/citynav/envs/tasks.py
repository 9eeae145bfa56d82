"""Tasks give goals and rewards to agents that a world moves: the paper's courier, or a user's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, field_validator

from citynav.city.store import City
from citynav.envs.goals import (
    NO_GOAL,
    CodeSettings,
    Curriculum,
    GoalCode,
    StartSettings,
    goal_code,
    goal_nodes,
)
from citynav.envs.planner import HopCounts
from citynav.envs.seeding import Stream, agent_generators, stream_seed
from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.user_classes import blaming, checked_name, load_class

_LARGE_CITY_NODES, _CANDIDATES = 4096, 256  # a large city tries so many random goals first
_DTYPES = np.int64, np.float32, np.float32, np.float32, np.bool_


class TaskSettings(CodeSettings, StartSettings):
    kind: str = "courier"
    """The paper's courier task, or your own subclass of `citynav.Task` as MODULE:CLASS."""
    early_reward_radius_m: float = Field(default=200.0, ge=0)
    """Early rewards begin this near the goal; 0 turns them off."""
    coin_share: float = Field(default=0.0, ge=0, le=1)
    """Share of the nodes on which a coin lies at the start of an episode."""
    coin_reward: float = Field(default=1.0, ge=-1e6, le=1e6)
    """The reward for picking up a coin; it is not scored."""

    @field_validator("kind", mode="before")
    @classmethod
    def _named(cls, kind: Any) -> Any:
        return checked_name("task.kind", kind, "courier")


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
        """Set the task up. Goals lie `within` some nodes, bool `[N]`, or are all `only_goal`."""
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
        if (ordered_goal := self._next_goals.pop(agent, self._only_goal)) is not None:
            return ordered_goal
        # Either way, agents with one seed get the same goals wherever they stand.
        nodes, rng = len(self.city.graph), self.rngs[agent]
        range_m = self._goal_range_m()
        if nodes > _LARGE_CITY_NODES:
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
        """Build the result of `step` from `[B]` or numbers. `goal_reward` defaults to `reward`."""
        scored = reward if goal_reward is None else goal_reward
        goal, *rest = (
            np.broadcast_to(a, self.agents) for a in (goal_node, reward, scored, terminal)
        )
        return TaskStep(goal, self.encode_goals(goal) * (goal >= 0)[:, None], *rest)

    def _goal_range_m(self) -> float:
        return self._curriculum.goal_range_m(self._steps, self._span_m)

    def _goal_distances_m(self, node: int, goals: np.ndarray | slice) -> np.ndarray:
        """The distances from `node` to `goals`; infinite for those that cannot be its goal."""
        graph = self.city.graph
        distance_m = graph.distances_m(graph.xy_m[node], goals)
        allowed = self._goals[goals] & (graph.piece[goals] == graph.piece[node])
        return np.where(allowed & (distance_m > self.settings.goal_radius_m), distance_m, np.inf)

    def _reseed(self, seed: int) -> None:
        self._seed, self.rngs = seed, agent_generators(seed, self.agents)
        self.reset()

    def _seed_alone(self, agent: int, seed: int) -> None:
        [self.rngs[agent]] = agent_generators(seed, 1)


class CourierTask(Task):
    """The paper's task. Each goal pays the length of the way to it, and is followed by another."""

    def reset(self) -> None:
        agents, share = self.agents, self.settings.coin_share
        coins_seed = stream_seed(self._seed, Stream.COINS)
        self._coins = Coins(len(self.city.graph), agents, share, coins_seed) if share else None
        self._goal = np.zeros(agents, np.int64)
        self._goal_code = np.array(self.encode_goals(self._goal), np.float32)
        self._worth, self._closest_m = np.zeros(agents, np.float32), np.zeros(agents)

    def step(self, poses: Poses) -> TaskStep:
        """Pay for reaching `poses`, then give a goal to each agent that has arrived or is new."""
        radius_m, early_m = self.settings.goal_radius_m, self.settings.early_reward_radius_m
        distance_m = np.linalg.norm(poses.xy_m - self.city.graph.xy_m[self._goal], axis=1)
        arrived = ~poses.first & (distance_m <= radius_m)
        goal_reward = self._worth * arrived

        # Paying only for a new closest approach also pays each node at most once.
        early = ~poses.first & ~arrived & (distance_m < np.minimum(self._closest_m, early_m))
        reward = goal_reward.copy()
        reward[early] = self._worth[early] * (early_m - distance_m[early]) / (early_m - radius_m)
        self._closest_m = np.fmin(self._closest_m, distance_m)
        if self._coins:
            reward[self._coins.collect(poses)] += self.settings.coin_reward

        needy = np.flatnonzero(poses.first | arrived)
        if len(needy):
            for agent in needy.tolist():
                self._assign_goal(agent, poses.node[agent])
            self._goal_code[needy] = self.encode_goals(self._goal[needy])
        never = np.zeros_like(arrived)
        return TaskStep(self._goal.copy(), self._goal_code.copy(), reward, goal_reward, never)

    @cached_property
    def _hop_counts(self) -> HopCounts:
        return HopCounts(self.city.graph)

    def _seed_alone(self, agent: int, seed: int) -> None:
        super()._seed_alone(agent, seed)
        if self._coins:
            self._coins.rngs[agent] = np.random.default_rng(stream_seed(seed, Stream.COINS))

    def _assign_goal(self, agent: int, node: int) -> None:
        graph, goal = self.city.graph, self.draw_goal(agent, node)
        self._goal[agent], self._worth[agent] = goal, self._hop_counts.between(node, goal)
        [self._closest_m[agent]] = graph.distances_m(graph.xy_m[node], np.array([goal]))


class Coins:
    """Each agent's own coins, placed anew on a `share` of the nodes for every episode."""

    def __init__(self, nodes: int, agents: int, share: float, seed: int) -> None:
        self._nodes, self.count = nodes, round(share * nodes)
        self.rngs = [np.random.default_rng(seed)] * agents
        self.lying = np.zeros((agents, nodes), bool)

    def collect(self, poses: Poses) -> np.ndarray:
        """Bool `[B]`: which agents have just picked a coin up. One under a new agent is lost."""
        for agent in np.flatnonzero(poses.first):
            self.lying[agent] = self.rngs[agent].permutation(self._nodes) < self.count
        under = np.arange(len(poses.node)), poses.node
        found = self.lying[under] & ~poses.first
        self.lying[under] = False
        return found


def task_class(settings: TaskSettings) -> type[Task]:
    if settings.kind == "courier":
        return CourierTask
    return load_class(settings.kind, Task)  # type: ignore[type-abstract]


class TaskRunner:
    """Builds the configured `Task`, counts steps for its curriculum and checks what it returns."""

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
        """Set the next goal node of each of these agents."""
        self._task._next_goals = dict(goals)

    def catch_up(self, steps: int) -> None:
        """Raise the curriculum's count of steps to include those of other actors."""
        self._task._steps = max(self._task._steps, steps)

    def step(self, poses: Poses) -> TaskStep:
        if self._name == "courier":
            task_step = self._task.step(poses)
        else:
            with blaming(self._name, "failed in a step"):
                task_step = self._checked(self._task.step(Poses(*map(np.array, poses))))
        if self._task._next_goals:
            raise CitynavError(f"{self._name} cannot be given a goal: it does not call draw_goal")
        self._task._steps += self.agents
        return task_step

    def _encode(self, nodes: np.ndarray) -> np.ndarray:
        return np.asarray(self._task.encode_goals(nodes), np.float32)

    def _checked(self, user_step: TaskStep) -> TaskStep:
        """Check a user's step, and copy it into the types of the topics and the rollouts."""
        if not isinstance(user_step, TaskStep):
            raise CitynavError(f"{self._name}: step must return self.outcome(...), or a TaskStep")
        for name, values in user_step._asdict().items():
            shape = (self.agents, self._goal_size) if name == "goal_code" else (self.agents,)
            if np.shape(values) != shape:
                raise CitynavError(f"{self._name}: {name} is {np.shape(values)}, not {shape}")
            if not np.isfinite(values).all():
                raise CitynavError(f"{self._name}: {name} is not finite")
        task_step = TaskStep(*map(np.array, user_step, _DTYPES))
        goals, nodes = task_step.goal_node, len(self._task.city.graph)
        if goals.min() < NO_GOAL or goals.max() >= nodes:
            raise CitynavError(f"{self._name}: a goal_node is neither a node of the city nor -1")
        if task_step.terminal.any() and not self._task.ends_episodes:
            raise CitynavError(f"{self._name} says terminal: give its class ends_episodes = True")
        return task_step
