"""SOAP against Adam, and against its definition."""

import torch
from torch.testing import assert_close

from citynav.learning.optimisers import descend, optimiser_tensors, restore_optimiser
from citynav.learning.soap import Soap


def fit(build, shape, steps, start=None):
    """Least squares on inputs whose scales lie a hundredfold apart, along no axis."""
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(shape, generator=generator)
    axes = torch.linalg.qr(torch.randn(shape[1], shape[1], generator=generator))[0]
    inputs = axes * torch.logspace(0, -2, shape[1])
    weight = torch.nn.Parameter(torch.zeros(shape))
    optimiser = build([weight])
    if start:
        weight.data.copy_(start[0])
        restore_optimiser(optimiser, start[1])
    for _ in range(steps):
        ((weight - target) @ inputs).square().sum().backward()
        descend(optimiser, 0.05)
    return weight.detach(), target, optimiser


def adam(parameters):
    return torch.optim.Adam(parameters, betas=(0.9, 0.95))


def test_tables_and_narrow_matrices_get_plain_adam():
    for shape, build in [((32, 32), lambda each: Soap(each, tables=each)), ((5, 32), Soap)]:
        assert_close(fit(build, shape, 20)[0], fit(adam, shape, 20)[0], atol=1e-4, rtol=0)


def test_its_first_step_is_the_gradient_with_its_singular_values_made_equal():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(16, 16, generator=generator))[0] for _ in "lr")
    weight = torch.nn.Parameter(torch.zeros(16, 16))
    # So small that Adam's epsilon outweighs what rounding leaves off the diagonal.
    weight.grad = 1e-6 * left * torch.linspace(1, 4, 16) @ right
    descend(Soap([weight]), 1.0)
    assert_close(weight.detach(), -left @ right, atol=0.03, rtol=0)


def test_it_finds_directions_that_adam_hardly_sees():
    errors = [torch.dist(*fit(build, (16, 16), 200)[:2]) for build in (Soap, adam)]
    assert errors[0] < errors[1] / 3


def test_it_goes_on_from_a_checkpoint_as_it_would_have():
    weight, _, optimiser = fit(Soap, (512, 16), 7)
    resumed = fit(Soap, (512, 16), 5, start=(weight, optimiser_tensors(optimiser)))[0]
    assert_close(resumed, fit(Soap, (512, 16), 12)[0])
