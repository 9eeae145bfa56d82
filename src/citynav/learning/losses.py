"""The terms of the loss. They add up over time and batch, as in IMPALA, and are not averaged."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from citynav.agents.network import Outputs
from citynav.errors import CitynavError
from citynav.learning.rollouts import Rollout
from citynav.user_classes import blaming, load_class


@torch.no_grad()
def vtrace(
    log_ratio: Tensor,
    reward: Tensor,
    value: Tensor,
    discount: Tensor | float,
    valid: Tensor,
    trace_decay: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Value targets and policy-gradient advantages, both `[T, B]`.

    `value` is `[T + 1, B]`. The others are `[T, B]` and describe the step from t to t + 1:
    `log_ratio` is the learner's log probability of the action less the actor's, and `valid` is
    false for the jump from one episode's last observation to the next one's first. That jump
    passes nothing back, so an episode that ran out of time bootstraps from its last value.
    `trace_decay` is the paper's lambda, which shortens the advantages' returns too.
    """
    weight = log_ratio.exp().clamp(max=1) * valid
    error = weight * (reward + discount * value[1:] - value[:-1])
    carried, correction = trace_decay * discount * weight, torch.zeros_like(value)
    for t in reversed(range(len(reward))):
        correction[t] = error[t] + carried[t] * correction[t + 1]
    return (value + correction)[:-1], correction[:-1]


def impala_losses(
    logits: Tensor,
    value: Tensor,
    action: Tensor,
    actor_log_prob: Tensor,
    reward: Tensor,
    valid: Tensor,
    discount: Tensor | float,
    trace_decay: float = 1.0,
) -> dict[str, Tensor]:
    """The `policy` and `value` losses, the `entropy`, and the log `barrier`.

    `logits` is `[T, B, 5]`, `value` `[T + 1, B]` and the rest `[T, B]`, as for `vtrace`.
    """
    log_probs = logits.log_softmax(-1)
    log_prob = log_probs.gather(-1, action[..., None])[..., 0]
    target, advantage = vtrace(
        log_prob - actor_log_prob, reward, value, discount, valid, trace_decay
    )
    return {
        "policy": -(log_prob * advantage).sum(),
        "value": 0.5 * (target - value[:-1]).square().sum(),
        "entropy": -((log_probs.exp() * log_probs).sum(-1) * valid).sum(),
        "barrier": -(log_probs.mean(-1) * valid).sum(),
    }


def total_loss(losses: dict[str, Tensor], costs: dict[str, float]) -> Tensor:
    return torch.stack([costs[name] * loss.sum() for name, loss in losses.items()]).sum()


def read_losses(losses: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy losses of one shape from the device together, and raise if any is not finite."""
    values = torch.stack([loss.detach().float() for loss in losses.values()]).numpy(force=True)
    if not np.isfinite(values).all():
        raise CitynavError("the loss is no longer finite: lower the learning rate")
    return dict(zip(losses, values, strict=True))


def label_loss(logits: Tensor, label: Tensor) -> Tensor:
    """Cross-entropy `[...]` of `logits` `[..., C]` against `label` `[...]`."""
    return -logits.float().log_softmax(-1).gather(-1, label[..., None])[..., 0]


def binary_loss(logit: Tensor, target: Tensor) -> Tensor:
    """Binary cross-entropy `[...]` of `logit` `[...]` against the probability `target` `[...]`."""
    return binary_cross_entropy_with_logits(logit.float(), target.float(), reduction="none")


def teacher_loss(logits: Tensor, cost_to_go: Tensor, tolerance: float) -> Tensor:
    """The negative log probability `[...]` of the best choices, from two tensors `[..., C]`.

    `cost_to_go` is in actions beyond the best choice. A choice counts as
    exp(-cost_to_go / tolerance) of a best one.
    """
    return -torch.logsumexp(logits.float().log_softmax(-1) - cost_to_go / tolerance, -1)


class ExtraLoss(nn.Module):
    """Holds the user's `module`, whose parameters are trained and saved with the run."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        kind, self._name = load_class(name, nn.Module), name
        with blaming(name, "cannot be built from learner.extra_loss_arguments"):
            self.module = kind(**deepcopy(arguments))

    def forward(self, rollout: Rollout, outputs: Outputs) -> dict[str, Tensor]:
        """The user's loss terms, by the names under which they are logged."""
        with blaming(self._name, "failed on a rollout"):
            returned = self.module(rollout, outputs)
        terms = {"extra": returned}
        if isinstance(returned, Mapping):
            terms = {f"extra/{name}": term for name, term in returned.items()}
        if not all(torch.is_tensor(term) and term.is_floating_point() for term in terms.values()):
            raise CitynavError(f"{self._name} must return a float tensor, or a dict of them")
        rows, agents = rollout.action.shape
        for term in terms.values():
            if not _is_by_step(term.shape, rows - 1, agents):
                raise CitynavError(
                    f"{self._name} gave a loss of shape {list(term.shape)}: return one for each"
                    f" step and agent, here [{rows - 1}, {agents}], without mean() or sum()"
                )
        if not all(term.sum().isfinite() for term in terms.values()):
            raise CitynavError(f"{self._name} gave a loss that is not finite")
        return {name: term.float() for name, term in terms.items()}


def _is_by_step(shape: torch.Size, steps: int, agents: int) -> bool:
    """Whether a loss's shape leads with time and agents, apart or flattened.

    The learner sums each term. Once time or agents are reduced, a mean cannot be told from a sum,
    and would be too weak by their number.
    """
    if len(shape) > 1 and shape[1] == agents and min(2, steps) <= shape[0] <= steps + 1:
        return True
    return len(shape) > 0 and shape[0] in (steps * agents, (steps + 1) * agents)
