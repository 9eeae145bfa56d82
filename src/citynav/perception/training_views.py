"""What agents see while they train: on a random day each, as pixels or as cached descriptors."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Protocol

import numpy as np

from citynav.city.visits import Visit
from citynav.perception.feature_noise import NoisyFeatures
from citynav.perception.features import CityFeatures
from citynav.perception.place_index import PlaceIndex

_DAYS = 2**62


class Pose(Protocol):
    """Of B agents."""

    @property
    def node(self) -> np.ndarray: ...
    @property
    def bearing_deg(self) -> np.ndarray: ...
    @property
    def first(self) -> np.ndarray: ...
    @property
    def xy_m(self) -> np.ndarray | None: ...


class TrainingViews:
    """With `features` it gives recalled descriptors `[B, 128]`, or else pixels `[B, H, W, 3]`."""

    def __init__(self, visits: Sequence[Visit], features: CityFeatures | None, seed: int) -> None:
        self._visits = visits
        self._cached = features and (NoisyFeatures(features), PlaceIndex.of(*features.indexed))
        self._rng, self._day = np.random.default_rng(seed), np.zeros(0, np.int64)

    def of_episodes(self, poses: Pose, own: Callable[[], np.ndarray]) -> np.ndarray:
        """A day lasts for an episode. `own` cuts the views from the city's own pictures."""
        self._day = np.resize(self._day, len(poses.first))
        self._day[poses.first] = self.draw_days(int(poses.first.sum()))
        return self.on_days(self._day, poses.node, poses.bearing_deg, poses.xy_m, own)

    def forked(self) -> "TrainingViews":
        """The same pictures, for other agents."""
        other = copy(self)
        other._rng, other._day = self._rng.spawn(1)[0], self._day.copy()
        return other

    def draw_days(self, count: int) -> np.ndarray:
        return self._rng.integers(_DAYS, size=count)

    def on_days(
        self,
        day: np.ndarray,
        node: np.ndarray,
        bearing_deg: np.ndarray,
        xy_m: np.ndarray | None,
        own: Callable[[], np.ndarray],
    ) -> np.ndarray:
        if self._cached:
            noisy, index = self._cached
            return index.recall(noisy.at(day, node, bearing_deg, xy_m))
        views = own()
        for number, visit in enumerate(self._visits, 1):
            shown = (day % (len(self._visits) + 1) == number) & visit.covered[node]
            views[shown] = visit.views(node[shown], bearing_deg[shown])
        return views
