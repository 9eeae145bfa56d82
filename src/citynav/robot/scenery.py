"""What a simulated robot sees and what stops it, in a rendered city or a photographed one."""

import math
from typing import Protocol

import cv2
import numpy as np
import shapely

from citynav.city.corridors import Corridors
from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.city.render.renderer import Renderer
from citynav.city.render.scene import RAISED, Scene
from citynav.city.store import City
from citynav.city.views.view_synthesis import ViewSynthesiser
from citynav.robot.camera import Lens, rays
from citynav.robot.odometry import Pose

_RADIUS_M = 0.5
_BACKDROP_BLOCKS, _BACKDROP_DEG_PER_M = (8, 48), 3.0


class Scenery(Protocol):
    lens: Lens

    def picture(self, pose: Pose) -> np.ndarray:
        """RGB uint8 `[H, W, 3]`."""

    def blocks(self, start: Pose, end: Pose) -> bool: ...


class RenderedScenery:
    """Drawn anew from each pose."""

    def __init__(self, scene: Scene, renderer: Renderer, lens: Lens) -> None:
        self._renderer, self.lens = renderer, lens
        standing = scene.walls[scene.facades[scene.wall_building, RAISED] == 0]
        self._walls = shapely.STRtree(shapely.linestrings(standing.reshape(-1, 2, 2)))
        # The camera sees a patch of a panorama that is as sharp as the middle of its picture.
        around_px = math.ceil(math.tau * lens.matrix[0])
        x, y = (angle_rad * around_px / math.tau for angle_rad in rays(lens))
        columns, rows = (2 * math.ceil(px.max()) + 2 for px in (x, y))
        self._patch_px = around_px, rows, columns
        x, y = x + (columns - 1) / 2, y + (rows - 1) / 2
        self._maps = x.astype(np.float32), y.astype(np.float32)

    def picture(self, pose: Pose) -> np.ndarray:
        bearing_deg = float(bearing_deg_from_yaw(pose.yaw_rad))
        patch = self._renderer.panorama(np.array(pose[:2]), bearing_deg, *self._patch_px)
        return cv2.remap(patch, *self._maps, cv2.INTER_LINEAR)

    def blocks(self, start: Pose, end: Pose) -> bool:
        here, path = shapely.Point(start[:2]), shapely.LineString([start[:2], end[:2]])
        near = self._walls.geometries[self._walls.query(path, "dwithin", _RADIUS_M)]
        return len(near) > 0 and bool(
            (shapely.distance(near, path) < shapely.distance(near, here) - 1e-9).any()
        )


class PhotographedScenery:
    """The nearest panoramas, warped as if walls stood `wall_m` from each centre line.

    Where no camera looked it shows blotches: a real street is unfamiliar there, and not black.
    """

    def __init__(self, city: City, wall_m: float) -> None:
        self._corridors, self._wall_m = Corridors(city.graph, np.arange(len(city.graph))), wall_m
        self._synthesiser = ViewSynthesiser(city, self._corridors)
        side = city.view.size_px
        self.lens = Lens.ideal(side, side, city.view.field_of_view_deg)
        self._px_per_deg = side / city.view.field_of_view_deg
        blotches = np.random.default_rng(0).integers(40, 216, (*_BACKDROP_BLOCKS, 3), np.uint8)
        self._backdrop = cv2.resize(blotches, (round(360 * self._px_per_deg), side))

    def picture(self, pose: Pose) -> np.ndarray:
        bearing_deg = float(bearing_deg_from_yaw(pose.yaw_rad))
        view = self._synthesiser.faded(np.array(pose[:2]), bearing_deg, self._wall_m)
        shift_deg = bearing_deg + _BACKDROP_DEG_PER_M * (pose.x_m + math.pi * pose.y_m)
        columns = np.arange(len(view)) + round(shift_deg * self._px_per_deg)
        unseen = ~view.any(axis=(0, 2))
        view[:, unseen] = self._backdrop.take(columns[unseen], axis=1, mode="wrap")
        return view

    def blocks(self, start: Pose, end: Pose) -> bool:
        before_m, after_m = self._corridors.footing(np.array([start[:2], end[:2]])).aside_m
        return bool(after_m > max(before_m, self._wall_m - _RADIUS_M))
