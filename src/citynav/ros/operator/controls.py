"""The page's commands, the order in which they count, and the topics on which they go out."""

import json
import math
import threading
import time
from collections import deque
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from rclpy.node import Node
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Bool, Empty, String

from citynav.city.geodesy import LocalFrame, on_earth
from citynav.city.places import NAMING_TOPIC, checked_name
from citynav.errors import CitynavError
from citynav.ros.node import latched
from citynav.ros.operator.state import PageState

_UNCONFIRMED_S = 1.0
_UNANSWERED_S = 0.3
_LATE_S = 2.0  # after which the page has said that the command failed


class _Stopper:
    """Sends an emergency stop until the driver reports it, and releases only the latest one."""

    def __init__(self, node: Node, state: PageState) -> None:
        self._state = state
        self._stops = node.create_publisher(Bool, "emergency_stop", latched(1))
        self._releases = node.create_publisher(String, "emergency_release", 10)
        self._sent_s: float | None = None
        self._earlier_id: str | None = None

    @property
    def is_heard(self) -> bool:
        return self._stops.get_subscription_count() > 0

    @property
    def is_pending(self) -> bool:
        """Whether the driver has yet to report the last stop, which it does with a new id."""
        if self._stop_id not in (None, self._earlier_id):
            self._sent_s = None
        return self._sent_s is not None

    def stop(self) -> None:
        self._earlier_id, self._sent_s = self._stop_id, time.monotonic()
        self._stops.publish(Bool(data=True))

    def release(self, stop_id: str) -> None:
        if self.is_pending or stop_id != self._stop_id:
            raise CitynavError("that is no longer the latest stop")
        if not self._releases.get_subscription_count():
            raise CitynavError("no node listens for it")
        self._releases.publish(String(data=stop_id))

    def repeat(self) -> None:
        """Sends the stop again if the driver keeps reporting without it."""
        is_due = self._sent_s and self._state.driver_s > self._sent_s + _UNCONFIRMED_S
        if self.is_pending and is_due:
            self.stop()

    @property
    def _stop_id(self) -> str | None:
        driver = self._state.driver
        return driver.stop_id if driver else None


class _Canceller:
    """Sends a cancel until its trip is over.

    `goal_request` names the trip, so it is safe to repeat, but only the courier hears it.
    The watchdog keeps `goal_cancel`, which ends any trip, for a courier that is being restarted.
    That goes out once if the courier does not answer, when it cannot have accepted another goal.
    """

    def __init__(self, node: Node, state: PageState) -> None:
        self._state = state
        self._requests = node.create_publisher(String, "goal_request", 10)
        self._cancels = node.create_publisher(Empty, "goal_cancel", 10)
        self._trip_id, self._tell_driver_s = "", math.inf

    @property
    def is_heard(self) -> bool:
        return self._cancels.get_subscription_count() > 0

    def cancel(self, trip_id: str, tells_driver: bool) -> None:
        if not self._state.is_over(trip_id):
            self._trip_id = trip_id
            self._tell_driver_s = time.monotonic() + _UNANSWERED_S if tells_driver else math.inf
            self.repeat()

    def cancel_any(self) -> None:
        self._cancels.publish(Empty())

    def spare_next_goal(self) -> None:
        self._tell_driver_s = math.inf

    def repeat(self) -> None:
        if not self._trip_id or self._state.is_over(self._trip_id):
            self._trip_id = ""
            return
        self._requests.publish(String(data=json.dumps({"id": self._trip_id, "cancel": True})))
        if time.monotonic() > self._tell_driver_s and self._state.trip_id == self._trip_id:
            self._tell_driver_s = math.inf
            self.cancel_any()


