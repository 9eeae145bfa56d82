"""Carrying out one action with velocities."""

import math
from typing import NamedTuple

import numpy as np
from pydantic import Field

from citynav.envs.roaming import STEP_M
from citynav.envs.streets import BIN_DEG, FORWARD, TURN_BINS
from citynav.settings import Settings

_GAIN_PER_S = 3.0
_CLOSE_M, _CLOSE_RAD = 0.1, math.radians(1.5)
_SLOWEST_M_S, _SLOWEST_RAD_S = 0.15, 0.12  # motors stall if they are asked to creep
_PATIENCE, _PATIENCE_S = 3, 2.0


class MoveSettings(Settings):
    step_m: float = Field(default=STEP_M, gt=0, le=50)
    """How far the action forward goes."""
    max_speed_m_s: float = Field(default=1.0, gt=0, le=10)
    """No command is faster."""
    max_turn_rad_s: float = Field(default=0.8, gt=0, le=10)
    """No command turns faster."""


class Velocity(NamedTuple):
    forward_m_s: float = 0.0
    left_rad_s: float = 0.0


class Odometry(NamedTuple):
    x_m: float
    y_m: float
    yaw_rad: float


class Move:
    """Closed-loop if it starts from odometry, and otherwise timed."""

    def __init__(
        self, action: int, settings: MoveSettings, now_s: float, start: Odometry | None
    ) -> None:
        self._settings, self._start_s, self._start = settings, now_s, start
        self._length_m = settings.step_m * (action == FORWARD)
        self._left_rad = -math.radians(TURN_BINS[action] * BIN_DEG)
        self._seconds = (
            self._length_m / settings.max_speed_m_s + abs(self._left_rad) / settings.max_turn_rad_s
        )
        self.stalled = False

    def velocity(self, now_s: float, now: Odometry | None) -> Velocity | None:
        """None once it is over: done, stalled, or without the odometry that it began with."""
        settings, spent_s = self._settings, abs(now_s - self._start_s)
        if self._start is None:
            full = Velocity(
                settings.max_speed_m_s * bool(self._length_m),
                settings.max_turn_rad_s * float(np.sign(self._left_rad)) + 0.0,
            )
            return full if spent_s < self._seconds else None
        self.stalled = spent_s > _PATIENCE * self._seconds + _PATIENCE_S
        if now is None or self.stalled:
            return None
        off_rad = math.remainder(self._start.yaw_rad + self._left_rad - now.yaw_rad, math.tau)
        if not self._length_m:
            turn_rad_s = _approach(off_rad, settings.max_turn_rad_s, _SLOWEST_RAD_S)
            return Velocity(0.0, turn_rad_s) if abs(off_rad) > _CLOSE_RAD else None
        left_m = self._length_m - math.dist(self._start[:2], now[:2])
        speed_m_s = _approach(left_m, settings.max_speed_m_s, _SLOWEST_M_S)
        turn_rad_s = _approach(off_rad, settings.max_turn_rad_s, 0.0)
        return Velocity(speed_m_s, turn_rad_s) if left_m > _CLOSE_M else None


def _approach(gap: float, limit: float, least: float) -> float:
    return math.copysign(min(max(_GAIN_PER_S * abs(gap), least), limit), gap)
