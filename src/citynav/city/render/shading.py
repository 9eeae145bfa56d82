"""The colour of one point on a facade, a prop or the ground. The camera stands at the origin."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from citynav.city.render import props, scene

Colour = tuple[float, float, float]

LAMP_REACH_M = 26.0
END, SIDE, TOP = 0, 1, 2  # a box's faces
_ASPHALT, _PAINT, _CENTRE_LINE = (0.25, 0.25, 0.27), (0.88, 0.88, 0.85), (0.85, 0.72, 0.25)
_PAVEMENT, _WATER, _CEILING = scene.PAVEMENT_RGB, (0.16, 0.35, 0.50), (0.20, 0.20, 0.22)
_CROSSING_M = (5.5, 8.0)
_WARM_ROOM, _COOL_ROOM = (1.0, 0.78, 0.42), (0.86, 0.92, 0.95)


class Lighting(NamedTuple):
    """A day's light. The first three fields multiply a surface's colour. Defaults are day 0's."""

    shade: Colour = (0.55, 0.59, 0.70)  # on a wall that faces away from the sun
    sunlight: Colour = (1.15, 1.07, 0.92)  # on one that faces it
    ground: Colour = (1.0, 1.0, 1.0)
    haze: Colour = (0.72, 0.80, 0.90)
    haze_range_m: float = 700.0  # at which half of a colour is haze
    lamp: Colour = (0.0, 0.0, 0.0)  # on the ground right under a street lamp
    lit_windows: float = 0.0  # their share
    noise: float = 0.0  # the sensor's standard deviation, of a range of 0..1
    seed: int = 0  # decides which windows are lit
    to_sun: tuple[float, float] = (0.0, 0.0)  # east and north; the renderer sets it


class Hit(NamedTuple):
    """Where a ray towards (east, north) meets a surface."""

    east: float
    north: float
    range_m: float  # horizontal
    up_m: float  # above the ground
    pixel_rad: float


@njit(cache=True, error_model="numpy", forceinline=True)
def rgb(table: np.ndarray, row: int, column: int) -> Colour:
    return table[row, column], table[row, column + 1], table[row, column + 2]


@njit(cache=True, error_model="numpy", forceinline=True)
def _mix(a: Colour, b: Colour, share: float) -> Colour:
    share = min(max(share, 0.0), 1.0)
    return a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share, a[2] + (b[2] - a[2]) * share


@njit(cache=True, error_model="numpy", forceinline=True)
def _times(a: Colour, b: Colour) -> Colour:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@njit(cache=True, error_model="numpy", forceinline=True)
def _hazy(colour: Colour, range_m: float, lighting: Lighting) -> Colour:
    return _mix(colour, lighting.haze, range_m / (range_m + lighting.haze_range_m))


@njit(cache=True, error_model="numpy", forceinline=True)
def hashed_uniform(seed: int, a: int, b: int) -> float:
    """A number in 0..1 that looks random and depends only on the arguments."""
    bits = (seed * 0x2545F491 + a * 0x3C6EF35F + b * 0x1B873593) & 0xFFFFFFFF
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return (bits ^ (bits >> 16)) / 2**32


@njit(cache=True, error_model="numpy", forceinline=True)
def _with_lamps(
    light: Colour,
    lamp: Colour,
    lamps: np.ndarray,
    point: tuple[float, float, float],
    normal: tuple[float, float, float],
) -> Colour:
    """Add the light of `lamps` `[L, 2]` on a surface at `point`. Nothing casts a shadow."""
    dz, strength = props.LAMP_HEIGHT_M - point[2], 0.0
    for i in range(len(lamps)):
        dx, dy = lamps[i, 0] - point[0], lamps[i, 1] - point[1]
        range_m2 = dx * dx + dy * dy + dz * dz
        if range_m2 < LAMP_REACH_M**2:
            per_m = 1 / math.sqrt(range_m2 + 1)
            facing = max((dx * normal[0] + dy * normal[1] + dz * normal[2]) * per_m, 0.0)
            # A street lamp shines downwards, and only a little spills on the upper storeys.
            beam = 0.2 + 0.8 * max(dz * per_m, 0.0)
            fade = 1 - range_m2 / LAMP_REACH_M**2
            strength += facing * beam * fade * (props.LAMP_HEIGHT_M * per_m) ** 2
    if strength == 0:
        return light
    # Colours are gamma-encoded, so lights add up as their squares.
    strength = min(strength, 1.3)
    return (
        math.sqrt(light[0] ** 2 + strength * lamp[0] ** 2),
        math.sqrt(light[1] ** 2 + strength * lamp[1] ** 2),
        math.sqrt(light[2] ** 2 + strength * lamp[2] ** 2),
    )


