"""Real robots' messages through the sensors node's process."""

import math
import os
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs import msg
from std_msgs.msg import String, UInt32

from citynav.city.geodesy import LocalFrame, yaw_rad_of
from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.places import place_landmarks
from citynav.city.store import write_city
from citynav.ros.bringup.programs import NodeSpec
from citynav.ros.dds import CLOSED
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import read_pose
from citynav.ros.interfaces.parameters import SensorsParameters

HUSKY = (42.375812, -71.147395)
CAMERA_DRIVER = """
import sys, rclpy
from sensor_msgs.msg import Image
rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
node = rclpy.create_node("camera", namespace=sys.argv[1])
publisher = node.create_publisher(Image, "camera/image_raw", 1)
while size := int.from_bytes(sys.stdin.buffer.read(4), "big"):
    publisher.publish(sys.stdin.buffer.read(size))
"""


class RawCamera:
    """With the profile that the manual gives a camera's driver: without, large frames get lost."""

    def __init__(self, namespace):
        command = [sys.executable, "-c", CAMERA_DRIVER, namespace]
        self.process = subprocess.Popen(command, env=os.environ | CLOSED, stdin=subprocess.PIPE)

    def publish(self, frame):
        data = serialize_message(frame)
        self.process.stdin.write(len(data).to_bytes(4, "big") + data)
        self.process.stdin.flush()


@pytest.fixture(scope="module")
def recorded(real_data):
    """The bags' sensor messages as ROS 2's, by topic."""
    types, messages = get_typestore(Stores.ROS2_JAZZY), defaultdict(list)
    with AnyReader(sorted((real_data / "bags").glob("*.bag"))) as bags:
        sensors = [c for c in bags.connections if c.msgtype.startswith("sensor_msgs")]
        for source, _, data in bags.messages(sensors):
            kind = getattr(msg, source.msgtype.rpartition("/")[2])
            cdr = bytes(types.ros1_to_cdr(data, source.msgtype))
            messages[source.topic].append(deserialize_message(cdr, kind))
    return messages


@pytest.fixture
def yard(tmp_path):
    """A street where the Husky drove."""
    lat_deg, lng_deg = LocalFrame(*HUSKY).to_lat_lng(np.array([(x, 0) for x in range(0, 50, 10)]))
    links = undirected_edges([(i, i + 1) for i in range(4)])
    graph = StreetGraph(np.array(list("abcde")), lat_deg, lng_deg, np.zeros(5), links)
    blank = np.zeros((5, 4, 8, 3), np.uint8)
    return write_city(tmp_path / "yard", graph, place_landmarks(graph), blank, (4, 8, 3))


def spec(namespace, city, **params):
    parameters = SensorsParameters(city=str(city.path), field_of_view_deg=90, **params)
    return NodeSpec("sensors", namespace, parameters)


def repeat_until(probe, publisher, message, done):
    """The node takes its sensors at best effort."""
    timer = probe.every(0.5, lambda: publisher.publish(message))
    publisher.publish(message)
    result = done()
    probe.destroy_timer(timer)
    return result


