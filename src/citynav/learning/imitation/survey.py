"""The survey: learning a city before the agent moves. Not in the paper."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.devices import autocast
from citynav.learning.impala.losses import read_losses, total_loss
from citynav.learning.optimisers import add_gradients, descend
from citynav.learning.threads import THREADS
from citynav.settings import Settings

_LARGE_CITY_NODES = 5000


class SurveySettings(Settings):
    share: float = Field(default=0.6, gt=0, lt=1)
    """Part of the run that the survey takes: of its minutes, or of its views and steps."""
    walks_after_views: int | None = Field(default=None, ge=0)
    """Views for each node after which, or halfway at the latest, the teacher leads walks."""
    on_places: bool = False
    """With a pretrained encoder and a teacher, learn routes on places. There are no walks."""
    batch_views: int | None = Field(default=None, ge=THREADS, le=65536)
    """Random views of each city in one update; null means 256, or 512 past 5,000 nodes."""
    learning_rate: float = Field(default=0.002, gt=0)
    """At its peak."""

    def batch_for(self, nodes: int) -> int:
        return self.batch_views or (512 if nodes > _LARGE_CITY_NODES else 256)


class Shard(NamedTuple):
    """One thread's part of an update."""

    views: int
    losses: Callable[[], dict[str, Tensor]]  # each [B]
    costs: dict[str, float]
    note: Callable[[dict[str, np.ndarray]], None] = lambda _: None  # is told how they came out


class Survey(ABC):
    head: nn.Module  # what it trains beside the network
    optimiser: torch.optim.Optimizer

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parts = THREADS if device.type == "cpu" else 1
        self._drawn: Sequence[Shard] = []  # the next update's, drawn while the threads work

    @abstractmethod
    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        """One step at `progress`, from 0 to 1, with so many views `seen` before.

        Returns the number of its own views, and each loss term for one.
        """

    def finish(self) -> None:  # noqa: B027
        """Leave the network ready to act."""

    def _step(
        self,
        draw: Callable[[], Sequence[Shard]],
        learning_rate: float,
        pool: Executor,
    ) -> tuple[int, dict[str, float]]:
        parameters = self.optimiser.param_groups[0]["params"]

        def learn(shard: Shard) -> tuple[dict[str, np.ndarray], tuple[Tensor | None, ...]]:
            with autocast(self._device):
                losses = shard.losses()
            gradients = torch.autograd.grad(
                total_loss(losses, shard.costs), parameters, allow_unused=True
            )
            return read_losses(losses), gradients

        shards = self._drawn or draw()
        learning = pool.map(learn, shards)
        self._drawn = draw()
        losses, gradients = zip(*learning, strict=True)
        add_gradients(parameters, gradients)
        descend(self.optimiser, learning_rate)
        for shard, loss in zip(shards, losses, strict=True):
            shard.note(loss)
        means = {name: float(np.mean([loss[name] for loss in losses])) for name in losses[0]}
        return sum(shard.views for shard in shards), means


def warm_then_cool(progress: float) -> float:
    """The share of the peak learning rate."""
    return min(0.02 + 30 * progress, 1, 2 * (1 - progress))
