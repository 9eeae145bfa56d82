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

from citynav.agents.devices import thread_pool
from citynav.errors import CitynavError
from citynav.learning.losses import impala_losses, read_losses, teacher_loss, vtrace
from citynav.learning.optimisers import Soap, TensorFlowRMSProp, adam, descend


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
    given = (each.T[..., None] for each in (value[:-1], value[1:], reward, arrives))
    advantage, target = generalized_advantage_estimate(0.9, trace_decay, *given)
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


def test_the_teacher_accepts_any_of_the_best_actions():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().requires_grad_()
    regret = torch.tensor([0, 1, 0, math.inf])
    assert teacher_loss(logits, regret, 1e-3).item() == pytest.approx(-math.log(0.4))
    loss = teacher_loss(logits, regret, 1.0)
    assert loss.item() == pytest.approx(-math.log(0.4 + 0.2 / math.e))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_rmsprop_follows_tensorflows_rule():
    weight = torch.tensor([1.0], requires_grad=True)
    optimiser, expected, mean_square = TensorFlowRMSProp([weight], lr=0.1), 1.0, 1.0
    for gradient in (3.0, -0.01, 40.0):
        weight.grad = torch.tensor([gradient])
        descend(optimiser, 0.1)
        mean_square = 0.99 * mean_square + 0.01 * gradient**2
        expected -= 0.1 * gradient / math.sqrt(mean_square + 0.1)
        assert weight.item() == pytest.approx(expected)


def descended(optimiser_of, shape, gradient_of, steps, rate=0.1, warm_up=1):
    weight = torch.zeros(shape, requires_grad=True)
    optimiser = optimiser_of([weight])
    for step in range(1, steps + 1):
        weight.grad = gradient_of(weight.detach(), step)
        descend(optimiser, rate * min(step / warm_up, 1))
    return weight.detach()


def soap(weights):
    return Soap(weights, 0.0, thread_pool())


@pytest.mark.parametrize("shape", [(), (40,), (5, 300)])
def test_soap_is_adam_for_what_it_does_not_rotate(shape):
    gradients = torch.randn(31, *shape, generator=torch.Generator().manual_seed(0))
    given = shape, lambda weight, step: gradients[step] + weight, 30
    assert_close(descended(soap, *given), descended(adam, *given, warm_up=20))


@pytest.mark.parametrize("shape", [(64, 16), (16, 800), (32, 4, 2, 2)])
def test_soap_beats_adam_on_a_valley_that_lies_across_the_axes(shape):
    torch.manual_seed(0)
    turn, best = torch.linalg.qr(torch.randn(16, 16))[0], torch.randn(shape)
    curvature = turn * torch.logspace(0, -3, 16) @ turn.T

    def gradient(weight, _):
        off = (weight - best).flatten(1)
        return (curvature @ off if shape[1] == 800 else off @ curvature).view(shape)

    errors = [(descended(each, shape, gradient, 150) - best).norm() for each in (soap, adam)]
    assert errors[0] < 0.3 * errors[1]


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(CitynavError, match="no longer finite"):
        read_losses({"value": torch.tensor(math.nan)})
