"""Hearing `emergency_stop`, whatever QoS it is published with."""

from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.subscription import SubscriptionEventCallbacks  # its own module is renamed after Humble
from std_msgs.msg import Bool

from citynav.ros.components.base_node import latched
from citynav.ros.components.saved_state import SavedState


class EmergencyStop:
    """A stop holds until a later release, also through a restart."""

    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self._on_change, self._saved = on_change, SavedState(f"{node.get_name()}-stop")
        saved = self._saved.read() or (False, 0)
        self.is_pressed, self._stopped_ns = bool(saved[0]), int(saved[1])
        self._heard_ns: deque[int] = deque(maxlen=1000)
        hear: Any = self._hear  # rclpy's types know no callback that takes the message's info
        # No one subscription hears every publisher, gets lost stops again and learns of old ones.
        for qos in (qos_profile_sensor_data, QoSProfile(depth=10), latched(10)):
            quiet = SubscriptionEventCallbacks(use_default_callbacks=False)
            node.create_subscription(Bool, "emergency_stop", hear, qos, event_callbacks=quiet)

    def _hear(self, stop: Bool, info: dict[str, Any]) -> None:
        """Each message may come three times, in any order: its time tells it from the others."""
        sent_ns, was_pressed = info["source_timestamp"], self.is_pressed
        if sent_ns not in self._heard_ns and (stop.data or sent_ns > self._stopped_ns):
            self.is_pressed = stop.data
            self._stopped_ns = sent_ns if stop.data else self._stopped_ns
            self._on_change()
        self._heard_ns.append(sent_ns)
        if self.is_pressed != was_pressed:
            self._saved.write([self.is_pressed, self._stopped_ns])