class _Command(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    pressed_s: float
    """When the operator gave the command, on the viewer's clock. Repeats keep this time."""


class _Stop(_Command):
    command: Literal["stop"]


class _Cancel(_Command):
    command: Literal["cancel"]
    trip_id: str | None
    """The trip to cancel, or None while the robot only looks for its place."""


class _Release(_Command):
    command: Literal["release"]
    stop_id: str


class _Look(_Command):
    command: Literal["look"]


class _AtPlace(_Command):
    command: Literal["goal", "close", "open"]
    xy_m: tuple[float, float]


class _ByName(_Command):
    command: Literal["visit", "name"]
    name: str
    xy_m: tuple[float, float] | None = None
    """The place to name; None for the robot's own."""


_Order = _Stop | _Cancel | _Release | _Look | _AtPlace | _ByName
_COMMAND: TypeAdapter[_Order] = TypeAdapter(Annotated[_Order, Field(discriminator="command")])


class Controls:
    """Obeys the page. A stop or a cancel counts however late it comes, and once however often.

    Any other command may set the robot moving, so it is refused if it is late or out of order.
    The server's threads publish for themselves, so a stop never waits for the node's.
    """

    def __init__(self, node: Node, frame: LocalFrame | None, state: PageState) -> None:
        self._node, self._frame, self._state = node, frame, state
        self._lock = threading.Lock()
        self._stopper = _Stopper(node, state)
        self._canceller = _Canceller(node, state)
        self._publishers = {"look": node.create_publisher(Empty, "look_around", 10)}
        if frame:
            names = {"goal": "goal_fix", "close": "close_street", "open": "open_street"}
            for command, name in names.items():
                self._publishers[command] = node.create_publisher(NavSatFix, name, 10)
            self._publishers["visit"] = node.create_publisher(String, "goal_request", 10)
            self._publishers["name"] = node.create_publisher(String, NAMING_TOPIC, 10)
        self._obeyed: deque[_Command] = deque(maxlen=1000)
        self._latest_s = self._started_s = -math.inf  # the last command, and the last goal or look

    def summary(self) -> dict[str, Any]:
        heard = {name: out.get_subscription_count() for name, out in self._publishers.items()}
        with self._lock:
            heard |= {"cancel": self._canceller.is_heard, "stop": self._stopper.is_heard}
            return {
                "controls": [name for name in heard if heard[name]],
                "is_stop_sent": self._stopper.is_pending,
                "clock_s": time.monotonic(),
            }

    def obey(self, text: bytes) -> bool:
        """Carries out a command, and returns whether the page may stop repeating it.

        Raises CitynavError if it is refused, and another ValueError if it is no command.
        """
        order = _COMMAND.validate_json(text)
        with self._lock:
            if order not in self._obeyed:
                self._carry_out(order)
                self._obeyed.append(order)
                # A repeat may be timed on the clock from before a reboot.
                self._latest_s = max(self._latest_s, min(order.pressed_s, time.monotonic()))
            if isinstance(order, _Cancel) and order.trip_id:
                return self._state.is_over(order.trip_id)
            return not (isinstance(order, _Stop) and self._stopper.is_pending)

    def repeat(self) -> None:
        """Sends again the stop and the cancel that have not yet taken effect."""
        with self._lock:
            self._stopper.repeat()
            self._canceller.repeat()

    def _carry_out(self, order: _Order) -> None:
        is_late = time.monotonic() - order.pressed_s > _LATE_S
        if isinstance(order, _Stop):
            self._stopper.stop()
        elif isinstance(order, _Cancel):
            self._cancel(order, is_late)
        elif is_late:
            raise CitynavError("it took too long to arrive")
        elif order.pressed_s < self._latest_s:
            raise CitynavError("a later command arrived first")
        elif isinstance(order, _Release):
            self._stopper.release(order.stop_id)
        else:
            self._publish(order)

    def _cancel(self, order: _Cancel, is_late: bool) -> None:
        since_start_s, driver = order.pressed_s - self._started_s, self._state.driver
        if order.trip_id:
            self._canceller.cancel(order.trip_id, tells_driver=since_start_s > 0)
        is_only_looking = driver and driver.looking and not driver.trip
        # The page cannot name a trip that it has only just ordered.
        is_just_ordered = since_start_s < _LATE_S and not is_late
        if since_start_s > 0 and (is_just_ordered or (is_only_looking and not order.trip_id)):
            self._canceller.cancel_any()
        elif self._state.trip_id not in (None, order.trip_id):
            raise CitynavError("another trip has begun since")

    def _publish(self, order: _Look | _AtPlace | _ByName) -> None:
        publisher = self._publishers.get(order.command)
        if not (publisher and publisher.get_subscription_count()):
            raise CitynavError("no node listens for it")
        if isinstance(order, _ByName):
            publisher.publish(String(data=self._text(order)))
        else:
            publisher.publish(self._fix(order.xy_m) if isinstance(order, _AtPlace) else Empty())
        if order.command in ("goal", "visit", "look"):
            self._started_s = order.pressed_s
            self._canceller.spare_next_goal()

    def _text(self, order: _ByName) -> str:
        name = checked_name(order.name)
        if order.command == "visit":
            return json.dumps({"place": name})
        if order.xy_m is None:
            return f" {name}"  # so that it cannot pass for JSON
        fix = self._fix(order.xy_m)
        return json.dumps({"name": name, "lat": fix.latitude, "lng": fix.longitude})

    def _fix(self, xy_m: tuple[float, float]) -> NavSatFix:
        assert self._frame
        lat_deg, lng_deg = map(float, self._frame.to_lat_lng(np.array(xy_m)))
        # Longitudes wrap, so a place far enough east would come round again.
        if not on_earth(lat_deg, lng_deg) or abs(xy_m[0]) > 2e7:
            raise ValueError("the place is not on Earth")
        fix = NavSatFix(latitude=lat_deg, longitude=lng_deg)
        fix.header.stamp = self._node.get_clock().now().to_msg()
        fix.status.status = NavSatStatus.STATUS_FIX
        return fix
