"""Views from between the nodes, and in other light, made from the nodes' panoramas alone.

A panorama holds no depth, so it is taken to be painted on flat ground and on walls that stand a
fixed distance from the streets' centre lines. That works for photographs as for renderings.
"""

import math

import numpy as np
from numba import njit

from citynav.city.corridors import Corridors
from citynav.city.geodesy import direction
from citynav.city.render.renderer import CAMERA_HEIGHT_M
from citynav.city.render.shading import distance_m
from citynav.city.store import City
from citynav.city.views.light import Light, other_skies
from citynav.city.views.sizes import Band

_RANGE_M = 45.0
_BEHIND_M = 2.0  # a panorama lacks the ground at its own feet, so one further back serves better
_COLUMNS_A_RAY = 4
_FADE_SHARE = 0.4  # of a link
_SKY_BLUE, _SKY_EDGE = 185, 48


class ViewSynthesiser:
    def __init__(self, city: City, corridors: Corridors) -> None:
        Band.of(city.panoramas).require_field(city.view.field_of_view_deg, city.path)
        self._graph, self._corridors, self._view = city.graph, corridors, city.view
        self._columns = np.ascontiguousarray(city.panoramas.swapaxes(1, 2))
        self._start, self._rows = corridors.around(city.graph.xy_m, _RANGE_M)

    def views(
        self, xy_m: np.ndarray, bearing_deg: np.ndarray, wall_m: np.ndarray, light: Light
    ) -> np.ndarray:
        """RGB uint8 `[B, S, S, 3]` from `xy_m` `[B, 2]`, with walls `wall_m` `[B]` aside."""
        node = self._corridors.footing(xy_m - _BEHIND_M * direction(bearing_deg)).node
        return self._from_nodes(node, xy_m, bearing_deg, wall_m, light)

    def faded(self, xy_m: np.ndarray, bearing_deg: float, wall_m: float) -> np.ndarray:
        """One view that fades from a node's picture to the next's, as a moving camera needs."""
        ends, share, _ = self._corridors.footing(xy_m - _BEHIND_M * direction(bearing_deg))
        twice = np.array([xy_m, xy_m]), np.full(2, bearing_deg), np.full(2, wall_m)
        first, second = self._from_nodes(ends.astype(np.int64), *twice, Light.plain(2))
        weight = np.clip((share - 0.5) / _FADE_SHARE + 0.5, 0, 1)
        return np.rint((1 - weight) * first + weight * second).astype(np.uint8)

    def _from_nodes(
        self,
        node: np.ndarray,
        xy_m: np.ndarray,
        bearing_deg: np.ndarray,
        wall_m: np.ndarray,
        light: Light,
    ) -> np.ndarray:
        views, offsets = np.empty((len(node), *self._view.shape), np.uint8), self._view.offsets
        bearings = np.radians(bearing_deg)[:, None] + np.arctan(offsets)
        range_m = _wall_ranges(
            self._corridors.segments, self._start, self._rows, node, xy_m, bearings, wall_m
        )
        _warp(
            self._columns,
            node,
            np.radians(self._graph.heading_deg[node]),
            xy_m - self._graph.xy_m[node],
            bearings,
            range_m,
            -offsets / np.hypot(1, offsets[:, None]),
            light,
            other_skies(),
            views,
        )
        return views


@njit(cache=True, nogil=True, fastmath=True)
def _wall_ranges(
    segments: np.ndarray,
    start: np.ndarray,
    rows: np.ndarray,
    node: np.ndarray,
    xy_m: np.ndarray,
    bearings: np.ndarray,
    wall_m: np.ndarray,
) -> np.ndarray:
    """How far each column's ray goes before it leaves the corridors, `[B, S]`."""
    range_m, side = np.empty(bearings.shape), bearings.shape[1]
    cast = np.arange(0, side - 1 + _COLUMNS_A_RAY, _COLUMNS_A_RAY)
    cast[-1] = side - 1
    nearness = np.empty(len(cast))
    for i in range(len(node)):
        near = segments[rows[start[node[i]] : start[node[i] + 1]]]
        for ray, column in enumerate(cast):
            east, north = math.sin(bearings[i, column]), math.cos(bearings[i, column])
            gone_m, clear_m = 0.0, 1.0
            while clear_m > 0.1:
                x, y = xy_m[i, 0] + gone_m * east, xy_m[i, 1] + gone_m * north
                clear_m = wall_m[i] - distance_m(near, x, y)
                gone_m += max(clear_m, 0.05 * gone_m) if clear_m > 0.1 else clear_m
            nearness[ray] = 1 / max(gone_m, 1.0)
        # Across a flat wall it is the inverse of the range that is nearly linear.
        for ray in range(len(cast) - 1):
            slope = (nearness[ray + 1] - nearness[ray]) / (cast[ray + 1] - cast[ray])
            for column in range(cast[ray], cast[ray + 1] + 1):
                range_m[i, column] = 1 / (nearness[ray] + slope * (column - cast[ray]))
    return range_m


