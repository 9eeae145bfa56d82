"""Publishing `cmd_vel` as Twist or TwistStamped, whichever the base subscribes to."""

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.duration import Duration
from rclpy.publisher import Publisher
from rclpy.topic_endpoint_info import TopicEndpointInfo

from citynav.robot.odometry import Velocity
from citynav.ros.components.base_node import BaseNode
from citynav.ros.interfaces.parameters import CommandParameters

_LOOK_S = 0.25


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
