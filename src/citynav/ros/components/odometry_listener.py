"""Hearing the base's odometry, or the commands that the driver adds up in an open loop."""

import math
import time
from functools import partial

from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy

from citynav.robot.odometry import Track
from citynav.robot.senses import stamp_s
from citynav.ros.interfaces.poses import read_pose

_RECENT = QoSProfile(depth=20, reliability=ReliabilityPolicy.BEST_EFFORT)


class OdometryListener:
    def __init__(self, node: Node) -> None:
        self.track, self.heard_s, self._has_wheels = Track(), -math.inf, False
        for name in ("odom", "driver/odom"):
            node.create_subscription(Odometry, name, partial(self._hear, name == "odom"), _RECENT)

    def _hear(self, from_wheels: bool, message: Odometry) -> None:
        if from_wheels and not self._has_wheels:
            self._has_wheels, self.track.reading = True, None
        if from_wheels == self._has_wheels:
            self.track.add(stamp_s(message), read_pose(message.pose.pose))
            self.heard_s = time.monotonic()
