"""A robot's camera, GPS, IMU and lidar, in the place of a simulated world."""

import math
import time
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import (
    CameraInfo,
    CompressedImage,
    Image,
    Imu,
    LaserScan,
    NavSatFix,
    PointCloud2,
)
from std_msgs.msg import Header, UInt32

from citynav.city.store import open_city
from citynav.envs.waypoints import OFF_STREET_M
from citynav.robot.camera import ChangeDetector, picture_fault
from citynav.robot.odometry import Estimate, Pose
from citynav.robot.safety import Beat
from citynav.robot.sensors import Sensors
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import (
    ERROR,
    OK,
    WARN,
    Health,
    cloud_message,
    estimate_message,
    header,
    image_message,
    read_estimate,
)
from citynav.ros.interfaces.parameters import SensorsParameters
from citynav.ros.node import BEAT_S, BaseNode, latched
from citynav.ros.robot.lifecycle import ManagedNode
from citynav.ros.robot.odometry import has_tf, hear_transforms

_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_QUIET_S = 2.0
_VIEW_S, _STEADY_S, _UNANSWERED_S = 0.09, 0.5, 2.0
_KNOWN_YAW_RAD2 = 1.0


def camera_inputs(
    image: str, see: Callable[[Any], None], sensors: Sensors
) -> list[tuple[type, str, Callable[[Any], None]]]:
    """The camera's topics. As with image_transport, remapping `image` remaps its companions."""
    return [
        (Image, "camera/image_raw", see),
        (CompressedImage, f"{image}/compressed", see),
        (CameraInfo, str(PurePosixPath(image).with_name("camera_info")), sensors.calibrate),
    ]


def hear_mounts(node: BaseNode, sensors: Sensors) -> None:
    def check() -> None:
        if node.count_publishers(node.resolve_topic_name("/tf_static")):
            node.get_logger().warning(
                "tf2_msgs is not installed, so /tf_static is not read: if the camera is not level"
                " and ahead, set sensors.camera_mount",
                once=True,
            )

    if has_tf():
        hear_transforms(node, "/tf_static", sensors.frames.add)
    else:
        node.every(_QUIET_S, check)


class SensorsNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("sensors")
        params = self._params = self.declare(SensorsParameters)
        self.autostart, self._graph = params.autostart, open_city(params.city).graph
        self._image = self.resolve_topic_name("camera/image_raw")
        self._sensors, self._beat = Sensors(params, self._image), self.heart()
        self._send_pose = self.publisher_of(topics.POSE, params.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, params.queue_depth)
        self._fixes = self.create_publisher(PoseWithCovarianceStamped, "gps/pose", 10)
        self._views = self.create_publisher(Image, "view", 1)
        self._rectified_views = self.create_publisher(Image, "rectified_view", 1)
        self._view_mounts = self.create_publisher(PoseStamped, "view_mount", latched(1))
        self._obstacles = self.create_publisher(PointCloud2, "obstacle_points", 1)
        self._view_mount, self._away_m = PoseStamped(), 0.0
        hear_mounts(self, self._sensors)
        self._lidars: list[str] = []
        if params.obstacles:
            self.every(BEAT_S, self._watch_lidar)
        self.resync, self.strict = params.resync, not params.resync
        self._changes, self._fault = ChangeDetector(), ""
        self._inputs: list[Any] = []
        self._step, self._asked_step, self._asked_s = 0, 0, -math.inf
        self._looked_s = self._raw_s = self._stepped_s = self._viewed_stamp_s = -math.inf
        if params.pace == "policy":
            self.listen(topics.ACTION, 1, lambda step, _: self._ask(step + 1, -math.inf))
        if params.pace == "driver":
            self._asked_step = -1
            self.create_subscription(UInt32, "ready", self._hear_ready, 1)

    def switch(self, active: bool) -> None:
        while self._inputs:
            self.destroy_subscription(self._inputs.pop())
        inputs = [
            *camera_inputs(self._image, self._see, self._sensors),
            (NavSatFix, "gps/fix", self._locate),
            (Imu, "imu/data", lambda imu: self._sensors.orient(imu, self.now_s())),
            (PoseWithCovarianceStamped, "localiser/pose", self._place),
        ]
        if self._params.obstacles:
            inputs += [(LaserScan, "scan", self._sense), (PointCloud2, "points", self._sense)]
        self._inputs = [self.create_subscription(*each, _NEWEST) for each in inputs if active]

    def health(self) -> Health:
        values = {"step": self._step, **self._sensors.counts}
        if not self._inputs:
            return Health("not active", values, WARN)
        complaints, has_fix = self._sensors.complaints(), self._sensors.has("gps")
        if silent := self._sensors.silent_lidars(self._lidars):
            complaints.append(f"nothing usable on {' or '.join(silent)}")
        if not (has_fix or self._sensors.has("localiser")):
            complaints.append("no position, so no arrival can be seen")
        elif has_fix and self._away_m > OFF_STREET_M:
            complaints.append(f"the fix is {self._away_m:,.0f} m from the city's streets")
        if not self._sensors.has("camera", _QUIET_S):
            return Health("; ".join([f"no picture on {self._image}", *complaints]), values, ERROR)
        if self._fault:
            return Health("; ".join([f"the picture is {self._fault}", *complaints]), values, ERROR)
        return Health("; ".join(complaints) or "running", values, WARN if complaints else OK)

    def _sense(self, message: LaserScan | PointCloud2) -> None:
        if (points_m := self._sensors.sense(message, self.now_s())) is not None:
            head = Header(stamp=message.header.stamp, frame_id=self._params.base_frame)
            self._obstacles.publish(cloud_message(head, points_m))

    def _watch_lidar(self) -> None:
        """Treats each of `scan` and `points` as needed from the moment that it is advertised."""
        resolve = self.resolve_topic_name
        self._lidars = [name for name in ("scan", "points") if self.count_publishers(resolve(name))]
        beat = self._sensors.lidar_beat(self._lidars)
        if beat or self._params.obstacles is True:
            self._beat(beat or Beat.LIDAR_SILENT)

    def _hear_ready(self, ready: UInt32) -> None:
        if ready.data != self._asked_step:
            self._ask(ready.data, self.now_s())

    def _ask(self, step: int, after_s: float) -> None:
        # The others may have run before this node was restarted.
        if self._params.pace == "driver" or self.resync:
            self._step = step
        self._asked_step, self._asked_s = step, after_s

    def _is_step(self, taken_s: float) -> bool:
        params, waited_s = self._params, time.monotonic() - self._stepped_s
        if params.pace in ("camera", "steady"):
            return params.pace == "camera" or waited_s > _STEADY_S
        if params.pace == "policy" and self.resync and waited_s > _UNANSWERED_S:
            return True
        # A frame that was taken before the robot had turned shows where it no longer faces.
        is_early = params.max_age_s and 0 < self._asked_s - taken_s <= params.max_age_s
        return self._step == self._asked_step and not is_early

    def _see(self, frame: Image | CompressedImage) -> None:
        wall_s, now_s, is_raw = time.monotonic(), self.now_s(), isinstance(frame, Image)
        if not is_raw and wall_s - self._raw_s < 3 * BEAT_S:
            return
        taken_s = self._sensors.taken_s(frame, now_s)
        is_step = self._is_step(taken_s)
        is_due = wall_s - self._looked_s > BEAT_S or taken_s - self._viewed_stamp_s > _VIEW_S
        if not (is_step or is_due):
            return
        if (view := self._sensors.see(frame, now_s)) is None:
            if fault := self._sensors.camera_fault:
                self._beat(fault)
            return
        if is_step:
            rows = topics.pose_rows(self._sensors.poses(self._graph, first=self._step == 0))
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
            self._beat(Beat(f"camera {self._fault}"))
        else:
            rectified = self._rectify() if self._rectified_views.get_subscription_count() else None
            for publisher, picture in ((self._rectified_views, rectified), (self._views, view)):
                if picture is not None:
                    message = image_message(picture)
                    message.header = header(taken_s, message.header.frame_id)
                    publisher.publish(message)
            self._beat(Beat.CAMERA if self._changes.has_changed(view) else Beat.CAMERA_STILL)
        if self._fault != before:
            self.report_change()

    def _rectify(self) -> np.ndarray | None:
        rectified, mount = self._sensors.rectified_view()
        message = PoseStamped(header=Header(frame_id=self._params.base_frame))
        position, turn = message.pose.position, message.pose.orientation
        position.x, position.y, position.z = mount.xyz_m.tolist()
        turn.x, turn.y, turn.z, turn.w = mount.turn.as_quat().tolist()
        if message != self._view_mount:
            self._view_mounts.publish(message)
            self._view_mount = message
        return rectified

    def _locate(self, message: NavSatFix) -> None:
        if (fix := self._sensors.locate(message, self.now_s())) is None:
            return
        head = Header(stamp=message.header.stamp, frame_id=self._params.frame)
        xy_m = self._graph.frame.to_xy_m(fix.lat_deg, fix.lng_deg)
        self._away_m = float(self._graph.distances_m(xy_m).min())
        estimate = Estimate(Pose.at(xy_m), np.diag([fix.error_m, fix.error_m, math.pi]) ** 2)
        self._fixes.publish(estimate_message(head, estimate))
        self._beat(Beat.GPS if self._away_m <= OFF_STREET_M else Beat.GPS_OFF_STREETS)

    def _place(self, message: PoseWithCovarianceStamped) -> None:
        if estimate := read_estimate(message):
            has_yaw = estimate.covariance[2, 2] < _KNOWN_YAW_RAD2
            yaw_rad = estimate.pose.yaw_rad if has_yaw else math.nan
            self._sensors.place(np.array(estimate.pose[:2]), yaw_rad)
