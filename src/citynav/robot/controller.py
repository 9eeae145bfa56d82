"""Following a route by pure pursuit, and sweeping the robot's footprint among obstacles."""

import math
from typing import Any

import numpy as np
import shapely
from pydantic import Field, field_validator

from citynav.city.geodesy import as_complex
from citynav.robot.odometry import ORIGIN, Pose, Velocity, advance
from citynav.robot.routes import Route
from citynav.settings import Settings

_UNGUARDED_M_S, _GUARDED_M_S = 0.3, 0.5  # without and with a lidar; Nav2's smoother allows 0.5
_GAIN_PER_S = 2.0
_SLOWEST_M_S, _SLOWEST_RAD_S = 0.15, 0.12  # motors stall if they are asked to creep
_ON_THE_SPOT_RAD = math.radians(70)  # a larger error of heading is corrected on the spot
_BRAKING = 0.7  # the share of an acceleration or of the turn rate that is planned with
_PATH_LOOKAHEAD_M, _PATH_LOOKAHEAD_S = 0.5, 0.4
USUAL_RADIUS_M, _LEAST_FRONT_M, _MARGIN_M = 0.35, 0.18, 0.05
SWEEP_M, _REACTION_S = 0.1, 0.4


class ControllerSettings(Settings):
    lookahead_m: float = Field(default=6.0, ge=1, le=30)
    """The look-ahead distance where no path was taught; more is smoother but cuts corners."""
    max_speed_m_s: float | None = Field(default=None, gt=0, le=10)
    """The speed limit; by default 0.3, or 0.5 with `scan` or `points`."""
    max_turn_rad_s: float = Field(default=0.8, gt=0, le=10)
    """The limit of the turn rate."""
    max_accel_m_s2: float = Field(default=1.0, gt=0, le=100)
    """The limit of acceleration and braking, except in a safety stop."""
    max_turn_accel_rad_s2: float = Field(default=2.0, gt=0, le=100)
    """The limit of angular acceleration, except in a safety stop."""
    radius_m: float | None = Field(default=None, gt=0, le=3)
    """The radius of a round robot about its base frame; by default 0.35."""
    footprint: tuple[tuple[float, float], ...] = ()
    """The outline of a robot that is not round, as YAML [X, Y] metres in the base frame."""
    obstacle_gap_m: float = Field(default=1.0, ge=0.1, le=4)
    """How far short of an obstacle the robot stops."""
    obstacle_wait_s: float = Field(default=15.0, gt=0)
    """How long the robot waits at an obstacle before it seeks another way."""

    @field_validator("footprint")
    @classmethod
    def _surrounds_the_base(cls, corners: Any) -> Any:
        outline = shapely.Polygon(corners if len(corners) > 2 else ())
        if corners and not (outline.is_valid and shapely.contains_xy(outline, 0, 0)):
            raise ValueError("footprint must be a polygon around the base frame's origin")
        return corners


