"""The points of a lidar or a depth camera, and how far a robot's footprint can go among them."""

from typing import Any

import numpy as np
import shapely
from pydantic import Field, field_validator

from citynav.city.cameras.mounts import Mount
from citynav.city.geodesy import as_complex
from citynav.robot.odometry import ORIGIN, Pose
from citynav.settings import Settings

MAX_POINTS, RANGE_M = 4_000_000, 8.0
USUAL_RADIUS_M, _LEAST_FRONT_M = 0.35, 0.18
_CELL_M, _MARGIN_M = 0.05, 0.05
_FIELD_TYPES = {7: "f4", 8: "f8"}  # of sensor_msgs/PointField


class FootprintSettings(Settings):
    radius_m: float | None = Field(default=None, gt=0, le=3)
    """Of a round robot, about its base frame; by default 0.35."""
    footprint: tuple[tuple[float, float], ...] = ()
    """Of any other: its corners in the base frame, as a YAML list of [X, Y] in metres."""
    obstacle_gap_m: float = Field(default=1.0, ge=0.1, le=4)
    """How far short of an obstacle on its way it stops."""
    obstacle_wait_s: float = Field(default=15.0, gt=0)
    """How long it waits there, before it looks for another way."""

    @field_validator("footprint")
    @classmethod
    def _surrounds_the_base(cls, corners: Any) -> Any:
        outline = shapely.Polygon(corners if len(corners) > 2 else ())
        if corners and not (outline.is_valid and shapely.contains_xy(outline, 0, 0)):
            raise ValueError("footprint must be a polygon around the base frame's origin")
        return corners


def scan_points(scan: Any) -> np.ndarray:
    """`[N, 3]` in its own frame, of a `LaserScan`. Minus infinity is too near to measure."""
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
    """`[N, 3]` in its own frame, of a `PointCloud2`."""
    fields = {each.name: each for each in cloud.fields if each.datatype in _FIELD_TYPES}
    if not fields.keys() >= {*"xyz"}:
        raise ValueError("it lacks x, y and z in floating point")
    if cloud.height * cloud.width > MAX_POINTS:
        raise ValueError(f"it has over {MAX_POINTS:,} points")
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


def in_plane(points_m: np.ndarray, mount: Mount, heights_m: tuple[float, float]) -> np.ndarray:
    """`[M, 2]` in the base frame: one for each small cell, of those that are near and that high."""
    points_m = mount.apply(points_m)
    is_between = (points_m[:, 2] >= heights_m[0]) & (points_m[:, 2] <= heights_m[1])
    points_m = points_m[is_between & (abs(points_m[:, :2]) < RANGE_M).all(axis=1), :2]
    return points_m[np.unique(as_complex(points_m // _CELL_M), return_index=True)[1]]


class Obstacles:
    """The latest points, kept in the odometry's frame."""

    def __init__(self, settings: FootprintSettings) -> None:
        round_one = shapely.Point(0, 0).buffer(settings.radius_m or USUAL_RADIUS_M)
        self._body = shapely.Polygon(settings.footprint) if settings.footprint else round_one
        self._reach_m = abs(as_complex(shapely.get_coordinates(self._body))).max() + _MARGIN_M
        # A robot that has not told its size may be smaller, and have someone's foot before it.
        self._front_m = np.inf if settings.footprint or settings.radius_m else _LEAST_FRONT_M
        self._points = np.zeros(0, complex)

    def sense(self, points_m: np.ndarray, odometry: Pose = ORIGIN) -> None:
        """Points `[N, 2]` in the base frame. Those within the footprint are the robot's own."""
        is_own = shapely.contains_xy(self._body, *points_m.T) & (points_m[:, 0] < self._front_m)
        points = as_complex(points_m[~is_own])
        self._points = complex(*odometry[:2]) + points * np.exp(1j * odometry.yaw_rad)

    def first_blocked(self, odometry: Pose, motions: np.ndarray) -> int | None:
        """The first of the `motions` `[M, 3]` after which it would touch something.

        What is already in its margin stops only a motion that brings it nearer.
        """
        points = (self._points - complex(*odometry[:2])) * np.exp(-1j * odometry.yaw_rad)
        seen = (points - as_complex(motions)[:, None]) * np.exp(-1j * motions[:, 2:])
        motion, point = np.nonzero(abs(seen) < self._reach_m)
        now, then = (
            shapely.points(each.real, each.imag) for each in (points[point], seen[motion, point])
        )
        gap_m = shapely.distance(self._body, then)
        hits = motion[
            (gap_m < _MARGIN_M) & (gap_m < shapely.distance(self._body, now) - 0.01) | (gap_m == 0)
        ]
        return int(hits.min()) if len(hits) else None
