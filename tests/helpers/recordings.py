"""Writing bags, and recording the pavements of `benchmarks/pavement_world.py`."""

import io
from functools import cache
from typing import NamedTuple

import numpy as np
import pavement_world
import pytest
import shapely
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from citynav.city.cameras.patches import Lens, Photograph, Tilt
from citynav.city.geodesy import LocalFrame, as_complex
from citynav.city.paths.store import view_of
from citynav.importers.importing import import_city

EARTH = LocalFrame(46.0, 7.0)
CORNER = (30, 44, 44 + 12j)  # of `pavement_world`: east, and then left


@cache
def typestore(which):
    store = get_typestore(which)
    if (name := "tf2_msgs/msg/TFMessage") not in store.types:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return store


class Bag:
    """Messages reach the recorder late, each topic by its own delay, unless `is_prompt`."""

    def __init__(self, folder, form="MCAP", name="drive", is_prompt=False):
        self.ros1 = form == "bag"
        self.path = folder / (f"{name}.bag" if self.ros1 else name)
        self.store = typestore(Stores.ROS1_NOETIC if self.ros1 else Stores.ROS2_JAZZY)
        self.form, self.is_prompt, self.rows = form, is_prompt, []

    def make(self, kind, *values):
        return self.store.types[kind.replace("/", "/msg/")](*values)

    def header(self, time_s, frame):
        stamp = self.make("builtin_interfaces/Time", 1000 + int(time_s), round(time_s % 1 * 1e9))
        return self.make("std_msgs/Header", *[0] * self.ros1, stamp, frame)

    def add(self, topic, time_s, kind, *values, frame="base"):
        kind = kind if "/" in kind else f"sensor_msgs/{kind}"
        message = self.make(kind, self.header(time_s, frame), *values)
        delay_s = 0 if self.is_prompt else 1 + min(len(topic), 16) / 40
        self.rows.append((round((1000 + time_s + delay_s) * 1e9), topic, message))

    def say(self, time_s, text, topic="/name_place"):
        self.rows.append((round((1000 + time_s) * 1e9), topic, self.make("std_msgs/String", text)))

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


class Drive(NamedTuple):
    """Five frames a second along a pavement. Places are complex, in metres from `EARTH`."""

    time_s: np.ndarray
    place: np.ndarray
    yaw_rad: np.ndarray
    odometry: np.ndarray
    odometry_rad: np.ndarray
    rgb: np.ndarray

    def gps(self, off_m=0j, wander_m=0.0):
        """Latitudes and longitudes. Their error goes round a circle in 20 s, and jitters."""
        jitter = as_complex(np.random.default_rng(0).normal(0, 0.1, (len(self.place), 2)))
        told = self.place + off_m + wander_m * (np.exp(2j * np.pi * self.time_s / 20) + jitter)
        return np.transpose(EARTH.to_lat_lng(np.column_stack([told.real, told.imag])))


class Pavement:
    """Recordings of `pavement_world`, and where cities that are made of them lie in it."""

    origin = EARTH.lat_deg, EARTH.lng_deg

    def __init__(self, folders):
        self._folders, self._world, self._drives = folders, pavement_world.World(), {}

    def view(self, place, yaw_rad=0.0, light="noon", down_rad=0.0):
        self._world._rng = np.random.default_rng(0)
        return self.view_of(self._world.picture(place, yaw_rad, down_rad, light))

    def view_of(self, rgb):
        height, width, _ = rgb.shape
        field_deg = np.degrees(2 * np.arctan(width / 2 / pavement_world.FOCAL_PX))
        return view_of(Photograph(rgb, Lens.ideal(width, height, field_deg), Tilt(0, 0)), 0)

    def drive(self, places=CORNER, light="noon", left_deg=0):
        if (key := (places, light, left_deg)) not in self._drives:
            start, *later = map(complex, places)
            base = pavement_world.Base(pavement_world.World(), start, later[0] - start)
            base.left_rad, rows = np.radians(left_deg), []
            for tick, command in enumerate(base.by_hand(later)):
                if tick % 2 == 0:
                    poses = base.place, base.yaw_rad, base.odometry, base.odometry_rad
                    rows.append((tick * pavement_world.TICK_S, *poses, base.picture(light)))
                base.drive(*command)
            self._drives[key] = Drive(*map(np.array, zip(*rows, strict=True)))
        return self._drives[key]

    def bag(self, drive, gps=None, has_odometry=True, every=1, names=(), left_deg=0):
        """A row of `gps` that is NaN has no fix. `names` are pairs of a time and a text."""
        bag = Bag(self._folders.mktemp("bag"), is_prompt=True)
        bag.info("/camera/camera_info", drive.rgb.shape[2:0:-1], pavement_world.FOCAL_PX)
        bag.tf("base_link", "camera_link", (left_deg, 0, 0))
        for row, (time_s, _, _, odometry, odometry_rad, rgb) in enumerate(zip(*drive, strict=True)):
            if row % every == 0:
                bag.picture(time_s, rgb, "/camera/image_raw", "camera_link")
            if has_odometry:
                bag.pose(time_s, odometry.real, odometry.imag, np.degrees(odometry_rad))
            if gps is not None and np.isfinite(gps[row]).all():
                bag.fix(time_s, *gps[row])
        for time_s, name in names:
            bag.say(time_s, name)
        return bag.save()

    def city(self, *sources, **options):
        return import_city(sources, self._folders.mktemp("taught") / "city", **options)

    def place(self, lat_deg, lng_deg):
        return as_complex(EARTH.to_xy_m(lat_deg, lng_deg))

    def passes(self, city):
        """The places of each pass's keyframes."""
        poses = city.paths().keyframes.poses
        places = self.place(poses.lat_deg, poses.lng_deg)
        return np.split(places, np.flatnonzero(np.diff(poses.sequence)) + 1)

    def asides_m(self, places, line):
        line = shapely.LineString(np.column_stack([line.real, line.imag]))
        return shapely.distance(shapely.points(places.real, places.imag), line)

    def bend_m(self, places, line):
        """How far the worst of `places` is from `line`, once they are laid on it rigidly.

        The line is carried on past its ends, since a path that is too long is not bent by that.
        """
        middle, ends = line.mean(), line[[0, -1]]
        ways = ends - line[[10, -11]]
        line = np.insert(line, [0, len(line)], ends + 5 * ways / abs(ways))

        def asides_m(move):
            own = (places - places.mean()) * np.exp(1j * move[2])
            return self.asides_m(own + middle + complex(*move[:2]), line)

        return least_squares(asides_m, np.zeros(3)).fun.max()


@pytest.fixture(scope="session")
def pavement(tmp_path_factory):
    return Pavement(tmp_path_factory)


@pytest.fixture(scope="session")
def taught(pavement):
    """`CORNER`, with odometry and with GPS that errs by metres. The bakery is at 38 m east."""
    drive = pavement.drive()
    names = [(8.1, "Bakery"), (9.1, "48.5, 7.7")]
    return pavement.city(pavement.bag(drive, drive.gps(2 - 1j, 2.0), names=names))
