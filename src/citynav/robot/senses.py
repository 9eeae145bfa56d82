"""Making views and poses of a robot's sensor messages, and refusing those that cannot serve."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from citynav.city.cameras.patches import KEYFRAME_FOCAL_PX, Photograph
from citynav.city.cameras.rectification import rectified
from citynav.city.geodesy import bearing_deg_from_yaw, on_earth, yaw_rad_of
from citynav.city.graph import StreetGraph
from citynav.city.sources.bags.frames import frame_rgb, frame_size
from citynav.city.sources.bags.lenses import calibrated_lens, is_calibrated, is_spherical
from citynav.city.sources.bags.topics import STATUS_UNKNOWN, has_orientation
from citynav.city.views.projection import PAPER_VIEW, ViewSettings
from citynav.envs.waypoints import OFF_STREET_M
from citynav.envs.world import Poses
from citynav.robot.camera import CameraSettings, Cut, cut_view, photograph_of

_KEPT_S = 5.0  # for which a reading, or a complaint, counts
_LOCATED_S = 2.0
_LEAST_WIDTH_PX = 640  # to which a large JPEG is reduced as it is decoded
_GOOD_COVERAGE, _LEAST_COVERAGE = 0.95, 0.25
_LAGS_KEPT, _LEAST_LAG_S = 50, 0.25
UNTOLD_ERROR_M = 5.0


class SenseSettings(CameraSettings):
    max_age_s: float = Field(default=1.0, ge=0)
    """A message stamped further than this from the node's clock is skipped; 0 takes any."""
    max_lag_s: float = Field(default=0.0, ge=0)
    """How early the camera's driver may stamp its frames. An age that all share is corrected."""
    max_fix_error_m: float = Field(default=50.0, gt=0)
    """A fix that declares a larger standard deviation is skipped."""
    declination_deg: float = Field(default=0.0, ge=-180, le=180)
    """How far east of true north the IMU's north lies."""
    view: ViewSettings = PAPER_VIEW
    """What to cut from each frame: in YAML, with the keys of the setting `view`."""


class Fix(NamedTuple):
    xy_m: np.ndarray  # [2], in the city's frame
    error_m: float  # a standard deviation


def stamp_s(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


class Senses:
    """Each method takes a `sensor_msgs` message; `now_s` is on the clock that stamped it."""

    def __init__(self, graph: StreetGraph, settings: SenseSettings, topic: str = "") -> None:
        """The name of the pictures' `topic` tells whether they are rectified."""
        self._graph, self._settings, self._topic = graph, settings, topic
        # Even of a whole sphere, the view must span as many pixels as it keeps.
        around_px = math.ceil(settings.view.size_px * 360 / settings.view.field_of_view_deg)
        self._enough_width_px = max(around_px, _LEAST_WIDTH_PX)
        self._info: Any = None
        self._photograph: tuple[Photograph, float] | None = None
        self.camera_state = ""  # why the last frame was refused, if a setting could mend that
        self._coverage, self._bearing_deg = 1.0, math.nan
        self._xy_m = np.full(2, math.nan)
        self._node, self.away_m = -1, math.nan  # the node nearest the last fix, and how far it is
        self._taken_s: dict[str, float] = {}
        self._refusals: dict[str, tuple[float, str]] = {}
        self.counts: Counter[str] = Counter()
        self._ages_s: deque[float] = deque(maxlen=_LAGS_KEPT)
        self._located: tuple[np.ndarray, float] | None = None

    def calibrate(self, info: Any) -> None:
        if self._info is None and self.camera_state == "uncalibrated":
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
            self.camera_state = "late"
            self._check_age(frame, now_s, self.taken_s(frame, now_s) - stamp_s(frame))
            self.camera_state = ""
            view, self._coverage = self._cut(frame)
            if self._coverage < _LEAST_COVERAGE:
                raise ValueError("it shows too little of the view")
            return view
        return None

    def rectified_view(self) -> np.ndarray | None:
        """Of the frame that `see` took last, to be matched with keyframes."""
        return self._photograph and rectified(*self._photograph)

    def locate(self, fix: Any, now_s: float) -> Fix | None:
        """None if the fix is refused."""
        with self._reading("gps"):
            self._check_age(fix, now_s)
            if fix.status.status < 0 and fix.status.status != STATUS_UNKNOWN:
                raise ValueError("the receiver has no fix")
            if not (on_earth(fix.latitude, fix.longitude) and (fix.latitude or fix.longitude)):
                raise ValueError(f"{fix.latitude}, {fix.longitude} is no position")
            variance_m2 = np.max([fix.position_covariance[0], fix.position_covariance[4]])
            error_m = math.sqrt(variance_m2) if variance_m2 > 0 else UNTOLD_ERROR_M
            if error_m > self._settings.max_fix_error_m:
                raise ValueError(f"it declares an error of {error_m:,.0f} m")
            self._xy_m = self._graph.frame.to_xy_m(fix.latitude, fix.longitude)
            distances_m = self._graph.distances_m(self._xy_m)
            self._node, self.away_m = int(distances_m.argmin()), float(distances_m.min())
            return Fix(self._xy_m, error_m)
        return None

    def orient(self, imu: Any, now_s: float) -> None:
        with self._reading("imu"):
            self._check_age(imu, now_s)
            if not has_orientation(imu):
                raise ValueError("it has no orientation")
            bearing_deg = bearing_deg_from_yaw(yaw_rad_of(imu.orientation))
            self._bearing_deg = float(bearing_deg + self._settings.declination_deg) % 360

    def place(self, xy_m: np.ndarray, yaw_rad: float | None) -> None:
        """By the localiser, which comes before the GPS and the IMU."""
        bearing_deg = math.nan if yaw_rad is None else float(bearing_deg_from_yaw(yaw_rad))
        self._located, self._taken_s["localiser"] = (xy_m, bearing_deg), time.monotonic()

    def poses(self, first: bool) -> Poses:
        """A batch of one. What is not known is NaN, and the node -1 off the city's streets."""
        has_fix = self.has("gps")
        xy_m = self._xy_m if has_fix else np.full(2, math.nan)
        node = self._node if has_fix and self.away_m <= OFF_STREET_M else -1
        bearing_deg = self._bearing_deg if self.has("imu") else math.nan
        if self._located and self.has("localiser", _LOCATED_S):
            xy_m, located_deg = self._located
            bearing_deg = bearing_deg if math.isnan(located_deg) else located_deg
            distances_m = self._graph.distances_m(xy_m)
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
        if not (self.has("gps") or self.has("localiser")):
            found.append("no position, so no arrival can be seen")
        elif self.has("gps") and self.away_m > OFF_STREET_M:
            found.append(f"the fix is {self.away_m:,.0f} m from the city's streets")
        return found

    def _cut(self, frame: Any) -> Cut:
        """No lens is guessed: through a wrong one the robot mistakes its place."""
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
                    self.camera_state = "uncalibrated"
                    raise ValueError(f"{error}, so set sensors.field_of_view_deg") from error
                if is_calibrated(self._info):
                    self._refusals["camera_info"] = time.monotonic(), str(error)
        self._photograph = photograph_of(rgb, settings, lens)
        return cut_view(rgb, settings, lens, settings.view)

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
