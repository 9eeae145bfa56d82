import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.objectives.value.functional import (
    generalized_advantage_estimate,
    vtrace_advantage_estimate,
)

from citynav.errors import CitynavError
from citynav.learning.losses import impala_losses, read_losses, vtrace


def torchrl_vtrace(log_ratio, reward, value, discount):
    """For one uninterrupted stretch, `[T]`."""
    log_ratio, reward, value = (x[None, :, None] for x in (log_ratio, reward, value))
    never = torch.zeros_like(reward, dtype=torch.bool)
    advantage, target = vtrace_advantage_estimate(
        discount,
        log_ratio,
        torch.zeros_like(log_ratio),
        value[:, :-1],
        value[:, 1:],
        reward,
        never,
        never,
    )
    return target.flatten(), advantage.flatten()


@given(st.integers(0, 999), st.sampled_from([0.5, 0.99, 1.0]), st.integers(1, 10))
def test_vtrace_matches_torchrl_on_each_side_of_a_truncation(seed, discount, cut):
    torch.manual_seed(seed)
    log_ratio, reward, value = torch.randn(12, 2), torch.randn(12, 2), torch.randn(13, 2)
    valid = torch.ones(12, 2, dtype=torch.bool)
    valid[cut, 1] = False
    target, advantage = vtrace(log_ratio, reward, value, discount, valid)
    for agent, start, stop in [(0, 0, 12), (1, 0, cut), (1, cut + 1, 12)]:
        steps = (slice(start, stop), agent)
        expected = torchrl_vtrace(
            log_ratio[steps], reward[steps], value[start : stop + 1, agent], discount
        )
        assert_close((target[steps], advantage[steps]), expected)
    assert (target[cut, 1], advantage[cut, 1]) == (value[cut, 1], 0)


@given(st.integers(0, 999), st.sampled_from([0.0, 0.6, 1.0]))
def test_on_policy_a_shortened_trace_is_torchrls_generalised_advantage(seed, trace_decay):
    torch.manual_seed(seed)
    reward, value, arrives = torch.randn(12, 3), torch.randn(13, 3), torch.rand(12, 3) < 0.2
    valid = torch.ones_like(arrives)
    found = vtrace(0 * reward, reward, value, 0.9 * ~arrives, valid, trace_decay)
    columns = (each.T[..., None] for each in (value[:-1], value[1:], reward, arrives))
    advantage, target = generalized_advantage_estimate(0.9, trace_decay, *columns)
    assert_close(found, (target[..., 0].T, advantage[..., 0].T))


def test_impala_losses_are_sums():
    logits = torch.zeros(1, 3, 5, requires_grad=True)
    value = torch.tensor([[0.5] * 3, [2.0] * 3], requires_grad=True)
    action, valid = torch.zeros(1, 3, dtype=torch.int64), torch.tensor([[True, True, False]])
    on_policy, reward = torch.full((1, 3), math.log(0.2)), torch.ones(1, 3)
    losses = impala_losses(logits, value, action, on_policy, reward, valid, discount=0.5)
    error = 1 + 0.5 * 2 - 0.5
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {"policy": 2 * error * math.log(5), "value": error**2, "entropy": 2 * math.log(5)}
        | {"barrier": 2 * math.log(5)}
    )
    (losses["policy"] + losses["value"]).backward()
    assert_close(value.grad, torch.tensor([[-error, -error, 0], [0, 0, 0]]))
    assert_close(logits.grad[0, 0], error * torch.tensor([-0.8, 0.2, 0.2, 0.2, 0.2]))


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(CitynavError, match="no longer finite"):
        read_losses({"value": torch.tensor(math.nan)})
