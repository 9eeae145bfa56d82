"""Views, poses and obstacles from a robot's sensor messages, of which bad ones are refused."""

import math
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import FrameTree, Mount, angles_of, tilt_of
from citynav.city.cameras.patches import KEYFRAME_FOCAL_PX, Lens, Photograph, rectified
from citynav.city.geodesy import as_complex, bearing_deg_from_yaw, on_earth, yaw_rad_of
from citynav.city.graph import StreetGraph
from citynav.city.projection import PAPER_VIEW, ViewSettings
from citynav.envs.waypoints import OFF_STREET_M
from citynav.envs.world import Poses
from citynav.importers.bags.messages import (
    STATUS_UNKNOWN,
    calibrated_lens,
    frame_rgb,
    frame_size,
    has_orientation,
    is_calibrated,
    is_spherical,
)
from citynav.robot.camera import CameraSettings, Cut, cut_view, photograph_of
from citynav.robot.safety import Beat
from citynav.settings import Settings

_KEPT_S = 5.0  # for which a reading, or a complaint, counts
_LOCATED_S = 2.0
_LEAST_WIDTH_PX = 640  # to which a large JPEG is reduced as it is decoded
_GOOD_COVERAGE, _LEAST_COVERAGE = 0.95, 0.25
_LAGS_KEPT, _LEAST_LAG_S = 50, 0.25
_LIDAR_S = 0.5  # after which a scan or a cloud is too old
_MAX_POINTS, _RANGE_M, _CELL_M = 4_000_000, 8.0, 0.05
_FIELD_TYPES = {7: "f4", 8: "f8"}  # of sensor_msgs/PointField
DEFAULT_FIX_ERROR_M = 5.0


class MountSettings(Settings):
    """Where a sensor sits in the base frame, and how it is turned from level and ahead."""

    ahead_m: float = Field(default=0.0, ge=-10, le=10)
    left_m: float = Field(default=0.0, ge=-10, le=10)
    up_m: float = Field(default=0.0, ge=-10, le=10)
    left_deg: float = 0.0
    down_deg: float = 0.0
    roll_deg: float = 0.0

    def mount(self) -> Mount:
        turn = Rotation.from_euler("ZYX", [self.left_deg, self.down_deg, self.roll_deg], True)
        return Mount(turn, np.array([self.ahead_m, self.left_m, self.up_m]))


class SensorSettings(CameraSettings):
    base_frame: str = "base_link"
    """The robot's base frame in TF; if it is missing, other usual names are tried."""
    camera_mount: MountSettings | None = None
    """The camera's pose on the base, in YAML; by default TF's, else level ahead."""
    lidar_mount: MountSettings | None = None
    """The pose of `scan` and `points` on the base, in YAML; by default TF's."""
    obstacle_heights_m: tuple[float, float] = (0.1, 1.5)
    """The heights above the base frame between which a cloud's points are obstacles."""
    max_age_s: float = Field(default=1.0, ge=0)
    """A message stamped further than this from the clock is skipped; 0 takes any."""
    max_lag_s: float = Field(default=0.0, ge=0)
    """The largest constant lag of the camera's stamps that is corrected."""
    max_fix_error_m: float = Field(default=50.0, gt=0)
    """A fix that declares a larger standard deviation is skipped."""
    declination_deg: float = Field(default=0.0, ge=-180, le=180)
    """How far east of true north the IMU's north lies."""
    view: ViewSettings = PAPER_VIEW
    """The size and field of view to cut from each frame, in YAML."""


class Fix(NamedTuple):
    lat_deg: float
    lng_deg: float
    error_m: float  # a standard deviation


