"""A simulated differential-drive robot in a rendered city."""

import math

import cv2
import numpy as np
import shapely
from pydantic import Field

from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.city.render.renderer import Renderer
from citynav.city.render.scene import RAISED
from citynav.city.render.sky import SURVEY_DAY, Day
from citynav.city.store import City
from citynav.city.views.light import tone_curves
from citynav.errors import CitynavError
from citynav.robot.camera import Lens, rays
from citynav.robot.moves import Odometry, Velocity
from citynav.settings import Settings

_RADIUS_M = 0.5
_GRIP_LASTS_S = 5.0
_VEER_RAD_PER_M = 0.1  # times the slip
_SUN_SHIFT_DEG = 30.0
_COMPASS_NOISE_RAD = math.radians(2)


class BodySettings(Settings):
    width_px: int = Field(default=160, ge=16, le=1920)
    """Of the camera's picture."""
    height_px: int = Field(default=120, ge=16, le=1080)
    """Of the camera's picture."""
    field_of_view_deg: float = Field(default=80.0, ge=30, le=120)
    """Of the camera, horizontally."""
    gps_noise_m: float = Field(default=2.0, ge=0, le=100)
    """Standard deviation of a fix, east and north."""
    slip: float = Field(default=0.05, ge=0, le=0.45)
    """Mean share of the wheels' motion that is lost. Uneven slip also makes the robot veer."""
    light: float = Field(default=1.0, ge=0, le=2)
    """How far sun, clouds, exposure and colour differ from the city's pictures; 0 not at all."""


class Body:
    """Walls stop it, though its wheels, and so its odometry, go on."""

    def __init__(self, city: City, settings: BodySettings, start_m: np.ndarray, seed: int) -> None:
        if (scene := city.scene()) is None:
            raise CitynavError(f"{city.path} is photographed: the simulator needs a rendered city")
        self._frame, self._settings = city.graph.frame, settings
        rng = self._rng = np.random.default_rng(seed)
        self._renderer = Renderer(scene, _another_day(settings.light, rng))
        self._curves = tone_curves(1, settings.light, rng)[0].T.reshape(256, 1, 3).copy()
        standing = scene.walls[scene.facades[scene.wall_building, RAISED] == 0]
        self._walls = shapely.STRtree(shapely.linestrings(standing.reshape(-1, 2, 2)))
        self.lens = Lens.ideal(settings.width_px, settings.height_px, settings.field_of_view_deg)
        self._aim_camera()
        self.pose = Odometry(start_m[0], start_m[1], rng.uniform(-math.pi, math.pi))  # the true one
        self.odometry = Odometry(0.0, 0.0, 0.0)
        self._grip_left_s = 0.0

    def drive(self, wheels: Velocity, seconds: float) -> None:
        self._grip_left_s -= seconds
        if self._grip_left_s <= 0:
            slip, self._grip_left_s = self._settings.slip, _GRIP_LASTS_S
            self._grip = 1 - self._rng.uniform(0, 2 * slip, 2)
            self._veer_rad_per_m = self._rng.normal(0, slip * _VEER_RAD_PER_M)
        self.odometry = _advance(self.odometry, wheels, seconds)
        speed_m_s, turn_rad_s = self._grip * wheels
        real = Velocity(speed_m_s, turn_rad_s + speed_m_s * self._veer_rad_per_m)
        moved = _advance(self.pose, real, seconds)
        blocked = speed_m_s and self._blocked(moved)
        self.pose = self.pose._replace(yaw_rad=moved.yaw_rad) if blocked else moved

    def picture(self) -> np.ndarray:
        """RGB uint8 `[H, W, 3]`."""
        bearing_deg = float(bearing_deg_from_yaw(self.pose.yaw_rad))
        patch = self._renderer.panorama(np.array(self.pose[:2]), bearing_deg, *self._patch_px)
        return cv2.LUT(cv2.remap(patch, *self._maps, cv2.INTER_LINEAR), self._curves)

    def fix(self) -> tuple[float, float]:
        """Latitude and longitude."""
        xy_m = self._rng.normal(self.pose[:2], self._settings.gps_noise_m)
        lat_deg, lng_deg = self._frame.to_lat_lng(xy_m)
        return float(lat_deg), float(lng_deg)

    def compass_yaw_rad(self) -> float:
        return self._rng.normal(self.pose.yaw_rad, _COMPASS_NOISE_RAD)

    def _aim_camera(self) -> None:
        """The camera sees a patch of a panorama that is as sharp as the middle of its picture."""
        around_px = math.ceil(math.tau * self.lens.matrix[0])
        x, y = (angle_rad * around_px / math.tau for angle_rad in rays(self.lens))
        columns, rows = (2 * math.ceil(px.max()) + 2 for px in (x, y))
        self._patch_px = around_px, rows, columns
        x, y = x + (columns - 1) / 2, y + (rows - 1) / 2
        self._maps = x.astype(np.float32), y.astype(np.float32)

    def _blocked(self, moved: Odometry) -> bool:
        here, path = shapely.Point(self.pose[:2]), shapely.LineString([self.pose[:2], moved[:2]])
        near = self._walls.geometries[self._walls.query(path, "dwithin", _RADIUS_M)]
        return bool((shapely.distance(near, path) < shapely.distance(near, here) - 1e-9).any())


def _advance(pose: Odometry, velocity: Velocity, seconds: float) -> Odometry:
    length_m, turn_rad = velocity.forward_m_s * seconds, velocity.left_rad_s * seconds
    midway_rad = pose.yaw_rad + turn_rad / 2
    return Odometry(
        pose.x_m + length_m * math.cos(midway_rad),
        pose.y_m + length_m * math.sin(midway_rad),
        math.remainder(pose.yaw_rad + turn_rad, math.tau),
    )


def _another_day(strength: float, rng: np.random.Generator) -> Day:
    """Its clouds are none that an agent has trained under."""
    shift_deg, rise_deg = strength * rng.uniform([-_SUN_SHIFT_DEG, -5], [_SUN_SHIFT_DEG, 25])
    bearing_deg, elevation_deg, _ = SURVEY_DAY
    day = Day(bearing_deg + shift_deg, elevation_deg + rise_deg, int(rng.integers(1000, 2**31)))
    return day if strength else SURVEY_DAY
