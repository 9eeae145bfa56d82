"""The page's commands, the order in which they count, and the topics on which they go out."""

import math
import threading
import time
from collections import deque
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from rclpy.node import Node
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Empty

from citynav.city.geodesy import LocalFrame, on_earth
from citynav.errors import CitynavError
from citynav.ros.operator.cancelling import Cancelling
from citynav.ros.operator.situation import Situation
from citynav.ros.operator.stopping import Stopping

_LATE_S = 2.0  # after which the page has said that the command failed


class _Command(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    pressed_s: float
    """When the operator gave it, on the viewer's clock. It is the same in each repeat."""


class _Stop(_Command):
    command: Literal["stop"]


class _Cancel(_Command):
    command: Literal["cancel"]
    trip_id: str | None
    """None while the robot only looks for its place."""


class _Release(_Command):
    command: Literal["release"]
    stop_id: str


class _Look(_Command):
    command: Literal["look"]


class _AtPlace(_Command):
    command: Literal["goal", "close", "open"]
    xy_m: tuple[float, float]


_COMMAND: TypeAdapter[_Stop | _Cancel | _Release | _Look | _AtPlace] = TypeAdapter(
    Annotated[_Stop | _Cancel | _Release | _Look | _AtPlace, Field(discriminator="command")]
)


class Controls:
    """A stop or a cancel counts however late it comes, and once however often.

    Any other command may set the robot moving, so it is refused if it is late or out of order.
    The server's threads publish for themselves, so a stop never waits for the node's.
    """

    def __init__(self, node: Node, frame: LocalFrame | None, situation: Situation) -> None:
        self._node, self._frame, self._situation = node, frame, situation
        self._lock = threading.Lock()
        self._stopping = Stopping(node, situation)
        self._cancelling = Cancelling(node, situation.trips)
        self._publishers = {"look": node.create_publisher(Empty, "look_around", 10)}
        if frame:
            names = {"goal": "goal_fix", "close": "close_street", "open": "open_street"}
            for command, name in names.items():
                self._publishers[command] = node.create_publisher(NavSatFix, name, 10)
        self._obeyed: deque[_Command] = deque(maxlen=1000)
        self._latest_s = self._started_s = -math.inf  # the last command, and the last goal or look

    def summary(self) -> dict[str, Any]:
        heard = {name: out.get_subscription_count() for name, out in self._publishers.items()}
        with self._lock:
            heard |= {"cancel": self._cancelling.is_heard, "stop": self._stopping.is_heard}
            return {
                "controls": [name for name in heard if heard[name]],
                "is_stop_sent": self._stopping.is_pending,
                "clock_s": time.monotonic(),
            }

    def obey(self, text: bytes) -> bool:
        """Returns whether the page may stop repeating it.

        A ValueError says that it is no command, and a CitynavError why it is refused.
        """
        order = _COMMAND.validate_json(text)
        with self._lock:
            if order not in self._obeyed:
                self._carry_out(order)
                self._obeyed.append(order)
                # A repeat may be timed on the clock from before a reboot.
                self._latest_s = max(self._latest_s, min(order.pressed_s, time.monotonic()))
            if isinstance(order, _Cancel) and order.trip_id:
                return self._situation.trips.is_over(order.trip_id)
            return not (isinstance(order, _Stop) and self._stopping.is_pending)

    def repeat(self) -> None:
        """Sends again the stop and the cancel that have not yet taken effect."""
        with self._lock:
            self._stopping.repeat()
            self._cancelling.repeat()

    def _carry_out(self, order: _Stop | _Cancel | _Release | _Look | _AtPlace) -> None:
        is_late = time.monotonic() - order.pressed_s > _LATE_S
        if isinstance(order, _Stop):
            self._stopping.stop()
        elif isinstance(order, _Cancel):
            self._cancel(order, is_late)
        elif is_late:
            raise CitynavError("it took too long to arrive")
        elif order.pressed_s < self._latest_s:
            raise CitynavError("a later command arrived first")
        elif isinstance(order, _Release):
            self._stopping.release(order.stop_id)
        else:
            self._publish(order)

    def _cancel(self, order: _Cancel, is_late: bool) -> None:
        since_start_s, driver = order.pressed_s - self._started_s, self._situation.driver
        if order.trip_id:
            self._cancelling.cancel(order.trip_id, tells_driver=since_start_s > 0)
        is_only_looking = driver and driver.looking and not driver.trip
        # The page cannot name a trip that it has only just ordered.
        is_just_ordered = since_start_s < _LATE_S and not is_late
        if since_start_s > 0 and (is_just_ordered or (is_only_looking and not order.trip_id)):
            self._cancelling.cancel_any()
        elif self._situation.trips.present_id not in (None, order.trip_id):
            raise CitynavError("another trip has begun since")

    def _publish(self, order: _Look | _AtPlace) -> None:
        publisher = self._publishers.get(order.command)
        if not (publisher and publisher.get_subscription_count()):
            raise CitynavError("no node listens for it")
        publisher.publish(self._fix(order.xy_m) if isinstance(order, _AtPlace) else Empty())
        if order.command in ("goal", "look"):
            self._started_s = order.pressed_s
            self._cancelling.spare_next_goal()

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
