"""Nav2's actions, turned into requests to the courier."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from rclpy.action import ActionServer, CancelResponse
from rclpy.action.server import ServerGoalHandle
from rclpy.duration import Duration
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.task import Future
from std_msgs.msg import String

from citynav.city.store import open_city
from citynav.errors import CitynavError
from citynav.robot.follower import Ending, Follower, Miss, Tour
from citynav.ros import has_nav2_actions
from citynav.ros.components.base_node import SPIN_S, BaseNode, Spin, latched
from citynav.ros.interfaces.diagnostics import OK, WARN, Health
from citynav.ros.interfaces.parameters import Nav2ActionsParameters

_TICK_S = 0.1
_PARTING_S = 0.8  # for the last result to be delivered, and the last cancel repeated
_LONGEST_S = 2**31 - 1  # that a Duration holds
_FARTHEST_M = 3e38  # that a float32 holds
_UNKNOWN_CODE = 9000  # Kilted's, since Jazzy's NavigateToPose names no code but that of success
_STOPPED = "the node nav2_actions was stopped"
_POSE_CODES = {"frame": "TF_ERROR", "unanswered": "TIMEOUT"}
_WAYPOINT_CODES = {"invalid": "NO_WAYPOINTS_GIVEN", "missed": "STOP_ON_MISSED_WAYPOINT"}


@dataclass
class _Goal:
    handle: ServerGoalHandle
    tour: Tour
    feedback: Callable[[], Any]
    ended: Future = field(default_factory=Future)


class Nav2ActionsNode(BaseNode):
    def __init__(self) -> None:
        actions = _import_actions()
        super().__init__("nav2_actions")
        given = self._given = self.declare(Nav2ActionsParameters)
        self._frame = open_city(given.city).graph.frame
        requests = self.create_publisher(String, "goal_request", 10)
        follower = self._follower = Follower(
            lambda text: requests.publish(String(data=text)), given.patience_s, self.now_s
        )
        self._goals: list[_Goal] = []
        self._pose: PoseStamped | None = None
        self._health, self._is_stopping = Health("no goal"), False
        self._listen("goal_status", follower.hear_status, latched(100))
        self._listen("goal_feedback", follower.hear_feedback, QoSProfile(depth=10))
        self.create_subscription(
            PoseWithCovarianceStamped, "localiser/pose", self._locate, qos_profile_sensor_data
        )
        self._to_pose = actions.NavigateToPose
        self._waypoints: Any = getattr(actions, "FollowGPSWaypoints", None)  # Humble has none
        self._serve(self._to_pose, "navigate_to_pose", self._navigate)
        if self._waypoints:
            self._serve(self._waypoints, "follow_gps_waypoints", self._follow)
        self.every(_TICK_S, self._tick)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        super().run(spin, interrupted)
        self._is_stopping = True
        if self._follower.is_idle and not self._goals:
            return
        self._follower.abandon(_STOPPED)
        deadline_s = time.monotonic() + _PARTING_S
        while time.monotonic() < deadline_s:
            spin(SPIN_S)

    def health(self) -> Health:
        if tour := self._follower.tour:
            return Health("following a goal", {"waypoint": tour.waypoint})
        return self._health

    def _serve(self, kind: type, name: str, execute: Callable[[ServerGoalHandle], Any]) -> None:
        """A rejection cannot say why, so a bad goal is accepted and then aborted."""
        ActionServer(self, kind, name, execute, cancel_callback=lambda _: CancelResponse.ACCEPT)

    async def _navigate(self, handle: ServerGoalHandle) -> Any:
        goal, frame = handle.request.pose, self._given.frame
        if goal.header.frame_id in ("", frame):
            xy_m = _xy_m(goal)
            with np.errstate(invalid="ignore"):
                lat_deg, lng_deg = self._frame.to_lat_lng(xy_m)
            tour = Tour([(float(lat_deg), float(lng_deg))])
            ending = await self._drive(handle, tour, partial(self._progress, xy_m, self.now_s()))
        else:
            ending = Ending("frame", f"the pose is in frame {goal.header.frame_id}, not {frame}")
        return self._finish(handle, ending, self._to_pose.Result(), _POSE_CODES)

    async def _follow(self, handle: ServerGoalHandle) -> Any:
        goal, kind = handle.request, self._waypoints
        places = [(pose.position.latitude, pose.position.longitude) for pose in goal.gps_poses]
        tour = Tour(places, goal.goal_index, goal.number_of_loops, self._given.stop_on_failure)
        ending = await self._drive(
            handle, tour, lambda: kind.Feedback(current_waypoint=tour.waypoint)
        )
        if ending.outcome == "missed":
            ending = ending._replace(reason=f"waypoint {tour.waypoint} {ending.reason}")
        missed = [self._missed(miss, goal.gps_poses[miss.waypoint]) for miss in tour.missed]
        return self._finish(handle, ending, kind.Result(missed_waypoints=missed), _WAYPOINT_CODES)

    async def _drive(
        self, handle: ServerGoalHandle, tour: Tour, feedback: Callable[[], Any]
    ) -> Ending:
        if self._is_stopping:
            return Ending("interrupted", _STOPPED)
        goal = _Goal(handle, tour, feedback)
        self._goals.append(goal)
        self._follower.start(tour)
        return await goal.ended

    def _tick(self) -> None:
        for goal in self._goals:
            if goal.handle.is_cancel_requested and goal.tour is self._follower.tour:
                self._follower.cancel()
        self._follower.tick()
        for goal in self._goals:
            if goal.tour.ending:
                goal.ended.set_result(goal.tour.ending)
            else:
                goal.handle.publish_feedback(goal.feedback())
        self._goals = [goal for goal in self._goals if not goal.tour.ending]

    def _finish(
        self, handle: ServerGoalHandle, ending: Ending, result: Any, codes: dict[str, str]
    ) -> Any:
        if ending.outcome == "interrupted" and handle.is_cancel_requested:
            ending = Ending("cancelled")  # a client often cancels and sends its next goal at once
        if ending.outcome == "done":
            handle.succeed()
        elif ending.outcome == "cancelled":
            handle.canceled()
        else:
            handle.abort()
            code = _code(result, codes.get(ending.outcome, "UNKNOWN"))
            _fill(result, error_code=code, error_msg=ending.reason)
        text = f"goal aborted: {ending.reason}" if ending.reason else f"goal {ending.outcome}"
        self._health = Health(text, level=WARN if ending.reason else OK)
        if ending.reason:
            self.get_logger().warning(text)
        return result

    def _progress(self, goal_xy_m: np.ndarray, started_s: float) -> Any:
        distance_m = self._follower.distance_m
        if distance_m is None:  # NaN, since a client would take 0 for arrival
            distance_m = math.dist(goal_xy_m, _xy_m(self._pose)) if self._pose else math.nan
        return self._to_pose.Feedback(
            current_pose=self._pose or PoseStamped(),
            navigation_time=_duration(self.now_s() - started_s),
            estimated_time_remaining=_duration(self._follower.remaining_s or 0.0),
            distance_remaining=min(distance_m, _FARTHEST_M),
        )

    def _missed(self, miss: Miss, place: Any) -> Any:
        pose = PoseStamped()
        pose.header.frame_id, pose.pose.orientation = self._given.frame, place.orientation
        xy_m = self._frame.to_xy_m(place.position.latitude, place.position.longitude)
        pose.pose.position.x, pose.pose.position.y = xy_m.tolist()
        messages = import_module("nav2_msgs.msg")
        types = self._waypoints.Result.get_fields_and_field_types()
        if "WaypointStatus" in types["missed_waypoints"]:  # since Kilted
            kind = messages.WaypointStatus
            entry = kind(
                waypoint_status=kind.FAILED, waypoint_index=miss.waypoint, waypoint_pose=pose
            )
        else:
            entry = messages.MissedWaypoint(index=miss.waypoint, goal=pose)
        _fill(entry, error_code=_code(self._to_pose.Result, "UNKNOWN"), error_msg=miss.reason)
        return entry

    def _listen(self, name: str, hear: Callable[[str], None], qos: QoSProfile) -> None:
        def receive(message: String) -> None:
            try:
                hear(message.data)
            except CitynavError as error:
                self.get_logger().warning(str(error), throttle_duration_sec=5)

        self.create_subscription(String, name, receive, qos)

    def _locate(self, message: PoseWithCovarianceStamped) -> None:
        self._pose = PoseStamped(header=message.header, pose=message.pose.pose)


def _import_actions() -> Any:
    if not has_nav2_actions():
        raise CitynavError("nav2_msgs is missing: install Nav2's messages and source ROS 2")
    try:
        return import_module("nav2_msgs.action")
    except ImportError as error:
        raise CitynavError(f"nav2_msgs cannot be imported: {error}") from error


def _code(result: Any, name: str) -> int:
    return getattr(result, name, getattr(result, "UNKNOWN", _UNKNOWN_CODE))


def _fill(message: Any, **values: Any) -> None:
    """Those of the fields that this release of nav2_msgs has."""
    for name in values.keys() & message.get_fields_and_field_types().keys():
        setattr(message, name, values[name])


def _duration(span_s: float) -> Any:
    return Duration(seconds=min(max(span_s, 0.0), _LONGEST_S)).to_msg()


def _xy_m(pose: PoseStamped) -> np.ndarray:
    return np.array([pose.pose.position.x, pose.pose.position.y])
