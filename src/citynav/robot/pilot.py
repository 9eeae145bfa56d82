"""Deciding a robot's velocity at each moment, and when its trip has failed."""

import math
import time
from collections.abc import Callable

from pydantic import Field

from citynav.robot.interlock import EMERGENCY, INACTIVE, Interlock, InterlockSettings
from citynav.robot.localiser import Estimate
from citynav.robot.motion_check import MotionCheck
from citynav.robot.odometry import ORIGIN, Pose, Track, Velocity, advance
from citynav.robot.pose_check import PoseCheck
from citynav.robot.routes import Route
from citynav.robot.steering import MoveSettings, Stepper, pursue, ramp, way_along

NO_GOAL, LOST, UNSURE = "no goal", "lost", "at the goal, but not sure of it"
CANCELLED = "the trip is cancelled"
_LONGEST_TICK_S = 0.25
_PAUSE_S = 1.0  # before it looks around: a view may only have been blocked
_LOOKING_RAD_S = 0.5
_PROVING_TURNS = 1.2  # more, for a robot that has found itself somewhere unexpected
_UNGUIDED_S = 5.0
_FOUND_M = 20.0  # that it must drive before it may look around afresh


class PilotSettings(MoveSettings, InterlockSettings):
    patience_s: float = Field(default=60.0, gt=0)
    """The goal fails once a fault has kept the robot standing for this long."""
    look_around_turns: float = Field(default=2.0, ge=0, le=20)
    """How often a robot that is lost turns round on the spot, before the goal fails."""


