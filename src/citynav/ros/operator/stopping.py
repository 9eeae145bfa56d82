"""Sending an emergency stop until the driver has it, and releasing one by its id."""

import time

from rclpy.node import Node
from std_msgs.msg import Bool, String

from citynav.errors import CitynavError
from citynav.ros.components.base_node import latched
from citynav.ros.operator.situation import Situation

_UNCONFIRMED_S = 1.0


class Stopping:
    def __init__(self, node: Node, situation: Situation) -> None:
        self._situation = situation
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
        is_due = self._sent_s and self._situation.driver_s > self._sent_s + _UNCONFIRMED_S
        if self.is_pending and is_due:
            self.stop()

    @property
    def _stop_id(self) -> str | None:
        driver = self._situation.driver
        return driver.stop_id if driver else None
