import io
from functools import cache

import numpy as np
import pytest
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from citynav.city.sources.bags.reader import open_bags
from citynav.city.sources.source import Reading

typestore = cache(get_typestore)


class Bag:
    """Messages reach the recorder late, each topic by its own delay."""

    def __init__(self, folder, form="MCAP", name="drive"):
        self.ros1 = form == "bag"
        self.path = folder / (f"{name}.bag" if self.ros1 else name)
        self.store = typestore(Stores.ROS1_NOETIC if self.ros1 else Stores.ROS2_JAZZY)
        self.form, self.rows = form, []

    def make(self, kind, *values):
        return self.store.types[kind.replace("/", "/msg/")](*values)

    def header(self, time_s, frame):
        stamp = self.make("builtin_interfaces/Time", 1000 + int(time_s), round(time_s % 1 * 1e9))
        return self.make("std_msgs/Header", *[0] * self.ros1, stamp, frame)

    def add(self, topic, time_s, kind, *values, frame="base"):
        kind = kind if "/" in kind else f"sensor_msgs/{kind}"
        message = self.make(kind, self.header(time_s, frame), *values)
        self.rows.append((round((1000 + time_s + min(len(topic), 16) / 3) * 1e9), topic, message))

    def drive(self, seconds, status=0):
        """East along latitude 1, by 0.0001 degrees a second."""
        for second in seconds:
            self.picture(second, np.full((4, 8, 3), 99, np.uint8))
            self.fix(second, 1.0, second * 1e-4, status)
        return self

    def turn(self, *yaw_pitch_roll_deg):
        turn = Rotation.from_euler("ZYX", yaw_pitch_roll_deg, degrees=True)
        return self.make("geometry_msgs/Quaternion", *turn.as_quat())

    def tf(self, parent, child, angles_deg=(0, 0, 0), xy_m=(0, 0), time_s=None):
        shift = self.make("geometry_msgs/Vector3", *xy_m, 0.0)
        move = self.make("geometry_msgs/Transform", shift, self.turn(*angles_deg))
        told = self.make(
            "geometry_msgs/TransformStamped", self.header(time_s or 0, parent), child, move
        )
        topic = "/tf_static" if time_s is None else "/tf"
        received_ns = round((1001 + (time_s or 0)) * 1e9)
        self.rows.append((received_ns, topic, self.make("tf2_msgs/TFMessage", [told])))

    def pose(self, time_s, x_m, y_m, yaw_deg, topic="/odom", frame="odom"):
        place = self.make("geometry_msgs/Point", x_m, y_m, 0.0)
        pose = self.make("geometry_msgs/Pose", place, self.turn(yaw_deg, 0, 0))
        if frame == "map":
            return self.add(topic, time_s, "geometry_msgs/PoseStamped", pose, frame=frame)
        pose = self.make("geometry_msgs/PoseWithCovariance", pose, 4 * np.eye(6).ravel())
        still = self.make("geometry_msgs/Twist", *[self.make("geometry_msgs/Vector3", 0, 0, 0)] * 2)
        twist = self.make("geometry_msgs/TwistWithCovariance", still, np.zeros(36))
        self.add(topic, time_s, "nav_msgs/Odometry", "base_link", pose, twist, frame=frame)

    def info(
        self, topic, size=(80, 64), focal_px=40, roi=(0, 0, 0, 0), binning=0, model="plumb_bob"
    ):
        """Rectified pictures have twice the focal length."""
        x, y = (np.array(size) - 1) / 2 * bool(focal_px)
        k = np.array([focal_px, 0, x, 0, focal_px, y, 0, 0, bool(focal_px)], float)
        p = np.array([2 * focal_px, 0, x, 0, 0, 2 * focal_px, y, 0, 0, 0, 1, 0], float)
        part = self.make("sensor_msgs/RegionOfInterest", *roi, False)
        matrices = np.zeros(5), k, np.eye(3).ravel(), p
        self.add(
            topic, 0, "CameraInfo", *size[::-1], model, *matrices, binning, binning, part, frame=""
        )

    def picture(self, time_s, rgb, topic="/pano", frame="base"):
        if topic.endswith("compressed"):
            Image.fromarray(rgb).save(file := io.BytesIO(), "JPEG", quality=95)
            data = np.frombuffer(file.getvalue(), np.uint8)
            return self.add(
                topic, time_s, "CompressedImage", "rgb8; jpeg compressed bgr8", data, frame=frame
            )
        height, width, _ = rgb.shape
        rows = np.pad(rgb[..., ::-1].reshape(height, -1), ((0, 0), (0, 5)))
        self.add(
            topic,
            time_s,
            "Image",
            height,
            width,
            "bgr8",
            0,
            rows.shape[1],
            rows.ravel(),
            frame=frame,
        )

    def fix(self, time_s, lat_deg, lng_deg, status=0):
        told = self.make("sensor_msgs/NavSatStatus", status, 1)
        self.add("/gps/fix", time_s, "NavSatFix", told, lat_deg, lng_deg, 0.0, np.zeros(9), 0)

    def imu(self, time_s, bearing_deg, covariance=0.0, pitch_deg=0, roll_deg=0):
        turn = self.turn(90 - bearing_deg, pitch_deg, roll_deg)
        still = self.make("geometry_msgs/Vector3", 0.0, 0.0, 0.0), np.zeros(9)
        self.add("/imu", time_s, "Imu", turn, np.full(9, covariance), *still, *still, frame="imu")

    def save(self, compression=None, unused=None):
        if self.ros1:
            writer, serialize = rosbag1.Writer(self.path), self.store.serialize_ros1
        else:
            plugin = rosbag2.StoragePlugin[self.form]
            writer = rosbag2.Writer(self.path, version=9, storage_plugin=plugin)
            serialize = self.store.serialize_cdr
        if compression:
            writer.set_compression(
                rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD
            )
        with writer:
            if unused:
                writer.write(writer.add_connection(**unused), 1001 * 10**9, b"?")
            kinds = {topic: message.__msgtype__ for _, topic, message in self.rows}
            made = {t: writer.add_connection(t, k, typestore=self.store) for t, k in kinds.items()}
            for received_ns, topic, message in sorted(self.rows, key=lambda row: row[0]):
                writer.write(made[topic], received_ns, serialize(message, kinds[topic]))
        return self.path


@pytest.fixture
def new_bag():
    return Bag


@pytest.fixture
def shots_of():
    def read(*paths, **options):
        with open_bags(paths, Reading(**options)) as [recording]:
            return recording.shots

    return read
