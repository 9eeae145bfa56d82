"""Gradient steps: the paper's RMSProp, Adam and SOAP."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor

_BETAS = 0.9, 0.99
_WARM_UP_STEPS = 20
_MOST_INPUTS, _MOST_AXES = 768, 1024  # that are rotated, since the work grows with their square
_COVARIANCE_EVERY, _COVARIANCE_DECAY, _AXES_EVERY = 4, 0.9, 40


class TensorFlowRMSProp(torch.optim.Optimizer):
    """RMSProp that divides by sqrt(v + eps), with v starting at 1.

    PyTorch's divides by sqrt(v) + eps from v = 0: at the paper's eps of 0.1, another optimiser.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, decay: float = 0.99, eps: float = 0.1
    ) -> None:
        super().__init__(parameters, {"lr": lr, "decay": decay, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["mean_square"] = torch.ones_like(parameter)
                state["mean_square"].lerp_(parameter.grad.square(), 1 - group["decay"])
                root = (state["mean_square"] + group["eps"]).sqrt_()
                parameter.addcdiv_(parameter.grad, root, value=-group["lr"])


class Soap(torch.optim.Optimizer):
    """Adam along the principal axes of each layer's gradients (Vyas et al., 2024).

    Only one side of a weight matrix is rotated: its inputs, or its outputs if the inputs are many.
    The layers are shared out among the `pool`'s threads.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, pool: Executor) -> None:
        super().__init__(parameters, {"lr": lr})
        self._pool = pool

    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        learning = [each for each in group["params"] if each.grad is not None]
        for parameter in learning:
            if not self.state[parameter]:
                self.state[parameter] = _first_soap_state(parameter)
        learning.sort(key=torch.numel, reverse=True)
        run = self._pool.map if learning[0].is_cpu else map
        list(run(partial(self._step, group["lr"]), learning))

    @torch.no_grad()
    def _step(self, rate: float, parameter: Tensor) -> None:
        assert parameter.grad is not None
        state, gradient = self.state[parameter], _matrix(parameter.grad).float()
        step = int(state["step"].add_(1))
        if "axes" in state:
            _follow_axes(state, gradient, step)
            gradient = gradient @ state["axes"]
        state["exp_avg"].lerp_(gradient, 1 - _BETAS[0])
        state["exp_avg_sq"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        change = state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(1e-8)
        if "axes" in state:
            change = change @ state["axes"].T
        change = change.T if _is_wide(parameter) else change
        rate *= min(step / _WARM_UP_STEPS, 1) * (1 - _BETAS[1] ** step) ** 0.5
        parameter.sub_(change.reshape(parameter.shape), alpha=rate / (1 - _BETAS[0] ** step))


def _is_wide(weight: Tensor) -> bool:
    return weight.dim() > 1 and weight[0].numel() > _MOST_INPUTS


def _matrix(weight: Tensor) -> Tensor:
    """The weight as a matrix, whose last dimension is the side that is rotated."""
    matrix = weight.flatten(1) if weight.dim() > 1 else weight.reshape(-1, 1)
    return matrix.T if _is_wide(weight) else matrix


def _first_soap_state(parameter: Tensor) -> dict[str, Tensor]:
    rows, columns = _matrix(parameter).shape
    zeros = partial(torch.zeros, device=parameter.device)
    state = {key: zeros(rows, columns) for key in ("exp_avg", "exp_avg_sq")}
    if min(rows, columns) >= 16 and columns <= _MOST_AXES:
        state["covariance"] = zeros(columns, columns)
        state["axes"] = torch.eye(columns, device=parameter.device)
    return state | {"step": torch.zeros(())}


def _follow_axes(state: dict[str, Tensor], gradient: Tensor, step: int) -> None:
    """Update the axes. After the first steps this is power iteration, which keeps their order."""
    covariance, axes, is_early = state["covariance"], state["axes"], step in (1, 3, 8)
    if step % _COVARIANCE_EVERY == 0 or step < 8:
        covariance.addmm_(gradient.T, gradient, beta=_COVARIANCE_DECAY)
    if step % _AXES_EVERY and not is_early:
        return
    scaled = covariance / covariance.amax().clamp(min=1e-30)
    scaled.diagonal().add_(1e-7)
    if is_early:
        state["axes"] = torch.linalg.eigh(scaled.double())[1].flip(-1).float()
    else:
        state["axes"] = torch.linalg.qr(scaled @ axes)[0]
    turn = axes.T @ state["axes"]
    state["exp_avg"] = state["exp_avg"] @ turn
    state["exp_avg_sq"] = state["exp_avg_sq"] @ turn.square()


def adam(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, betas=_BETAS, fused=True)


def trainable(*modules: torch.nn.Module) -> list[Tensor]:
    """The modules' parameters that are not frozen, each once."""
    return [p for p in torch.nn.ModuleList(modules).parameters() if p.requires_grad]


def add_gradients(parameters: Sequence[Tensor], parts: Iterable[Sequence[Tensor | None]]) -> None:
    """Add to the parameters' gradients. Each part has a gradient, or None, for each parameter."""
    for part in parts:
        for parameter, gradient in zip(parameters, part, strict=True):
            if gradient is None:
                continue
            if parameter.grad is None:
                # In the parameter's own layout, which fused Adam assumes.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            else:
                parameter.grad += gradient


def descend(optimiser: torch.optim.Optimizer, learning_rate: float) -> None:
    """Apply the gradients that the parameters hold, and clear them."""
    for group in optimiser.param_groups:
        group["lr"] = learning_rate
    optimiser.step()
    optimiser.zero_grad()


def optimiser_tensors(optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The optimiser's running averages, flat enough for safetensors."""
    state = optimiser.state_dict()["state"]
    return {f"{index}.{key}": value for index in state for key, value in state[index].items()}


def restore_optimiser(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    """Load `optimiser_tensors`. Raises unless they fit, since fused Adam does not check them."""
    parameters = optimiser.param_groups[0]["params"]
    stepped = {name.partition(".")[0] for name in tensors}
    state = {i: _first_state(optimiser, p) for i, p in enumerate(parameters) if str(i) in stepped}
    wanted = {f"{index}.{key}": value for index in state for key, value in state[index].items()}
    if {k: v.shape for k, v in tensors.items()} != {k: v.shape for k, v in wanted.items()}:
        raise RuntimeError("the running averages are those of another optimiser")
    for name, value in wanted.items():
        value.copy_(tensors[name])
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def _first_state(optimiser: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    if isinstance(optimiser, Soap):
        return _first_soap_state(parameter)
    if isinstance(optimiser, TensorFlowRMSProp):
        return {"mean_square": torch.ones_like(parameter)}
    # Fused Adam walks a weight and its averages in memory order, so their layouts must agree.
    averages = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
    return averages | {"step": torch.zeros(())}
