"""Time from publishing a 1280x720 frame to the command that rests on it, through a robot's nodes.

Usage: python benchmarks/robot_latency.py RUN [FRAMES]

The robot stands with no goal, and its nodes do for each frame what they do on a trip. The command
is the first on `cmd_vel` after the frame's `localiser/pose` and, for a map-free run, its `action`.
"""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import rclpy
from geometry_msgs.msg import PoseWithCovarianceStamped, Twist
from nav_msgs.msg import Odometry
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage

from citynav.city.store import open_city
from citynav.learning.run import open_run
from citynav.robot.body import Body, BodySettings
from citynav.robot.odometry import Pose
from citynav.ros.bringup.dds.environment import CLOSED
from citynav.ros.components.step_node import StepNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import image_message
from citynav.ros.interfaces.poses import header, write_pose

WARM_UP, TURN_STEPS = 30, 24


def measure(node: StepNode, name: str, frames: list, count: int, has_policy: bool) -> np.ndarray:
    """Milliseconds for each frame; infinite for one that got no command within a second."""
    executor, awaited, spent_s = SingleThreadedExecutor(), set(), []
    executor.add_node(node)

    def hear(topic: str) -> None:
        if topic != "cmd_vel" or len(awaited) == 1:
            awaited.discard(topic)

    node.listen(topics.ACTION, 1, lambda *_: hear("action"))
    node.create_subscription(PoseWithCovarianceStamped, "localiser/pose", lambda _: hear("pose"), 1)
    node.create_subscription(Twist, "cmd_vel", lambda _: hear("cmd_vel"), 1)
    camera = node.create_publisher(type(frames[0]), name, qos_profile_sensor_data)
    wheels, sent = node.create_publisher(Odometry, "odom", 1), 0
    period_s = 0.25 if has_policy else 0.11  # an idle driver asks for five looks a second
    while len(spent_s) < WARM_UP + count:
        frame, sent = frames[sent % TURN_STEPS], sent + 1
        frame.header = header(node.now_s(), "camera")
        odometry = Odometry(header=frame.header)
        write_pose(odometry.pose.pose, Pose(0, 0, math.tau * sent / TURN_STEPS))
        awaited.update({"pose", "cmd_vel"}, ["action"] * has_policy)
        wheels.publish(odometry)
        start_s = time.perf_counter()
        camera.publish(frame)
        while awaited and time.perf_counter() < start_s + (1 if spent_s else period_s):
            executor.spin_once(0.01)
        if spent_s or not awaited:
            spent_s.append(np.inf if awaited else time.perf_counter() - start_s)
        end_s = time.perf_counter() + period_s
        while time.perf_counter() < end_s:
            executor.spin_once(0.01)
    return 1000 * np.array(spent_s[WARM_UP:])


def main(folder: str, count: str = "300") -> None:
    run = open_run(Path(folder))
    city, pictures = open_city(run.config.cities[0]), []
    camera = BodySettings(width_px=1280, height_px=720, field_of_view_deg=90)
    body = Body(city, camera, city.graph.xy_m[0], 0)
    for step in range(TURN_STEPS):  # of a turn on the spot, so that each is new to the localiser
        body.pose = body.pose._replace(yaw_rad=math.tau * step / TURN_STEPS)
        pictures.append(body.picture())
    jpegs = [cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes() for rgb in pictures]
    rclpy.init()
    for label, name, frames in [
        ("rgb8", "camera/image_raw", list(map(image_message, pictures))),
        ("jpeg", "camera/image_raw/compressed", [CompressedImage(data=each) for each in jpegs]),
    ]:
        namespace = f"/latency_{os.getpid()}_{label}"
        command = [sys.executable, "-m", "citynav.cli", "robot", folder, "--device=cpu"]
        robot = subprocess.Popen(
            [*command, "--set=sensors.field_of_view_deg=90", "--namespace", namespace]
        )
        try:
            node = StepNode("camera", namespace=namespace)
            spent_ms = measure(node, name, frames, int(count), not run.weights.is_mapped)
        finally:
            robot.terminate()
            robot.wait()
        median, p99, most = np.percentile(spent_ms, [50, 99, 100], method="higher")
        print(f"{label}: median {median:.1f} ms, 99th percentile {p99:.1f} ms, most {most:.1f} ms")


if __name__ == "__main__":
    os.environ.update(CLOSED)
    main(*sys.argv[1:])
