"""A user's own term of the learner's loss."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from citynav.agents.networks.citynav import Outputs
from citynav.errors import CitynavError
from citynav.learning.impala.rollouts import Rollout
from citynav.user_classes import blaming, load_class


class ExtraLoss(nn.Module):
    """Holds the user's `module`, whose parameters are trained and saved with the run."""

    def __init__(self, name: str) -> None:
        super().__init__()
        kind, self._name = load_class(name, nn.Module), name
        with blaming(name, "cannot be built without arguments"):
            self.module = kind()

    def forward(self, rollout: Rollout, outputs: Outputs) -> dict[str, Tensor]:
        """Its terms, by the names under which they are logged."""
        with blaming(self._name, "failed on a rollout"):
            given = self.module(rollout, outputs)
        terms = {"extra": given}
        if isinstance(given, Mapping):
            terms = {f"extra/{name}": term for name, term in given.items()}
        if not all(torch.is_tensor(term) and term.is_floating_point() for term in terms.values()):
            raise CitynavError(f"{self._name} must return a float tensor, or a dict of them")
        if not all(term.sum().isfinite() for term in terms.values()):
            raise CitynavError(f"{self._name} gave a loss that is not finite")
        return {name: term.float() for name, term in terms.items()}
