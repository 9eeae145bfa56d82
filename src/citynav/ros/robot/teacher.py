"""Recording a robot's camera, odometry and GPS while someone drives it, for `citynav teach`."""

import math
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rclpy
from nav_msgs.msg import Odometry
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message
from rclpy.signals import SignalHandlerOptions
from rosbags.rosbag2 import Writer
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, NavSatFix
from std_msgs.msg import String

from citynav.city.cameras.mounts import Mount
from citynav.city.cameras.patches import Lens
from citynav.city.places import NAMING_TOPIC, checked_name
from citynav.errors import CitynavError
from citynav.robot.camera import picture_fault
from citynav.robot.odometry import Pose, Track
from citynav.robot.sensors import Sensors, SensorSettings, stamp_s
from citynav.ros.interfaces.messages import header, read_pose
from citynav.ros.node import SPIN_S, BaseNode, InfoExecutor
from citynav.ros.operator.recorder import TYPES, new_bag
from citynav.ros.robot.sensors import camera_inputs, hear_mounts

_FRAME_M, _FRAME_RAD = 0.1, 0.04  # well under a keyframe's, so that the import can choose
_REPORT_S, _QUIET_S = 5.0, 2.0
_QUALITY, _LEAST_GPS_SHARE = 95, 1 / 3


