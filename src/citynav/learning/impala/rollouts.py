"""Steps of a batch of agents, and the unrolls that they are gathered into."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from citynav.agents.networks.citynav import Inputs
from citynav.agents.policies.learned import PolicyOutput, Views
from citynav.envs.tasks.courier import TaskStep
from citynav.envs.world import Poses

HOME = ""  # the group of actors that starts and stops with its trainer


class Step(NamedTuple):
    """One observation of B agents, the reward that came with it, and what they did about it."""

    views: Views | None  # None where the learner reuses the actor's features
    poses: Poses
    task_step: TaskStep
    policy_output: PolicyOutput


class Unroll:
    """T + 1 steps. The last only gives a value to bootstrap from, and opens the next unroll."""

    def __init__(self, steps: list[Step], action_before: Tensor, pathway: int, group: str) -> None:
        self.steps, self.pathway, self.group = steps, pathway, group
        self._action_before = action_before

    @property
    def agent_steps(self) -> int:
        return (len(self.steps) - 1) * len(self._action_before)

    @property
    def views(self) -> list[Views]:
        """Of each step, or of none."""
        return [step.views for step in self.steps if step.views is not None]

    def stack(self, part: str, field: str) -> Tensor:
        """One field of the steps' `poses`, `task_step` or `policy_output`, `[T + 1, B, ...]`."""
        return torch.stack([torch.as_tensor(getattr(getattr(s, part), field)) for s in self.steps])

    def inputs(self, device: torch.device) -> Inputs:
        action = self.stack("policy_output", "action")
        return Inputs(
            goal=self.stack("task_step", "goal_code").to(device),
            last_action=torch.cat([self._action_before[None], action[:-1]]).to(device),
            last_reward=self.stack("task_step", "reward").to(device),
            first=self.stack("poses", "first").to(device),
        )


class Collector:
    """Cuts consecutive steps, from the first of an episode on, into unrolls of `length` actions."""

    def __init__(self, length: int, pathway: int = -1, group: str = HOME) -> None:
        self._length, self._source = length, (pathway, group)
        self._steps: list[Step] = []
        self._action_before: Tensor | None = None

    def add(self, step: Step) -> Unroll | None:
        if self._action_before is None:
            self._action_before = torch.zeros_like(step.policy_output.action)
        self._steps.append(step)
        if len(self._steps) <= self._length:
            return None
        unroll = Unroll(self._steps, self._action_before, *self._source)
        self._steps, self._action_before = [step], self._steps[-2].policy_output.action
        return unroll


class Group:
    """The unrolls of one group of actors: a world and a policy for each of the run's cities."""

    def __init__(self, name: str, worlds: int, length: int) -> None:
        self._collectors = [Collector(length, pathway, name) for pathway in range(-worlds, 0)]
        self.waiting: deque[list[Unroll]] = deque()
        self.taken = 0

    def add(self, steps: Sequence[Step]) -> None:
        """The next step of every world."""
        added = [each.add(step) for each, step in zip(self._collectors, steps, strict=True)]
        if unrolls := [unroll for unroll in added if unroll]:
            self.waiting.append(unrolls)

    def take(self) -> list[Unroll]:
        """The oldest unroll of each world."""
        self.taken += 1
        return self.waiting.popleft()
