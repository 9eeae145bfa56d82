"""The survey: learning a city before the agent moves. Not in the paper."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.networks.citynav import CityNav
from citynav.city.store import City
from citynav.settings import Settings

_LARGE_CITY_NODES = 5000


class SurveySettings(Settings):
    share: float = Field(default=0.6, gt=0, lt=1)
    """Part of the run that the survey takes: of its minutes, or of its views and steps."""
    walks_after_views: int | None = Field(default=None, ge=0)
    """Views for each node after which, or halfway at the latest, the teacher leads walks."""
    batch_views: int | None = Field(default=None, ge=2, le=65536)
    """Views, or a route table's goals, in an update; null means 256, or 512 past 5,000 nodes."""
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

    def __init__(
        self, network: CityNav, cities: Sequence[City], settings: SurveySettings, seed: int
    ) -> None:
        self._network, self._device = network, network.policy.weight.device
        self._settings, self._rng = settings, np.random.default_rng(seed)
        self._batch_views = settings.batch_for(max(len(city.graph) for city in cities))

    @abstractmethod
    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        """One step at `progress`, from 0 to 1, with so many views `seen` before.

        Returns the number of its own views, and each loss term for one.
        """

    def finish(self) -> None:  # noqa: B027
        """Leave the network ready to act."""
