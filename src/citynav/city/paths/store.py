"""The taught paths in a city's folder: keyframes about 0.4 m apart, and their corners' depths."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from citynav.city.cameras.patches import Photograph, rectified
from citynav.city.cameras.pictures import Cover
from citynav.city.geodesy import LocalFrame, wrap_deg, yaw_rad_from_bearing
from citynav.city.integrity import FLOAT, check_numbers, check_starts, stored_archive
from citynav.city.keyframes import KeyframePoses, Keyframes, Packed, write_keyframes
from citynav.city.paths.registration import Reference, View, ViewAt

PATHS, POINTS = "paths", "points.npz"
_CACHED_VIEWS = 128
_LARGEST = 1e4  # of any stored pixel, inverse depth or offset
_NOTHING = View(np.full((14, 14), 128, np.uint8))


def view_of(photograph: Photograph, ahead_deg: float) -> View:
    """Prepare a picture for registration. A sphere is turned `ahead_deg` clockwise first."""
    is_sphere = isinstance(photograph.optics, Cover)
    if (rgb := rectified(photograph, ahead_deg * is_sphere)) is None:
        return _NOTHING
    return View.of(rgb, 0.0 if is_sphere else math.radians(photograph.tilt.pitch_deg))


def cached_views(view: ViewAt) -> ViewAt:
    return lru_cache(_CACHED_VIEWS)(view)


class TaughtPaths:
    """K keyframes, pass after pass. Their `poses` are those of the robot's base."""

    def __init__(self, folder: Path, frame: LocalFrame) -> None:
        self.keyframes = Keyframes(folder)
        table = self.keyframes.poses
        with stored_archive(folder / POINTS) as arrays:
            self._points, self._starts = arrays["points"], arrays["starts"]
            self.camera_m = arrays["camera_m"]  # [K, 2], ahead and to the left on the body
            check_numbers("points", self._points, (None, 4), _LARGEST, FLOAT)
            check_numbers("camera_m", self.camera_m, (len(self), 2), _LARGEST, FLOAT)
            check_starts(self._starts, len(self), len(self._points))
        self.sequence = table.sequence
        xy_m = frame.to_xy_m(table.lat_deg, table.lng_deg)
        self.poses = np.column_stack([xy_m, yaw_rad_from_bearing(table.ahead_deg)])  # [K, 3]
        self._ahead_deg = wrap_deg(table.ahead_deg - table.bearing_deg)
        is_flat = [not isinstance(self.keyframes.optics(k), Cover) for k in range(len(self))]
        self.mounts = np.column_stack([self.camera_m, np.radians(self._ahead_deg) * is_flat])
        self.view = cached_views(lambda k: view_of(self.keyframes[k], float(self._ahead_deg[k])))

    def __len__(self) -> int:
        return len(self.keyframes)

    @property
    def point_counts(self) -> np.ndarray:
        return np.diff(self._starts)

    def reference(self, index: int) -> Reference:
        points = self._points[self._starts[index] : self._starts[index + 1]]
        return Reference(self.view(index), points.astype(float))


def write_paths(
    city: Path,
    poses: KeyframePoses,
    pictures: Iterable[Packed],
    points: Sequence[np.ndarray],
    camera_m: np.ndarray,
) -> None:
    (folder := city / PATHS).mkdir()
    write_keyframes(folder, poses, pictures)
    np.savez(
        folder / POINTS,
        points=np.concatenate(points).astype(np.float32),
        starts=np.cumsum([0, *map(len, points)]),
        camera_m=camera_m,
    )
