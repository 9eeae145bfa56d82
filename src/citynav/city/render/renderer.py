"""Rendering equirectangular panoramas of a scene from any pose."""

import math
import zlib
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numba import njit
from scipy.spatial import KDTree

from citynav.city.geodesy import direction
from citynav.city.render import props, shading
from citynav.city.render.scene import (
    HEIGHT_M,
    PASSAGE_HEIGHT_M,
    PAVEMENT_EDGE_M,
    RAISED,
    WATER_HALF_WIDTH_M,
    Scene,
    points_along,
)
from citynav.city.view_sizes import DEFAULT_BAND

_ROWS, _COLUMNS = 360, 1440  # of the sky

CAMERA_HEIGHT_M = 2.5
_WALL_RANGE_M = 350.0
_GROUND_RANGE_M = 150.0
_PROP_RANGE_M = 150.0
_TOWER_M = 40.0
_INDEX_SPACING_M = 20.0
_NOTHING, _CEILING = -1, -2
_FIRST_BOX = -3  # from here downwards, each box has a number for each of its three kinds of face


class Day(NamedTuple):
    sun_bearing_deg: float = 235.0
    sun_elevation_deg: float = 22.0
    clouds: int = 7  # their seed


class Palette(NamedTuple):
    """A sky's colours. The defaults are a sunny day's."""

    zenith: tuple[float, float, float] = (0.16, 0.36, 0.78)
    horizon: tuple[float, float, float] = (0.72, 0.82, 0.93)
    glow: tuple[float, float, float] = (1.0, 0.92, 0.75)  # around the sun
    glow_rad: float = 0.9
    cloud: tuple[float, float, float] = (0.96, 0.95, 0.96)
    sun_disc: float = 1.0  # 0 hides it


SURVEY_DAY = Day()  # day 0
_SUNNY_SKY = Palette()


@cache
def sky_map(day: Day = SURVEY_DAY, palette: Palette = _SUNNY_SKY) -> np.ndarray:
    """RGB in 0..1, `[bearing from north, elevation from the horizon to the zenith, 3]`."""
    bearing, elevation = np.meshgrid(
        np.linspace(0, 2 * np.pi, _COLUMNS, endpoint=False),
        np.linspace(0, np.pi / 2, _ROWS),
        indexing="ij",
    )
    sun_bearing, sun_elevation = np.radians([day.sun_bearing_deg, day.sun_elevation_deg])
    to_sun = np.arccos(
        np.sin(elevation) * np.sin(sun_elevation)
        + np.cos(elevation) * np.cos(sun_elevation) * np.cos(bearing - sun_bearing)
    )
    sky = np.broadcast_to(palette.zenith, (_COLUMNS, _ROWS, 3))
    layers = [
        (palette.horizon, np.exp(-elevation / 0.22)),
        (palette.glow, 0.9 * np.exp(-to_sun / palette.glow_rad)),
        (palette.cloud, _cloud_cover(day.clouds)),
        ((1.0, 1.0, 0.92), palette.sun_disc * np.exp(-((to_sun / 0.06) ** 2))),
    ]
    for colour, cover in layers:
        sky = sky + (np.array(colour) - sky) * cover[..., None]
    return sky


def _cloud_cover(seed: int) -> np.ndarray:
    # The legacy generator's stream is frozen, so the clouds outlive NumPy upgrades.
    rng = np.random.RandomState(seed)
    noise = np.zeros((_COLUMNS, _ROWS))
    for cells in (8, 16, 32, 64):
        around_thrice = np.tile(rng.normal(size=(cells, cells)), (3, 1))
        smooth = cv2.resize(around_thrice, (_ROWS, 3 * _COLUMNS), interpolation=cv2.INTER_CUBIC)
        noise += smooth[_COLUMNS : 2 * _COLUMNS] * (8 / cells) ** 0.8
    return 0.85 * np.clip(noise - 0.2, 0, 1)


class Conditions(NamedTuple):
    """What differs between days besides the sun's place and the clouds. Day 0 has the defaults."""

    palette: Palette = _SUNNY_SKY
    lighting: shading.Lighting = shading.Lighting()
    boxes: np.ndarray = np.empty((0, props.BOX_COLUMNS))
    lamps_m: np.ndarray = np.empty((0, 2))  # those that are on


_SUNNY_AND_EMPTY = Conditions()