class TeacherNode(BaseNode):
    """Records frames while the robot moves, and writes their lens and mount beside them."""

    def __init__(self, bag: Writer, settings: SensorSettings) -> None:
        super().__init__("teacher")
        self._bag, self._connections = bag, dict[str, Any]()
        image = self.resolve_topic_name("camera/image_raw")
        self._sensors, self._track = Sensors(settings, image), Track()
        self._kept_at: Pose | None = None
        self._names: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._complaints: list[str] = []
        self._mount: Mount | None = None
        self._image, self._raw_s, self._reported_m = image, -math.inf, 0.0
        self.driven_m, self.frames, self.is_sphere = 0.0, 0, False
        self._with_gps_m, self._fixed_s = 0.0, -math.inf
        for kind, name, hear in (
            *camera_inputs(image, self._see, self._sensors),
            (Odometry, "odom", self._measure),
            (NavSatFix, "gps/fix", self._locate),
        ):
            self.create_subscription(kind, name, hear, qos_profile_sensor_data)
        self.create_subscription(String, NAMING_TOPIC, self._hear_name, 10)
        hear_mounts(self, self._sensors)
        self.every(_REPORT_S, self._print_progress)

    @property
    def has_gps(self) -> bool:
        """Whether GPS covered enough of the drive to place it."""
        return self._with_gps_m > _LEAST_GPS_SHARE * self.driven_m

    def name(self, text: str) -> None:
        """Queues a place's name for the next frame. It may be called from any thread."""
        try:
            self._names.put(checked_name(text))
        except CitynavError as error:
            print(error, file=sys.stderr)

    def write_names(self) -> None:
        while not self._names.empty():
            self._write(NAMING_TOPIC, String(data=(name := self._names.get())))
            print(f"named this place {name!r}", file=sys.stderr)

    def _hear_name(self, name: String) -> None:
        self.name(name.data)

    def _measure(self, message: Odometry) -> None:
        if motion := self._track.add(stamp_s(message), read_pose(message.pose.pose)):
            self.driven_m += motion.length_m
            self._with_gps_m += motion.length_m * (self.now_s() - self._fixed_s < _QUIET_S)
            message.header.frame_id, message.child_frame_id = "odom", "base_link"
            self._write("odom", message)

    def _locate(self, message: NavSatFix) -> None:
        if self._sensors.locate(message, self.now_s()):
            self._fixed_s = self.now_s()
            self._write("gps/fix", message)

    def _see(self, frame: Image | CompressedImage) -> None:
        sensors, now_s = self._sensors, self.now_s()
        taken_s, is_raw = sensors.taken_s(frame, now_s), isinstance(frame, Image)
        if not is_raw and 0 <= taken_s - self._raw_s < _QUIET_S:
            return
        self._raw_s = taken_s if is_raw else self._raw_s
        motion = self._kept_at and self._kept_at.to(self._track.at(taken_s))
        is_same = motion and motion.length_m < _FRAME_M and abs(motion.yaw_rad) < _FRAME_RAD
        if is_same and self._names.empty() and sensors.has("camera", _QUIET_S / 2):
            return
        if (view := sensors.see(frame, now_s)) is None or picture_fault(view):
            return
        if self._track.reading and not (is_same and self._names.empty()):
            self._keep(taken_s)
            self.write_names()

    def _keep(self, taken_s: float) -> None:
        assert self._sensors.photograph
        (rgb, optics, _), head = self._sensors.photograph, header(taken_s, "camera_link")
        self._kept_at, self.is_sphere = self._track.at(taken_s), not isinstance(optics, Lens)
        self.frames, mount = self.frames + 1, self._sensors.camera_mount
        if not self._mount or (_numbers(mount) != _numbers(self._mount)).any():
            self._write_mount(mount)
        if isinstance(optics, Lens) and "camera/camera_info" not in self._connections:
            width, height, matrix, model, distortion = optics
            info = CameraInfo(header=head, width=width, height=height, k=matrix, d=distortion)
            info.distortion_model = model
            self._write("camera/camera_info", info)
        bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
        jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()
        self._write(
            "camera/image_raw/compressed", CompressedImage(header=head, format="jpeg", data=jpeg)
        )

    def _write_mount(self, mount: Mount) -> None:
        """Writes `tf_static` with rosbags' own types, since tf2_msgs may be missing."""

        def make(name: str, *fields: Any) -> Any:
            return TYPES.types[name.replace("/", "/msg/")](*fields)

        self._mount, kind = mount, "tf2_msgs/msg/TFMessage"
        shift = make("geometry_msgs/Vector3", *mount.xyz_m)
        turn = make("geometry_msgs/Quaternion", *mount.turn.as_quat())
        head = make("std_msgs/Header", make("builtin_interfaces/Time", 0, 0), "base_link")
        transform = make("geometry_msgs/Transform", shift, turn)
        stamped = make("geometry_msgs/TransformStamped", head, "camera_link", transform)
        self._store("tf_static", kind, TYPES.serialize_cdr(TYPES.types[kind]([stamped]), kind))

    def _write(self, topic: str, message: Any) -> None:
        kind = f"{message.__module__.partition('.')[0]}/msg/{type(message).__name__}"
        self._store(topic, kind, serialize_message(message))

    def _store(self, topic: str, kind: str, data: Any) -> None:
        if topic not in self._connections:
            self._connections[topic] = self._bag.add_connection(f"/{topic}", kind, typestore=TYPES)
        self._bag.write(self._connections[topic], self.get_clock().now().nanoseconds, data)

    def _print_progress(self) -> None:
        complaints = self._sensors.complaints()
        if not self._sensors.has("camera", _QUIET_S):
            complaints.append(f"no picture on {self._image}")
        if not self._track.reading:
            complaints.append(f"nothing on {self.resolve_topic_name('odom')}")
        if complaints != self._complaints or self.driven_m > self._reported_m + 1:
            source = "with GPS" if self.has_gps else "without GPS"
            print("; ".join([f"{self.driven_m:,.0f} m {source}", *complaints]), file=sys.stderr)
            self._complaints, self._reported_m = complaints, self.driven_m


def _numbers(mount: Mount) -> np.ndarray:
    return np.r_[mount.xyz_m, mount.turn.as_quat()]


def record(
    out: Path, settings: SensorSettings, ros_arguments: Sequence[str], is_over: Callable[[], bool]
) -> TeacherNode:
    """Records the new bag `out`. Each line of standard input names the robot's place."""
    rclpy.init(args=["--ros-args", *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
    try:
        with new_bag(out) as bag:
            node, executor = TeacherNode(bag, settings), InfoExecutor()
            executor.add_node(node)
            threading.Thread(target=_read_names, args=[node], daemon=True).start()
            while not is_over():
                executor.spin_once(SPIN_S)
            node.write_names()
            node.destroy_node()
    finally:
        rclpy.shutdown()
    return node


def _read_names(node: TeacherNode) -> None:
    # Unbuffered, since Python cannot exit while a thread holds the lock of `sys.stdin`.
    with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
        for line in filter(bytes.strip, lines):
            node.name(line.decode(errors="replace"))
