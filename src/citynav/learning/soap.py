"""SOAP (Vyas et al., 2024): Adam in the eigenvectors of each matrix's gradients."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from citynav.learning.threads import thread_pool

_MOMENTUM, _SQUARES, _MOMENTS = 0.9, 0.95, 0.9  # decays
_EPSILON = 1e-8
_BLOCK_ROWS = 256  # an LSTM's gates are taken apart, which is four times cheaper
_LEAST_SIDE, _MOST_SIDE = 16, 1024
_REFRESH_STEPS, _FIRST_REFRESHES = 30, (2, 4, 8, 16)


class Soap(torch.optim.Optimizer):
    """Plain Adam for `tables`, whose rows are looked up, and for vectors and extreme sizes."""

    def __init__(self, parameters: Iterable[Tensor], tables: Iterable[Tensor] = ()) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._tables, self._pool = set(tables), thread_pool()

    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        moved = [each for each in group["params"] if each.grad is not None]
        moved.sort(key=torch.numel, reverse=True)  # so that the threads end together
        spread = self._pool.map if moved[0].is_cpu else map
        states = [self.state[each] for each in moved]
        list(spread(partial(self._move, group["lr"]), moved, states))

    @torch.no_grad()
    def _move(self, rate: float, weight: Tensor, state: dict[str, Tensor]) -> None:
        assert weight.grad is not None
        gradient, steps = weight.grad, int(state.get("step", 0))
        is_turned = weight.ndim == 2 and weight not in self._tables and _fits(weight)
        if is_turned:
            gradient = _turned(_blocks(gradient), state, steps)
        if not steps:
            state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
        state["step"] = torch.tensor(steps + 1.0)
        state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        state["square"].mul_(_SQUARES).addcmul_(gradient, gradient, value=1 - _SQUARES)
        move = state["mean"] / state["square"].sqrt().add_(_EPSILON)
        if is_turned:
            move = _out_of_basis(move, state).view_as(weight)
        unbiased = (1 - _SQUARES ** (steps + 1)) ** 0.5 / (1 - _MOMENTUM ** (steps + 1))
        weight.add_(move, alpha=-rate * unbiased)


def _blocks(matrix: Tensor) -> Tensor:
    """`[blocks, rows, columns]`."""
    rows = len(matrix) if len(matrix) % _BLOCK_ROWS else _BLOCK_ROWS
    return matrix.view(-1, rows, matrix.shape[1])


def _fits(matrix: Tensor) -> bool:
    return all(_LEAST_SIDE <= side <= _MOST_SIDE for side in _blocks(matrix).shape[1:])


def _turned(gradient: Tensor, state: dict[str, Tensor], steps: int) -> Tensor:
    """The gradient in the basis, which it helps to find. Blocks share their columns' basis."""
    if steps % 2 == 0:
        whole = gradient.flatten(0, 1)
        for side, moment in (("rows", gradient @ gradient.mT), ("columns", whole.T @ whole)):
            state[side] = moment.add_(state[side], alpha=_MOMENTS) if steps else moment
    if steps % _REFRESH_STEPS == 0 or steps in _FIRST_REFRESHES:
        mean = _out_of_basis(state["mean"], state) if steps else None
        for side in ("rows", "columns"):
            state[f"{side}_basis"] = _eigenvectors(state[side])
        if mean is not None:
            state["mean"] = _into_basis(mean, state)
    return _into_basis(gradient, state)


def _eigenvectors(moment: Tensor) -> Tensor:
    # Many equal eigenvalues, as unused gates give, can keep LAPACK from converging.
    apart = torch.linspace(1e-7, 2e-7, moment.shape[-1], device=moment.device).diag()
    return torch.linalg.eigh(moment / moment.amax().clamp(min=1e-30) + apart)[1].contiguous()


def _into_basis(blocks: Tensor, state: dict[str, Tensor]) -> Tensor:
    return state["rows_basis"].mT @ (blocks @ state["columns_basis"])


def _out_of_basis(blocks: Tensor, state: dict[str, Tensor]) -> Tensor:
    return state["rows_basis"] @ (blocks @ state["columns_basis"].T)
