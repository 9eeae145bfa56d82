"""The policies that an evaluation plays: a baseline, a trained agent or a user's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from citynav.agents.actor import Actor
from citynav.agents.agent import trained_policy
from citynav.agents.baselines import Heuristic, Oracle, best_actions
from citynav.agents.network import Outputs
from citynav.agents.weights import Weights, city_records_of, pathway_for, seen_fingerprints
from citynav.city.store import City
from citynav.envs.goals import goal_code
from citynav.envs.simulation import AnySimulation, GridSimulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import ACTIONS, EVERYONE
from citynav.errors import CitynavError
from citynav.learning.run import Run
from citynav.perception.extraction import at_most_threads

_AGENTS_A_THREAD = 24  # for fewer, threads mostly spin while they wait for each other
_IDLE = 1  # in a city, a turn on the spot

BatchPolicy = Callable[[Any], np.ndarray]
"""Chooses the actions `[B]` for a simulation's present step."""
PolicyFactory = Callable[[int, int], BatchPolicy]
"""Makes a policy for a number of agents, with a seed."""


def oracle(city: City, task: TaskSettings) -> PolicyFactory:
    def make(agents: int, _seed: int) -> BatchPolicy:
        policy = Oracle(city.graph, task, agents)
        return lambda now: policy.act(now.poses, now.task_step.goal_node)

    return make


def heuristic(city: City) -> PolicyFactory:
    def make(_agents: int, seed: int) -> BatchPolicy:
        policy = Heuristic(city.graph, seed)
        return lambda now: policy.act(now.poses)

    return make


def grid_oracle(episode_steps: int) -> PolicyFactory:
    """The best policy for the first episode on each board."""

    def make(agents: int, _seed: int) -> BatchPolicy:
        tables: list[np.ndarray] = []

        def choose(now: GridSimulation) -> np.ndarray:
            if not tables:
                tables.extend(best_actions(now.batch.board, now.batch.goal_xy, episode_steps))
            x, y = now.batch.agent_xy.T
            return tables.pop(0)[np.arange(agents), x, y]

        return choose

    return make


def at_random(agents: int, seed: int) -> BatchPolicy:
    rng = np.random.default_rng(seed)
    return lambda _now: rng.integers(ACTIONS, size=agents)


def trained(
    weights: Weights,
    device: torch.device,
    pathway: int = -1,
    watch: Callable[[Outputs], object] | None = None,
) -> PolicyFactory:
    """A trained agent's policy. `watch` is called with the network's outputs at every step."""

    def make(agents: int, seed: int) -> BatchPolicy:
        policy = trained_policy(weights, device, seed, pathway)

        def choose(now: AnySimulation) -> np.ndarray:
            goal, reward = now.task_step.goal_code, now.task_step.reward
            with at_most_threads(1 + agents // _AGENTS_A_THREAD):
                actions = policy.choose(now.views(), goal, reward, now.poses.first)
            if watch and isinstance(policy, Actor):
                watch(policy.outputs)
            return actions

        return choose

    return make


@runtime_checkable
class Policy(Protocol):
    """What `evaluate` asks of a policy. It sees what the Gymnasium environment would show it."""

    def reset(self) -> object:
        """Called when an episode starts."""

    def act(self, observation: Any, reward: Any, /) -> Any:
        """The action, from 0 to 4, for an observation and the reward that came with it."""


@dataclass(frozen=True)
class UserPolicy:
    """A `PolicyFactory` in which a user's policy plays the agents in `shown`. The others idle."""

    policy: Any
    batched: bool
    shown: slice = field(default_factory=lambda: EVERYONE)

    def __call__(self, agents: int, _seed: int) -> BatchPolicy:
        def choose(now: AnySimulation) -> np.ndarray:
            actions = np.full(agents, _IDLE)
            actions[self.shown] = self._act(now)
            return actions

        return choose

    def _act(self, now: AnySimulation) -> np.ndarray:
        first, observation = now.poses.first[self.shown], now.observation(self.shown)
        reward = now.task_step.reward[self.shown].astype(float)
        if first.all():
            self.policy.reset()
        elif first.any() and not isinstance(now, GridSimulation):  # there, one episode counts
            self.policy.reset(first)
        if self.batched:
            return _checked(self.policy.act(observation, reward), len(first))
        if isinstance(observation, dict):
            single = {name: values[0] for name, values in observation.items()}
        else:
            single = observation[0]
        return _checked(self.policy.act(single, float(reward[0])), 1)


def turns(make_policy: PolicyFactory, agents: int) -> Iterator[tuple[PolicyFactory, slice]]:
    """A policy and its agents for each pass over a batch. An unbatched policy takes one a pass."""
    if isinstance(make_policy, UserPolicy) and not make_policy.batched:
        for shown in (slice(agent, agent + 1) for agent in range(agents)):
            yield replace(make_policy, shown=shown), shown
    else:
        yield make_policy, EVERYONE


def _checked(returned: Any, agents: int) -> np.ndarray:
    listed = (
        returned.tolist() if hasattr(returned, "tolist") else returned
    )  # a tensor, on any device
    actions = list(listed) if isinstance(listed, list | tuple) else [listed]
    valid = all(isinstance(each, Integral) and each in range(ACTIONS) for each in actions)
    if len(actions) != agents or not valid:
        wanted = "an action" if agents == 1 else f"{agents} actions, each"
        raise CitynavError(f"act gave {returned!r}, not {wanted} from 0 to {ACTIONS - 1}")
    return np.array(actions)


@dataclass(frozen=True)
class TrainedAgent:
    """A run's weights in one of the cities that it knows."""

    weights: Weights
    device: torch.device
    pathway: int
    city: City
    task: TaskSettings  # as in training, but with goals anywhere

    @property
    def is_mapped(self) -> bool:
        """Whether it is the mapped agent, which has no network to probe, no value and no curve."""
        return self.weights.is_mapped

    @property
    def seen(self) -> frozenset[str]:
        """The fingerprints of the cities and visits that it trained on."""
        return seen_fingerprints(city_records_of(self.weights))

    def policy(self, watch: Callable[[Outputs], object] | None = None) -> PolicyFactory:
        return trained(self.weights, self.device, self.pathway, watch)

    def with_goals(self, goals: str) -> "TrainedAgent":
        if self.task.held_out == "none" and goals != "all":
            raise CitynavError(f"{self.city.path} was learned without task.held_out")
        return replace(self, task=self.task.model_copy(update={"goals": goals}))


def trained_agents(
    run: Run, device: torch.device, folders: tuple[Path, ...] = ()
) -> list[TrainedAgent]:
    """The run's agent in the cities of `folders`, or else in each city that the run trained in."""
    found, city_records = [], run.city_records
    for folder in folders or map(Path, run.config.cities):
        city = run.open_city(folder)
        pathway = pathway_for(city, city_records, run.folder)
        task, goal_size = city_records[pathway].task, run.weights.metadata["goal_sizes"][pathway]
        if task.kind == "courier" and goal_code(city, task).size != goal_size:
            raise CitynavError(
                f"{run.folder}: the goal code of its checkpoint does not fit {city.path}"
            )
        agent = TrainedAgent(run.weights, device, pathway, city, task)
        found.append(agent.with_goals("all"))
    return found


def one_trained_agent(run: Run, device: torch.device, folder: Path | None) -> TrainedAgent:
    *others, agent = trained_agents(run, device, (folder,) if folder else ())
    if others:
        raise CitynavError(f"{run.folder} trained in several cities: choose one with --city")
    return agent
