"""A simulated differential-drive robot in a city, and the scene that it sees and that stops it."""

import math

import cv2
import numpy as np
import shapely
from pydantic import Field

from citynav.city.cameras.patches import Lens
from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.city.projection import tone_curves
from citynav.city.render.days import street_renderer
from citynav.city.render.renderer import SURVEY_DAY, Day, Renderer
from citynav.city.render.scene import RAISED, Scene
from citynav.city.store import City
from citynav.city.view_synthesis import Corridors, ViewSynthesiser
from citynav.city.visits import open_visit, with_pictures_of
from citynav.errors import CitynavError
from citynav.robot.camera import rays
from citynav.robot.odometry import ORIGIN, Pose, Velocity, advance
from citynav.settings import Settings

_RADIUS_M = 0.5
_BACKDROP_BLOCKS, _BACKDROP_DEG_PER_M = (8, 48), 3.0
_GRIP_LASTS_S = 5.0
_VEER_RAD_PER_M = 0.1  # times the slip
_SUN_SHIFT_DEG = 30.0
_COMPASS_NOISE_RAD = math.radians(2)


class SimulatorSettings(Settings):
    width_px: int = Field(default=160, ge=16, le=1920)
    """The width of the camera's picture, in a rendered city."""
    height_px: int = Field(default=120, ge=16, le=1080)
    """The height of the camera's picture, in a rendered city."""
    field_of_view_deg: float = Field(default=80.0, ge=30, le=120)
    """The camera's horizontal field of view, in a rendered city."""
    gps_noise_m: float = Field(default=2.0, ge=0, le=100)
    """The standard deviation of a fix, east and north."""
    slip: float = Field(default=0.05, ge=0, le=0.45)
    """The mean share of the wheels' motion that is lost; it also causes veering."""
    light: float = Field(default=1.0, ge=0, le=2)
    """How far the light differs from that of the city's pictures; 0 means not at all."""
    day: int | None = Field(default=None, ge=0)
    """The day on which a rendered city is shown; by default its pictures' own."""
    visit: str = ""
    """The folder of other pictures of the same streets to show."""
    street_width_m: float = Field(default=18.0, ge=2, le=60)
    """The distance between the walls that are assumed in a photographed city."""


class _RenderedScene:
    """A rendered city, which is drawn anew from each pose."""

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


class _PhotographedScene:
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


def check_pictures(city: City, settings: SimulatorSettings) -> None:
    """Refuse a day or a visit that the city cannot be shown with."""
    if settings.day is not None and settings.visit:
        raise CitynavError("give either a day or a visit")
    if settings.day is not None and city.imagery != "rendered":
        raise CitynavError(f"{city.path} is photographed, and has no other days: give a visit")
    if settings.visit:
        open_visit(city, settings.visit)


class SimulatedBase:
    """A differential-drive base. Walls stop it, though its wheels, and so its odometry, go on."""

    def __init__(
        self, city: City, settings: SimulatorSettings, start_m: np.ndarray, seed: int
    ) -> None:
        self._frame, self._settings = city.graph.frame, settings
        rng = self._rng = np.random.default_rng(seed)
        self._scene = _open_scene(city, settings, rng)
        self._curves = tone_curves(1, settings.light, rng)[0].T.reshape(256, 1, 3).copy()
        self.lens = self._scene.lens
        self.pose = Pose(start_m[0], start_m[1], rng.uniform(-math.pi, math.pi))  # the true one
        self.odometry = ORIGIN
        self._grip_left_s = 0.0

    def drive(self, wheels: Velocity, seconds: float) -> None:
        self._grip_left_s -= seconds
        if self._grip_left_s <= 0:
            slip, self._grip_left_s = self._settings.slip, _GRIP_LASTS_S
            self._grip = 1 - self._rng.uniform(0, 2 * slip, 2)
            self._veer_rad_per_m = self._rng.normal(0, slip * _VEER_RAD_PER_M)
        self.odometry = advance(self.odometry, wheels, seconds)
        speed_m_s, turn_rad_s = self._grip * wheels
        real = Velocity(speed_m_s, turn_rad_s + speed_m_s * self._veer_rad_per_m)
        moved = advance(self.pose, real, seconds)
        blocked = speed_m_s and self._scene.blocks(self.pose, moved)
        self.pose = self.pose._replace(yaw_rad=moved.yaw_rad) if blocked else moved

    def picture(self) -> np.ndarray:
        """The camera's picture, RGB uint8 `[H, W, 3]`."""
        return cv2.LUT(self._scene.picture(self.pose), self._curves)

    def fix(self) -> tuple[float, float]:
        """The latitude and longitude that its GPS reports."""
        xy_m = self._rng.normal(self.pose[:2], self._settings.gps_noise_m)
        lat_deg, lng_deg = self._frame.to_lat_lng(xy_m)
        return float(lat_deg), float(lng_deg)

    def compass_yaw_rad(self) -> float:
        return self._rng.normal(self.pose.yaw_rad, _COMPASS_NOISE_RAD)


def _open_scene(
    city: City, settings: SimulatorSettings, rng: np.random.Generator
) -> _RenderedScene | _PhotographedScene:
    check_pictures(city, settings)
    if settings.visit:
        city = with_pictures_of(open_visit(city, settings.visit), city)
    if settings.visit or (scene := city.scene()) is None:
        return _PhotographedScene(city, settings.street_width_m / 2)
    if day := city.day if settings.day is None else settings.day:
        renderer = street_renderer(scene, city.graph.xy_m, day)
    else:
        renderer = Renderer(scene, _shifted_sun(settings.light, rng))
    lens = Lens.ideal(settings.width_px, settings.height_px, settings.field_of_view_deg)
    return _RenderedScene(scene, renderer, lens)


def _shifted_sun(strength: float, rng: np.random.Generator) -> Day:
    """A day with another sun, and with clouds that no agent has trained under."""
    shift_deg, rise_deg = strength * rng.uniform([-_SUN_SHIFT_DEG, -5], [_SUN_SHIFT_DEG, 25])
    bearing_deg, elevation_deg, _ = SURVEY_DAY
    day = Day(bearing_deg + shift_deg, elevation_deg + rise_deg, int(rng.integers(1000, 2**31)))
    return day if strength else SURVEY_DAY
