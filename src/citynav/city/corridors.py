"""Streets as corridors around their centre lines, for poses that lie between nodes."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from citynav.city.graph import StreetGraph
from citynav.city.render.scene import points_along

_INDEX_SPACING_M = 2.0


class Footing(NamedTuple):
    """Where points stand in relation to their nearest link."""

    ends: np.ndarray  # [..., 2] the link's nodes
    share: np.ndarray  # [...] of the way from the first to the second
    aside_m: np.ndarray  # [...] distance from it


class Corridors:
    """The links between `nodes`. Seen from above, so a bridge meets the street below it."""

    def __init__(self, graph: StreetGraph, nodes: np.ndarray) -> None:
        self._links = graph.edges[np.isin(graph.edges, nodes).all(axis=1)]
        self.segments = graph.xy_m[self._links].reshape(-1, 4)
        points, self._link_of = points_along(self.segments, _INDEX_SPACING_M)
        self._tree = KDTree(points)

    def footing(self, xy_m: np.ndarray) -> Footing:
        """Project points `[..., 2]` onto their nearest links."""
        link = self._link_of[self._tree.query(xy_m)[1]]
        start, along = self.segments[link, :2], self.segments[link, 2:] - self.segments[link, :2]
        share = (((xy_m - start) * along).sum(axis=-1) / (along**2).sum(axis=-1)).clip(0, 1)
        aside_m = np.linalg.norm(xy_m - start - share[..., None] * along, axis=-1)
        return Footing(self._links[link], share, aside_m)

    def near(self, xy_m: np.ndarray, range_m: float) -> np.ndarray:
        """The segments `[S, 4]` that come within `range_m` of a point `[2]`."""
        return self.segments[np.unique(self._link_of[self._tree.query_ball_point(xy_m, range_m)])]
