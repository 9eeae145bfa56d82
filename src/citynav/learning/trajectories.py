"""Steps of a batch of agents, and the unrolls that they are gathered into."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from citynav.agents.actor import Decision
from citynav.agents.network import Inputs
from citynav.envs.courier import Deliveries
from citynav.envs.world import Poses


class Step(NamedTuple):
    """One observation of B agents, the reward that came with it, and what they did about it."""

    views: np.ndarray | None  # None where the learner reuses the actor's features
    poses: Poses
    deliveries: Deliveries
    decision: Decision


class Unroll:
    """T + 1 steps. The last only gives a value to bootstrap from, and opens the next unroll."""

    def __init__(self, steps: list[Step], action_before: Tensor) -> None:
        self.steps = steps
        self._action_before = action_before

    @property
    def views(self) -> list[np.ndarray]:
        """Of each step, or of none."""
        return [step.views for step in self.steps if step.views is not None]

    def stack(self, part: str, field: str) -> Tensor:
        """One field of the steps' `poses`, `deliveries` or `decision`, `[T + 1, B, ...]`."""
        return torch.stack([torch.as_tensor(getattr(getattr(s, part), field)) for s in self.steps])

    def inputs(self, device: torch.device) -> Inputs:
        action = self.stack("decision", "action")
        return Inputs(
            goal=self.stack("deliveries", "goal_code").to(device),
            last_action=torch.cat([self._action_before[None], action[:-1]]).to(device),
            last_reward=self.stack("deliveries", "reward").to(device),
            first=self.stack("poses", "first").to(device),
        )


class Collector:
    """Cuts consecutive steps, from the first of an episode on, into unrolls of `length` actions."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._steps: list[Step] = []
        self._action_before: Tensor | None = None

    def add(self, step: Step) -> Unroll | None:
        if self._action_before is None:
            self._action_before = torch.zeros_like(step.decision.action)
        self._steps.append(step)
        if len(self._steps) <= self._length:
            return None
        unroll = Unroll(self._steps, self._action_before)
        self._steps, self._action_before = [step], self._steps[-2].decision.action
        return unroll
