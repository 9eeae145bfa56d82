"""What agents see while they train: on a random day each, as pixels or as cached descriptors."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Protocol

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.perception.feature_noise import MOST_SCALE, NoisyFeatures, is_black, lasting_draw
from citynav.perception.features import CityFeatures
from citynav.perception.seen_poses import SeenPoses, views_of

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
    """With `features` it gives descriptors `[B, 128]`, or else pixels `[B, H, W, 3]`.

    Where no camera looked it gives black, or another place's view, so that agents learn to turn
    through both. For pixels that takes the `city`.
    """

    def __init__(
        self,
        visits: Sequence[Visit],
        features: CityFeatures | None,
        seed: int,
        city: City | None = None,
        error_scale: float = MOST_SCALE,
    ) -> None:
        self._visits, self._city = visits, city
        self.features = features
        self.noisy = NoisyFeatures(features, error_scale) if features else None
        self.seen = self.noisy.seen if self.noisy else None
        if city and not features:
            self.seen = SeenPoses.of(city, visits)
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
        if self.noisy:
            return self.noisy.at(day, node, bearing_deg, xy_m)
        views, wanted = own(), day % (len(self._visits) + 1)
        if self.seen:
            wanted = self.seen.visit_for(wanted, node, bearing_deg)
        for number, visit in enumerate(self._visits, 1):
            shown = (wanted == number) & visit.covered[node]
            views[shown] = visit.views(node[shown], bearing_deg[shown])
        if self.seen and self._city:
            # Of the other days, half keep the stored pixels, with their stretched edges.
            unfamiliar = (wanted < 0) & (day >= _DAYS // 2)
            elsewhere = self.seen.pick(lasting_draw(day, node, bearing_deg)[unfamiliar])
            views[unfamiliar] = views_of([self._city, *self._visits], *elsewhere)
            views[is_black(self.seen, day, node, bearing_deg)] = 0
        return views
