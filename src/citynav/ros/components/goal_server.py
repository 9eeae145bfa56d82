"""The courier node's topics for taking orders and announcing what became of them."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from pydantic import BaseModel, Field, FiniteFloat
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Empty, String, UInt32

from citynav.city.store import City
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks import TaskStep
from citynav.envs.waypoints import GoalStatus, WaypointQueue, new_id
from citynav.envs.world import Poses
from citynav.errors import CitynavError, parsing
from citynav.ros.components.base_node import BEAT_S, latched
from citynav.ros.components.saved_state import SavedState
from citynav.ros.components.step_node import StepNode
from citynav.ros.components.trip_monitor import TripMonitor, check_latest
from citynav.ros.interfaces.diagnostics import ERROR, OK, WARN, Health
from citynav.ros.interfaces.parameters import CourierParameters
from citynav.settings import Settings, validate

_FEEDBACK_S = 0.5


class _Request(Settings):
    id: str = Field(default="", max_length=64, coerce_numbers_to_str=True)
    lat: float | None = None
    lng: float | None = None
    cancel: bool = False
    refused: str = ""  # by the localiser, of a photograph
    received_ns: int = 0  # when the localiser received that


class _DriverStatus(BaseModel):
    trip: int
    failure: str
    travelled_m: FiniteFloat
    driver: str = ""
    cancelled: bool = False


class GoalServer:
    def __init__(self, node: StepNode, city: City, given: CourierParameters) -> None:
        self._node, self._frame, self._frame_name = node, city.graph.frame, given.frame
        self._status = node.create_publisher(String, "goal_status", latched(100))
        self._feedback = node.create_publisher(String, "goal_feedback", 10)
        self._trips = node.create_publisher(UInt32, "trip", latched(1))
        self._health, self._told_trip, self._saved = Health("no goal"), -1, SavedState("orders")
        seed, is_robot = stream_seed(given.seed, Stream.GOALS), given.errands == "wait"
        self._waypoints = WaypointQueue(
            city, given, not is_robot, seed, self._announce, not is_robot
        )
        self._monitor = TripMonitor(node, city, given, self._waypoints) if is_robot else None
        if saved := self._saved.read():
            self._waypoints.resume(saved)
        else:
            self._waypoints.order(given.stops)
        self._tell_trip()
        self._obeyed_ns = 0
        handlers: list[tuple[type, str, Callable[[Any, int], None]]] = [
            (NavSatFix, "goal_fix", self._order_fix),
            (PoseStamped, "goal_pose", self._order_pose),
            (String, "goal_request", self._request),
            (Empty, "goal_cancel", lambda _, received_ns: self._cancel(received_ns)),
        ]
        if self._monitor:
            handlers += [*self._monitor.handlers, (String, "driver_status", self._hear_driver)]
            node.every(BEAT_S, partial(node.heart(), "courier"))
        for kind, name, handler in handlers:
            node.create_subscription(kind, name, partial(self._handle, handler), 10)
        node.every(_FEEDBACK_S, self._give_feedback)

    def step(self, poses: Poses) -> tuple[TaskStep, np.ndarray]:
        if len(poses.node) != 1:
            raise CitynavError(f"errands are for one agent, and pose has {len(poses.node)}")
        told = self._waypoints.step(poses)
        self._tell_trip()
        return told

    def health(self) -> Health:
        return self._health._replace(values={"trip": self._waypoints.trip})

    def _handle(
        self, handler: Callable[[Any, int], None], message: Any, info: dict[str, Any]
    ) -> None:
        try:
            handler(message, info["received_timestamp"])
        except CitynavError as error:
            self._node.warn_of_drop(error)
        self._tell_trip()

    def _go(self, place: tuple[float, float], received_ns: int, name: str = "") -> None:
        check_latest(received_ns, self._obeyed_ns)
        trips = self._waypoints.trips
        self._waypoints.request(place, name)
        if self._waypoints.trips != trips:
            self._obeyed_ns = received_ns

    def _cancel(self, received_ns: int) -> None:
        check_latest(received_ns, self._obeyed_ns)
        self._obeyed_ns = received_ns
        self._waypoints.cancel()

    def _hear_driver(self, message: String, _received_ns: int) -> None:
        assert self._monitor
        with parsing("a message on topic driver_status"):
            status = _DriverStatus.model_validate_json(message.data)
        if status.trip and status.trip == self._waypoints.trip:
            if status.cancelled:
                self._waypoints.cancel()
            elif status.failure:
                self._waypoints.end("failed", status.failure)
        self._monitor.travel(status.driver, status.travelled_m)

    def _order_fix(self, goal: NavSatFix, received_ns: int) -> None:
        """A message that is written by hand has no status, which is not the same as no fix."""
        if goal.status.status == NavSatStatus.STATUS_NO_FIX:
            self._refuse("its receiver had no fix")
        else:
            self._go((goal.latitude, goal.longitude), received_ns)

    def _order_pose(self, goal: PoseStamped, received_ns: int) -> None:
        if goal.header.frame_id not in ("", self._frame_name):
            return self._refuse(f"it is in frame {goal.header.frame_id}, not {self._frame_name}")
        with np.errstate(invalid="ignore"):
            lat_deg, lng_deg = self._frame.to_lat_lng(_xy_m(goal.pose.position))
        self._go((float(lat_deg), float(lng_deg)), received_ns)

    def _request(self, message: String, received_ns: int) -> None:
        try:
            with parsing("the request"):
                request = validate(_Request, json.loads(message.data))
        except CitynavError as error:
            return self._refuse(str(error)[:200])
        if request.cancel and request.id:
            self._waypoints.cancel(request.id)
        elif request.cancel:
            self._cancel(received_ns)
        elif request.lat is None or request.lng is None:
            self._refuse(request.refused or "it needs lat and lng", request.id)
        else:
            self._go((request.lat, request.lng), request.received_ns or received_ns, request.id)

    def _refuse(self, reason: str, name: str = "") -> None:
        self._announce(GoalStatus("refused", None, reason, name or new_id()))

    def _tell_trip(self) -> None:
        waypoints = self._waypoints
        if waypoints.trip != self._told_trip:
            self._told_trip = waypoints.trip
            self._trips.publish(UInt32(data=self._told_trip))
            self._save()
            if self._monitor:
                self._monitor.begin()

    def _save(self) -> None:
        self._saved.write(self._waypoints.memory())

    def _distance_m(self, name: str) -> float | None:
        """Along the streets where a route is known, and otherwise in a straight line."""
        waypoints = self._waypoints
        if not waypoints.trip or name != waypoints.present.id:
            return None
        if self._monitor and not self._monitor.is_located:
            return None
        left_m = self._monitor.left_m if self._monitor else None
        left_m = waypoints.distance_m if left_m is None else left_m
        return round(left_m, 1) if math.isfinite(left_m) else None

    def _give_feedback(self) -> None:
        self._save()
        if self._waypoints.trip:
            name = self._waypoints.present.id
            fields = {"id": name, "distance_m": self._distance_m(name)}
            self._feedback.publish(String(data=json.dumps(fields)))

    def _announce(self, status: GoalStatus) -> None:
        lat_deg, lng_deg = status.place or (None, None)
        fields = {"state": status.state, "lat": lat_deg, "lng": lng_deg, "reason": status.reason}
        fields |= {"id": status.id, "distance_m": self._distance_m(status.id)}
        self._status.publish(String(data=json.dumps(fields)))
        text = f"goal {status.state}: " + (status.reason or f"{lat_deg:.6f}, {lng_deg:.6f}")
        level = ERROR if status.state == "failed" else WARN if status.reason else OK
        is_news, self._health = text != self._health.message, Health(text, level=level)
        if is_news and status.reason:
            self._node.get_logger().warning(text)
        elif is_news:
            self._node.get_logger().info(text)


def _xy_m(point: Any) -> np.ndarray:
    return np.array([point.x, point.y])
