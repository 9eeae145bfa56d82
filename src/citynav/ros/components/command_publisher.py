"""Publishing `cmd_vel` as Twist or TwistStamped, whichever the base subscribes to."""

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.duration import Duration
from rclpy.publisher import Publisher

from citynav.robot.odometry import Velocity
from citynav.ros.components.base_node import BaseNode
from citynav.ros.interfaces.parameters import CommandParameters

_LOOK_S = 0.25


class CommandPublisher:
    def __init__(self, node: BaseNode, given: CommandParameters) -> None:
        self._node, self._given = node, given
        self._topic, self._is_stamped = node.resolve_topic_name("cmd_vel"), given.stamped is True
        self._publisher = self._new_publisher()
        if given.stamped == "auto":
            node.every(_LOOK_S, self._match_subscribers)

    @property
    def complaint(self) -> str | None:
        if self._publisher.get_subscription_count():
            return None
        kind = "TwistStamped" if self._is_stamped else "Twist"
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
        """One process cannot offer both types on one topic. If both are wanted, the newer wins."""
        kinds = {
            each.topic_type for each in self._node.get_subscriptions_info_by_topic(self._topic)
        }
        if kinds and ("geometry_msgs/msg/TwistStamped" in kinds) != self._is_stamped:
            self._node.destroy_publisher(self._publisher)
            self._is_stamped = not self._is_stamped
            self._publisher = self._new_publisher()
