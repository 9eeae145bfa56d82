import math

import pytest
import torch
from torch.testing import assert_close

from citynav.agents.devices import thread_pool
from citynav.learning.optimisers import Soap, TensorFlowRMSProp, adam, descend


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
    problem = shape, lambda weight, step: gradients[step] + weight, 30
    assert_close(descended(soap, *problem), descended(adam, *problem, warm_up=20))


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