class _Segments:
    """Finds the segments around a point."""

    def __init__(self, segments: np.ndarray, range_m: float) -> None:
        points, self._segment = points_along(segments, _INDEX_SPACING_M)
        self._tree = KDTree(points)
        self._range_m = range_m

    def near(self, xy_m: np.ndarray) -> np.ndarray:
        return np.unique(self._segment[self._tree.query_ball_point(xy_m, self._range_m)])


class _Points:
    """Finds the rows of a table, which begin with east and north, around a point."""

    def __init__(self, table: np.ndarray, range_m: float) -> None:
        self._table, self._tree, self._range_m = table, KDTree(table[:, :2]), range_m

    def around(self, xy_m: np.ndarray) -> np.ndarray:
        """The rows near `xy_m`, with it as their origin."""
        rows = self._table[self._tree.query_ball_point(xy_m, self._range_m, return_sorted=True)]
        rows[:, :2] -= xy_m
        return rows


class _Surroundings(NamedTuple):
    """The part of a scene around the camera, which is their origin."""

    walls: np.ndarray
    wall_ids: np.ndarray  # their rows in the scene
    facades: np.ndarray  # a row for each wall
    boxes: np.ndarray
    streets: np.ndarray
    water: np.ndarray
    junctions: np.ndarray
    lamps: np.ndarray
    verge: shading.Colour


class Renderer:
    """Draws one scene. Threads may share a renderer."""

    def __init__(
        self, scene: Scene, day: Day = SURVEY_DAY, conditions: Conditions = _SUNNY_AND_EMPTY
    ) -> None:
        self._scene = scene
        self._walls = _Segments(scene.walls, _WALL_RANGE_M)
        looks = scene.facades[scene.wall_building]
        self._tall = np.flatnonzero(looks[:, HEIGHT_M] > _TOWER_M)
        self._skyline = _Segments(scene.walls[self._tall], float(scene.skyline_m))
        self._raised = np.flatnonzero(looks[:, RAISED])
        self._streets = _Segments(scene.streets, _GROUND_RANGE_M)
        self._water = _Segments(scene.water, _WALL_RANGE_M)
        self._junctions = _Points(scene.junctions, _GROUND_RANGE_M / 2)
        self._boxes = _Points(conditions.boxes, _PROP_RANGE_M)
        self._lamps = _Points(conditions.lamps_m, _PROP_RANGE_M + shading.LAMP_REACH_M)
        self._sky = sky_map(day, conditions.palette)
        self._lighting = conditions.lighting._replace(to_sun=tuple(direction(day.sun_bearing_deg)))

    def panorama(
        self,
        xy_m: np.ndarray,
        heading_deg: float,
        width: int = DEFAULT_BAND.width_px,
        height: int = DEFAULT_BAND.height_px,
        columns: int | None = None,
    ) -> np.ndarray:
        """RGB uint8 `[height, width, 3]` from `xy_m`, its middle facing `heading_deg`.

        Pixels are square and the horizon is in the middle, so half as high as wide is the sphere.
        With `columns`, only that many are drawn, in the middle.
        """
        scene, origin = self._scene, np.tile(xy_m, 2)
        pixel_rad = 2 * np.pi / width
        columns = columns or width
        bearings = np.radians(heading_deg) + (np.arange(columns) + 0.5 - columns / 2) * pixel_rad
        elevations = (height / 2 - 0.5 - np.arange(height)) * pixel_rad
        walls = self._walls_in_sight(xy_m)
        near = _Surroundings(
            scene.walls[walls] - origin,
            walls,
            scene.facades[scene.wall_building[walls]],
            self._boxes.around(xy_m),
            scene.streets[self._streets.near(xy_m)] - origin,
            scene.water[self._water.near(xy_m)] - origin,
            self._junctions.around(xy_m),
            self._lamps.around(xy_m),
            tuple(scene.verge_rgb),
        )
        hits = _cast(near.walls, near.facades, bearings, np.tan(elevations))
        _cast_boxes(near.boxes, bearings, np.tan(elevations), *hits)
        noise_seed = zlib.crc32(origin.tobytes(), self._lighting.seed) >> 1
        return _paint(hits, near, self._sky, self._lighting, noise_seed, bearings, elevations)

    def _walls_in_sight(self, xy_m: np.ndarray) -> np.ndarray:
        near = np.union1d(self._walls.near(xy_m), self._tall[self._skyline.near(xy_m)])
        # A ceiling is found by counting the walls around it, so it needs all of them.
        building = self._scene.wall_building
        return np.union1d(near, self._raised[np.isin(building[self._raised], building[near])])


