"""Sending a cancel until its trip has ended, without ever ending a later one."""

import json
import math
import time

from rclpy.node import Node
from std_msgs.msg import Empty, String

from citynav.ros.operator.trips import Trips

_UNANSWERED_S = 0.3


class Cancelling:
    """`goal_request` names the trip, so it is safe to repeat, but only the courier hears it.

    The driver hears `goal_cancel`, which ends any trip. That goes out once if the courier does not
    answer, when it cannot have accepted another goal either.
    """

    def __init__(self, node: Node, trips: Trips) -> None:
        self._trips = trips
        self._requests = node.create_publisher(String, "goal_request", 10)
        self._cancels = node.create_publisher(Empty, "goal_cancel", 10)
        self._trip_id, self._tell_driver_s = "", math.inf

    @property
    def is_heard(self) -> bool:
        return self._cancels.get_subscription_count() > 0

    def cancel(self, trip_id: str, tells_driver: bool) -> None:
        if not self._trips.is_over(trip_id):
            self._trip_id = trip_id
            self._tell_driver_s = time.monotonic() + _UNANSWERED_S if tells_driver else math.inf
            self.repeat()

    def cancel_any(self) -> None:
        self._cancels.publish(Empty())

    def spare_next_goal(self) -> None:
        self._tell_driver_s = math.inf

    def repeat(self) -> None:
        if not self._trip_id or self._trips.is_over(self._trip_id):
            self._trip_id = ""
            return
        self._requests.publish(String(data=json.dumps({"id": self._trip_id, "cancel": True})))
        if time.monotonic() > self._tell_driver_s and self._trips.present_id == self._trip_id:
            self._tell_driver_s = math.inf
            self.cancel_any()