def test_real_frames_and_a_real_track_go_through(fork_node, probe, namespace, yard, recorded):
    steps = probe.join([topics.OBSERVATION, topics.POSE], 9, lambda: None)
    positions = probe.collect(PoseWithCovarianceStamped, "gps/pose")

    def look(camera, frame):
        repeat_until(probe, camera, frame, lambda: probe.until(lambda: steps.ready))
        step = steps.pop()
        act(steps.step - 1, np.zeros(1))
        return step

    act = probe.publisher_of(topics.ACTION, 9)
    process, raw = (
        fork_node(spec(namespace, yard, max_age_s=0, pace="policy", resync=False)),
        RawCamera(namespace),
    )
    with probe.running([process, raw.process]):
        packed = probe.connected(msg.CompressedImage, "camera/image_raw/compressed")
        gps, imu = probe.connected(msg.NavSatFix, "gps/fix"), probe.connected(msg.Imu, "imu/data")
        for camera, suffix in ((packed, "/compressed"), (raw, "")):
            for name in ("hand_mono", "frontleft", "hand_color"):
                (frame,) = recorded[f"/spot/camera/{name}/image{suffix}"]
                view = look(camera, frame)["observation"][0]
                assert view.std() > 2 and np.ptp(view, axis=2).any() == (name == "hand_color")
            (depth,) = recorded[f"/spot/depth/frontleft/image{suffix}"]
            repeat_until(probe, camera, depth, lambda: probe.diagnosis("sensors", "skipped: depth"))
            assert not steps.ready

        for fix, turn in zip(recorded["/fix"], recorded["/imu/data"][::12], strict=True):
            imu.publish(turn)
            at = fix.header.stamp
            repeat_until(
                probe,
                gps,
                fix,
                lambda at=at: probe.until(lambda: positions and positions[-1].header.stamp == at),
            )
            xy_m = yard.graph.frame.to_xy_m(fix.latitude, fix.longitude)
            assert read_pose(positions[-1].pose.pose)[:2] == pytest.approx(xy_m)
        for bad, cause in [
            (msg.NavSatFix(status=msg.NavSatStatus(status=-1), latitude=1.0), "has no fix"),
            (msg.NavSatFix(status=msg.NavSatStatus(status=0), latitude=math.nan), "no position"),
        ]:
            repeat_until(probe, gps, bad, lambda cause=cause: probe.diagnosis("sensors", cause))
        # A reading counts for five seconds, so the receiver and the compass go on, as a robot's do.
        probe.every(0.2, lambda: (imu.publish(turn), gps.publish(fix)))
        heard = len(positions)
        probe.until(lambda: len(positions) > heard + 1)
        east_m, north_m, yaw_rad, *_ = look(raw, frame)["pose"][0]
        assert [east_m, north_m] == pytest.approx(xy_m)
        assert abs(math.remainder(yaw_rad - yaw_rad_of(turn.orientation), math.tau)) < 1e-6
        assert process.poll() is None


def test_a_restarted_node_goes_on_at_the_drivers_step(fork_node, probe, namespace, yard):
    steps = []
    probe.listen(topics.OBSERVATION, 9, lambda step, _: steps.append(step))
    frame = msg.Image(height=4, width=4, step=4, encoding="mono8", data=bytes(16))
    with probe.running([fork_node(spec(namespace, yard, max_age_s=0, pace="driver"))]):
        camera, ready = (
            probe.connected(msg.Image, "camera/image_raw"),
            probe.connected(UInt32, "ready"),
        )
        probe.every(0.02, lambda: camera.publish(frame))
        probe.every(0.02, lambda: ready.publish(UInt32(data=41 + bool(steps))))
        probe.until(lambda: 42 in steps)
        assert probe.diagnosis("sensors", "")["step"] == "43" and steps == [41, 42]


def test_stale_frames_are_skipped_with_a_diagnostic(fork_node, probe, namespace, yard):
    steps = probe.join([topics.OBSERVATION], 9, lambda: None)
    frame = msg.Image(height=4, width=4, step=4, encoding="mono8", data=bytes(16))
    with probe.running([fork_node(spec(namespace, yard, max_age_s=100, pace="camera"))]):
        camera = probe.connected(msg.Image, "camera/image_raw")
        values = repeat_until(probe, camera, frame, lambda: probe.diagnosis("sensors", "s old"))
        assert int(values["camera skipped"]) > 0 and not steps.ready
        frame.header.stamp = probe.get_clock().now().to_msg()
        repeat_until(probe, camera, frame, lambda: probe.until(lambda: steps.ready))


def test_each_lidar_is_needed_once_it_is_advertised(fork_node, probe, namespace, yard):
    beats = probe.collect(String, "heartbeat")
    scan = msg.LaserScan(angle_increment=1.0, range_max=5.0, ranges=[2.0, 3.0])

    def says(beat):
        beats.clear()
        probe.until(lambda: [each.data for each in beats[-3:]] == [beat] * 3, 10)

    with probe.running([fork_node(spec(namespace, yard, max_age_s=0))]):
        probe.diagnosis("sensors", "no picture")
        assert not beats  # a robot with no lidar needs none
        lidar = probe.connected(msg.LaserScan, "scan")
        says("lidar silent")
        probe.every(0.05, lambda: lidar.publish(scan))
        says("lidar")
        depth_camera = probe.connected(msg.PointCloud2, "points")
        says("lidar silent")
        probe.diagnosis("sensors", "nothing usable on points")
        probe.destroy_publisher(depth_camera)
        says("lidar")
