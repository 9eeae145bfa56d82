"""The terms of the loss. They add up over time and batch, as in IMPALA, and are not averaged."""

import numpy as np
import torch
from torch import Tensor

from citynav.errors import CitynavError
from citynav.learning.impala.vtrace import vtrace


def impala_losses(
    logits: Tensor,
    value: Tensor,
    action: Tensor,
    actor_log_prob: Tensor,
    reward: Tensor,
    valid: Tensor,
    discount: float,
    clip_rewards: bool = True,
) -> dict[str, Tensor]:
    """The `policy` and `value` losses and the `entropy`.

    `logits` is `[T, B, 5]`, `value` `[T + 1, B]` and the rest `[T, B]`, as for `vtrace`.
    """
    log_probs = logits.log_softmax(-1)
    log_prob = log_probs.gather(-1, action[..., None])[..., 0]
    reward = reward.clamp(-1, 1) if clip_rewards else reward
    target, advantage = vtrace(log_prob - actor_log_prob, reward, value, discount, valid)
    return {
        "policy": -(log_prob * advantage).sum(),
        "value": 0.5 * (target - value[:-1]).square().sum(),
        "entropy": -((log_probs.exp() * log_probs).sum(-1) * valid).sum(),
    }


def total_loss(losses: dict[str, Tensor], costs: dict[str, float]) -> Tensor:
    return torch.stack([costs[name] * loss.sum() for name, loss in losses.items()]).sum()


def read_losses(losses: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Of one shape, and taken from the device in one copy. One that is not finite stops the run."""
    values = torch.stack([loss.detach().float() for loss in losses.values()]).numpy(force=True)
    if not np.isfinite(values).all():
        raise CitynavError("the loss is no longer finite: lower the learning rate")
    return dict(zip(losses, values, strict=True))


def label_loss(logits: Tensor, label: Tensor) -> Tensor:
    """Cross-entropy `[...]` of `logits` `[..., C]` against `label` `[...]`."""
    return -logits.float().log_softmax(-1).gather(-1, label[..., None])[..., 0]


def teacher_loss(logits: Tensor, regret: Tensor, tolerance: float) -> Tensor:
    """-log of the probability given to the best choices, `[...]`, from two `[..., C]`.

    A choice that wastes `regret` actions counts as exp(-regret / tolerance) of a best one.
    """
    return -torch.logsumexp(logits.float().log_softmax(-1) - regret / tolerance, -1)