@njit(cache=True, fastmath=True, forceinline=True, error_model="numpy")
def _angle(y: float, x: float) -> float:
    """`atan2` to 0.04 degrees, in a form that vectorises."""
    t = min(abs(x), abs(y)) / max(abs(x), abs(y), 1e-9)
    angle = t * (0.995354 + t * t * (-0.288679 + 0.079331 * t * t))
    angle = math.pi / 2 - angle if abs(y) > abs(x) else angle
    angle = math.pi - angle if x < 0 else angle
    return -angle if y < 0 else angle


@njit(cache=True, forceinline=True)
def _sky_rows(column: np.ndarray) -> int:
    """How many of a column's pixels `[H, 3]`, from the top, are bright in blue and smooth."""
    for row in range(len(column) // 2):
        edge = 0
        for channel in range(3):
            edge += abs(np.int64(column[row, channel]) - column[max(row - 1, 0), channel])
        if column[row, 2] < _SKY_BLUE or edge > _SKY_EDGE:
            return row
    return len(column) // 2


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _warp(
    panoramas: np.ndarray,
    node: np.ndarray,
    heading_rad: np.ndarray,
    offset_m: np.ndarray,
    bearings: np.ndarray,
    range_m: np.ndarray,
    slopes: np.ndarray,
    light: Light,
    skies: np.ndarray,
    views: np.ndarray,
) -> None:
    """`panoramas` are `[N, W, H, 3]`, and `slopes` `[column, row]` those of a view's rays."""
    _, width, height, _ = panoramas.shape
    _, sky_width, sky_height, _ = skies.shape
    px_per_rad = width / (2 * math.pi)
    up_rad = np.arctan(np.maximum(slopes, 0))
    sky_rows = (up_rad / (math.pi / 2) * (sky_height - 1)).astype(np.uint64)
    side = len(slopes)
    across, down = np.empty(side), np.empty(side)
    for i in range(len(node)):
        panorama, curves = panoramas[node[i]], light.curves[i]
        for j in range(side):
            bearing = bearings[i, j]
            ahead_m = offset_m[i, 0] * math.sin(bearing) + offset_m[i, 1] * math.cos(bearing)
            right_m = offset_m[i, 0] * math.cos(bearing) - offset_m[i, 1] * math.sin(bearing)
            middle = ((bearing - heading_rad[i]) * px_per_rad + (width - 1) / 2) % width + width
            for r in range(side):
                hit_m = min(range_m[i, j], CAMERA_HEIGHT_M / max(-slopes[j, r], 1e-6))
                far_m = math.sqrt((ahead_m + hit_m) ** 2 + right_m**2)
                across[r] = middle + _angle(right_m, ahead_m + hit_m) * px_per_rad
                row = (height - 1) / 2 - _angle(slopes[j, r] * hit_m, far_m) * px_per_rad
                down[r] = min(max(row, 0.0), height - 1.001)

            first = 0
            gain = 1 + light.slant[i] * (2 * j / side - 1)
            if light.sky[i] >= 0:
                skyline = _sky_rows(panorama[round(across[0]) % width])
                turns = bearing / (2 * math.pi) + light.sky_turn_deg[i] / 360
                sky = skies[light.sky[i], int(turns % 1 * sky_width) % sky_width]
                while first < side // 2 and down[first] < skyline - 0.5:
                    for c in range(3):
                        views[i, first, j, c] = curves[c, sky[sky_rows[j, first], c]]
                    first += 1
            for r in range(first, side):
                x, y = np.uint32(across[r]), np.uint32(down[r])
                dx, dy = across[r] - x, down[r] - y
                left, right = x % np.uint32(width), np.uint32(x + 1) % np.uint32(width)
                below = np.uint32(y + 1)
                for c in range(3):
                    upper = panorama[left, y, c] * (1 - dx) + panorama[right, y, c] * dx
                    lower = panorama[left, below, c] * (1 - dx) + panorama[right, below, c] * dx
                    value = min((upper + (lower - upper) * dy) * gain + 0.5, 255.0)
                    views[i, r, j, c] = curves[c, np.uint8(value)]
