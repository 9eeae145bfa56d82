"""Faults in the ROS graph around the driver: a node that runs twice, or a missing monitor."""

import time
from collections import defaultdict
from contextlib import suppress

from rclpy.node import NodeNameNonExistentError
from std_msgs.msg import String

from citynav.ros.components.base_node import BaseNode

_LOOK_S, _ALIVE_S = 0.25, 1.0
_MONITOR = "collision_monitor"
_COMMAND_TYPES = {"geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"}


class GraphCheck:
    def __init__(self, node: BaseNode, needs_monitor: bool) -> None:
        self._node, self._needs_monitor = node, needs_monitor
        self._topic = node.resolve_topic_name("cmd_vel")
        # A killed node stays in ROS's own list for a while, beside the one that replaces it.
        self._heard_s: dict[str, dict[str, float]] = defaultdict(dict)
        node.create_subscription(String, "presence", self._hear, 50)
        node.every(_LOOK_S, self._look)
        self._look()

    def _hear(self, presence: String) -> None:
        name, _, process = presence.data.partition(" ")
        self._heard_s[name][process] = time.monotonic()

    def _look(self) -> None:
        self.fault = self._duplicate() or self._other_driver() or self._missing_monitor()

    def _duplicate(self) -> str | None:
        for name, heard_s in self._heard_s.items():
            alive = [each for each, at_s in heard_s.items() if time.monotonic() - at_s < _ALIVE_S]
            if len(alive) > 1:
                return f"a second {name} node is running: stop {' or '.join(sorted(alive))}"
        return None

    def _other_driver(self) -> str | None:
        """Of another citynav graph, which steers the same base."""
        node = self._node
        for each in node.get_publishers_info_by_topic(self._topic):
            space = each.node_namespace
            is_other = each.node_name == "driver" and space != node.get_namespace()
            if is_other and node.count_publishers(f"{space.rstrip('/')}/driver_status"):
                return f"a second driver node, under {space}, also publishes {self._topic}"
        return None

    def _missing_monitor(self) -> str | None:
        """Follows the commands from node to node, as through Nav2's velocity smoother."""
        if not self._needs_monitor:
            return None
        node, topics = self._node, [self._topic]
        for topic in topics:
            for each in node.get_subscriptions_info_by_topic(topic):
                if each.node_name == _MONITOR:
                    return None
                if not each.node_namespace.startswith("/"):  # its node is not yet discovered
                    continue
                with suppress(NodeNameNonExistentError):
                    outputs = node.get_publisher_names_and_types_by_node(
                        each.node_name, each.node_namespace
                    )
                    found = {name for name, types in outputs if _COMMAND_TYPES & set(types)}
                    topics += found - set(topics)
        return (
            f"{self._topic} reaches no {_MONITOR}: start one,"
            " or set driver.needs_collision_monitor=false"
        )
