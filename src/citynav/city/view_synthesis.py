"""Poses between the nodes: the streets' corridors, and views made from the nodes' panoramas."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.spatial import KDTree

from citynav.city.geodesy import direction
from citynav.city.graph import StreetGraph
from citynav.city.render.renderer import CAMERA_HEIGHT_M
from citynav.city.render.scene import points_along
from citynav.city.render.shading import distance_m
from citynav.city.store import City
from citynav.city.view_sizes import Band

_INDEX_SPACING_M = 2.0
_RANGE_M = 45.0
_BEHIND_M = 2.0  # a panorama lacks the ground at its own feet, so one further back serves better
_COLUMNS_A_RAY = 4
_FADE_SHARE = 0.4  # of a link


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


class ViewSynthesiser:
    """Makes views from between the nodes, out of the nodes' panoramas alone.

    A panorama holds no depth, so it is taken to be painted on flat ground and on walls that stand
    a fixed distance from the streets' centre lines. That works for photographs as for renderings.
    """

    def __init__(self, city: City, corridors: Corridors) -> None:
        Band.of(city.panoramas).require_field(city.view.field_of_view_deg, city.path)
        self._graph, self._corridors, self._view = city.graph, corridors, city.view
        self._columns = np.ascontiguousarray(city.panoramas.swapaxes(1, 2))
        self._streets_near = cache(lambda node: corridors.near(city.graph.xy_m[node], _RANGE_M))

    def faded(self, xy_m: np.ndarray, bearing_deg: float, wall_m: float) -> np.ndarray:
        """Synthesise a view, fading between the two nearest nodes so that motion looks smooth."""
        ends, share, _ = self._corridors.footing(xy_m - _BEHIND_M * direction(bearing_deg))
        first, second = (self._from_node(node, xy_m, bearing_deg, wall_m) for node in ends)
        weight = np.clip((share - 0.5) / _FADE_SHARE + 0.5, 0, 1)
        return np.rint((1 - weight) * first + weight * second).astype(np.uint8)

    def _from_node(
        self, node: int, xy_m: np.ndarray, bearing_deg: float, wall_m: float
    ) -> np.ndarray:
        """Warp one node's panorama to `xy_m` `[2]`, with walls `wall_m` aside: `[S, S, 3]`."""
        offsets = self._view.offsets
        bearings = math.radians(bearing_deg) + np.arctan(offsets)
        return _warp(
            self._columns[node],
            math.radians(self._graph.heading_deg[node]),
            xy_m - self._graph.xy_m[node],
            bearings,
            _wall_ranges(self._streets_near(node), xy_m, bearings, wall_m),
            -offsets / np.hypot(1, offsets[:, None]),
        )


@njit(cache=True, nogil=True, fastmath=True)
def _wall_ranges(
    segments: np.ndarray, xy_m: np.ndarray, bearings: np.ndarray, wall_m: float
) -> np.ndarray:
    """How far each column's ray goes before it leaves the corridors, `[S]`."""
    side = len(bearings)
    cast = np.arange(0, side - 1 + _COLUMNS_A_RAY, _COLUMNS_A_RAY)
    cast[-1] = side - 1
    range_m, nearness = np.empty(side), np.empty(len(cast))
    for ray, bearing in enumerate(bearings[cast]):
        east, north = math.sin(bearing), math.cos(bearing)
        gone_m, clear_m = 0.0, 1.0
        while clear_m > 0.1:
            x, y = xy_m[0] + gone_m * east, xy_m[1] + gone_m * north
            clear_m = wall_m - distance_m(segments, x, y)
            gone_m += max(clear_m, 0.05 * gone_m) if clear_m > 0.1 else clear_m
        nearness[ray] = 1 / max(gone_m, 1.0)
    # Across a flat wall it is the inverse of the range that is nearly linear.
    for ray in range(len(cast) - 1):
        slope = (nearness[ray + 1] - nearness[ray]) / (cast[ray + 1] - cast[ray])
        for column in range(cast[ray], cast[ray + 1] + 1):
            range_m[column] = 1 / (nearness[ray] + slope * (column - cast[ray]))
    return range_m


@njit(cache=True, fastmath=True, forceinline=True, error_model="numpy")
def _angle(y: float, x: float) -> float:
    """`atan2` to 0.04 degrees, in a form that vectorises."""
    t = min(abs(x), abs(y)) / max(abs(x), abs(y), 1e-9)
    angle = t * (0.995354 + t * t * (-0.288679 + 0.079331 * t * t))
    angle = math.pi / 2 - angle if abs(y) > abs(x) else angle
    angle = math.pi - angle if x < 0 else angle
    return -angle if y < 0 else angle


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _warp(
    panorama: np.ndarray,
    heading_rad: float,
    offset_m: np.ndarray,
    bearings: np.ndarray,
    range_m: np.ndarray,
    slopes: np.ndarray,
) -> np.ndarray:
    """Reproject a `panorama` `[W, H, 3]` into a view whose rays have `slopes` `[column, row]`."""
    width, height, _ = panorama.shape
    px_per_rad, side = width / (2 * math.pi), len(slopes)
    view, across, down = np.empty((side, side, 3), np.uint8), np.empty(side), np.empty(side)
    for j, bearing in enumerate(bearings):
        ahead_m = offset_m[0] * math.sin(bearing) + offset_m[1] * math.cos(bearing)
        right_m = offset_m[0] * math.cos(bearing) - offset_m[1] * math.sin(bearing)
        middle = ((bearing - heading_rad) * px_per_rad + (width - 1) / 2) % width + width
        for r in range(side):
            hit_m = min(range_m[j], CAMERA_HEIGHT_M / max(-slopes[j, r], 1e-6))
            far_m = math.sqrt((ahead_m + hit_m) ** 2 + right_m**2)
            across[r] = middle + _angle(right_m, ahead_m + hit_m) * px_per_rad
            row = (height - 1) / 2 - _angle(slopes[j, r] * hit_m, far_m) * px_per_rad
            down[r] = min(max(row, 0.0), height - 1.001)
        for r in range(side):
            x, y = np.uint32(across[r]), np.uint32(down[r])
            dx, dy = across[r] - x, down[r] - y
            left, right = x % np.uint32(width), np.uint32(x + 1) % np.uint32(width)
            below = np.uint32(y + 1)
            for c in range(3):
                upper = panorama[left, y, c] * (1 - dx) + panorama[right, y, c] * dx
                lower = panorama[left, below, c] * (1 - dx) + panorama[right, below, c] * dx
                view[r, j, c] = np.uint8(upper + (lower - upper) * dy + 0.5)
    return view
