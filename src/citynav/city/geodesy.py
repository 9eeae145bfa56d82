"""Positions and angles on a city-sized patch of the Earth."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

EARTH_RADIUS_M = 6_371_000.0
_M_PER_DEG = np.radians(EARTH_RADIUS_M)


def on_earth(lat_deg: float, lng_deg: float) -> bool:
    return abs(lat_deg) <= 90 and abs(lng_deg) <= 180


def wrap_deg(angle_deg: ArrayLike) -> np.ndarray:
    """The same angle in [-180, 180)."""
    return (np.asarray(angle_deg) + 180.0) % 360.0 - 180.0


def wrap_rad(angle_rad: Any) -> Any:
    """The same angle in [-pi, pi), of a number or an array."""
    return (angle_rad + math.pi) % math.tau - math.pi


def bearing_deg(offset_m: np.ndarray) -> np.ndarray:
    """Degrees clockwise from north, `[...]`, of east-north offsets `[..., 2]`."""
    return np.degrees(np.arctan2(offset_m[..., 0], offset_m[..., 1])) % 360.0


def direction(bearing_deg: ArrayLike) -> np.ndarray:
    """East-north unit vectors `[..., 2]` of bearings `[...]`."""
    bearing_rad = np.radians(bearing_deg)
    return np.stack([np.sin(bearing_rad), np.cos(bearing_rad)], axis=-1)


def yaw_rad_from_bearing(bearing_deg: np.ndarray | float) -> np.ndarray:
    """Convert a bearing to REP 103's yaw, which runs anticlockwise from east."""
    return np.radians(wrap_deg(90.0 - bearing_deg))


def bearing_deg_from_yaw(yaw_rad: np.ndarray | float) -> np.ndarray:
    return (90.0 - np.degrees(yaw_rad)) % 360.0


def yaw_rad_of(quaternion: Any) -> float:
    """The yaw of a `geometry_msgs/Quaternion`, which need not be of unit length."""
    x, y, z, w = quaternion.x, quaternion.y, quaternion.z, quaternion.w
    return math.atan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)


@dataclass(frozen=True)
class LocalFrame:
    """Metres east and north of an origin, on a plate carrée that is true to scale there."""

    lat_deg: float
    lng_deg: float

    @classmethod
    def around(cls, lat_deg: np.ndarray, lng_deg: np.ndarray) -> "LocalFrame":
        """The frame at the middle of some points, which may straddle the antimeridian."""
        east_deg = wrap_deg(lng_deg - lng_deg[0])
        middle_deg = wrap_deg(lng_deg[0] + (east_deg.min() + east_deg.max()) / 2)
        return cls(float(lat_deg.min() + lat_deg.max()) / 2, float(middle_deg))

    @property
    def _m_per_deg_east(self) -> float:
        return float(_M_PER_DEG * np.cos(np.radians(self.lat_deg)))

    def to_xy_m(self, lat_deg: ArrayLike, lng_deg: ArrayLike) -> np.ndarray:
        """East and north, `[..., 2]`."""
        east_m = wrap_deg(np.subtract(lng_deg, self.lng_deg)) * self._m_per_deg_east
        return np.stack([east_m, np.subtract(lat_deg, self.lat_deg) * _M_PER_DEG], axis=-1)

    def to_lat_lng(self, xy_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lng_deg = wrap_deg(self.lng_deg + xy_m[..., 0] / self._m_per_deg_east)
        return self.lat_deg + xy_m[..., 1] / _M_PER_DEG, lng_deg


def as_complex(xy: np.ndarray) -> np.ndarray:
    return xy[..., 0] + 1j * xy[..., 1]


def compose(poses: np.ndarray, motions: np.ndarray) -> np.ndarray:
    """Apply `motions` to `poses`. Both are `[..., 3]` (x, y, yaw), a motion in its pose's frame."""
    ends = as_complex(poses) + as_complex(motions) * np.exp(1j * poses[..., 2])
    return np.stack([ends.real, ends.imag, poses[..., 2] + motions[..., 2]], axis=-1)


def between(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The motions `[..., 3]` from poses to others, each in the frame of its start."""
    steps = (as_complex(ends) - as_complex(starts)) * np.exp(-1j * starts[..., 2])
    return np.stack([steps.real, steps.imag, wrap_rad(ends[..., 2] - starts[..., 2])], axis=-1)