@njit(cache=True, error_model="numpy", forceinline=True)
def _daylight(east: float, north: float, lighting: Lighting) -> Colour:
    """The daylight on an upright surface that faces (east, north)."""
    share = 0.25 + 0.75 * (east * lighting.to_sun[0] + north * lighting.to_sun[1])
    return _mix(lighting.shade, lighting.sunlight, share)


@njit(cache=True, error_model="numpy", forceinline=True)
def _room(
    wall_id: int, bay: int, storey: int, blur: float, lighting: Lighting
) -> tuple[Colour, float]:
    """The colour and strength of the light behind a window. A pixel spans `blur` windows."""
    share = lighting.lit_windows * (1.5 if storey == 0 else 1.0)
    draw = hashed_uniform(lighting.seed + wall_id, bay, storey) / share
    strength = 1 - 0.6 * draw if draw < 1 else 0.0
    colour = _COOL_ROOM if (draw * 16) % 1 < 0.25 else _WARM_ROOM
    # Windows that are smaller than a pixel merge into their mean; sampling would flicker.
    return colour, strength + (0.7 * share - strength) * min(max(blur - 0.5, 0.0), 1.0)


@njit(cache=True, error_model="numpy", forceinline=True)
def _stripes(position: float, share: float, blur: float) -> float:
    """The part of a pixel `blur` wide that stripes of period 1 cover; sampling would flicker."""
    low, high = position - blur / 2 + share / 2, position + blur / 2 + share / 2
    whole_low, whole_high = math.floor(low), math.floor(high)
    partial = min(high - whole_high, share) - min(low - whole_low, share)
    return ((whole_high - whole_low) * share + partial) / blur


@njit(cache=True, error_model="numpy", forceinline=True)
def distance_m(segments: np.ndarray, x: float, y: float) -> float:
    """The distance from a point to the nearest of `segments` `[S, 4]`."""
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
    wall_id: int,
    hit: Hit,
    lighting: Lighting,
    lamps: np.ndarray,
) -> Colour:
    """Shade a wall. `wall` is its row in these tables, and `wall_id` its row in the whole scene."""
    east, north, range_m, up_m, pixel_rad = hit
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
    light, point = _daylight(dy, -dx, lighting), (east * range_m, north * range_m, up_m)
    colour = _times(colour, _with_lamps(light, lighting.lamp, lamps, point, (dy, -dx, 0.0)))
    if lighting.lit_windows > 0 and window > 0:
        bay, storey = int(along_m / bay_m), int(up_m / storey_m)
        room, strength = _room(wall_id, bay, storey, slanted_pixel_m / bay_m, lighting)
        colour = _mix(colour, room, window * strength)
    return _hazy(colour, range_m, lighting)


@njit(cache=True, error_model="numpy", forceinline=True)
def prop(
    boxes: np.ndarray, box: int, face: int, hit: Hit, lighting: Lighting, lamps: np.ndarray
) -> Colour:
    """Shade a box's `END`, `SIDE` or `TOP`."""
    east, north, range_m, up_m, _ = hit
    colour = rgb(boxes, box, props.RGB)
    if boxes[box, props.GLOWS] > 0:
        return _hazy(colour, range_m, lighting)
    light, normal = lighting.ground, (0.0, 0.0, 1.0)
    if face != TOP:
        x, y = boxes[box, props.AXIS], boxes[box, props.AXIS + 1]
        if face == SIDE:
            x, y = -y, x
        if x * east + y * north > 0:
            x, y = -x, -y
        light, normal = _daylight(x, y, lighting), (x, y, 0.0)
    point = east * range_m, north * range_m, up_m
    light = _with_lamps(light, lighting.lamp, lamps, point, normal)
    return _hazy(_times(colour, light), range_m, lighting)


@njit(cache=True, error_model="numpy", forceinline=True)
def ceiling(range_m: float, lighting: Lighting) -> Colour:
    return _hazy(_times(_CEILING, lighting.ground), range_m, lighting)


@njit(cache=True, error_model="numpy", forceinline=True)
def ground(
    streets: np.ndarray,
    water: np.ndarray,
    junctions: np.ndarray,
    verge: Colour,
    hit: Hit,
    lighting: Lighting,
    lamps: np.ndarray,
) -> Colour:
    x, y = hit.east * hit.range_m, hit.north * hit.range_m
    range_m = math.sqrt(x * x + y * y)
    pixel_m = max(range_m * hit.pixel_rad, 0.01)
    street_m = distance_m(streets, x, y)
    if distance_m(water, x, y) < scene.WATER_HALF_WIDTH_M:
        colour = _WATER if street_m > scene.BRIDGE_HALF_WIDTH_M else _PAVEMENT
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
    light = _with_lamps(lighting.ground, lighting.lamp, lamps, (x, y, 0.0), (0.0, 0.0, 1.0))
    return _hazy(_times(colour, light), range_m, lighting)