class Controller:
    def __init__(self, settings: ControllerSettings) -> None:
        self._settings, self.velocity = settings, Velocity()
        round_one = shapely.Point(0, 0).buffer(settings.radius_m or USUAL_RADIUS_M)
        self._footprint = shapely.Polygon(settings.footprint) if settings.footprint else round_one
        self._reach_m = abs(as_complex(shapely.get_coordinates(self._footprint))).max() + _MARGIN_M
        # A robot that was given no footprint may be smaller, and have someone's foot before it.
        self._front_m = np.inf if settings.footprint or settings.radius_m else _LEAST_FRONT_M
        self._points = np.zeros(0, complex)  # the latest obstacles, in the odometry's frame

    def command(self, wanted: Velocity | None, seconds: float) -> Velocity:
        """Moves the velocity towards `wanted` within the accelerations. None stops it at once."""
        rates = self._settings.max_accel_m_s2, self._settings.max_turn_accel_rad_s2
        changes = zip(self.velocity, wanted, rates, strict=True) if wanted else ()
        self.velocity = Velocity(
            *(was + _within(aim - was, rate * seconds) for was, aim, rate in changes)
        )
        return self.velocity

    def top_m_s(self, free_m: float, sees_obstacles: bool) -> float:
        """The speed limit, or less if it must be able to stop within `free_m`."""
        usual_m_s = _GUARDED_M_S if sees_obstacles else _UNGUARDED_M_S
        return min(self._settings.max_speed_m_s or usual_m_s, self._stoppable_m_s(free_m))

    def pursue(self, route: Route, pose: Pose, top_m_s: float) -> Velocity:
        """The velocity that follows the route. Call `route.track(pose)` first."""
        lookahead_m, limit_rad_s = self._lookahead_m(route), self._settings.max_turn_rad_s
        speed_m_s = min(max(self._stoppable_m_s(route.leg_left_m), _SLOWEST_M_S), top_m_s)
        # The second aim lies as much further on as it takes to brake for a corner.
        marks_m = lookahead_m + np.array([0, speed_m_s**2 / self._settings.max_accel_m_s2])
        aims = as_complex(route.ahead(marks_m)) - complex(pose.x_m, pose.y_m)
        if route.is_taught:  # or a small error would swing it round in the last centimetres
            end = np.diff(as_complex(route.ahead(route.leg_left_m - np.array([lookahead_m, 0]))))
            aims += (marks_m - route.leg_left_m).clip(0) * np.exp(1j * np.angle(end))
        aims *= np.exp(-1j * pose.yaw_rad)
        off_rad = float(np.angle(aims[0]))
        curvatures = 2 * np.sin(np.angle(aims)) / abs(aims).clip(min=min(lookahead_m, 1))
        turnable_m_s = _BRAKING * limit_rad_s / (abs(curvatures).max() + 1e-9)
        speed_m_s = min(speed_m_s, max(turnable_m_s, _SLOWEST_M_S))
        on_the_spot_rad = _ON_THE_SPOT_RAD / (2 if route.is_taught else 1)
        speed_m_s *= min(max(2 - 2 * abs(off_rad) / on_the_spot_rad, 0.0), 1.0)
        if abs(off_rad) > on_the_spot_rad / 2:
            return self.turn(off_rad)._replace(forward_m_s=speed_m_s)
        return Velocity(speed_m_s, _within(speed_m_s * curvatures[0], limit_rad_s))

    def turn(self, off_rad: float) -> Velocity:
        """The velocity that turns on the spot towards a heading `off_rad` to the left."""
        settings = self._settings
        stoppable_rad_s = math.sqrt(2 * _BRAKING * settings.max_turn_accel_rad_s2 * abs(off_rad))
        rate_rad_s = max(min(_GAIN_PER_S * abs(off_rad), stoppable_rad_s), _SLOWEST_RAD_S)
        return Velocity(0.0, math.copysign(min(rate_rad_s, settings.max_turn_rad_s), off_rad))

    def way(self, route: Route, pose: Pose, marks_m: np.ndarray) -> np.ndarray:
        """The poses `[M - 1, 3]`, in the base frame, at which it will pass `marks_m` `[M]`."""
        points, place = as_complex(route.ahead(marks_m)), complex(*pose[:2])
        joining = (1 - marks_m / (2 * self._lookahead_m(route))).clip(0)
        points = (points + joining * (place - points[:1]) - place) * np.exp(-1j * pose.yaw_rad)
        return np.column_stack([points[1:].real, points[1:].imag, np.angle(np.diff(points))])

    def sense(self, points_m: np.ndarray, odometry: Pose) -> None:
        """Takes obstacles `[N, 2]` in the base frame. Those in the footprint are the robot."""
        is_own = shapely.contains_xy(self._footprint, *points_m.T) & (
            points_m[:, 0] < self._front_m
        )
        points = as_complex(points_m[~is_own])
        self._points = complex(*odometry[:2]) + points * np.exp(1j * odometry.yaw_rad)

    def blocked_at_m(self, route: Route, pose: Pose, odometry: Pose) -> float | None:
        """How far along the route the footprint can go, if an obstacle is near enough to matter."""
        settings = self._settings
        braking_m = (self.velocity.forward_m_s + _GUARDED_M_S) ** 2 / settings.max_accel_m_s2
        marks_m = np.arange(0, min(settings.obstacle_gap_m + braking_m, route.leg_left_m), SWEEP_M)
        blocked = self._first_blocked(odometry, self.way(route, pose, marks_m))
        return None if blocked is None else float(marks_m[blocked])

    def would_collide(self, wanted: Velocity, odometry: Pose) -> bool:
        """Whether an obstacle lies on the arc in which the robot could stop. It needs no map."""
        braking_s = _REACTION_S + self.velocity.forward_m_s / self._settings.max_accel_m_s2 / 2
        arc = np.array([advance(ORIGIN, wanted, each) for each in np.linspace(0, braking_s, 6)[1:]])
        return self._first_blocked(odometry, arc) is not None

    def _lookahead_m(self, route: Route) -> float:
        if not route.is_taught:
            return self._settings.lookahead_m
        return _PATH_LOOKAHEAD_M + _PATH_LOOKAHEAD_S * self.velocity.forward_m_s

    def _stoppable_m_s(self, free_m: float) -> float:
        return math.sqrt(2 * _BRAKING * self._settings.max_accel_m_s2 * max(free_m, 0))

    def _first_blocked(self, odometry: Pose, motions: np.ndarray) -> int | None:
        """The first of the `motions` `[M, 3]` after which it would touch something.

        What is already in its margin stops only a motion that brings it nearer.
        """
        points = (self._points - complex(*odometry[:2])) * np.exp(-1j * odometry.yaw_rad)
        seen = (points - as_complex(motions)[:, None]) * np.exp(-1j * motions[:, 2:])
        motion, point = np.nonzero(abs(seen) < self._reach_m)
        now, then = (
            shapely.points(each.real, each.imag) for each in (points[point], seen[motion, point])
        )
        gap_m = shapely.distance(self._footprint, then)
        hits = motion[
            (gap_m < _MARGIN_M) & (gap_m < shapely.distance(self._footprint, now) - 0.01)
            | (gap_m == 0)
        ]
        return int(hits.min()) if len(hits) else None


def _within(value: float, limit: float) -> float:
    return float(min(max(value, -limit), limit))
