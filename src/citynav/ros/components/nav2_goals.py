"""Cancelling the goals of a Nav2 stack that shares the base."""

from pathlib import PurePosixPath

from action_msgs.srv import CancelGoal
from rclpy.node import Node
from rclpy.task import Future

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
