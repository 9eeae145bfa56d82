"""Watching one of a robot's trips: its route, its progress and its arrival."""

import math
from typing import NamedTuple

import numpy as np
from pydantic import Field

from citynav.envs.waypoints import State
from citynav.robot.localiser import Estimate
from citynav.robot.odometry import Pose
from citynav.robot.routes import OFF_ROUTE_M, Route, Router
from citynav.settings import Settings

_SURE_ESTIMATES, _SURE_S, _GAP_S = 3, 1.0, 2.5
_PROGRESS_M = 2.0
_RELOCATED_M = 30.0
_WARNING_M, _DEEPER_M = 2.0, 1.0


class TripSettings(Settings):
    follows_route: bool = False
    """Whether the driver follows `route`. If not, a trip fails before it enters a closed street."""
    arrival_deviations: float = Field(default=2.0, ge=0)
    """So many of the position's standard deviations must fit within the goal's radius too."""
    max_detour_m: float = Field(default=60.0, gt=0)
    """A goal fails once the robot has moved this far and come no nearer along the streets."""


class Ending(NamedTuple):
    state: State
    reason: str = ""


class Trip:
    """To the node `goal`, which lies at `goal_m` `[2]`."""

    def __init__(
        self, router: Router, goal: int, goal_m: np.ndarray, radius_m: float, settings: TripSettings
    ) -> None:
        self._router, self._goal, self._goal_m = router, goal, goal_m
        self._radius_m, self._settings = radius_m, settings
        self.route: Route | None = None
        self._xy_m: np.ndarray | None = None
        self._inside_s: list[float] = []
        self._least_depth_m = math.inf
        self._least_left_m, self._detour_m = math.inf, 0.0

    def replan(self) -> None:
        """Streets have been closed or opened."""
        self.route, self._least_left_m, self._least_depth_m = None, math.inf, math.inf

    def move(self, moved_m: float) -> Ending | None:
        self._detour_m += moved_m
        if self._detour_m > self._settings.max_detour_m:
            return Ending("failed", f"no progress towards the goal in {self._detour_m:,.0f} m")
        return None

    def locate(self, estimate: Estimate, time_s: float, is_proven: bool) -> Ending | None:
        """Only a pose that the odometry has proven, as `PoseCheck` tells, can arrive."""
        xy_m = np.array(estimate.pose[:2])
        distance_m = math.dist(xy_m, self._goal_m) if is_proven else math.inf
        if self._has_arrived(distance_m, estimate.error_m, time_s):
            return Ending("arrived")
        if self._xy_m is not None and math.dist(xy_m, self._xy_m) > _RELOCATED_M:
            self.replan()
        self._xy_m = xy_m
        if self.route is None or self.route.track(xy_m) > OFF_ROUTE_M:
            self.route = self._router.route(xy_m, self._goal)
        if self.route is None:
            return Ending("failed", "every way to the goal is closed")
        if self.route.left_m < self._least_left_m - _PROGRESS_M:
            self._least_left_m, self._detour_m = self.route.left_m, 0.0
        if not self._settings.follows_route and self._enters_closed(estimate.pose):
            return Ending("failed", "the street ahead is closed")
        return None

    def _has_arrived(self, distance_m: float, error_m: float, time_s: float) -> bool:
        """Sure to be within the radius, for several estimates in a row."""
        if distance_m + self._settings.arrival_deviations * error_m > self._radius_m:
            self._inside_s = []
            return False
        if self._inside_s and abs(time_s - self._inside_s[-1]) > _GAP_S:
            self._inside_s = []
        self._inside_s.append(time_s)
        # A recording's stamps may all be zero.
        is_long = not time_s or abs(time_s - self._inside_s[0]) >= _SURE_S
        return is_long and len(self._inside_s) >= _SURE_ESTIMATES

    def _enters_closed(self, pose: Pose) -> bool:
        """A robot that starts in a closed stretch may only go towards its nearer end."""
        here_m, ahead_m = (
            self._router.closed_depth_m(np.array(pose.then(Pose(metres, 0.0, 0.0))[:2]))
            for metres in (0.0, _WARNING_M)
        )
        self._least_depth_m = min(self._least_depth_m, max(here_m, ahead_m))
        return ahead_m > 0 if not self._least_depth_m else here_m > self._least_depth_m + _DEEPER_M
