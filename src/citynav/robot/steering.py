"""The velocities that follow a route, or carry out a policy's actions, in one smooth motion."""

import math

import numpy as np
from pydantic import Field

from citynav.envs.streets import BIN_DEG, FORWARD, TURN_BINS
from citynav.robot.odometry import Pose, Velocity, wrap_rad
from citynav.robot.routes import Route
from citynav.settings import Settings

_GAIN_PER_S = 2.0
_CLOSE_M, _CLOSE_RAD = 0.1, math.radians(3)
_SLOWEST_M_S, _SLOWEST_RAD_S = 0.15, 0.12  # motors stall if they are asked to creep
_ON_THE_SPOT_RAD = math.radians(70)  # a larger error of heading is turned away standing
_BRAKING = 0.7  # the share of the acceleration that is planned with
_END_M = 0.5
_EARLY, _RUN_ON = 0.15, 0.2  # as shares of a step
_WAY_AHEAD_M = np.arange(0, 21, 2.0)


class MoveSettings(Settings):
    step_m: float = Field(default=10.0, gt=0, le=50)
    """How far the action forward goes."""
    lookahead_m: float = Field(default=6.0, ge=1, le=30)
    """How far ahead on a route it aims. More is smoother, and cuts corners further."""
    max_speed_m_s: float = Field(default=0.3, gt=0, le=10)
    """No command is faster. The default is low because nothing here stops for an obstacle."""
    max_turn_rad_s: float = Field(default=0.8, gt=0, le=10)
    """No command turns faster."""
    max_accel_m_s2: float = Field(default=1.0, gt=0, le=100)
    """The speed changes no faster, except in a stop for safety."""
    max_turn_accel_rad_s2: float = Field(default=2.0, gt=0, le=100)
    """Likewise, of the rate of turning."""


def ramp(now: Velocity, wanted: Velocity, seconds: float, settings: MoveSettings) -> Velocity:
    """As near to `wanted` as the accelerations allow."""
    limits = settings.max_accel_m_s2 * seconds, settings.max_turn_accel_rad_s2 * seconds
    changes = zip(now, wanted, limits, strict=True)
    return Velocity(*(min(max(aim, was - limit), was + limit) for was, aim, limit in changes))


def pursue(route: Route, pose: Pose, settings: MoveSettings) -> Velocity | None:
    """Pure pursuit, from a pose in the route's frame. None at its end."""
    route.track(np.array(pose[:2]))
    if route.left_m < _END_M:
        return None
    aim = pose.to(Pose.at(route.ahead([settings.lookahead_m])[0]))
    off_rad = math.atan2(aim.y_m, aim.x_m)
    speed_m_s = _speed_m_s(route.left_m, off_rad, settings)
    if abs(off_rad) > _ON_THE_SPOT_RAD / 2:
        return Velocity(speed_m_s, _turn_rad_s(off_rad, settings))
    turn_rad_s = 2 * speed_m_s * math.sin(off_rad) / max(aim.length_m, 1.0)
    limit_rad_s = settings.max_turn_rad_s
    return Velocity(speed_m_s, min(max(turn_rad_s, -limit_rad_s), limit_rad_s))


def way_along(route: Route, pose: Pose) -> list[Pose]:
    """The next stretch of a route, as motions from `pose`."""
    points_m = route.ahead(np.unique(_WAY_AHEAD_M.clip(max=route.left_m)))
    steps_m = np.diff(points_m, axis=0)
    yaws_rad = np.arctan2(steps_m[:, 1], steps_m[:, 0])
    return list(map(pose.to, map(Pose.at, points_m[1:], yaws_rad)))


class Stepper:
    """Joins a policy's actions. The next is asked for before a step ends, and the robot runs on a
    little while it turns or waits, so that it stops only for a long turn or a late answer.
    """

    def __init__(self, settings: MoveSettings, start: Pose) -> None:
        self._settings, self._pose = settings, start
        self._yaw_rad = start.yaw_rad
        self._left_m = -_RUN_ON * settings.step_m  # of the last step forward

    @property
    def wants_look(self) -> bool:
        is_aimed = abs(wrap_rad(self._yaw_rad - self._pose.yaw_rad)) < _CLOSE_RAD
        return is_aimed and self._left_m < _EARLY * self._settings.step_m

    @property
    def way_ahead(self) -> list[Pose]:
        """Where the present step ends, as a motion from the robot."""
        end = self._pose._replace(yaw_rad=self._yaw_rad).then(Pose(max(self._left_m, 0), 0, 0))
        return [self._pose.to(end)]

    def take(self, action: int) -> None:
        self._yaw_rad -= math.radians(TURN_BINS[action] * BIN_DEG)
        if action == FORWARD:
            self._left_m = self._settings.step_m

    def steer(self, pose: Pose) -> Velocity:
        self._left_m -= self._pose.to(pose).x_m
        self._pose, settings = pose, self._settings
        off_rad = wrap_rad(self._yaw_rad - pose.yaw_rad)
        free_m = self._left_m + _RUN_ON * settings.step_m
        speed_m_s = _speed_m_s(free_m, off_rad / 2, settings) if free_m > _CLOSE_M else 0.0
        is_idle = not speed_m_s and abs(off_rad) < _CLOSE_RAD
        return Velocity() if is_idle else Velocity(speed_m_s, _turn_rad_s(off_rad, settings))


def _speed_m_s(free_m: float, off_rad: float, settings: MoveSettings) -> float:
    stoppable_m_s = math.sqrt(2 * _BRAKING * settings.max_accel_m_s2 * free_m)
    share = min(max(2 - 2 * abs(off_rad) / _ON_THE_SPOT_RAD, 0.0), 1.0)
    return share * min(max(stoppable_m_s, _SLOWEST_M_S), settings.max_speed_m_s)


def _turn_rad_s(off_rad: float, settings: MoveSettings) -> float:
    stoppable_rad_s = math.sqrt(2 * _BRAKING * settings.max_turn_accel_rad_s2 * abs(off_rad))
    rate_rad_s = min(_GAIN_PER_S * abs(off_rad), stoppable_rad_s)
    if abs(off_rad) >= _CLOSE_RAD:
        rate_rad_s = max(rate_rad_s, _SLOWEST_RAD_S)
    return math.copysign(min(rate_rad_s, settings.max_turn_rad_s), off_rad) + 0.0
