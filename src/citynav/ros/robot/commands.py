"""Publishing `cmd_vel`, checking who else commands the base, and hearing emergency stops."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from action_msgs.srv import CancelGoal
from geometry_msgs.msg import Twist, TwistStamped
from pydantic import ValidationError
from rclpy.duration import Duration
from rclpy.node import Node, NodeNameNonExistentError
from rclpy.publisher import Publisher
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.subscription import SubscriptionEventCallbacks  # its own module is renamed after Humble
from rclpy.task import Future
from rclpy.topic_endpoint_info import TopicEndpointInfo
from std_msgs.msg import Bool, String

from citynav.errors import CitynavError
from citynav.robot.odometry import Velocity
from citynav.robot.safety import StopLatch
from citynav.ros.interfaces.base_parameters import CommandParameters
from citynav.ros.node import BaseNode, lasting_state, latched

_LOOK_S, _ALIVE_S = 0.25, 1.0
_MONITOR = "collision_monitor"
_COMMAND_TYPES = {"geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"}
# The callers come first, or they would answer a cancelled motion with the next.
_ACTIONS = (
    "follow_waypoints",
    "follow_gps_waypoints",
    "dock_robot",
    "undock_robot",
    "navigate_to_pose",
    "navigate_through_poses",
    "follow_path",
    "spin",
    "backup",
    "drive_on_heading",
    "assisted_teleop",
)


class CommandPublisher:
    def __init__(self, node: BaseNode, given: CommandParameters) -> None:
        self._node, self._given = node, given
        self._topic, self._is_stamped = node.resolve_topic_name("cmd_vel"), given.stamped is True
        self._publisher, self._is_ambiguous = self._new_publisher(), False
        if given.stamped == "auto":
            node.every(_LOOK_S, self._match_subscribers)

    @property
    def complaint(self) -> str | None:
        kind = "TwistStamped" if self._is_stamped else "Twist"
        if self._is_ambiguous:
            return f"{self._topic} is wanted as both types, and sent as {kind}: set driver.stamped"
        if self._publisher.get_subscription_count():
            return None
        how = "" if self._given.stamped == "auto" else f" as {kind}"
        return f"nothing subscribes to {self._topic}{how}"

    def send(self, velocity: Velocity) -> None:
        twist = Twist()
        twist.linear.x, twist.angular.z = map(float, velocity)
        if not self._is_stamped:
            return self._publisher.publish(twist)
        command = TwistStamped(twist=twist)
        command.header.stamp = self._node.get_clock().now().to_msg()
        command.header.frame_id = self._given.base_frame
        self._publisher.publish(command)

    def flush(self) -> None:
        self._publisher.wait_for_all_acked(Duration(seconds=0.5))

    def _new_publisher(self) -> Publisher:
        return self._node.create_publisher(
            TwistStamped if self._is_stamped else Twist, "cmd_vel", 1
        )

    def _match_subscribers(self) -> None:
        """One process cannot offer both types, and it never leaves a base that hears it.

        The watchdog goes by the driver, whose base is the one to stop.
        """
        node, topic = self._node, self._topic
        wanted = {_is_stamped(each) for each in node.get_subscriptions_info_by_topic(topic)}
        self._is_ambiguous = len(wanted) > 1
        if self._is_ambiguous:
            publishers = node.get_publishers_info_by_topic(topic)
            wanted = {_is_stamped(each) for each in publishers if each.node_name == "driver"}
        if wanted and self._is_stamped not in wanted:
            node.destroy_publisher(self._publisher)
            self._is_stamped = not self._is_stamped
            self._publisher = self._new_publisher()


def _is_stamped(endpoint: TopicEndpointInfo) -> bool:
    return endpoint.topic_type == "geometry_msgs/msg/TwistStamped"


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


class Nav2Goals:
    def __init__(self, node: Node, namespace: str) -> None:
        names = (PurePosixPath(namespace, action, "_action/cancel_goal") for action in _ACTIONS)
        self._clients = [node.create_client(CancelGoal, str(name)) for name in names]
        self._asked: dict[str, Future] = {}

    def cancel_all(self) -> None:
        """A request that names no goal and no time cancels every goal."""
        for client in self._clients:
            if unanswered := self._asked.pop(client.srv_name, None):
                client.remove_pending_request(unanswered)
            if client.service_is_ready():
                self._asked[client.srv_name] = client.call_async(CancelGoal.Request())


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
