"""Stopping the base: the watchdog, and the `cmd_vel` and emergency stop that the driver shares."""

import math
import time
from collections.abc import Callable
from typing import Any

from geometry_msgs.msg import Twist, TwistStamped
from pydantic import ValidationError
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.subscription import SubscriptionEventCallbacks  # its own module is renamed after Humble
from rclpy.topic_endpoint_info import TopicEndpointInfo
from std_msgs.msg import Bool, Empty, String

from citynav.errors import CitynavError
from citynav.robot.odometry import Velocity
from citynav.robot.safety import Beat, StopLatch
from citynav.ros.interfaces.base_parameters import CommandParameters, WatchdogParameters
from citynav.ros.interfaces.messages import ERROR, Health
from citynav.ros.node import BEAT_S, BaseNode, lasting_state, latched

_MATCH_S = 0.25


class CommandPublisher:
    """Publishes `cmd_vel` as Twist or TwistStamped, whichever the base subscribes to."""

    def __init__(self, node: BaseNode, params: CommandParameters) -> None:
        self._node, self._params = node, params
        self._topic, self._is_stamped = node.resolve_topic_name("cmd_vel"), params.stamped is True
        self._publisher, self._is_ambiguous = self._new_publisher(), False
        if params.stamped == "auto":
            node.every(_MATCH_S, self._match_subscribers)

    @property
    def complaint(self) -> str | None:
        kind = "TwistStamped" if self._is_stamped else "Twist"
        if self._is_ambiguous:
            return f"{self._topic} is wanted as both types, and sent as {kind}: set driver.stamped"
        if self._publisher.get_subscription_count():
            return None
        how = "" if self._params.stamped == "auto" else f" as {kind}"
        return f"nothing subscribes to {self._topic}{how}"

    def send(self, velocity: Velocity) -> None:
        twist = Twist()
        twist.linear.x, twist.angular.z = map(float, velocity)
        if not self._is_stamped:
            return self._publisher.publish(twist)
        command = TwistStamped(twist=twist)
        command.header.stamp = self._node.get_clock().now().to_msg()
        command.header.frame_id = self._params.base_frame
        self._publisher.publish(command)

    def flush(self) -> None:
        self._publisher.wait_for_all_acked(Duration(seconds=0.5))

    def _new_publisher(self) -> Publisher:
        return self._node.create_publisher(
            TwistStamped if self._is_stamped else Twist, "cmd_vel", 1
        )

    def _match_subscribers(self) -> None:
        """Switches to the other type if only that has subscribers, as a process cannot offer both.

        If both have, the watchdog takes the driver's type, since it must stop the same base.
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


class EmergencyStop:
    """Hears `emergency_stop`, and keeps the stop on disk so that it outlasts a reboot."""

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
        """The id of the stop that is in force."""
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


class WatchdogNode(BaseNode):
    """Sends zeros for a driver that has died or hangs, and tells it of stops that it missed."""

    def __init__(self) -> None:
        super().__init__("watchdog")
        self._params = self.declare(WatchdogParameters)
        self._commands, self._beat = CommandPublisher(self, self._params), self.heart()
        self._stop = EmergencyStop(self, self._tick)
        self._heard_s, self._is_commanding = math.inf, False
        self._cancelled_ns = 0
        self.create_subscription(String, "heartbeat", self._hear, 50)
        note: Any = self._note_cancel  # rclpy's types know no callback that takes a message's info
        self.create_subscription(Empty, "goal_cancel", note, 10)
        self.every(BEAT_S, self._tick)

    def health(self) -> Health:
        if self._is_driver_quiet:
            return Health("nothing from the driver: it has died or hangs", level=ERROR)
        return Health("running")

    @property
    def _is_driver_quiet(self) -> bool:
        return time.monotonic() - self._heard_s > self._params.timeout_s

    def _hear(self, beat: String) -> None:
        if beat.data in (Beat.DRIVER, Beat.DRIVER_SILENT):
            self._heard_s, self._is_commanding = time.monotonic(), beat.data == Beat.DRIVER

    def _note_cancel(self, _: Empty, info: dict[str, Any]) -> None:
        self._cancelled_ns = info["received_timestamp"]

    def _tick(self) -> None:
        stop_id = self._stop.stop_id
        stop = "" if stop_id is None else f" stop {stop_id}"
        cancel = f" cancel {self._cancelled_ns}" if self._cancelled_ns else ""
        self._beat(f"{Beat.WATCHDOG.value}{stop}{cancel}")
        if self._is_driver_quiet and (self._is_commanding or stop_id is not None):
            self._commands.send(Velocity())
        self.report_change()
