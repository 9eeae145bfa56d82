"""Networks as safetensors bytes, the same on a topic and in a checkpoint."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from citynav.agents.network import CityNav, NetworkSettings
from citynav.envs.grid.board import Board
from citynav.errors import CitynavError

_NETWORK = "network."


@dataclass(frozen=True)
class Weights:
    """Named tensors, a network's among them, and facts about them that fit in JSON."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any]

    @classmethod
    def of(cls, network: CityNav, dtype: torch.dtype = torch.float32, **facts: Any) -> "Weights":
        """The network with its parameters, though not its buffers, rounded to `dtype`."""
        tensors = {name: value.detach().to(dtype) for name, value in network.named_parameters()}
        tensors.update(network.named_buffers())
        layout = {
            "goal_sizes": network.goal_sizes,
            "network": network.settings.model_dump(),
            "board": network.board and network.board.model_dump(mode="json"),
        }
        return cls({_NETWORK + name: value for name, value in tensors.items()}, layout | facts)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Weights":
        tensors = safetensors.torch.load(data)
        # safetensors reads metadata only from files; in bytes it follows the header's length.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return cls(tensors, json.loads(header["__metadata__"]["citynav"]))

    def to_bytes(self) -> bytes:
        tensors = {name: value.contiguous() for name, value in self.tensors.items()}
        return safetensors.torch.save(tensors, {"citynav": json.dumps(self.facts)})

    def put(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.tensors.update({prefix + name: value for name, value in tensors.items()})

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    @property
    def board(self) -> Board | None:
        """That of a GridWorld agent."""
        return self.facts["board"] and Board(**self.facts["board"])

    def build_network(self) -> CityNav:
        settings = NetworkSettings(**self.facts["network"])
        # Initialising layers draws random numbers, which are not the caller's to lose.
        with torch.random.fork_rng(devices=[]):
            network = CityNav(self.facts["goal_sizes"], settings, self.board)
        self.copy_into(network)
        return network

    def copy_into(self, network: CityNav) -> None:
        """All or nothing, where PyTorch alone would copy the tensors that fit."""
        tensors = self.under(_NETWORK)
        if _shapes(tensors) != _shapes(network.state_dict()):
            raise RuntimeError("the weights are those of another network")
        network.load_state_dict(tensors)

    def check_finite(self) -> None:
        for name, tensor in self.tensors.items():
            # Several times quicker than `isfinite` on every number.
            if not tensor.sum().isfinite():
                raise CitynavError(f"{name} is not finite: training has diverged")


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
