"""The velocities that follow a route, by pure pursuit."""

import math

import numpy as np
from pydantic import Field

from citynav.city.geodesy import as_complex
from citynav.robot.odometry import Pose, Velocity
from citynav.robot.routes import Route
from citynav.settings import Settings

UNGUARDED_M_S, GUARDED_M_S = 0.3, 0.5  # the latter is also the limit of Nav2's stock smoother
CLOSE_RAD = math.radians(3)
_GAIN_PER_S = 2.0
_SLOWEST_M_S, _SLOWEST_RAD_S = 0.15, 0.12  # motors stall if they are asked to creep
_ON_THE_SPOT_RAD = math.radians(70)  # a larger error of heading is turned away standing
_BRAKING = 0.7  # the share of an acceleration or of the turn rate that is planned with
_PATH_LOOKAHEAD_M, _PATH_LOOKAHEAD_S = 0.5, 0.4


class MoveSettings(Settings):
    lookahead_m: float = Field(default=6.0, ge=1, le=30)
    """How far ahead it aims where no path was taught. More is smoother, and cuts corners."""
    max_speed_m_s: float | None = Field(default=None, gt=0, le=10)
    """No command is faster. By default it is 0.3, or 0.5 with a sensor for obstacles."""
    max_turn_rad_s: float = Field(default=0.8, gt=0, le=10)
    """No command turns faster."""
    max_accel_m_s2: float = Field(default=1.0, gt=0, le=100)
    """The speed changes no faster, except in a stop for safety."""
    max_turn_accel_rad_s2: float = Field(default=2.0, gt=0, le=100)
    """Likewise, of the rate of turning."""


class Controller:
    def __init__(self, settings: MoveSettings) -> None:
        self._settings, self.velocity = settings, Velocity()

    def command(self, wanted: Velocity | None, seconds: float) -> Velocity:
        """As near to `wanted` as the accelerations allow. None stops it at once."""
        rates = self._settings.max_accel_m_s2, self._settings.max_turn_accel_rad_s2
        changes = zip(self.velocity, wanted, rates, strict=True) if wanted else ()
        self.velocity = Velocity(
            *(was + _within(aim - was, rate * seconds) for was, aim, rate in changes)
        )
        return self.velocity

    def lookahead_m(self, route: Route) -> float:
        if not route.is_taught:
            return self._settings.lookahead_m
        return _PATH_LOOKAHEAD_M + _PATH_LOOKAHEAD_S * self.velocity.forward_m_s

    def stoppable_m_s(self, free_m: float) -> float:
        return math.sqrt(2 * _BRAKING * self._settings.max_accel_m_s2 * max(free_m, 0))

    def pursue(self, route: Route, pose: Pose, top_m_s: float) -> Velocity:
        """From a pose that the route has tracked."""
        lookahead_m, limit_rad_s = self.lookahead_m(route), self._settings.max_turn_rad_s
        speed_m_s = min(max(self.stoppable_m_s(route.leg_left_m), _SLOWEST_M_S), top_m_s)
        # The second lies as much further on as it takes to brake for a corner.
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
        """On the spot, by so much to the left."""
        settings = self._settings
        stoppable_rad_s = math.sqrt(2 * _BRAKING * settings.max_turn_accel_rad_s2 * abs(off_rad))
        rate_rad_s = max(min(_GAIN_PER_S * abs(off_rad), stoppable_rad_s), _SLOWEST_RAD_S)
        return Velocity(0.0, math.copysign(min(rate_rad_s, settings.max_turn_rad_s), off_rad))


def _within(value: float, limit: float) -> float:
    return float(min(max(value, -limit), limit))
