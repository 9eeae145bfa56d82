"""The poses of a city that some camera saw, which are the ones to learn from."""

from collections.abc import Sequence

import numpy as np

from citynav.city.store import City
from citynav.city.views.seen import nearest_bin
from citynav.city.visits import Visit
from citynav.errors import CitynavError
from citynav.perception.features import BEARINGS


class SeenPoses:
    """`by_visit` is bool `[V, N, 32]`, by bearing from north. Visit 0 is the city's own."""

    def __init__(self, by_visit: np.ndarray) -> None:
        self.by_visit = by_visit
        self._rows = np.flatnonzero(by_visit)

    @classmethod
    def of(cls, city: City, visits: Sequence[Visit]) -> "SeenPoses | None":
        """None if they all have whole panoramas."""
        if all(each.seen is None for each in (city, *(visit.source for visit in visits))):
            return None
        node, bearing = np.indices((len(city.graph), BEARINGS))
        layers: list[City | Visit] = [city, *visits]
        by_visit = np.stack([each.has_seen(node, bearing * 360 / BEARINGS) for each in layers])
        if not by_visit.any():
            raise CitynavError(f"{city.path} has no picture to learn from: nothing in it was seen")
        return cls(by_visit)

    def has(self, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """Bool `[V, B]`."""
        return self.by_visit[:, node, nearest_bin(bearing_deg, BEARINGS)]

    def visit_for(
        self, wanted: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
    ) -> np.ndarray:
        """The `wanted` visits `[B]`, or the next that saw each pose; -1 if none did."""
        has, count = self.has(node, bearing_deg), len(self.by_visit)
        later = (np.arange(count)[:, None] - wanted) % count
        return np.where(has.any(axis=0), np.where(has, later, count).argmin(axis=0), -1)

    def pick(self, draw: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The visit, node and bearing in degrees of a seen pose, for each `draw` from 0 to 1."""
        rows = self._rows[(draw * len(self._rows)).astype(np.int64)]
        visit, node, bearing = np.unravel_index(rows, self.by_visit.shape)
        return visit, node, bearing * 360 / BEARINGS


def views_of(
    layers: Sequence[City | Visit], layer: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
) -> np.ndarray:
    """RGB uint8 `[B, H, W, 3]`, each from its own one of the `layers`."""
    views = layers[0].views(node, bearing_deg)
    for number, each in enumerate(layers[1:], 1):
        shown = layer == number
        views[shown] = each.views(node[shown], bearing_deg[shown])
    return views
