"""The navigator: a robot's goals, its route, and its velocity at each moment."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from citynav.city.geodesy import as_complex, bearing_deg_from_yaw, wrap_rad, yaw_rad_from_bearing
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.waypoints import NO_WAY, GoalQueue, GoalStatus, Order, Streets
from citynav.envs.world import BIN_DEG, FORWARD, TURN_BINS, MotionSettings, ahead, street_exits
from citynav.errors import CitynavError
from citynav.robot.controller import SWEEP_M, Controller, ControllerSettings
from citynav.robot.odometry import ORIGIN, ROUGH_ERROR_M, Estimate, Pose, Track, Velocity, advance
from citynav.robot.routes import OFF_ROUTE_M, Goal, Route, Router
from citynav.robot.safety import (
    Beat,
    Cause,
    Fault,
    MotionCheck,
    PoseCheck,
    SafetyMonitor,
    SafetySettings,
)

_PATH_RADIUS_M, _GRAPH_RADIUS_M = 1.0, 15.0
_LEAST_RADIUS_M, _PATH_ERROR_M = 0.2, 0.05
_SURE_ESTIMATES, _SURE_S, _GAP_S, _LOCATED_S = 3, 1.0, 2.5, 3.0
_PROGRESS_M, _RELOCATED_M, _MOST_PATH_ERROR_M = 2.0, 30.0, 1.0
_LONGEST_TICK_S = 0.25
_PAUSE_S, _ARRIVING_S = 1.0, 2.5  # before it looks around: a view may only have been blocked
_LOOKING_RAD_S = 0.5
_PROVING_TURNS = 1.2  # more, for a robot that has found itself somewhere unexpected
_FOUND_M, _FOUND_ON_PATH_M = 20.0, 1.0  # to drive before it may look around afresh
_LOOK_EARLY_S, _UNGUIDED_S, _CLEAR_S = 1.0, 5.0, 1.0
_BLOCKED_STEP_M = 1.0  # the detour that a policy's step against a wall counts as
_TURNED_RAD = math.radians(3)  # within which a policy's turn counts as made
_WAY_AHEAD_M = np.r_[np.arange(0, 4, 0.5), np.arange(4, 21, 2.0)]
_NO_GOAL, _LOST = Fault(Cause.NO_GOAL, "no goal"), Fault(Cause.LOST, "lost")
_UNSURE_OF_GOAL = Fault(Cause.UNSURE, "at the goal, but not sure of it")
_UNSURE_OF_PATH = Fault(Cause.UNSURE, "not sure where the taught path is")
_OBSTACLE = Fault(Cause.OBSTACLE, "an obstacle is in the way")


class TripSettings(MotionSettings):
    goal_radius_m: float | None = Field(default=None, gt=0)
    """The radius of arrival; by default 1 on a taught path, and 15 elsewhere."""
    policy_radius_m: float = Field(default=_GRAPH_RADIUS_M, ge=1)
    """The distance from the goal at which the route takes over from a policy."""
    arrival_deviations: float = Field(default=2.0, ge=0)
    """Standard deviations of the position that must also fit within the goal's radius."""
    max_detour_m: float = Field(default=60.0, gt=0)
    """A goal fails after this far without progress; `robot` gives learned agents 300."""
    taught_paths: bool = True
    """Whether the robot keeps to taught paths; if not, it follows the street graph."""

    def check_radius(self, is_taught: bool) -> None:
        """Refuses a goal radius within which the robot could never be sure to be."""
        error_m = _PATH_ERROR_M if is_taught else ROUGH_ERROR_M
        least_m = _LEAST_RADIUS_M + error_m * (self.arrival_deviations + 0.5)
        if self.goal_radius_m is not None and self.goal_radius_m < least_m:
            where = "even on a taught path" if is_taught else "where no path was taught"
            raise CitynavError(
                f"courier.goal_radius_m is {self.goal_radius_m:g}, and {where} the robot cannot be"
                f" sure of less than {least_m:.2g} m"
            )