class Pilot:
    """A fault stops it at once. All other changes of velocity keep to the accelerations."""

    def __init__(
        self, settings: PilotSettings, wall_s: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._wall_s = settings, wall_s
        self.interlock, self.check = Interlock(settings, wall_s), MotionCheck()
        self.track, self._pose_check = Track(), PoseCheck()
        self.velocity, self._steered_s = Velocity(), math.nan
        self._fix: tuple[Pose, Pose] | None = None  # one moment's pose on the map, and on the track
        self._routes: dict[int, Route] = {}
        self._stepper: Stepper | None = None
        self._look_counts = self.looking = False
        self.trip, self._trip_start_m = 0, 0.0
        self.begin(0)

    def begin(self, trip: int) -> None:
        """Trip 0 is none."""
        self.trip, self.failure, self._doubt = trip, "", ""
        self.is_cancelled = self.is_searching = False
        self._trip_start_m = self.check.travelled_m if trip else self._trip_start_m
        self._hindered_s, self._doubted_s, self._looked_rad = math.inf, 0.0, 0.0
        self._driven_m, self._look_counts = 0.0, False
        self._stepper, self._guided_s = None, self._wall_s()
        self.check.retry()

    def cancel(self) -> None:
        """Stand still for the rest of this trip, whether or not the courier has heard of that."""
        self.is_cancelled, self.is_searching = bool(self.trip), False

    def search(self) -> None:
        """With no goal, turn on the spot until the localiser knows the place."""
        if not (self.trip or self.is_searching or self._fault):
            self.begin(0)
            self.is_searching = True

    def hear(self, beat: str) -> None:
        self.interlock.hear(beat)
        if beat in ("camera", "camera still"):
            self.check.see(has_changed=beat == "camera")

    def measure(self, time_s: float, reading: Pose, reported: Velocity) -> None:
        if motion := self.track.add(time_s, reading):
            self.interlock.hear("odometry")
            self.check.measure(motion, reported)

    def locate(self, time_s: float, estimate: Estimate) -> None:
        """On the map."""
        self._fix = estimate.pose, self.track.at(time_s)
        self._pose_check.locate(estimate, self._fix[1])

    def follow(self, trip: int, route: Route | None) -> None:
        self._routes = {trip: route} if route else {}

    @property
    def hindrance(self) -> str | None:
        if fault := self._fault:
            return fault
        if not self.trip:
            return (self._place_doubt and (self.failure or self._doubt)) or NO_GOAL
        return CANCELLED if self.is_cancelled else self.failure or self._doubt or self._stall

    @property
    def trip_travelled_m(self) -> float:
        """On the present trip, or the last."""
        return self.check.travelled_m - self._trip_start_m

    @property
    def way_ahead(self) -> list[Pose]:
        """In the base's odometry frame, from the robot on; empty while it must not move."""
        if self.hindrance or self.track.reading is None:
            return []
        motions = self._stepper.way_ahead if self._stepper else []
        if (route := self._routes.get(self.trip)) and (pose := self._pose):
            motions = way_along(route, pose)
        return [self.track.reading.then(motion) for motion in (ORIGIN, *motions)]

    def wants_look(self) -> bool:
        """True once for each of the policy's steps, when the robot is ready for it."""
        if self.looking or self._has_route:
            return False
        is_ready = self._stepper.wants_look if self._stepper else self.hindrance == NO_GOAL
        self.looking, self._look_counts = is_ready, self._stepper is not None
        return is_ready

    def take(self, action: int) -> None:
        """The answer to a look. It is void if the robot has had to stop since."""
        if self.looking and self._look_counts and self._stepper:
            self._stepper.take(action)
        self.looking = False

    def steer(self, now_s: float) -> Velocity:
        seconds = min(now_s - self._steered_s, _LONGEST_TICK_S) if now_s > self._steered_s else 0.0
        self._steered_s = now_s
        self.interlock.tick(now_s)
        self._account(now_s, seconds)
        fault = self._fault
        if fault or self.failure or not self._place_doubt:
            self.is_searching = False
        is_guided = (
            self._routes.get(self.trip) and self._fix if self._has_route else not self.looking
        )
        if is_guided or fault or self._place_doubt:
            self._guided_s = self._wall_s()
        self._mind_patience(fault or self._stall)
        wanted = None if fault else self._wanted(seconds)
        if wanted is None or self.hindrance:
            self._stepper, self._look_counts = None, False
        self.velocity = (
            ramp(self.velocity, wanted, seconds, self._settings) if wanted else Velocity()
        )
        return self.velocity

    @property
    def _fault(self) -> str | None:
        return self.interlock.hindrance or self.check.fault

    @property
    def _place_doubt(self) -> str | None:
        if self.interlock.is_lost:
            return LOST
        if (jump_m := self._pose_check.jump_m) is not None:
            return f"the pose has jumped by {jump_m:,.0f} m or turned, and the odometry has not"
        return None

    @property
    def _has_route(self) -> bool:
        return self._settings.guide == "route"

    @property
    def _stall(self) -> str | None:
        if self._wall_s() - self._guided_s < _UNGUIDED_S:
            return None
        return "no route from the courier" if self._has_route else "no action from the policy"

    @property
    def _pose(self) -> Pose | None:
        return self._fix and self._fix[0].then(self._fix[1].to(self.track.pose))

    def _account(self, now_s: float, seconds: float) -> None:
        """For the command that has been in force."""
        if self._settings.open_loop:
            reading = advance(self.track.reading or ORIGIN, self.velocity, seconds)
            self.check.measure(self.track.add(now_s, reading) or ORIGIN, Velocity())
        self.check.command(self.velocity, seconds)
        self._driven_m += self.velocity.forward_m_s * seconds

    def _mind_patience(self, fault: str | None) -> None:
        if fault is None and self.check.stalls:  # it is only trying again
            return
        if fault in (None, EMERGENCY, INACTIVE) or not (self.trip and self.interlock.has_started):
            self._hindered_s = math.inf
            return
        self._hindered_s = min(self._hindered_s, self._wall_s())
        if self._wall_s() - self._hindered_s > self._settings.patience_s:
            self.failure = self.failure or fault or ""

    def _wanted(self, seconds: float) -> Velocity | None:
        """None to stop at once."""
        if not (self.trip or self.is_searching) or self.failure or self.is_cancelled:
            self._doubt = ""
            return Velocity()
        if doubt := self._place_doubt:
            return self._look_around(doubt, seconds)
        if not self._has_route:
            self._stepper = self._stepper or Stepper(self._settings, self.track.pose)
            wanted = self._stepper.steer(self.track.pose)
        elif (route := self._routes.get(self.trip)) and (pose := self._pose):
            if (pursuit := pursue(route, pose, self._settings)) is None:
                return self._look_around(UNSURE, seconds)
            wanted = pursuit
        else:
            wanted = Velocity()
        self._doubt, self._doubted_s = "", 0.0
        if self._driven_m > _FOUND_M:
            self._looked_rad = 0.0
        return wanted

    def _look_around(self, doubt: str, seconds: float) -> Velocity | None:
        self._doubt, self._driven_m = doubt, 0.0
        self._doubted_s += seconds
        if self._doubted_s < _PAUSE_S:
            return Velocity() if doubt == UNSURE else None
        self._looked_rad += abs(self.velocity.left_rad_s) * seconds
        turns = self._settings.look_around_turns
        if turns and self._pose_check.jump_m is not None:
            turns += _PROVING_TURNS
        if self._looked_rad >= math.tau * turns:
            self.failure = f"{doubt}, even after looking around"
            return Velocity()
        return Velocity(0.0, min(_LOOKING_RAD_S, self._settings.max_turn_rad_s))
