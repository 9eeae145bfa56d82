"""A user's own term of the learner's loss."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from citynav.agents.networks.citynav import Outputs
from citynav.errors import CitynavError
from citynav.learning.impala.rollouts import Rollout
from citynav.user_classes import blaming, load_class


class ExtraLoss(nn.Module):
    """Holds the user's `module`, whose parameters are trained and saved with the run."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        kind, self._name = load_class(name, nn.Module), name
        with blaming(name, "cannot be built from learner.extra_loss_arguments"):
            self.module = kind(**deepcopy(arguments))

    def forward(self, rollout: Rollout, outputs: Outputs) -> dict[str, Tensor]:
        """Its terms, by the names under which they are logged."""
        with blaming(self._name, "failed on a rollout"):
            given = self.module(rollout, outputs)
        terms = {"extra": given}
        if isinstance(given, Mapping):
            terms = {f"extra/{name}": term for name, term in given.items()}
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
    """Whether it leads with time and agents, apart or flattened.

    The learner sums each term. Once time or agents are reduced, a mean cannot be told from a sum,
    and would be too weak by their number.
    """
    if len(shape) > 1 and shape[1] == agents and min(2, steps) <= shape[0] <= steps + 1:
        return True
    return len(shape) > 0 and shape[0] in (steps * agents, (steps + 1) * agents)
