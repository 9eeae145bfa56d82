"""The page's commands, and the topics on which they go out."""

import threading
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from rclpy.node import Node
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Bool, Empty

from citynav.city.geodesy import LocalFrame, on_earth
from citynav.errors import CitynavError
from citynav.ros.components.base_node import latched


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Plain(_Strict):
    command: Literal["stop", "release", "cancel"]


class _AtPlace(_Strict):
    command: Literal["goal", "close", "open"]
    xy_m: tuple[float, float]


_COMMAND: TypeAdapter[_Plain | _AtPlace] = TypeAdapter(
    Annotated[_Plain | _AtPlace, Field(discriminator="command")]
)


class Controls:
    """The server's threads publish for themselves, so a stop never waits for the node's."""

    def __init__(self, node: Node, frame: LocalFrame | None) -> None:
        self._node, self._frame, self._lock = node, frame, threading.Lock()
        self._stop = node.create_publisher(Bool, "emergency_stop", latched(1))
        self._publishers = {"cancel": node.create_publisher(Empty, "goal_cancel", 10)}
        if frame:
            names = {"goal": "goal_fix", "close": "close_street", "open": "open_street"}
            for command, name in names.items():
                self._publishers[command] = node.create_publisher(NavSatFix, name, 10)
        self._is_stopped = self._had_stop_listener = False

    def summary(self) -> dict[str, Any]:
        """The stop outlasts its listener, because a driver that is restarted will hear it."""
        is_heard = self._stop.get_subscription_count() > 0
        self._had_stop_listener |= is_heard
        offered = [name for name, out in self._publishers.items() if out.get_subscription_count()]
        return {
            "controls": offered + ["stop"] * self._had_stop_listener,
            "is_stop_heard": is_heard,
            "is_stop_sent": self._is_stopped,
        }

    def obey(self, text: bytes) -> None:
        """A ValueError says that it is no command, and a CitynavError that nobody would hear."""
        order = _COMMAND.validate_json(text)
        if order.command in ("stop", "release"):
            with self._lock:
                self._is_stopped = order.command == "stop"
                self._stop.publish(Bool(data=self._is_stopped))
            return
        publisher = self._publishers.get(order.command)
        if not (publisher and publisher.get_subscription_count()):
            raise CitynavError("no node listens for it")
        publisher.publish(self._fix(order.xy_m) if isinstance(order, _AtPlace) else Empty())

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