class DriveSettings(ControllerSettings, SafetySettings):
    corridor_m: float = Field(default=0.75, ge=0.2, le=10)
    """The robot stops when it may be this far aside of a taught path."""
    patience_s: float = Field(default=60.0, gt=0)
    """The goal fails once a fault has kept the robot standing for this long."""
    look_around_turns: float = Field(default=2.0, ge=0, le=20)
    """Full turns that a lost robot makes on the spot before the goal fails."""


class DriverStatus(BaseModel):
    """The JSON message on the topic `driver_status`."""

    driver: str = ""
    trip: int
    cause: Cause | None
    hindrance: str | None
    failure: str = ""
    travelled_m: FiniteFloat = 0.0
    trip_travelled_m: FiniteFloat
    lateral_error_m: FiniteFloat | None = None
    looking: bool
    stop_id: str | None = None
    emergency: bool = False


@dataclass
class _Trip:
    goal: Goal
    node: int  # by which a policy knows the goal
    radius_m: float
    drives_to_end: bool  # and does not arrive as soon as it is within the radius
    by_policy: bool
    route: Route | None = None
    step: Route | None = None  # of a policy, to the next node
    turn_to_rad: float | None = None  # of a policy, in the odometry's frame
    obstacles: list[complex] = field(default_factory=list)
    inside_s: deque[float] = field(default_factory=deque)
    least_left_m: float = math.inf
    progress_at_m: float = 0.0  # how far the robot had travelled when it last came nearer

    @property
    def followed(self) -> Route | None:
        return self.step if self.by_policy else self.route


