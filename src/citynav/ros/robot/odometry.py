"""Hearing the base's odometry, and completing its tree of transforms as REP 105 says."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy

from citynav.errors import CitynavError
from citynav.robot.odometry import ORIGIN, Pose, Track
from citynav.robot.sensors import stamp_s
from citynav.ros.interfaces.messages import header, quaternion, read_pose
from citynav.ros.node import latched

_RECENT = QoSProfile(depth=20, reliability=ReliabilityPolicy.BEST_EFFORT)
_LISTENING_S = 3.0  # for another localiser's transform, before publishing one
_VALID_S = 0.5  # it is stamped ahead, as AMCL's is, so that a lookup need not wait for the next


class OdometryListener:
    """Tracks `odom`, or else the commands that the driver adds up in an open loop."""

    def __init__(self, node: Node, track: Track | None = None) -> None:
        self.track, self.heard_s, self.frame = track or Track(), -math.inf, ""
        for name in ("odom", "driver/odom"):
            node.create_subscription(Odometry, name, partial(self._hear, name == "odom"), _RECENT)

    def _hear(self, from_wheels: bool, message: Odometry) -> None:
        if from_wheels and not self.frame:
            self.frame, self.track.reading = message.header.frame_id or "odom", None
        if from_wheels == bool(self.frame):
            self.track.add(stamp_s(message), read_pose(message.pose.pose))
            self.heard_s = time.monotonic()


def has_tf() -> bool:
    """Whether tf2_msgs is installed, which the wheels of the extra `ros` lack."""
    return find_spec("tf2_msgs") is not None


def hear_transforms(node: Node, topic: str, hear: Callable[[TransformStamped], None]) -> None:
    from tf2_msgs.msg import TFMessage

    def receive(message: Any) -> None:
        for each in message.transforms:
            hear(each)

    qos = latched(100) if topic.endswith("static") else _RECENT
    node.create_subscription(TFMessage, topic, receive, qos)


class MapToOdom:
    """Publishes the transform from map to odometry; under `auto`, unless another node does."""

    def __init__(
        self, node: Node, frame: str, wanted: bool | str, odometry: OdometryListener
    ) -> None:
        self._frame, self._odometry, self._publisher = frame, odometry, None
        self._sent: deque[tuple[Any, ...]] = deque(maxlen=1000)
        self._has_parent: set[str] = set()
        self._from_s = time.monotonic() + _LISTENING_S * (wanted == "auto")
        if wanted is True and not has_tf():
            raise CitynavError("localiser.publish_tf needs tf2_msgs, which is not installed")
        if wanted and has_tf():
            from tf2_msgs.msg import TFMessage

            self._kind, self._publisher = TFMessage, node.create_publisher(TFMessage, "/tf", 10)
            for topic in ("/tf", "/tf_static") if wanted == "auto" else ():
                hear_transforms(node, topic, self._hear)

    def publish(self, pose: Pose) -> None:
        """Publishes the transform, from the base's pose on the map at the newest odometry."""
        track, child = self._odometry.track, self._odometry.frame
        is_ours = child not in ("", self._frame) and child not in self._has_parent
        if not (self._publisher and track.reading and is_ours) or time.monotonic() < self._from_s:
            return
        origin = pose.then(track.reading.to(ORIGIN))
        head = header(track.time_s + _VALID_S, self._frame)
        message = TransformStamped(header=head, child_frame_id=child)
        message.transform.translation.x, message.transform.translation.y = origin[:2]
        message.transform.rotation = quaternion(origin.yaw_rad)
        self._sent.append(_mark(message))
        self._publisher.publish(self._kind(transforms=[message]))

    def _hear(self, transform: TransformStamped) -> None:
        if transform.child_frame_id not in self._has_parent and _mark(transform) not in self._sent:
            self._has_parent.add(transform.child_frame_id)


def _mark(message: TransformStamped) -> tuple[Any, ...]:
    """What tells the node's own transforms from another's when it hears them back."""
    frames = message.header.frame_id, message.child_frame_id
    return *frames, stamp_s(message), message.transform.translation.x
