"""Random views of a city, to which the descriptor is fitted and by which its errors are known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.perception.augmentation import augment
from citynav.perception.features import BEARINGS
from citynav.perception.seen_poses import SeenPoses, views_of

_COMPASS_ERROR_DEG = 4.0
_FEWEST_ROWS = 8


class Changed(NamedTuple):
    """B poses, and their views as they might look on another visit."""

    visit: np.ndarray
    node: np.ndarray
    bearing_deg: np.ndarray
    views: np.ndarray


class Samples:
    """Batches of `count`: of the city's whole panoramas, or else of what any visit saw."""

    def __init__(self, city: City, visits: Sequence[Visit], count: int) -> None:
        self._city, self._visits, self._count = city, visits, count
        self.seen = SeenPoses.of(city, visits)

    def views(self, visit: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        return views_of([self._city, *self._visits], visit, node, bearing_deg)

    def changed(self, seed: int) -> Changed:
        rng = np.random.default_rng(seed)
        visit, node, bearing_deg = self._poses(rng)
        views = self.views(visit, node, rng.normal(bearing_deg, _COMPASS_ERROR_DEG))
        return Changed(visit, node, bearing_deg, augment(views, rng))

    def rows_seen(self) -> tuple[int, int] | None:
        """The first and the number of a view's rows that the camera saw; None if it saw them all.

        The city tells how many. They are those with most detail, since the rest repeat an edge.
        """
        if self._city.seen is None:
            return None
        cities = self._city, *(visit.source for visit in self._visits)
        heights_deg = [each.seen[each.seen > 0] for each in cities if each.seen is not None]
        half_rad = np.radians(np.median(np.concatenate(heights_deg)) / 2)
        count = max(int((abs(self._city.view.offsets) < np.tan(half_rad)).sum()), _FEWEST_ROWS)
        if count == self._city.view.size_px:
            return None
        views = self.views(*self._poses(np.random.default_rng(0))).astype(np.float32)
        detail = np.sqrt(abs(np.diff(views, axis=1)).mean(axis=(0, 2, 3)))
        return int(np.convolve(detail, np.ones(count - 1), "valid").argmax()), count

    def _poses(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._city.seen is None or not self.seen:
            node = rng.integers(len(self._city.graph), size=self._count)
            return np.zeros_like(node), node, rng.uniform(0, 360, self._count)
        visit, node, bearing_deg = self.seen.pick(rng.random(self._count))
        return visit, node, bearing_deg + rng.uniform(-0.5, 0.5, self._count) * 360 / BEARINGS
