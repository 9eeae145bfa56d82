"""Hearing emergency stops and their releases, and remembering them across restarts."""

import time
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from rclpy.node import Node
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.subscription import SubscriptionEventCallbacks  # its own module is renamed after Humble
from std_msgs.msg import Bool, String

from citynav.errors import CitynavError
from citynav.robot.safety import StopLatch
from citynav.ros.node import lasting_state, latched


class EmergencyStop:
    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._saved = lasting_state(node.resolve_topic_name("emergency_stop"), node.get_name())
        try:
            self._latch = StopLatch.model_validate(self._saved.read() or {})
        except (CitynavError, ValidationError):  # it may have held a stop
            self._latch = StopLatch()
            self._latch.stop(time.time_ns())
        # A computer without a battery may come up with an earlier date.
        self._latch.latest_ns = min(self._latch.latest_ns, time.time_ns())
        self._save()  # so that a node that could not keep a stop does not start
        hear: Any = self._hear  # rclpy's types know no callback that takes the message's info
        # No one subscription hears every publisher, gets lost stops again and learns of old ones.
        for qos in (qos_profile_sensor_data, QoSProfile(depth=10), latched(10)):
            quiet = SubscriptionEventCallbacks(use_default_callbacks=False)
            node.create_subscription(Bool, "emergency_stop", hear, qos, event_callbacks=quiet)
        node.create_subscription(String, "emergency_release", self._hear_release, 10)

    @property
    def stop_id(self) -> int | None:
        """Of the stop that is in force."""
        return self._latch.stop_id

    def stop(self, sent_ns: int) -> None:
        self._latch.stop(sent_ns)
        self._on_change()
        self._save()

    def _hear(self, stop: Bool, info: dict[str, Any]) -> None:
        sent_ns = info["source_timestamp"]
        if stop.data:
            self.stop(sent_ns)
            return
        was_stopped = self.stop_id is not None
        self._latch.release(sent_ns)
        if was_stopped:  # or a button that keeps saying false would keep the disk busy
            self._save()

    def _hear_release(self, release: String) -> None:
        self._latch.release_stop(release.data)
        self._save()

    def _save(self) -> None:
        self._saved.write(self._latch.model_dump())
