"""A courier's topics for taking orders and announcing what became of them."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from pydantic import Field
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Empty, String, UInt32

from citynav.city.store import City
from citynav.envs.waypoints import GoalQueue, GoalState, GoalStatus, Order, Stops, Tour, new_id
from citynav.errors import CitynavError, parsing
from citynav.ros.interfaces.messages import ERROR, OK, WARN, Health
from citynav.ros.node import SavedState, latched
from citynav.ros.steps import StepNode
from citynav.settings import Settings, validate

Handler = Callable[[Any, int], None]  # of a message, and when it was received
_FEEDBACK_S, _REFUSAL_S = 0.5, 6.0
_OVERTAKEN_NS = 5 * 10**9  # beyond which the clock must have been set back


class _Request(Settings):
    id: str = Field(default="", max_length=64, coerce_numbers_to_str=True)
    lat: float | None = None
    lng: float | None = None
    place: str = Field(default="", coerce_numbers_to_str=True)
    cancel: bool = False
    refused: str = ""  # by the localiser, of a photograph
    received_ns: int = 0  # when the localiser received that


def check_latest(received_ns: int, obeyed_ns: int) -> None:
    """Refuses an order older than the last one obeyed, since topics are not read in order."""
    if 0 < obeyed_ns - received_ns < _OVERTAKEN_NS:
        raise CitynavError("an order that a later one has replaced")


class GoalTopics:
    """Connects a `GoalQueue` to topics. Make `announce` its listener, and then `serve` it."""

    def __init__(self, node: StepNode, city: City, frame_name: str) -> None:
        self._node, self._city, self._frame_name = node, city, frame_name
        self._status = node.create_publisher(String, "goal_status", latched(100))
        self._feedback = node.create_publisher(String, "goal_feedback", 10)
        self._states = node.create_publisher(String, "goal_state", latched(1))
        self._trips = node.create_publisher(UInt32, "trip", latched(1))
        self._health, self._state = Health("no goal"), GoalState()
        self._saved = SavedState("orders")
        self._published_trip, self._refused_s, self.obeyed_ns = -1, -math.inf, 0

    def serve(
        self,
        goals: GoalQueue,
        stops: Stops,
        distance_m: Callable[[], float],
        cancel: Callable[[], None],
    ) -> None:
        """Starts taking orders. `stops` are the first, unless saved orders are resumed."""
        self._goals, self._distance_m, self._cancel_all = goals, distance_m, cancel
        self.is_resumed = bool(saved := self._saved.read())
        if saved:
            self.obeyed_ns, last, memory = saved
            self._state.trip = last and GoalStatus(**last)
            goals.resume(memory)
            if not goals.trip and (last := self._state.trip) and last.state == "accepted":
                reason = "its action did not outlast a restart"
                self.announce(last.model_copy(update={"state": "cancelled", "reason": reason}))
        elif stops:
            goals.follow(Tour([Order.to(stop, self._city.path) for stop in stops]))
        self.subscribe(NavSatFix, "goal_fix", self._order_fix)
        self.subscribe(PoseStamped, "goal_pose", self._order_pose)
        self.subscribe(String, "goal_request", self._request)
        self.subscribe(Empty, "goal_cancel", lambda _, received_ns: self.cancel(received_ns))
        self._node.every(_FEEDBACK_S, self._report)
        self._report()

    def subscribe(self, kind: type, name: str, handler: Handler) -> None:
        def receive(message: Any, info: dict[str, Any]) -> None:
            try:
                handler(message, info["received_timestamp"])
            except CitynavError as error:
                self._node.warn_of_drop(error)
            self._save()

        with_info: Any = receive  # rclpy's types know no callback that takes the message's info
        self._node.create_subscription(kind, name, with_info, 10)

    def health(self) -> Health:
        return self._health._replace(values={"trip": self._goals.trip})

    def cancel(self, received_ns: int) -> None:
        check_latest(received_ns, self.obeyed_ns)
        self.obeyed_ns = received_ns
        self._cancel_all()

    def announce(self, status: GoalStatus) -> None:
        goals, state = self._goals, self._state
        is_under_way = bool(goals.trip) and status.id == goals.present.id
        was_under_way = state.trip and state.trip.state == "accepted" and state.trip.id == status.id
        status = status.model_copy(update={"distance_m": self._left_m if is_under_way else None})
        self._status.publish(String(data=status.model_dump_json()))
        if is_under_way or was_under_way:
            state.trip, state.refusal = status, None
        elif status.state == "refused":
            state.refusal, self._refused_s = status.reason, time.monotonic()
        self._publish_state()
        text = f"goal {status.state}: " + (status.reason or f"{status.lat:.6f}, {status.lng:.6f}")
        level = ERROR if status.state == "failed" else WARN if status.reason else OK
        is_news, self._health = text != self._health.message, Health(text, level=level)
        if is_news and status.reason:
            self._node.get_logger().warning(text)
        elif is_news:
            self._node.get_logger().info(text)

    @property
    def _left_m(self) -> float | None:
        return round(left_m, 1) if math.isfinite(left_m := self._distance_m()) else None

    def _go(self, order: Order, received_ns: int) -> None:
        check_latest(received_ns, self.obeyed_ns)
        trips = self._goals.trips
        self._goals.request(order)
        if self._goals.trips != trips:
            self.obeyed_ns = received_ns

    def _order_fix(self, goal: NavSatFix, received_ns: int) -> None:
        """Takes a goal from a fix. A hand-written one has no status, which is not "no fix"."""
        if goal.status.status == NavSatStatus.STATUS_NO_FIX:
            self._refuse("its receiver had no fix")
        else:
            self._go(Order((goal.latitude, goal.longitude)), received_ns)

    def _order_pose(self, goal: PoseStamped, received_ns: int) -> None:
        if goal.header.frame_id not in ("", self._frame_name):
            return self._refuse(f"it is in frame {goal.header.frame_id}, not {self._frame_name}")
        self._go(Order(place_of(goal, self._city)), received_ns)

    def _request(self, message: String, received_ns: int) -> None:
        request = _Request()
        try:
            with parsing("the request"):
                request = validate(_Request, json.loads(message.data))
            order = Order.to(request.place, self._city.path) if request.place else None
        except CitynavError as error:
            return self._refuse(str(error)[:300], request.id)
        if request.lat is not None and request.lng is not None:
            order = order or Order((request.lat, request.lng))
        if request.cancel and request.id:
            self._goals.cancel(request.id)
        elif request.cancel:
            self.cancel(received_ns)
        elif order:
            self._go(order._replace(id=request.id), request.received_ns or received_ns)
        else:
            self._refuse(request.refused or "it needs lat and lng, or a place", request.id)

    def _refuse(self, reason: str, name: str = "") -> None:
        self.announce(GoalStatus(state="refused", reason=reason, id=name or new_id()))

    def _report(self) -> None:
        state = self._state
        if self._goals.trip and state.trip:
            state.trip.distance_m = self._left_m
            self._feedback.publish(
                String(data=state.trip.model_dump_json(include={"id", "distance_m"}))
            )
        if time.monotonic() - self._refused_s > _REFUSAL_S:
            state.refusal = None
        self._publish_state()
        self._save()

    def _publish_state(self) -> None:
        self._states.publish(String(data=self._state.model_dump_json()))
        if self._goals.trip != self._published_trip:
            self._published_trip = self._goals.trip
            self._trips.publish(UInt32(data=self._published_trip))

    def _save(self) -> None:
        last = self._state.trip and self._state.trip.model_dump(exclude={"distance_m"})
        self._saved.write([self.obeyed_ns, last, self._goals.memory()])


def place_of(pose: PoseStamped, city: City) -> tuple[float, float]:
    """The latitude and longitude of a pose in the city's frame."""
    position = pose.pose.position
    with np.errstate(invalid="ignore"):
        lat_deg, lng_deg = city.graph.frame.to_lat_lng(np.array([position.x, position.y]))
    return float(lat_deg), float(lng_deg)
