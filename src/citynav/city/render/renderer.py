"""Rendering equirectangular panoramas of a scene from any pose."""

import math

import numpy as np
from numba import njit
from scipy.spatial import KDTree

from citynav.city.geodesy import direction
from citynav.city.panoramas import PANORAMA_HEIGHT, PANORAMA_WIDTH
from citynav.city.render import shading
from citynav.city.render.scene import (
    HEIGHT_M,
    PASSAGE_HEIGHT_M,
    PAVEMENT_EDGE_M,
    RAISED,
    WATER_HALF_WIDTH_M,
    Scene,
    points_along,
)
from citynav.city.render.sky import SURVEY_DAY, Day, sky_map

CAMERA_HEIGHT_M = 2.5
_WALL_RANGE_M = 350.0
_GROUND_RANGE_M = 150.0
_TOWER_M = 40.0
_INDEX_SPACING_M = 20.0
_NOTHING, _CEILING = -1, -2


class _Segments:
    """Finds the segments around a point."""

    def __init__(self, segments: np.ndarray, range_m: float) -> None:
        points, self._segment = points_along(segments, _INDEX_SPACING_M)
        self._tree = KDTree(points)
        self._range_m = range_m

    def near(self, xy_m: np.ndarray) -> np.ndarray:
        return np.unique(self._segment[self._tree.query_ball_point(xy_m, self._range_m)])


class Renderer:
    """Draws one scene. Threads may share a renderer."""

    def __init__(self, scene: Scene, day: Day = SURVEY_DAY) -> None:
        self._scene = scene
        self._walls = _Segments(scene.walls, _WALL_RANGE_M)
        looks = scene.facades[scene.wall_building]
        self._tall = np.flatnonzero(looks[:, HEIGHT_M] > _TOWER_M)
        self._skyline = _Segments(scene.walls[self._tall], float(scene.skyline_m))
        self._raised = np.flatnonzero(looks[:, RAISED])
        self._streets = _Segments(scene.streets, _GROUND_RANGE_M)
        self._water = _Segments(scene.water, _WALL_RANGE_M)
        self._junctions = KDTree(scene.junctions)
        self._sky, self._to_sun = sky_map(day), tuple(direction(day.sun_bearing_deg))

    def panorama(
        self,
        xy_m: np.ndarray,
        heading_deg: float,
        width: int = PANORAMA_WIDTH,
        height: int = PANORAMA_HEIGHT,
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
        near = self._walls_in_sight(xy_m)
        walls = scene.walls[near] - origin
        facades = scene.facades[scene.wall_building[near]]
        wall, range_m = _cast(walls, facades, bearings, np.tan(elevations))
        return _paint(
            wall,
            range_m,
            walls,
            facades,
            scene.streets[self._streets.near(xy_m)] - origin,
            scene.water[self._water.near(xy_m)] - origin,
            scene.junctions[self._junctions.query_ball_point(xy_m, _GROUND_RANGE_M / 2)] - xy_m,
            tuple(scene.verge_rgb),
            self._sky,
            self._to_sun,
            bearings,
            elevations,
        )

    def _walls_in_sight(self, xy_m: np.ndarray) -> np.ndarray:
        near = np.union1d(self._walls.near(xy_m), self._tall[self._skyline.near(xy_m)])
        # A ceiling is found by counting the walls around it, so it needs all of them.
        building = self._scene.wall_building
        return np.union1d(near, self._raised[np.isin(building[self._raised], building[near])])


@njit(cache=True, nogil=True, error_model="numpy")
def _cast(
    walls: np.ndarray, facades: np.ndarray, bearings: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What each pixel meets first, a wall's row or not, and its horizontal range, `[W, H]`."""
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
    nearest: np.ndarray,
    range_m: np.ndarray,
    walls: np.ndarray,
    facades: np.ndarray,
    streets: np.ndarray,
    water: np.ndarray,
    junctions: np.ndarray,
    verge: shading.Colour,
    sky: np.ndarray,
    to_sun: tuple[float, float],
    bearings: np.ndarray,
    elevations: np.ndarray,
) -> np.ndarray:
    width, height = nearest.shape
    pixel_rad = bearings[1] - bearings[0]
    slopes = np.tan(elevations)
    image = np.empty((height, width, 3), np.uint8)
    for column in range(width):
        east, north = math.sin(bearings[column]), math.cos(bearings[column])
        streets_ahead = _beside_ray(streets, east, north, PAVEMENT_EDGE_M)
        water_ahead = _beside_ray(water, east, north, WATER_HALF_WIDTH_M)
        sky_column = round(bearings[column] / (2 * math.pi) * len(sky)) % len(sky)
        for row in range(height):
            wall = nearest[column, row]
            if wall >= 0:
                hit_m = range_m[column, row]
                up_m = CAMERA_HEIGHT_M + slopes[row] * hit_m
                colour = shading.facade(
                    walls, facades, wall, east, north, hit_m, up_m, pixel_rad, to_sun
                )
            elif wall == _CEILING:
                colour = shading.ceiling(range_m[column, row])
            elif slopes[row] < 0:
                hit_m = -CAMERA_HEIGHT_M / slopes[row]
                colour = shading.ground(
                    streets_ahead,
                    water_ahead,
                    junctions,
                    verge,
                    east * hit_m,
                    north * hit_m,
                    pixel_rad,
                )
            else:
                sky_row = int(elevations[row] / (math.pi / 2) * (sky.shape[1] - 1))
                colour = shading.rgb(sky[sky_column], sky_row, 0)
            for channel in range(3):
                image[row, column, channel] = int(min(colour[channel], 1.0) * 255)
    return image
