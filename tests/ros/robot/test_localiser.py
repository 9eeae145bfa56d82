"""A camera's frames through `sensors` to a localiser that has keyframes."""

import math

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from sensor_msgs.msg import Image

from citynav.learning.run import open_run
from citynav.ros.bringup.programs import NodeSpec
from citynav.ros.interfaces.messages import header, image_message, read_estimate, write_pose
from citynav.ros.interfaces.parameters import LocaliserParameters, SensorsParameters


def test_it_finds_its_place_by_the_rectified_views(
    probe, namespace, fork_node, street_run, street_camera, town
):
    [city] = open_run(street_run).open_cities()
    params = {
        "sensors": SensorsParameters(city=str(city.path), field_of_view_deg=80, max_age_s=0),
        "localiser": LocaliserParameters(run=str(street_run), city=str(city.path), device="cpu"),
    }
    found = probe.collect(PoseWithCovarianceStamped, "localiser/pose")
    views = probe.collect(Image, "rectified_view")
    with probe.running(
        [fork_node(NodeSpec(name, namespace, each)) for name, each in params.items()]
    ):
        camera, wheels = (
            probe.connected(Image, "camera/image_raw"),
            probe.connected(Odometry, "odom"),
        )
        # To and fro, since a busy machine skips frames. Each place stands for four of them.
        along_m = (20 + abs(step // 4 * 5 % 100 - 50) for step in range(10**6))
        true = {}

        def drive():
            pose, rgb = street_camera(town, next(along_m))
            frame, odometry = image_message(rgb), Odometry(header=header(probe.now_s(), "odom"))
            frame.header = odometry.header
            true[frame.header.stamp.nanosec] = pose
            write_pose(odometry.pose.pose, pose)
            wheels.publish(odometry)
            camera.publish(frame)

        probe.every(0.15, drive)
        probe.until(lambda: views and any(each.header.stamp.nanosec in true for each in found))
    assert (views[0].width, views[0].height) == (266, 196)
    first = next(each for each in found if each.header.stamp.nanosec in true)
    place = city.graph.frame.to_lat_lng(np.array(read_estimate(first).pose[:2]))
    assert math.dist(town.graph.frame.to_xy_m(*place), true[first.header.stamp.nanosec][:2]) < 15
