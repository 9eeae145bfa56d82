"""A robot's camera, GPS and IMU, in the place of a simulated world."""

import math
import time
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Imu, NavSatFix
from std_msgs.msg import Header, UInt32

from citynav.city.store import open_city
from citynav.envs.waypoints import OFF_STREET_M
from citynav.robot.localiser import Estimate
from citynav.robot.odometry import Pose
from citynav.robot.picture_check import ChangeDetector, picture_fault
from citynav.robot.senses import Senses
from citynav.ros.components.base_node import BEAT_S
from citynav.ros.components.lifecycle_node import ManagedNode
from citynav.ros.interfaces import poses, topics
from citynav.ros.interfaces.diagnostics import ERROR, OK, WARN, Health
from citynav.ros.interfaces.messages import image_message
from citynav.ros.interfaces.parameters import SensorsParameters

_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_QUIET_S = 2.0
_VIEW_S, _STEADY_S, _UNANSWERED_S = 0.09, 0.5, 2.0
_KNOWN_YAW_RAD2 = 1.0


class SensorsNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("sensors")
        given = self._given = self.declare(SensorsParameters)
        self.autostart, self._graph = given.autostart, open_city(given.city).graph
        # As with image_transport, remapping the image brings its companions along.
        self._image = PurePosixPath(self.resolve_topic_name("camera/image_raw"))
        self._senses, self._beat = Senses(self._graph, given, str(self._image)), self.heart()
        self._send_pose = self.publisher_of(topics.POSE, given.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, given.queue_depth)
        self._fixes = self.create_publisher(PoseWithCovarianceStamped, "gps/pose", 10)
        self._views = self.create_publisher(Image, "view", 1)
        self._rectified_views = self.create_publisher(Image, "rectified_view", 1)
        self.resync, self.strict = given.resync, not given.resync
        self._changes, self._fault = ChangeDetector(), ""
        self._inputs: list[Any] = []
        self._step, self._asked_step, self._asked_s = 0, 0, -math.inf
        self._looked_s = self._raw_s = self._stepped_s = self._viewed_stamp_s = -math.inf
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
            (PoseWithCovarianceStamped, "localiser/pose", self._place),
        ]
        self._inputs = [self.create_subscription(*each, _NEWEST) for each in inputs if active]

    def health(self) -> Health:
        values = {"step": self._step, **self._senses.counts}
        if not self._inputs:
            return Health("not active", values, WARN)
        complaints = self._senses.complaints()
        if not self._senses.has("camera", _QUIET_S):
            return Health("; ".join([f"no picture on {self._image}", *complaints]), values, ERROR)
        if self._fault:
            return Health("; ".join([f"the picture is {self._fault}", *complaints]), values, ERROR)
        return Health("; ".join(complaints) or "running", values, WARN if complaints else OK)

    def _hear_ready(self, ready: UInt32) -> None:
        if ready.data != self._asked_step:
            self._ask(ready.data, self.now_s())

    def _ask(self, step: int, after_s: float) -> None:
        # The others may have run before this node was restarted.
        if self._given.pace == "driver" or self.resync:
            self._step = step
        self._asked_step, self._asked_s = step, after_s

    def _is_step(self, taken_s: float) -> bool:
        given, waited_s = self._given, time.monotonic() - self._stepped_s
        if given.pace in ("camera", "steady"):
            return given.pace == "camera" or waited_s > _STEADY_S
        if given.pace == "policy" and self.resync and waited_s > _UNANSWERED_S:
            return True
        # A frame that was taken before the robot had turned shows where it no longer faces.
        is_early = given.max_age_s and 0 < self._asked_s - taken_s <= given.max_age_s
        return self._step == self._asked_step and not is_early

    def _see(self, frame: Image | CompressedImage) -> None:
        wall_s, now_s, is_raw = time.monotonic(), self.now_s(), isinstance(frame, Image)
        if not is_raw and wall_s - self._raw_s < 3 * BEAT_S:
            return
        taken_s = self._senses.taken_s(frame, now_s)
        is_step = self._is_step(taken_s)
        is_due = wall_s - self._looked_s > BEAT_S or taken_s - self._viewed_stamp_s > _VIEW_S
        if not (is_step or is_due):
            return
        if (view := self._senses.see(frame, now_s)) is None:
            if state := self._senses.camera_state:
                self._beat(f"camera {state}")
            return
        if is_step:
            rows = topics.pose_rows(self._senses.poses(first=self._step == 0))
            self._send_pose(self._step, rows)
            self._send_views(self._step, view[None])
            self._step, self._stepped_s = self._step + 1, wall_s
        if is_due:
            self._show(view, taken_s)
            self._looked_s, self._viewed_stamp_s = wall_s, taken_s
        if is_raw:
            self._raw_s = wall_s

    def _show(self, view: np.ndarray, taken_s: float) -> None:
        before, self._fault = self._fault, picture_fault(view) or ""
        if self._fault:
            self._beat(f"camera {self._fault}")
        else:
            is_heard = self._rectified_views.get_subscription_count()
            rectified = self._senses.rectified_view() if is_heard else None
            for publisher, picture in ((self._views, view), (self._rectified_views, rectified)):
                if picture is not None:
                    message = image_message(picture)
                    message.header = poses.header(taken_s, message.header.frame_id)
                    publisher.publish(message)
            self._beat("camera" if self._changes.has_changed(view) else "camera still")
        if self._fault != before:
            self.report_change()

    def _locate(self, message: NavSatFix) -> None:
        if (fix := self._senses.locate(message, self.now_s())) is None:
            return
        head = Header(stamp=message.header.stamp, frame_id=self._given.frame)
        told = Estimate(Pose.at(fix.xy_m), np.diag([fix.error_m, fix.error_m, math.pi]) ** 2)
        self._fixes.publish(poses.estimate_message(head, told))
        self._beat("gps" if self._senses.away_m <= OFF_STREET_M else "astray")

    def _place(self, message: PoseWithCovarianceStamped) -> None:
        if estimate := poses.read_estimate(message):
            has_yaw = estimate.covariance[2, 2] < _KNOWN_YAW_RAD2
            self._senses.place(
                np.array(estimate.pose[:2]), estimate.pose.yaw_rad if has_yaw else None
            )
