"""The colour of one point on a facade or on the ground. The camera stands at the origin."""

import math

import numpy as np
from numba import njit

from citynav.city.render import scene

Colour = tuple[float, float, float]

_SHADE, _SUNLIGHT = (0.55, 0.59, 0.70), (1.15, 1.07, 0.92)
_HAZE, _HAZE_RANGE_M = (0.72, 0.80, 0.90), 700.0
_ASPHALT, _PAINT, _CENTRE_LINE = (0.25, 0.25, 0.27), (0.88, 0.88, 0.85), (0.85, 0.72, 0.25)
_PAVEMENT, _WATER, _CEILING = scene.PAVEMENT_RGB, (0.16, 0.35, 0.50), (0.20, 0.20, 0.22)
_CROSSING_M = (5.5, 8.0)


@njit(cache=True, error_model="numpy", forceinline=True)
def rgb(table: np.ndarray, row: int, column: int) -> Colour:
    return table[row, column], table[row, column + 1], table[row, column + 2]


@njit(cache=True, error_model="numpy", forceinline=True)
def _mix(a: Colour, b: Colour, share: float) -> Colour:
    share = min(max(share, 0.0), 1.0)
    return a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share, a[2] + (b[2] - a[2]) * share


@njit(cache=True, error_model="numpy", forceinline=True)
def _hazy(colour: Colour, range_m: float) -> Colour:
    return _mix(colour, _HAZE, range_m / (range_m + _HAZE_RANGE_M))


@njit(cache=True, error_model="numpy", forceinline=True)
def _stripes(position: float, share: float, blur: float) -> float:
    """The part of a pixel `blur` wide that stripes of period 1 cover; sampling would flicker."""
    low, high = position - blur / 2 + share / 2, position + blur / 2 + share / 2
    whole_low, whole_high = math.floor(low), math.floor(high)
    partial = min(high - whole_high, share) - min(low - whole_low, share)
    return ((whole_high - whole_low) * share + partial) / blur


@njit(cache=True, error_model="numpy", forceinline=True)
def distance_m(segments: np.ndarray, x: float, y: float) -> float:
    """From a point to the nearest of `segments` `[S, 4]`."""
    best = np.inf
    for i in range(len(segments)):
        px, py = x - segments[i, 0], y - segments[i, 1]
        dx, dy = segments[i, 2] - segments[i, 0], segments[i, 3] - segments[i, 1]
        share = min(max((px * dx + py * dy) / (dx * dx + dy * dy), 0.0), 1.0)
        best = min(best, (px - share * dx) ** 2 + (py - share * dy) ** 2)
    return math.sqrt(best)


@njit(cache=True, error_model="numpy", forceinline=True)
def facade(
    walls: np.ndarray,
    facades: np.ndarray,
    wall: int,
    east: float,
    north: float,
    range_m: float,
    up_m: float,
    pixel_rad: float,
    to_sun: tuple[float, float],
) -> Colour:
    """Where a ray towards (east, north) meets a wall, `up_m` above the ground."""
    dx, dy = walls[wall, 2] - walls[wall, 0], walls[wall, 3] - walls[wall, 1]
    length_m = math.sqrt(dx * dx + dy * dy)
    dx, dy = dx / length_m, dy / length_m
    along_m = (east * range_m - walls[wall, 0]) * dx + (north * range_m - walls[wall, 1]) * dy
    pixel_m = range_m * pixel_rad
    slanted_pixel_m = pixel_m / max(abs(east * dy - north * dx), 0.02)

    storey_m, share = facades[wall, scene.STOREY_M], facades[wall, scene.WINDOW_SHARE]
    bay_m = length_m / max(round(length_m / facades[wall, scene.BAY_M]), 1)
    window = _stripes(along_m / bay_m - 0.5, share, slanted_pixel_m / bay_m)
    window *= _stripes(up_m / storey_m - 0.55, 0.5, pixel_m / storey_m)
    colour = _mix(
        rgb(facades, wall, scene.SHOP_RGB),
        rgb(facades, wall, scene.WALL_RGB),
        (up_m - storey_m) / pixel_m + 0.5,
    )
    colour = _mix(colour, rgb(facades, wall, scene.GLASS_RGB), window)
    light = _mix(_SHADE, _SUNLIGHT, 0.25 + 0.75 * (dy * to_sun[0] - dx * to_sun[1]))
    return _hazy((colour[0] * light[0], colour[1] * light[1], colour[2] * light[2]), range_m)


@njit(cache=True, error_model="numpy", forceinline=True)
def ceiling(range_m: float) -> Colour:
    return _hazy(_CEILING, range_m)


@njit(cache=True, error_model="numpy", forceinline=True)
def ground(
    streets: np.ndarray,
    water: np.ndarray,
    junctions: np.ndarray,
    verge: Colour,
    x: float,
    y: float,
    pixel_rad: float,
) -> Colour:
    range_m = math.sqrt(x * x + y * y)
    pixel_m = max(range_m * pixel_rad, 0.01)
    street_m = distance_m(streets, x, y)
    if distance_m(water, x, y) < scene.WATER_HALF_WIDTH_M:
        colour = _WATER if street_m > scene.ROAD_HALF_WIDTH_M + 1.5 else _PAVEMENT
    else:
        colour = _mix(_PAVEMENT, verge, (street_m - scene.PAVEMENT_EDGE_M) / pixel_m + 0.5)
    on_road = (scene.ROAD_HALF_WIDTH_M - street_m) / pixel_m + 0.5
    if on_road > 0:
        junction_m2 = np.inf
        for i in range(len(junctions)):
            junction_m2 = min(junction_m2, (junctions[i, 0] - x) ** 2 + (junctions[i, 1] - y) ** 2)
        road = _ASPHALT
        if junction_m2 > _CROSSING_M[1] ** 2:
            road = _mix(road, _CENTRE_LINE, _stripes(street_m / 100, 0.0025, pixel_m / 100))
        elif junction_m2 > _CROSSING_M[0] ** 2:
            road = _mix(road, _PAINT, _stripes(street_m, 0.5, pixel_m))
        colour = _mix(colour, road, on_road)
    return _hazy(colour, range_m)
