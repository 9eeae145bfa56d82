"""V-trace (Espeholt et al., 2018), with both importance weights clipped at 1."""

import torch
from torch import Tensor


@torch.no_grad()
def vtrace(
    log_ratio: Tensor, reward: Tensor, value: Tensor, discount: float, valid: Tensor
) -> tuple[Tensor, Tensor]:
    """Value targets and policy-gradient advantages, both `[T, B]`.

    `value` is `[T + 1, B]`. The others are `[T, B]` and describe the step from t to t + 1:
    `log_ratio` is the learner's log probability of the action less the actor's, and `valid` is
    false for the jump from one episode's last observation to the next one's first. That jump
    passes nothing back, so an episode that ran out of time bootstraps from its last value.
    """
    weight = log_ratio.exp().clamp(max=1) * valid
    error = weight * (reward + discount * value[1:] - value[:-1])
    correction = torch.zeros_like(value)
    for t in reversed(range(len(reward))):
        correction[t] = error[t] + discount * weight[t] * correction[t + 1]
    target = value + correction
    return target[:-1], weight * (reward + discount * target[1:] - value[:-1])
