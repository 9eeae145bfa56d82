"""The courier node's topics for taking orders and announcing what became of them."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from geometry_msgs.msg import PointStamped, PoseStamped
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Empty, String, UInt32

from citynav.city.store import City
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks.task import TaskStep
from citynav.envs.tasks.waypoints import GoalStatus, WaypointQueue
from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.ros.components.base_node import BEAT_S, latched
from citynav.ros.components.step_node import StepNode
from citynav.ros.interfaces.diagnostics import OK, WARN, Health
from citynav.ros.interfaces.parameters import CourierParameters


class GoalServer:
    def __init__(self, node: StepNode, city: City, given: CourierParameters) -> None:
        self._log, self._frame, self._frame_name = node.get_logger(), city.graph.frame, given.frame
        self._status = node.create_publisher(String, "goal_status", latched(100))
        self._trips = node.create_publisher(UInt32, "trip", latched(1))
        self._health, self._told_trip = Health("no goal"), -1
        seed = stream_seed(given.seed, Stream.GOALS)
        self._waypoints = WaypointQueue(
            city, given, given.errands == "wander", seed, self._announce
        )
        self._waypoints.order(given.stops)
        self._tell_trip()
        handlers: list[tuple[type, str, Callable[[Any], None]]] = [
            (NavSatFix, "goal_fix", self._order_fix),
            (PoseStamped, "goal_pose", self._order_pose),
            (Empty, "goal_cancel", lambda _: self._waypoints.cancel()),
            (PointStamped, "position", lambda at: self._waypoints.locate(_xy_m(at.point))),
        ]
        for kind, name, handler in handlers:
            node.create_subscription(kind, name, partial(self._handle, handler), 10)
        node.every(BEAT_S, partial(node.heart(), "courier"))

    def step(self, poses: Poses) -> tuple[TaskStep, np.ndarray]:
        if len(poses.node) != 1:
            raise CitynavError(f"errands are for one agent, and pose has {len(poses.node)}")
        told = self._waypoints.step(poses)
        self._tell_trip()
        return told

    def health(self) -> Health:
        return self._health._replace(values={"trip": self._waypoints.trip})

    def _handle(self, handler: Callable[[Any], None], message: Any) -> None:
        handler(message)
        self._tell_trip()

    def _order_fix(self, goal: NavSatFix) -> None:
        """A message that is written by hand has no status, which is not the same as no fix."""
        if goal.status.status == NavSatStatus.STATUS_NO_FIX:
            self._announce(GoalStatus("refused", None, "its receiver had no fix"))
        else:
            self._waypoints.order([(goal.latitude, goal.longitude)])

    def _order_pose(self, goal: PoseStamped) -> None:
        if goal.header.frame_id not in ("", self._frame_name):
            reason = f"it is in frame {goal.header.frame_id}, not {self._frame_name}"
            self._announce(GoalStatus("refused", None, reason))
            return
        with np.errstate(invalid="ignore"):
            lat_deg, lng_deg = self._frame.to_lat_lng(_xy_m(goal.pose.position))
        self._waypoints.order([(float(lat_deg), float(lng_deg))])

    def _tell_trip(self) -> None:
        if self._waypoints.trip != self._told_trip:
            self._told_trip = self._waypoints.trip
            self._trips.publish(UInt32(data=self._told_trip))

    def _announce(self, status: GoalStatus) -> None:
        lat_deg, lng_deg = status.place or (None, None)
        fields = {"state": status.state, "lat": lat_deg, "lng": lng_deg, "reason": status.reason}
        self._status.publish(String(data=json.dumps(fields)))
        text = f"goal {status.state}: " + (status.reason or f"{lat_deg:.6f}, {lng_deg:.6f}")
        self._health = Health(text, level=WARN if status.reason else OK)
        if status.reason:
            self._log.warning(text)
        else:
            self._log.info(text)


def _xy_m(point: Any) -> np.ndarray:
    return np.array([point.x, point.y])
