"""The teacher: the oracle's advice about the agent's own trajectories. Not in the paper."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.network import BOTTLENECK
from citynav.agents.planner import Planner, action_regrets
from citynav.envs.streets import HEADING_BINS
from citynav.learning.losses import teacher_loss
from citynav.learning.trajectories import Step
from citynav.settings import Settings


class TeacherSettings(Settings):
    action_cost: float = Field(default=1.0, ge=0)
    """Weight of giving probability to the oracle's best actions."""
    direction_cost: float = Field(default=0.3, ge=0)
    """Weight of naming the best way to leave the node, from the goal pathway's message."""
    tolerance: float = Field(default=0.5, gt=0)
    """A choice that wastes this many actions counts as 1/e of a best one."""


class Teacher(nn.Module):
    """`planner` needs a slot for each agent."""

    def __init__(self, planner: Planner, settings: TeacherSettings) -> None:
        super().__init__()
        self._planner = planner
        self._tolerance = settings.tolerance
        self.costs = {"teacher": settings.action_cost, "direction": settings.direction_cost}
        self.direction = nn.Linear(BOTTLENECK, HEADING_BINS)

    def losses(self, steps: list[Step], logits: Tensor, message: Tensor) -> dict[str, Tensor]:
        """For T `steps`, and the `logits` `[T, B, 5]` and `message` `[T, B, 64]` made of them."""
        regrets = np.stack(
            [
                self._planner.follow(pose.node, pose.bearing_deg, pose.first, task.goal_node)
                for _, pose, task, _ in steps
            ]
        )
        of_actions = torch.as_tensor(action_regrets(regrets), device=logits.device)
        return {
            "teacher": teacher_loss(logits, of_actions, self._tolerance),
            "direction": self.direction_loss(message, regrets),
        }

    def direction_loss(self, message: Tensor, turn_regrets: np.ndarray) -> Tensor:
        """For `message` `[..., 64]` and `turn_regrets` `[..., 16]`."""
        regrets = torch.as_tensor(turn_regrets, device=message.device)
        return teacher_loss(self.direction(message), regrets, self._tolerance)
