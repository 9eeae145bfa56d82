"""Anything with `reset()` and `act(observation, reward)`, as a policy that can be scored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np

from citynav.envs.simulation import AnySimulation, GridSimulation
from citynav.envs.streets import ACTIONS
from citynav.envs.world import EVERYONE
from citynav.errors import CitynavError
from citynav.evaluation.policies import BatchPolicy, PolicyFactory

_IDLE = 1  # in a city, a turn on the spot


@runtime_checkable
class Policy(Protocol):
    """What `evaluate` asks of a policy. It sees what the Gymnasium environment would show it."""

    def reset(self) -> object:
        """An episode starts."""

    def act(self, observation: Any, reward: Any, /) -> Any:
        """The action, from 0 to 4, for an observation and the reward that came with it."""


@dataclass(frozen=True)
class UserPolicy:
    """A `PolicyFactory`, for the agents that are `shown`. The others idle."""

    policy: Any
    batched: bool
    shown: slice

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
            given = self.policy.act(observation, reward)
        else:
            given = self.policy.act(_only(observation), float(reward[0]))
        return _checked(given, len(first))


def turns(make_policy: PolicyFactory, agents: int) -> Iterator[tuple[PolicyFactory, slice]]:
    """The agents of a batch play at once, or each in its turn under a policy that is for one."""
    if isinstance(make_policy, UserPolicy) and not make_policy.batched:
        for shown in (slice(agent, agent + 1) for agent in range(agents)):
            yield replace(make_policy, shown=shown), shown
    else:
        yield make_policy, EVERYONE


def _only(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {name: values[0] for name, values in observation.items()}
    return observation[0]


def _checked(given: Any, agents: int) -> np.ndarray:
    listed = given.tolist() if hasattr(given, "tolist") else given  # a tensor, on any device
    actions = list(listed) if isinstance(listed, list | tuple) else [listed]
    if len(actions) != agents or not all(
        isinstance(a, Integral) and a in range(ACTIONS) for a in actions
    ):
        wanted = "an action" if agents == 1 else f"{agents} actions, each"
        raise CitynavError(f"act gave {given!r}, not {wanted} from 0 to {ACTIONS - 1}")
    return np.array(actions)
