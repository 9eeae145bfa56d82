"""A robot's camera, GPS and IMU, in the place of a simulated world."""

import math
import time
from pathlib import PurePosixPath
from typing import Any

from geometry_msgs.msg import PointStamped
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Imu, NavSatFix
from std_msgs.msg import UInt32

from citynav.city.store import open_city
from citynav.envs.tasks.waypoints import OFF_STREET_M
from citynav.robot.senses import Senses, stamp_s
from citynav.ros.components.base_node import BEAT_S
from citynav.ros.components.lifecycle_node import ManagedNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.diagnostics import ERROR, OK, WARN, Health
from citynav.ros.interfaces.parameters import SensorsParameters

_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_QUIET_S = 2.0


class SensorsNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("sensors")
        given = self._given = self.declare(SensorsParameters)
        self.autostart, self._graph = given.autostart, open_city(given.city).graph
        self._senses, self._beat = Senses(self._graph, given), self.heart()
        self._send_pose = self.publisher_of(topics.POSE, given.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, given.queue_depth)
        self._positions = self.create_publisher(PointStamped, "position", 10)
        self._inputs: list[Any] = []
        self._step, self._asked_step, self._asked_s = 0, 0, -math.inf
        self._looked_s = self._raw_s = -math.inf
        # As with image_transport, remapping the image brings its companions along.
        self._image = PurePosixPath(self.resolve_topic_name("camera/image_raw"))
        if given.pace == "policy":
            self.listen(topics.ACTION, 1, lambda step, _: self._ask(step + 1, -math.inf))
        if given.pace == "driver":
            self._asked_step = -1
            self.create_subscription(UInt32, "ready", self._hear_ready, 1)

    def switch(self, active: bool) -> None:
        while self._inputs:
            self.destroy_subscription(self._inputs.pop())
        inputs = [
            (Image, "camera/image_raw", self._see),
            (CompressedImage, str(self._image / "compressed"), self._see),
            (CameraInfo, str(self._image.with_name("camera_info")), self._senses.calibrate),
            (NavSatFix, "gps/fix", self._locate),
            (Imu, "imu/data", lambda imu: self._senses.orient(imu, self.now_s())),
        ]
        self._inputs = [self.create_subscription(*each, _NEWEST) for each in inputs if active]

    def health(self) -> Health:
        values = {"step": self._step, **self._senses.counts}
        if not self._inputs:
            return Health("not active", values, WARN)
        complaints = self._senses.complaints()
        if not self._senses.has("camera", _QUIET_S):
            return Health("; ".join([f"no picture on {self._image}", *complaints]), values, ERROR)
        return Health("; ".join(complaints) or "running", values, WARN if complaints else OK)

    def _hear_ready(self, ready: UInt32) -> None:
        if self._asked_step < 0:
            self._step = ready.data  # the others may have run before this node was restarted
        if ready.data != self._asked_step:
            self._ask(ready.data, self.now_s())

    def _ask(self, step: int, after_s: float) -> None:
        self._asked_step, self._asked_s = step, after_s

    def _see(self, frame: Image | CompressedImage) -> None:
        wall_s, given, is_raw = time.monotonic(), self._given, isinstance(frame, Image)
        # A frame that was taken before the robot stopped shows where it no longer is.
        is_early = given.max_age_s and 0 < self._asked_s - stamp_s(frame) <= given.max_age_s
        is_step = given.pace == "camera" or (self._step == self._asked_step and not is_early)
        is_twin = not is_raw and wall_s - self._raw_s < 3 * BEAT_S
        if is_twin or not (is_step or wall_s - self._looked_s > BEAT_S):
            return
        if (view := self._senses.see(frame, self.now_s())) is None:
            return
        if is_step:
            poses = self._senses.poses(first=self._step == 0)
            self._send_pose(self._step, topics.pose_rows(poses))
            self._send_views(self._step, view[None])
            self._step += 1
        self._beat("camera")
        self._looked_s = wall_s
        if is_raw:
            self._raw_s = wall_s

    def _locate(self, fix: NavSatFix) -> None:
        if (xy_m := self._senses.locate(fix, self.now_s())) is not None:
            position = PointStamped()
            position.header.stamp, position.header.frame_id = fix.header.stamp, self._given.frame
            position.point.x, position.point.y = xy_m.tolist()
            self._positions.publish(position)
            self._beat("gps" if self._senses.away_m <= OFF_STREET_M else "astray")
