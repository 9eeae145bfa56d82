"""Gradient steps, and the paper's optimiser."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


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


def adam(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)


def trainable(*modules: torch.nn.Module) -> list[Tensor]:
    """Their parameters that are not frozen, each once."""
    return [p for p in torch.nn.ModuleList(modules).parameters() if p.requires_grad]


def add_gradients(parameters: Sequence[Tensor], parts: Iterable[Sequence[Tensor | None]]) -> None:
    """Add to what the parameters hold. Each part has a gradient, or None, for each of them."""
    for part in parts:
        for parameter, gradient in zip(parameters, part, strict=True):
            if gradient is None:
                continue
            if parameter.grad is None:
                # In the parameter's own layout, which fused Adam takes for granted.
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
    """Raises unless they fit, since fused Adam reads and writes them without looking."""
    parameters = optimiser.param_groups[0]["params"]
    is_adam = isinstance(optimiser, torch.optim.Adam)
    keys = ("step", "exp_avg", "exp_avg_sq") if is_adam else ("mean_square",)
    stepped = {name.partition(".")[0] for name in tensors}
    wanted = {
        f"{index}.{key}": (() if key == "step" else parameter.shape)
        for index, parameter in enumerate(parameters)
        if str(index) in stepped
        for key in keys
    }
    if {name: value.shape for name, value in tensors.items()} != wanted:
        raise RuntimeError("the running averages are those of another optimiser")
    state: dict[int, dict[str, Tensor]] = {}
    for name, value in tensors.items():
        index, key = name.split(".")
        like = parameters[int(index)]
        # Fused Adam walks a weight and its averages in memory order, so their layouts must agree.
        laid_out = value if key == "step" else torch.empty_like(like).copy_(value)
        state.setdefault(int(index), {})[key] = laid_out
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
