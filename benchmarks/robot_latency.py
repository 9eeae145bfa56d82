"""Time from publishing a 1280x720 frame to hearing its action, through the robot's nodes.

Usage: python benchmarks/robot_latency.py RUN [FRAMES]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image

from citynav.city.store import open_city
from citynav.learning.runs.folder import open_run
from citynav.robot.body import Body, BodySettings
from citynav.ros.bringup.dds.environment import CLOSED
from citynav.ros.components.step_node import StepNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import image_message

PERIOD_S = 1 / 30
WARM_UP = 30


def measure(node: StepNode, name: str, frame: Image | CompressedImage, frames: int) -> np.ndarray:
    """Milliseconds for each frame; infinite for one that got no action within a second."""
    executor, heard_s, spent_s = SingleThreadedExecutor(), [], []
    executor.add_node(node)
    node.listen(topics.ACTION, 1, lambda *_: heard_s.append(time.perf_counter()))
    camera = node.create_publisher(type(frame), name, qos_profile_sensor_data)
    while len(spent_s) < WARM_UP + frames:
        frame.header.stamp = node.get_clock().now().to_msg()
        count, start_s = len(heard_s), time.perf_counter()
        camera.publish(frame)
        while len(heard_s) == count and time.perf_counter() < start_s + 1:
            executor.spin_once(0.1)
        if heard_s:
            spent_s.append(heard_s[-1] - start_s if len(heard_s) > count else np.inf)
        time.sleep(max(start_s + PERIOD_S - time.perf_counter(), 0))
    return 1000 * np.array(spent_s[WARM_UP:])


def main(run: str, frames: str = "1000") -> None:
    city = open_city(open_run(Path(run)).config.cities[0])
    camera = BodySettings(width_px=1280, height_px=720, field_of_view_deg=100)
    rgb = Body(city, camera, city.graph.xy_m[0], 0).picture()
    jpeg = CompressedImage(format="jpeg", data=cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes())
    rclpy.init()
    for label, name, frame in [
        ("rgb8", "camera/image_raw", image_message(rgb)),
        ("jpeg", "camera/image_raw/compressed", jpeg),
    ]:
        namespace = f"/latency_{os.getpid()}_{label}"
        command = [sys.executable, "-m", "citynav.cli", "robot", run, "--dry-run", "--device=cpu"]
        command += [f"--goal={city.graph.lat_deg[0]},{city.graph.lng_deg[0]}"]
        robot = subprocess.Popen([*command, "--namespace", namespace])
        try:
            spent_ms = measure(StepNode("camera", namespace=namespace), name, frame, int(frames))
        finally:
            robot.terminate()
            robot.wait()
        median, p99, most = np.percentile(spent_ms, [50, 99, 100], method="higher")
        print(f"{label}: median {median:.1f} ms, 99th percentile {p99:.1f} ms, most {most:.1f} ms")


if __name__ == "__main__":
    os.environ.update(CLOSED)
    main(*sys.argv[1:])