@njit(cache=True, nogil=True, error_model="numpy")
def _cast(
    walls: np.ndarray, facades: np.ndarray, bearings: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find what each pixel meets first, such as a wall's row, and its level range, `[W, H]`."""
    width, height = len(bearings), len(slopes)
    pixel_rad = bearings[1] - bearings[0]
    turn = round(2 * math.pi / pixel_rad)
    east, north = np.sin(bearings), np.cos(bearings)
    nearest = np.full((width, height), _NOTHING, np.int32)
    range_m = np.full((width, height), np.inf)
    # A ray that rises to a ceiling's height under one leaves more raised parts than it enters.
    left_over = np.zeros((width, height), np.int16)
    ceiling_m = PASSAGE_HEIGHT_M - CAMERA_HEIGHT_M
    for wall in range(len(walls)):
        x0, y0, x1, y1 = walls[wall]
        cross = x0 * y1 - y0 * x1
        raised, from_behind = facades[wall, RAISED] > 0, cross >= 0
        if from_behind:
            if not raised:
                continue
            x0, y0, x1, y1, cross = x1, y1, x0, y0, -cross
        first = ((math.atan2(x0, y0) - bearings[0]) / pixel_rad) % turn
        span = math.atan2(-cross, x0 * x1 + y0 * y1) / pixel_rad
        bottom_m = ceiling_m if raised else -CAMERA_HEIGHT_M
        top_m = -np.inf if from_behind else facades[wall, HEIGHT_M] - CAMERA_HEIGHT_M
        for unwrapped in range(math.ceil(first), math.floor(first + span) + 1):
            column = unwrapped % turn
            if column >= width:
                continue
            hit_m = cross / (east[column] * (y1 - y0) - north[column] * (x1 - x0))
            for row in range(height):
                rise_m = slopes[row] * hit_m
                if rise_m < bottom_m:
                    break
                if raised:
                    left_over[column, row] += 1 if from_behind else -1
                if rise_m <= top_m and hit_m < range_m[column, row]:
                    nearest[column, row], range_m[column, row] = wall, hit_m
    for column in range(width):
        for row in range(height):
            if left_over[column, row] > 0 and ceiling_m / slopes[row] < range_m[column, row]:
                nearest[column, row], range_m[column, row] = _CEILING, ceiling_m / slopes[row]
    return nearest, range_m


@njit(cache=True, nogil=True, error_model="numpy")
def _slab(start: float, step: float, low: float, high: float) -> tuple[float, float]:
    """The ranges between which `start + step * range` lies within `low` and `high`."""
    if step == 0:
        return (-np.inf, np.inf) if low <= start <= high else (np.inf, -np.inf)
    a, b = (low - start) / step, (high - start) / step
    return min(a, b), max(a, b)


@njit(cache=True, nogil=True, error_model="numpy")
def _cast_boxes(
    boxes: np.ndarray,
    bearings: np.ndarray,
    slopes: np.ndarray,
    nearest: np.ndarray,
    range_m: np.ndarray,
) -> None:
    """Enters boxes into `_cast`'s results, `[W, H]`, where they are nearer."""
    east, north = np.sin(bearings), np.cos(bearings)
    for box in range(len(boxes)):
        x, y, ux, uy = boxes[box, : props.AXIS + 2]
        long_m, wide_m = boxes[box, props.HALF_LENGTH_M], boxes[box, props.HALF_WIDTH_M]
        bottom_m, top_m = boxes[box, props.BOTTOM_M], boxes[box, props.TOP_M]
        for column in range(len(bearings)):
            e, n = east[column], north[column]
            if abs(x * n - y * e) > long_m + wide_m:
                continue
            end_m, past_end_m = _slab(-x * ux - y * uy, e * ux + n * uy, -long_m, long_m)
            side_m, past_side_m = _slab(x * uy - y * ux, n * ux - e * uy, -wide_m, wide_m)
            in_m, out_m = max(end_m, side_m), min(past_end_m, past_side_m)
            if out_m < max(in_m, 0.0):
                continue
            upright = shading.END if end_m > side_m else shading.SIDE
            for row in range(len(slopes)):
                if in_m >= range_m[column, row]:
                    continue
                level_m, past_level_m = _slab(CAMERA_HEIGHT_M, slopes[row], bottom_m, top_m)
                hit_m = max(in_m, level_m)
                if 0 < hit_m <= min(out_m, past_level_m) and hit_m < range_m[column, row]:
                    face = shading.TOP if level_m > in_m else upright
                    nearest[column, row] = _FIRST_BOX - (3 * box + face)
                    range_m[column, row] = hit_m


@njit(cache=True, nogil=True, error_model="numpy")
def _lamps_along_ray(lamps: np.ndarray, east: float, north: float) -> np.ndarray:
    """The lamps `[L, 2]` whose light can reach a ray from the origin."""
    kept = np.empty_like(lamps)
    count = 0
    for i in range(len(lamps)):
        x, y = lamps[i, 0], lamps[i, 1]
        if max(abs(x * north - y * east), -x * east - y * north) < shading.LAMP_REACH_M:
            kept[count, 0], kept[count, 1] = x, y
            count += 1
    return kept[:count]


@njit(cache=True, nogil=True, error_model="numpy")
def _beside_ray(segments: np.ndarray, east: float, north: float, reach_m: float) -> np.ndarray:
    """The segments that come within `reach_m` of the line of a ray from the origin."""
    kept = np.empty_like(segments)
    count = 0
    for i in range(len(segments)):
        side0 = segments[i, 0] * north - segments[i, 1] * east
        side1 = segments[i, 2] * north - segments[i, 3] * east
        if min(side0, side1) < reach_m and max(side0, side1) > -reach_m:
            for j in range(4):
                kept[count, j] = segments[i, j]
            count += 1
    return kept[:count]


@njit(cache=True, nogil=True, error_model="numpy")
def _paint(
    hits: tuple[np.ndarray, np.ndarray],
    near: _Surroundings,
    sky: np.ndarray,
    lighting: shading.Lighting,
    noise_seed: int,
    bearings: np.ndarray,
    elevations: np.ndarray,
) -> np.ndarray:
    """Shade the `hits` of `_cast` and `_cast_boxes` into an image `[H, W, 3]`."""
    nearest, range_m = hits
    walls, wall_ids, facades, boxes, _, _, junctions, _, verge = near
    pixel_rad, slopes = bearings[1] - bearings[0], np.tan(elevations)
    image = np.empty((len(slopes), len(bearings), 3), np.uint8)
    for column in range(len(bearings)):
        east, north = math.sin(bearings[column]), math.cos(bearings[column])
        streets = _beside_ray(near.streets, east, north, PAVEMENT_EDGE_M)
        water = _beside_ray(near.water, east, north, WATER_HALF_WIDTH_M)
        lamps = _lamps_along_ray(near.lamps, east, north)
        sky_column = round(bearings[column] / (2 * math.pi) * len(sky)) % len(sky)
        for row in range(len(slopes)):
            met = nearest[column, row]
            hit_m = -CAMERA_HEIGHT_M / slopes[row] if met == _NOTHING else range_m[column, row]
            hit = shading.Hit(east, north, hit_m, CAMERA_HEIGHT_M + slopes[row] * hit_m, pixel_rad)
            if met >= 0:
                colour = shading.facade(walls, facades, met, wall_ids[met], hit, lighting, lamps)
            elif met <= _FIRST_BOX:
                box, face = divmod(_FIRST_BOX - met, 3)
                colour = shading.prop(boxes, box, face, hit, lighting, lamps)
            elif met == _CEILING:
                colour = shading.ceiling(hit_m, lighting)
            elif slopes[row] < 0:
                colour = shading.ground(streets, water, junctions, verge, hit, lighting, lamps)
            else:
                sky_row = int(elevations[row] / (math.pi / 2) * (sky.shape[1] - 1))
                colour = shading.rgb(sky[sky_column], sky_row, 0)
            grain = 0.0
            if lighting.noise > 0:
                draw = shading.hashed_uniform(noise_seed, column, row)
                grain = lighting.noise * math.sqrt(12) * (draw - 0.5)
            for channel in range(3):
                image[row, column, channel] = int(min(max(colour[channel] + grain, 0.0), 1.0) * 255)
    return image
