"""Nav2's actions as tours of the navigator, and what `BasicNavigator` waits for."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from rclpy.action import ActionServer, CancelResponse
from rclpy.action.server import ServerGoalHandle
from rclpy.duration import Duration
from rclpy.task import Future

from citynav.city.geodesy import on_earth
from citynav.city.store import City
from citynav.envs.waypoints import Ending, Order, Tour
from citynav.errors import CitynavError
from citynav.robot.navigator import Navigator
from citynav.ros.goals import place_of
from citynav.ros.interfaces.messages import OK, WARN, Health, estimate_message, header, write_pose
from citynav.ros.interfaces.parameters import Nav2ActionsParameters
from citynav.ros.node import SPIN_S, BaseNode, Spin, latched

_TICK_S = 0.1
_PARTING_S = 0.5  # for the last result to be delivered
_PACE_S = 30.0  # long enough to span a turn on the spot
_LEAST_SPEED_M_S = 0.01
_LONGEST_S = 2**31 - 1  # that a Duration holds
_UNKNOWN_CODE = 9000  # Kilted's, since Jazzy's NavigateToPose names no code but that of success
_UNCONFIRMED_M2 = 1e6
_STOPPED = Ending("interrupted", "the node nav2_actions was stopped")
_CODES = {
    "frame": ("TF_ERROR",),
    "invalid": ("NO_WAYPOINTS_GIVEN", "NO_VALID_WAYPOINTS"),
    "missed": ("STOP_ON_MISSED_WAYPOINT",),
}


@dataclass
class _Goal:
    handle: ServerGoalHandle
    tour: Tour
    feedback: Callable[[Tour], Any]
    ended: Future = field(default_factory=Future)


class Nav2ActionsNode(BaseNode):
    def __init__(self, navigator: Navigator, city: City, frame: str) -> None:
        try:
            actions = import_module("nav2_msgs.action")
        except ImportError as error:
            raise CitynavError(f"nav2_msgs cannot be imported: {error}") from error
        super().__init__("nav2_actions")
        self._params, self._navigator = self.declare(Nav2ActionsParameters), navigator
        self._city, self._frame, self._to_pose = city, frame, actions.NavigateToPose
        self._goals: list[_Goal] = []
        self._progress: deque[tuple[float, float]] = deque()  # of time and distance
        self._health, self._is_stopping, self._trip = Health("no goal"), False, 0
        for type_name, name, execute in (
            ("NavigateToPose", "navigate_to_pose", self._navigate),
            ("NavigateThroughPoses", "navigate_through_poses", self._navigate),
            ("FollowWaypoints", "follow_waypoints", self._follow),
            ("FollowGPSWaypoints", "follow_gps_waypoints", self._follow),  # Humble has none
        ):
            if kind := getattr(actions, type_name, None):
                # A rejection cannot say why, so a bad goal is accepted and then aborted.
                accept = {"cancel_callback": lambda _: CancelResponse.ACCEPT}
                ActionServer(self, kind, name, partial(execute, kind), **accept)
        for name in ("amcl", "bt_navigator"):
            self.create_service(GetState, f"{name}/get_state", self._get_state)
        self._poses = self.create_publisher(PoseWithCovarianceStamped, "amcl_pose", latched(1))
        self.create_subscription(PoseWithCovarianceStamped, "initialpose", self._acknowledge, 10)
        self.every(_TICK_S, self._tick)

    @contextmanager
    def running(self, spin: Spin) -> Iterator[None]:
        yield
        self._is_stopping, end_s = True, time.monotonic() + _PARTING_S * bool(self._goals)
        for goal in self._goals:
            if goal.tour is self._navigator.goals.tour:
                self._navigator.goals.cancel()
                goal.tour.ending = _STOPPED
        while time.monotonic() < end_s:
            spin(SPIN_S)

    def destroy_node(self) -> None:
        """Also destroys the action servers, which rclpy forgets, and which would stay in DDS."""
        for server in [each for each in self.waitables if isinstance(each, ActionServer)]:
            server.destroy()
        super().destroy_node()

    def health(self) -> Health:
        if self._goals:
            return Health("following a goal", {"waypoint": self._goals[-1].tour.index})
        return self._health

    def _get_state(self, _request: Any, response: Any) -> Any:
        """Always says active, since goals are taken from the start and wait for the robot."""
        response.current_state = State(id=State.PRIMARY_STATE_ACTIVE, label="active")
        return response

    def _acknowledge(self, initial: PoseWithCovarianceStamped) -> None:
        """Echoes an initial pose, since a client waits for `amcl_pose` before it sends a goal."""
        if not self._navigator.estimate:
            initial.pose.covariance = _UNCONFIRMED_M2 * np.eye(6).ravel()
            self._poses.publish(initial)

    async def _navigate(self, kind: Any, handle: ServerGoalHandle) -> Any:
        goal = handle.request
        poses = [goal.pose] if kind is self._to_pose else getattr(goal.poses, "goals", goal.poses)
        tour = self._tour(poses, ends_at=("refused", "failed"))
        ending = await self._drive(handle, tour, partial(self._feedback, kind, self.now_s()))
        return self._finish(handle, ending, kind.Result())

    async def _follow(self, kind: Any, handle: ServerGoalHandle) -> Any:
        goal, ends_at = handle.request, ("refused", "failed") * self._params.stop_on_failure
        poses = goal.poses if hasattr(goal, "poses") else [*map(self._on_map, goal.gps_poses)]
        start = {
            "index": getattr(goal, "goal_index", 0),
            "loops": getattr(goal, "number_of_loops", 0),
        }
        tour = self._tour(poses, ends_at=ends_at, **start)
        ending = await self._drive(
            handle, tour, lambda _: kind.Feedback(current_waypoint=tour.index)
        )
        if ending.outcome == "missed":
            ending = ending._replace(reason=f"waypoint {tour.index} {ending.reason}")
        missed = [self._missed(kind, index, poses[index], why) for index, why in tour.missed]
        return self._finish(handle, ending, kind.Result(missed_waypoints=missed))

    def _on_map(self, place: Any) -> PoseStamped:
        pose, position = PoseStamped(header=header(0, self._frame)), place.position
        is_place = on_earth(position.latitude, position.longitude)
        xy_m = self._city.graph.frame.to_xy_m(position.latitude, position.longitude)
        pose.pose.position.x, pose.pose.position.y = xy_m.tolist() if is_place else (math.nan,) * 2
        pose.pose.orientation = place.orientation
        return pose

    def _tour(self, poses: Sequence[PoseStamped], **options: Any) -> Tour:
        """The tour of those poses, which has ended already if one of them is invalid."""
        places = [place_of(pose, self._city) for pose in poses]
        orders = [Order(place, tolerance_m=self._params.tolerance_m) for place in places]
        tour = Tour(orders, is_resumed=False, **options)
        if others := {pose.header.frame_id for pose in poses} - {"", self._frame}:
            tour.ending = Ending("frame", f"a pose is in frame {min(others)}, not {self._frame}")
        elif wrong := [place for place in places if not on_earth(*place)]:
            tour.ending = Ending("invalid", "{}, {} is no position".format(*wrong[0]))
        return tour

    async def _drive(
        self, handle: ServerGoalHandle, tour: Tour, feedback: Callable[[Tour], Any]
    ) -> Ending:
        if self._is_stopping or tour.ending:
            return tour.ending or _STOPPED
        self._goals.append(goal := _Goal(handle, tour, feedback))
        self._navigator.goals.follow(tour)
        return await goal.ended

    def _tick(self) -> None:
        queue, now_s = self._navigator.goals, self.now_s()
        if queue.trip != self._trip:
            self._trip, self._progress = queue.trip, deque()
        if estimate := self._navigator.estimate:
            self._poses.publish(estimate_message(header(now_s, self._frame), estimate))
            self._progress.append((now_s, self._navigator.distance_m))
            while not 0 <= now_s - self._progress[0][0] <= _PACE_S:
                self._progress.popleft()
        for goal in self._goals:
            if goal.handle.is_cancel_requested and goal.tour is queue.tour:
                queue.cancel()
            if goal.tour.ending:
                goal.ended.set_result(goal.tour.ending)
            else:
                goal.handle.publish_feedback(goal.feedback(goal.tour))
        self._goals = [goal for goal in self._goals if not goal.ended.done()]

    def _finish(self, handle: ServerGoalHandle, ending: Ending, result: Any) -> Any:
        if ending.outcome in ("cancelled", "interrupted") and handle.is_cancel_requested:
            ending = Ending("cancelled")  # a client often cancels and sends its next goal at once
            handle.canceled()
        elif ending.outcome == "done":
            handle.succeed()
        else:
            ending = ending._replace(reason=ending.reason or "cancelled, by someone else")
            handle.abort()
            code = _code(result, *_CODES.get(ending.outcome, ()))
            _fill(result, error_code=code, error_msg=ending.reason)
        text = f"goal aborted: {ending.reason}" if ending.reason else f"goal {ending.outcome}"
        self._health = Health(text, level=WARN if ending.reason else OK)
        if ending.reason:
            self.get_logger().warning(text)
        return result

    def _feedback(self, kind: Any, started_s: float, tour: Tour) -> Any:
        """Builds feedback. An unknown distance is NaN, since a client would take 0 for arrival."""
        places = np.transpose([order.place for order in tour.orders[tour.index :]])
        later_m = np.linalg.norm(np.diff(self._city.graph.frame.to_xy_m(*places), axis=0), axis=1)
        distance_m, pose = self._navigator.distance_m + later_m.sum(), PoseStamped()
        if estimate := self._navigator.estimate:
            pose.header = header(self.now_s(), self._frame)
            write_pose(pose.pose, estimate.pose)
        speed_m_s = 0.0
        if len(self._progress) > 1:
            (then_s, then_m), (now_s, now_m) = self._progress[0], self._progress[-1]
            speed_m_s = (then_m - now_m) / max(now_s - then_s, _TICK_S)
        is_nearing = speed_m_s >= _LEAST_SPEED_M_S and estimate
        feedback = kind.Feedback(
            current_pose=pose,
            navigation_time=_duration(self.now_s() - started_s),
            estimated_time_remaining=_duration(distance_m / speed_m_s if is_nearing else 0.0),
            distance_remaining=float(distance_m),
        )
        _fill(feedback, number_of_poses_remaining=min(len(tour.orders) - tour.index, 2**15 - 1))
        return feedback

    def _missed(self, kind: Any, index: int, pose: PoseStamped, reason: str) -> Any:
        messages = import_module("nav2_msgs.msg")
        entry_type = kind.Result.get_fields_and_field_types()["missed_waypoints"]
        if "int32" in entry_type:  # on Humble
            return index
        if "WaypointStatus" in entry_type:  # since Kilted
            status = messages.WaypointStatus
            entry = status(waypoint_status=status.FAILED, waypoint_index=index, waypoint_pose=pose)
        else:
            entry = messages.MissedWaypoint(index=index, goal=pose)
        _fill(entry, error_code=_code(self._to_pose.Result), error_msg=reason)
        return entry


def _code(result: Any, *names: str) -> int:
    """The first of those error codes that the action defines."""
    found = (getattr(result, name) for name in (*names, "UNKNOWN") if hasattr(result, name))
    return next(found, _UNKNOWN_CODE)


def _fill(message: Any, **values: Any) -> None:
    """Sets those of the fields that this release of nav2_msgs has."""
    for name in values.keys() & message.get_fields_and_field_types().keys():
        setattr(message, name, values[name])


def _duration(span_s: float) -> Any:
    return Duration(seconds=min(max(span_s, 0.0), _LONGEST_S)).to_msg()