def stamp_s(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


class Sensors:
    """Checks and converts `sensor_msgs` messages. `now_s` is on the clock that stamped them."""

    def __init__(self, settings: SensorSettings, topic: str = "") -> None:
        """The name of the pictures' `topic` tells whether they are rectified."""
        self._settings, self._topic, self.frames = settings, topic, FrameTree()
        # Even of a whole sphere, the view must span as many pixels as it keeps.
        around_px = math.ceil(settings.view.size_px * 360 / settings.view.field_of_view_deg)
        self._enough_width_px = max(around_px, _LEAST_WIDTH_PX)
        self._info: Any = None
        self.photograph: Photograph | None = None  # of the frame that `see` took last
        self.camera_mount = Mount()  # of the middle of that picture
        self.camera_fault: Beat | None = None  # why that was refused, if a setting could mend it
        self._coverage, self._bearing_deg = 1.0, math.nan
        self._fix: Fix | None = None
        self._obstacles_m: dict[str, np.ndarray] = {}
        self._is_mounted: dict[str, bool] = {}  # of `scan` and `points`
        self._taken_s: dict[str, float] = {}
        self._refusals: dict[str, tuple[float, str]] = {}
        self.counts: Counter[str] = Counter()
        self._ages_s: deque[float] = deque(maxlen=_LAGS_KEPT)
        self._located: tuple[np.ndarray, float] | None = None

    def calibrate(self, info: Any) -> None:
        if self._info is None and self.camera_fault == Beat.CAMERA_UNCALIBRATED:
            self._refusals.pop("camera", None)  # its first frames merely came before it
        self._info = info

    def taken_s(self, frame: Any, now_s: float) -> float:
        """When a frame was taken. Some drivers stamp every frame early, by the same amount."""
        self._ages_s.append(now_s - stamp_s(frame))
        lag_s = min(*self._ages_s, self._settings.max_lag_s)
        return stamp_s(frame) + lag_s * (lag_s > _LEAST_LAG_S)

    def see(self, frame: Any, now_s: float) -> np.ndarray | None:
        """The view `[S, S, 3]`, unless the frame is refused."""
        with self._reading("camera"):
            self.camera_fault = Beat.CAMERA_LATE
            self._check_age(frame, now_s, self.taken_s(frame, now_s) - stamp_s(frame))
            self.camera_fault = None
            view, self._coverage = self._cut(frame)
            if self._coverage < _LEAST_COVERAGE:
                raise ValueError("it shows too little of the view")
            return view
        return None

    def rectified_view(self) -> tuple[np.ndarray | None, Mount]:
        """The last frame's view for matching with keyframes, and that view's mount.

        A pinhole camera's view keeps the camera's axis, and a sphere's is level and ahead.
        """
        assert self.photograph
        mount, (left_deg, down_deg, _) = self.camera_mount, angles_of(self.camera_mount.turn)
        if isinstance(self.photograph.optics, Lens):
            turn = Rotation.from_euler("ZY", [left_deg, down_deg], True)
            return rectified(self.photograph), mount._replace(turn=turn)
        return rectified(self.photograph, float(left_deg)), Mount(xyz_m=mount.xyz_m)

    def sense(self, message: Any, now_s: float) -> np.ndarray | None:
        """Takes a scan or a cloud, and returns the latest of both as `[N, 2]` in the base frame."""
        name, settings = "scan" if hasattr(message, "ranges") else "points", self._settings
        with self._reading(name):
            self._check_age(message, now_s)
            base = self.frames.body(settings.base_frame)
            frame = message.header.frame_id or base
            mount = self.frames.mount(frame, base)
            if settings.lidar_mount and frame != base:
                mount = settings.lidar_mount.mount()
            self._is_mounted[name] = mount is not None
            if mount is None:
                raise ValueError(f"nothing says where {frame} is on {base}")
            if name == "scan":  # whatever it hits is in the way, however low it is mounted
                self._obstacles_m[name] = _in_plane(_scan_points(message), mount, (-np.inf, np.inf))
            else:
                heights_m = settings.obstacle_heights_m
                self._obstacles_m[name] = _in_plane(cloud_points(message), mount, heights_m)
            return np.vstack([*self._obstacles_m.values()])
        return None

    def silent_lidars(self, advertised: Collection[str]) -> list[str]:
        """Which of `scan` and `points` are advertised or have been heard, but are silent now."""
        return sorted(n for n in {*advertised, *self._obstacles_m} if not self.has(n, _LIDAR_S))

    def lidar_beat(self, advertised: Collection[str]) -> Beat | None:
        """The state of the obstacle sensors, or None for a robot that has none."""
        if not all(self._is_mounted.get(name, True) for name in {*advertised, *self._obstacles_m}):
            return Beat.LIDAR_UNMOUNTED
        if self.silent_lidars(advertised):
            return Beat.LIDAR_SILENT
        return Beat.LIDAR if self._obstacles_m else None

    def locate(self, fix: Any, now_s: float) -> Fix | None:
        """The GPS fix, unless it is refused."""
        with self._reading("gps"):
            self._check_age(fix, now_s)
            if fix.status.status < 0 and fix.status.status != STATUS_UNKNOWN:
                raise ValueError("the receiver has no fix")
            if not (on_earth(fix.latitude, fix.longitude) and (fix.latitude or fix.longitude)):
                raise ValueError(f"{fix.latitude}, {fix.longitude} is no position")
            variance_m2 = np.max([fix.position_covariance[0], fix.position_covariance[4]])
            error_m = math.sqrt(variance_m2) if variance_m2 > 0 else DEFAULT_FIX_ERROR_M
            if error_m > self._settings.max_fix_error_m:
                raise ValueError(f"it declares an error of {error_m:,.0f} m")
            self._fix = Fix(fix.latitude, fix.longitude, error_m)
            return self._fix
        return None

    def orient(self, imu: Any, now_s: float) -> None:
        with self._reading("imu"):
            self._check_age(imu, now_s)
            if not has_orientation(imu):
                raise ValueError("it has no orientation")
            bearing_deg = bearing_deg_from_yaw(yaw_rad_of(imu.orientation))
            self._bearing_deg = float(bearing_deg + self._settings.declination_deg) % 360

    def place(self, xy_m: np.ndarray, yaw_rad: float) -> None:
        """Takes the localiser's pose, which overrides the GPS and, unless NaN, the IMU."""
        bearing_deg = float(bearing_deg_from_yaw(yaw_rad))
        self._located, self._taken_s["localiser"] = (xy_m, bearing_deg), time.monotonic()

    def poses(self, graph: StreetGraph, first: bool) -> Poses:
        """The robot's pose as a batch of one. Unknowns are NaN, and off the streets node is -1."""
        fix = self._fix if self.has("gps") else None
        xy_m = graph.frame.to_xy_m(*fix[:2]) if fix else np.full(2, math.nan)
        bearing_deg = self._bearing_deg if self.has("imu") else math.nan
        if self._located and self.has("localiser", _LOCATED_S):
            xy_m, located_deg = self._located
            bearing_deg = bearing_deg if math.isnan(located_deg) else located_deg
        distances_m = graph.distances_m(xy_m)
        node = int(distances_m.argmin()) if distances_m.min() <= OFF_STREET_M else -1
        return Poses(*map(np.array, ([node], [bearing_deg], [first], [False], [xy_m])))

    def has(self, sensor: str, within_s: float = _KEPT_S) -> bool:
        return time.monotonic() - self._taken_s.get(sensor, -math.inf) < within_s

    def complaints(self) -> list[str]:
        found = [
            f"{sensor} skipped: {reason}"
            for sensor, (when_s, reason) in self._refusals.items()
            if time.monotonic() - when_s < _KEPT_S
        ]
        if self._coverage < _GOOD_COVERAGE:
            view = f"{self._settings.view.field_of_view_deg:g}-degree view"
            found.append(f"the camera covers only {self._coverage:.0%} of the {view}")
        return found

    def _cut(self, frame: Any) -> Cut:
        """Cuts the view. No lens is guessed, since a wrong one would mislead the localiser."""
        settings, lens, width_px = self._settings, None, self._enough_width_px
        if settings.projection == "auto" and is_spherical(self._info):
            settings = settings.model_copy(update={"projection": "equirectangular"})
        if is_sphere := settings.projection == "equirectangular":
            width_px = max(width_px, math.ceil(math.tau * KEYFRAME_FOCAL_PX))
        rgb = frame_rgb(frame, width_px)
        if not is_sphere:
            try:
                lens = calibrated_lens(self._info, self._topic, frame_size(frame))
            except ValueError as error:
                if settings.field_of_view_deg is None:
                    self.camera_fault = Beat.CAMERA_UNCALIBRATED
                    raise ValueError(f"{error}, so set sensors.field_of_view_deg") from error
                if is_calibrated(self._info):
                    self._refusals["camera_info"] = time.monotonic(), str(error)
        mount = settings.camera_mount and settings.camera_mount.mount()
        name, base = frame.header.frame_id, self.frames.body(settings.base_frame)
        if not mount and name != base:
            mount = self.frames.camera_mount(name, base)
            if not mount and self.frames.parents:
                why = f"TF does not join the camera's frame {name!r} to {base}"
                self._refusals["/tf_static"] = time.monotonic(), f"{why}: set sensors.camera_mount"
        mount = mount or Mount()
        photograph, forward_deg = photograph_of(rgb, settings, lens)
        self.photograph = photograph._replace(tilt=tilt_of(angles_of(mount.turn)))
        self.camera_mount = mount._replace(
            turn=Rotation.from_euler("z", forward_deg, True) * mount.turn
        )
        return cut_view(rgb, settings, lens, settings.view, mount)

    @contextmanager
    def _reading(self, sensor: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.counts[f"{sensor} skipped"] += 1
            self._refusals[sensor] = time.monotonic(), str(error)
        else:
            self.counts[f"{sensor} taken"] += 1
            self._taken_s[sensor] = time.monotonic()

    def _check_age(self, message: Any, now_s: float, lag_s: float = 0.0) -> None:
        age_s, limit_s = now_s - stamp_s(message), self._settings.max_age_s
        if limit_s and abs(age_s - lag_s) > limit_s:
            when = "old" if age_s > 0 else "ahead"
            raise ValueError(f"its stamp is {abs(age_s):,.1f} s {when}; max_age_s is {limit_s:g}")


def _scan_points(scan: Any) -> np.ndarray:
    """A `LaserScan`'s points `[N, 3]` in its own frame. Minus infinity is too near to measure."""
    ranges_m = np.nan_to_num(np.asarray(scan.ranges, float), nan=-1, neginf=scan.range_min)
    angles_rad = scan.angle_min + scan.angle_increment * np.arange(len(ranges_m))
    if not (len(ranges_m) and np.isfinite(angles_rad).all() and scan.range_min < scan.range_max):
        raise ValueError("it has no ranges, or its angles or limits are unset")
    is_hit = (ranges_m >= scan.range_min) & (ranges_m < scan.range_max) & (ranges_m > 0)
    is_blind = ranges_m <= max(scan.range_min, 0)
    if is_blind.all() or np.isneginf(scan.ranges).mean() > 0.5:
        raise ValueError("its beams measure nothing, so it has failed or is covered")
    points = ranges_m[is_hit] * np.exp(1j * angles_rad[is_hit])
    return np.column_stack([points.real, points.imag, np.zeros(len(points))])


def cloud_points(cloud: Any) -> np.ndarray:
    """A `PointCloud2`'s finite points `[N, 3]`, in its own frame."""
    fields = {each.name: each for each in cloud.fields if each.datatype in _FIELD_TYPES}
    if not fields.keys() >= {*"xyz"}:
        raise ValueError("it lacks x, y and z in floating point")
    if cloud.height * cloud.width > _MAX_POINTS:
        raise ValueError(f"it has over {_MAX_POINTS:,} points")
    if not cloud.height * cloud.width:
        return np.zeros((0, 3))
    shape, order = (cloud.height, cloud.width), ">" if cloud.is_bigendian else "<"
    strides = cloud.row_step, cloud.point_step
    axes = [
        np.ndarray(shape, order + _FIELD_TYPES[each.datatype], cloud.data, each.offset, strides)
        for each in map(fields.__getitem__, "xyz")
    ]
    points_m = np.stack(axes, axis=-1).reshape(-1, 3)
    return points_m[np.isfinite(points_m).all(axis=1)]


def _in_plane(points_m: np.ndarray, mount: Mount, heights_m: tuple[float, float]) -> np.ndarray:
    """The nearby points between those heights, as `[M, 2]` in the base frame, one in each cell."""
    points_m = mount.apply(points_m)
    is_between = (points_m[:, 2] >= heights_m[0]) & (points_m[:, 2] <= heights_m[1])
    points_m = points_m[is_between & (abs(points_m[:, :2]) < _RANGE_M).all(axis=1), :2]
    return points_m[np.unique(as_complex(points_m // _CELL_M), return_index=True)[1]]