class Navigator:
    """Plans the route to each goal, judges arrival, and gives the velocity in `steer`.

    A safety fault stops the robot at once; other changes keep to the accelerations. With no
    `drive`, it only watches a robot that someone else steers.
    """

    _is_searching: bool  # for its place, with no goal
    _held: Fault | None  # why it stands, when there is no safety fault
    _driven_m: float  # since it last looked around

    def __init__(
        self,
        city: City,
        settings: TripSettings,
        drive: DriveSettings | None,
        tell: Callable[[GoalStatus], None],
        visits: Sequence[Visit] = (),
        wall_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._graph, self._streets, self._settings = city.graph, Streets(city), settings
        self._drives, self._drive = drive is not None, drive or DriveSettings(guide="route")
        self._listener, self._wall_s = tell, wall_s
        self.router = Router(city, visits, city.paths() if settings.taught_paths else None)
        self.goals = GoalQueue(city.graph.frame, self._begin, self._tell)
        self.safety, self._motion = SafetyMonitor(self._drive, wall_s), MotionCheck()
        self.track, self._pose_check = Track(), PoseCheck()
        self._controller = Controller(self._drive)
        if self._drive.guide == "policy":
            self._exits = street_exits(city.graph, settings.forward)
            ahead(self._exits, 0, 0.0)  # compiles it before the robot waits for it
        self._fix: tuple[Estimate, Pose] | None = None  # the last, with the odometry of its time
        self._trip: _Trip | None = None
        self._located_s, self._steered_s, self._trip_start_m = -math.inf, math.nan, 0.0
        self._look: Pose | None = None  # the odometry when the policy was last asked, for a step
        self.is_looking = False
        self._reset()

    @property
    def fault(self) -> Fault | None:
        """Why the robot stands still, be it only for lack of a goal; None while it may drive."""
        if fault := self._safety_fault:
            return fault
        if self._trip:
            return self._held
        doubt = self._place_doubt
        if doubt and self._failure:
            return doubt._replace(text=self._failure)
        return (doubt and self._held) or _NO_GOAL

    @property
    def velocity(self) -> Velocity:
        return self._controller.velocity

    @property
    def goal_node(self) -> int:
        return self._trip.node if self._trip else -1

    @property
    def route(self) -> Route | None:
        return self._trip.route if self._trip else None

    @property
    def estimate(self) -> Estimate | None:
        """The pose at the newest odometry, unless the localiser has fallen silent."""
        return self._estimate if self._wall_s() - self._located_s < _LOCATED_S else None

    @property
    def distance_m(self) -> float:
        """The distance to the goal, along the route if there is one; NaN without a pose."""
        if not (self._trip and (estimate := self.estimate)):
            return math.nan
        route, place = self._trip.route, complex(*estimate.pose[:2])
        return route.left_m if route else abs(place - self._trip.goal.xy_m)

    @property
    def way_ahead(self) -> list[Pose]:
        """The poses to come, in the odometry's frame; empty while the robot must not move."""
        if self.fault or not (self._trip and self.track.reading and self._estimate):
            return []
        motions = np.zeros((0, 3))
        if route := self._trip.followed:
            marks_m = np.unique(_WAY_AHEAD_M.clip(max=route.leg_left_m))
            motions = self._controller.way(route, self._estimate.pose, marks_m)
        return [self.track.reading.then(Pose(*motion)) for motion in (ORIGIN, *motions)]

    def status(self) -> DriverStatus:
        fault, travelled_m = self.fault, self._motion.travelled_m
        return DriverStatus(
            trip=self.goals.trip,
            cause=fault and fault.cause,
            hindrance=fault and fault.text,
            failure=self._failure,
            travelled_m=round(travelled_m, 2),
            trip_travelled_m=round(travelled_m - self._trip_start_m, 2),
            lateral_error_m=self._lateral_m if self._trip else None,
            looking=self._is_searching,
        )

    def hear(self, beat: Beat) -> None:
        self.safety.hear(beat)
        if beat in (Beat.CAMERA, Beat.CAMERA_STILL):
            self._motion.see(has_changed=beat == Beat.CAMERA)

    def measure(self, time_s: float, reading: Pose, reported: Velocity) -> None:
        if motion := self.track.add(time_s, reading):
            self.safety.hear(Beat.ODOMETRY)
            self._motion.measure(motion, reported)

    def sense(self, time_s: float, points_m: np.ndarray) -> None:
        """Takes obstacles `[N, 2]` in the base frame."""
        self._controller.sense(points_m, self.track.at(time_s))

    def locate(self, time_s: float, estimate: Estimate) -> None:
        """Takes the localiser's estimate, updates the route and checks for arrival."""
        last, self._fix = self._estimate, (estimate, self.track.at(time_s))
        self._located_s = self._wall_s()
        self._pose_check.locate(*self._fix)
        if not (trip := self._trip):
            return
        if last and last.pose.to(estimate.pose).length_m > _RELOCATED_M:
            self.replan()
        if self._streets.is_cut_off(np.array(estimate.pose), trip.node):
            return self.goals.end("refused", NO_WAY)  # it was accepted before the first pose
        if failure := self._plan(trip, estimate.pose):
            return self._fail(failure)
        if self._has_arrived(trip, estimate, time_s):
            self.goals.end("arrived")

    def replan(self) -> None:
        """Drops the route, as when streets have been closed or opened."""
        if trip := self._trip:
            trip.route, trip.step, trip.least_left_m = None, None, math.inf

    def search(self) -> None:
        """With no goal, turn on the spot until the localiser knows the place."""
        if not (self._trip or self._is_searching or self._safety_fault):
            self._reset()
            self._is_searching = True

    def cancel(self) -> None:
        self._is_searching = False
        self.goals.cancel()

    def wants_look(self) -> bool:
        """Whether to ask the policy for an action now. It is true once for each step.

        With no goal it asks only so that displays have something to show.
        """
        trip, fault = self._trip, self.fault
        if self.is_looking or self._drive.guide != "policy" or fault not in (None, _NO_GOAL):
            return False
        if trip:
            early_m = _LOOK_EARLY_S * self.velocity.forward_m_s
            is_near = not trip.step or trip.step.left_m < early_m or trip.step.is_at_end
            if not (trip.by_policy and trip.route and is_near and trip.turn_to_rad is None):
                return False
        self.is_looking, self._look = True, self.track.pose if trip else None
        return True

    def take(self, action: int) -> None:
        """Carries out the policy's action, unless the robot has had to stop since it asked."""
        trip, look, estimate = self._trip, self._look, self._estimate
        self.is_looking, self._look = False, None
        if not (trip and look and estimate):
            return
        if action != FORWARD:
            trip.turn_to_rad = look.yaw_rad - math.radians(TURN_BINS[action] * BIN_DEG)
            return
        pose = estimate.pose
        node = self._streets.nearest(trip.step.points_m[-1] if trip.step else np.array(pose))[0]
        faced_rad = pose.yaw_rad + self.track.pose.to(look).yaw_rad
        if (onward := ahead(self._exits, node, float(bearing_deg_from_yaw(faced_rad)))) == node:
            trip.progress_at_m -= _BLOCKED_STEP_M
            return
        place_m = self._graph.xy_m[onward]
        trip.step = self.router.route(pose, self.router.goal_at(place_m, onward))
        # A long way round would be the map's choice, and not the policy's.
        if not trip.step or trip.step.left_m > 2 * math.dist(pose[:2], place_m) + OFF_ROUTE_M:
            self._fail("the street ahead is closed")

    def steer(self, now_s: float) -> Velocity:
        seconds = min(now_s - self._steered_s, _LONGEST_TICK_S) if now_s > self._steered_s else 0.0
        self._steered_s = now_s
        self.safety.tick(now_s)
        if self._drive.open_loop:
            reading = advance(self.track.reading or ORIGIN, self.velocity, seconds)
            self._motion.measure(self.track.add(now_s, reading) or ORIGIN, Velocity())
        self._motion.command(self.velocity, seconds)
        self._driven_m += self.velocity.forward_m_s * seconds
        if self._safety_fault or not self._place_doubt:
            self._is_searching = False
        wanted = None if self._safety_fault else self._wanted(seconds)
        is_guarded = wanted and any(wanted) and self.safety.sees_obstacles
        if wanted and is_guarded and self._controller.would_collide(wanted, self.track.pose):
            wanted, self._held = None, _OBSTACLE
        fault = self.fault
        if fault and fault.cause != Cause.POLICY:
            self._look = None
        if self._safety_fault or not self._look:
            self._guided_s = self._wall_s()
        self._check_patience(fault)
        return self._controller.command(wanted, seconds)

    @property
    def _estimate(self) -> Estimate | None:
        if not self._fix:
            return None
        estimate, odometry = self._fix
        return estimate.then(odometry.to(self.track.pose))

    @property
    def _safety_fault(self) -> Fault | None:
        return self.safety.fault or self._motion.fault

    @property
    def _place_doubt(self) -> Fault | None:
        if self.safety.is_lost:
            return _LOST
        if (jump_m := self._pose_check.jump_m) is None:
            return None
        text = f"the pose has jumped by {jump_m:,.0f} m or turned, and the odometry has not"
        return Fault(Cause.UNSURE, text)

    def _reset(self) -> None:
        self._failure, self._is_searching = "", False
        self._held = None
        self._lateral_m: float | None = None
        self._held_since_s, self._guided_s, self._look = math.inf, self._wall_s(), None
        self._doubted_s = self._looked_rad = self._driven_m = self._blocked_s = 0.0
        self._clear_s = math.inf
        self._motion.retry()

    def _begin(self, order: Order) -> None:
        node, settings = self._streets.node_at(*order.place), self._settings
        if (estimate := self.estimate) and self._streets.is_cut_off(np.array(estimate.pose), node):
            raise CitynavError(NO_WAY)
        xy_m = self._graph.frame.to_xy_m(*order.place)
        if order.tolerance_m and (off_m := self.router.off_street_m(xy_m)) > order.tolerance_m:
            raise CitynavError(
                f"it is {off_m:.1f} m from the streets, and nav2_actions.tolerance_m is"
                f" {order.tolerance_m:g}"
            )
        bearing_deg = order.bearing_deg
        faced = None if bearing_deg is None else float(yaw_rad_from_bearing(bearing_deg))
        goal = self.router.goal_at(xy_m, node, faced)
        settings.check_radius(goal.is_taught)
        usual_m = (
            _PATH_RADIUS_M if goal.is_taught else max(_GRAPH_RADIUS_M, settings.policy_radius_m)
        )
        drives_to_end = self._drives and (goal.is_taught or order.tolerance_m is not None)
        radius_m, by_policy = settings.goal_radius_m or usual_m, self._drive.guide == "policy"
        self._trip = _Trip(goal, node, radius_m, drives_to_end, by_policy)
        self._trip_start_m = self._motion.travelled_m
        self.router.set_obstacles([])
        self._reset()

    def _tell(self, status: GoalStatus) -> None:
        if not self.goals.trip:
            self._trip = None
        self._listener(status)

    def _fail(self, reason: str) -> None:
        self._failure, self._is_searching = reason, False
        if self._trip:
            self.goals.end("failed", reason)

    def _plan(self, trip: _Trip, pose: Pose) -> str | None:
        """Brings the route up to date. Returns why the trip has failed, if it has."""
        to_node_m = math.dist(pose[:2], self._graph.xy_m[trip.node])
        if trip.by_policy and to_node_m < self._settings.policy_radius_m:
            trip.by_policy, trip.route = False, None
        is_held = trip.route and trip.route.is_taught and not trip.by_policy
        off_m = abs(trip.route.track(pose)) if trip.route else math.inf
        # Well before the corridor's edge, since it may only have braked past the route's start.
        if off_m > (self._drive.corridor_m * 2 / 3 if is_held else OFF_ROUTE_M):
            trip.route = self.router.route(pose, trip.goal)
        if not trip.route and trip.obstacles:
            self._avoid(trip, [])
            trip.route = self.router.route(pose, trip.goal)
        if not trip.route:
            is_closed = self.router.closed
            return "every way to the goal is closed" if is_closed else "no path leads there"
        if trip.route.left_m < trip.least_left_m - _PROGRESS_M:
            trip.least_left_m, trip.progress_at_m = trip.route.left_m, self._motion.travelled_m
        detour_m = self._motion.travelled_m - trip.progress_at_m
        if detour_m > self._settings.max_detour_m:
            return f"no progress towards the goal in {detour_m:,.0f} m"
        return None

    def _has_arrived(self, trip: _Trip, estimate: Estimate, time_s: float) -> bool:
        """Whether several estimates in a row were surely within the goal's radius."""
        assert trip.route
        furthest_m = abs(complex(*estimate.pose[:2]) - trip.goal.xy_m)
        furthest_m += self._settings.arrival_deviations * estimate.error_m
        is_early = trip.drives_to_end and not (trip.inside_s or trip.route.is_at_end)
        if is_early or furthest_m > trip.radius_m or not self._pose_check.is_proven:
            trip.inside_s.clear()
            return False
        if trip.inside_s and abs(time_s - trip.inside_s[-1]) > _GAP_S:
            trip.inside_s.clear()
        trip.inside_s.append(time_s)
        # A recording's stamps may all be zero.
        is_long = not time_s or abs(time_s - trip.inside_s[0]) >= _SURE_S
        return is_long and len(trip.inside_s) >= _SURE_ESTIMATES

    def _check_patience(self, fault: Fault | None) -> None:
        """Fails the goal once the robot has been held for `patience_s`."""
        if fault is None and self._motion.stalls:  # it is only trying again
            return
        excused = Cause.EMERGENCY_STOP, Cause.INACTIVE, Cause.LOST, Cause.UNSURE
        if not (fault and self._trip and self.safety.has_started) or fault.cause in excused:
            self._held_since_s = math.inf
            return
        self._held_since_s = min(self._held_since_s, self._wall_s())
        if self._wall_s() - self._held_since_s > self._drive.patience_s:
            self._fail(fault.text)

    def _wanted(self, seconds: float) -> Velocity | None:
        """The velocity that the trip needs, or None to stop at once."""
        trip, estimate, doubt = self._trip, self._estimate, self._place_doubt
        self._held, self._lateral_m = None, None
        if not (trip or self._is_searching):
            return Velocity()
        route = trip.followed if trip and estimate else None
        if trip and route and estimate:
            aside_m = route.track(estimate.pose)
            self._lateral_m = None if doubt else round(aside_m, 3)
            doubt = doubt or self._path_doubt(route, estimate, aside_m)
            # From a doubtful pose the route may seem to lead into a wall.
            if not (doubt or (free_m := self._free_m(trip, route, estimate.pose, seconds))):
                self._held = _OBSTACLE
                return None
        if doubt and doubt.cause == Cause.CORRIDOR:
            self._held = doubt
            return None
        if doubt:
            return self._look_around(doubt, seconds)
        assert trip
        if route and estimate and not route.is_at_end and not trip.inside_s:
            top_m_s = self._controller.top_m_s(free_m, self.safety.sees_obstacles)
            wanted = self._controller.pursue(route, estimate.pose, top_m_s)
        elif route and not trip.by_policy:
            return self._look_around(_UNSURE_OF_GOAL, seconds)
        else:
            wanted = self._policy_turn(trip)
        self._doubted_s = 0.0
        if self._driven_m > (_FOUND_ON_PATH_M if route and route.is_taught else _FOUND_M):
            self._looked_rad = 0.0
        return wanted

    def _policy_turn(self, trip: _Trip) -> Velocity:
        if self._wall_s() - self._guided_s > _UNGUIDED_S:
            self._held = Fault(Cause.POLICY, "no action from the policy")
        if trip.turn_to_rad is not None:
            if abs(off_rad := wrap_rad(trip.turn_to_rad - self.track.pose.yaw_rad)) > _TURNED_RAD:
                return self._controller.turn(off_rad)
            trip.turn_to_rad = None
        return Velocity()

    def _path_doubt(self, route: Route, estimate: Estimate, aside_m: float) -> Fault | None:
        if not route.is_taught:
            return None
        error_m, corridor_m = estimate.error_across_m(route.yaw_rad), self._drive.corridor_m
        is_held = max(abs(aside_m), error_m) + error_m <= corridor_m
        if is_held and estimate.error_m < max(_MOST_PATH_ERROR_M, corridor_m):
            return None
        if estimate.error_m > corridor_m / 3:
            return _UNSURE_OF_PATH
        text = f"{abs(aside_m):.1f} m from the taught path, and driver.corridor_m is {corridor_m:g}"
        return Fault(Cause.CORRIDOR, text)

    def _look_around(self, doubt: Fault, seconds: float) -> Velocity | None:
        self._doubted_s += seconds
        if doubt == _UNSURE_OF_GOAL and self._doubted_s < _ARRIVING_S:
            return Velocity()
        self._held, self._driven_m = doubt, 0.0
        if self._doubted_s < _PAUSE_S:
            return None
        self._looked_rad += abs(self.velocity.left_rad_s) * seconds
        turns = self._drive.look_around_turns
        if turns and self._pose_check.jump_m is not None:
            turns += _PROVING_TURNS
        if self._looked_rad >= math.tau * turns:
            self._fail(f"{doubt.text}, even after looking around")
            return Velocity()
        return Velocity(0.0, min(_LOOKING_RAD_S, self._drive.max_turn_rad_s))

    def _free_m(self, trip: _Trip, route: Route, pose: Pose, seconds: float) -> float:
        """How far the robot may go along the route; zero while it waits at an obstacle."""
        if not self.safety.sees_obstacles:
            return math.inf
        blocked_m = self._controller.blocked_at_m(route, pose, self.track.pose)
        free_m = math.inf if blocked_m is None else blocked_m - self._drive.obstacle_gap_m
        self._clear_s = 0.0 if free_m < SWEEP_M else self._clear_s + seconds
        if self._clear_s >= _CLEAR_S:
            self._blocked_s = 0.0
            return free_m
        self._blocked_s += seconds
        if self._blocked_s > self._drive.obstacle_wait_s and blocked_m is not None:
            [place_m] = as_complex(route.ahead([blocked_m + 1]))
            self._avoid(trip, [*trip.obstacles, place_m])
            self._blocked_s, detour = 0.0, self.router.route(pose, trip.goal)
            if detour:
                trip.route, trip.by_policy = detour, False
            else:  # the trip remembers them, or it would shuttle between two blocked ways
                self.router.set_obstacles([])
        return 0.0

    def _avoid(self, trip: _Trip, obstacles: list[complex]) -> None:
        trip.obstacles, trip.least_left_m = obstacles, math.inf
        self.router.set_obstacles(obstacles)
