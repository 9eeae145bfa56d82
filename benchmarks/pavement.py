"""Teach a robot its pavements at noon, and send it to named doors at dusk.

Usage: python benchmarks/pavement.py FOLDER [OPTIONS] [options of `citynav robot`]

Unless FOLDER is there, `citynav teach` first makes it while the robot is driven by hand. Before
each trip the robot is put down up to 0.4 m off a path, and is not told where. A trip is clean if it
arrives within 1 m of its door, touches nothing and stays on the pavement.
"""

import argparse
import cmath
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import rclpy
from geometry_msgs.msg import PoseWithCovarianceStamped, TransformStamped, Twist
from nav_msgs.msg import Odometry
from pavement_world import (
    DOORS,
    FOCAL_PX,
    HALF_WIDTH_M,
    NE,
    RADIUS_M,
    SE,
    TICK_S,
    TOUR,
    Base,
    S,
    World,
)
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, Image, LaserScan, NavSatFix
from std_msgs.msg import String

from citynav.city.geodesy import LocalFrame
from citynav.robot.odometry import Pose
from citynav.ros.dds import CLOSED
from citynav.ros.interfaces.messages import header, image_message, write_pose
from citynav.ros.node import latched

SHORT_TOUR = [SE - 12, SE, SE + 10j, SE, SE - 12]
TRIPS = [  # start, heading and door
    (35, 1, "bakery"),
    (31, 1, "garage"),
    (20 + 8j, 1j, "school"),
    (14j, -1j, "chemist"),
    (NE - 12j, -1j, "depot"),
    (S + 22j, -1j, "bakery"),
]
GPS_ERROR_M, GPS_LASTS_S, MOST_S, BOX_S = 3.0, 60.0, 200.0, 12.0
_BEAMS_RAD = np.linspace(-2.3, 2.3, 231)


class Robot(Node):
    """Its clock waits for citynav's answers, and so runs faster than real time."""

    def __init__(self, args: argparse.Namespace, base: Base, light: str) -> None:
        super().__init__("pavement")
        self.args, self.base, self.light, self.ticks = args, base, light, 0
        self.spinner = SingleThreadedExecutor()
        self.spinner.add_node(self)
        kinds = {"/clock": Clock, "odom": Odometry, "scan": LaserScan, "gps/fix": NavSatFix}
        kinds |= {"camera/image_raw": Image, "camera/camera_info": CameraInfo}
        kinds |= {"goal_request": String, "name_place": String}
        self.out = {name: self.create_publisher(kind, name, 5) for name, kind in kinds.items()}
        self.heard: dict[str, Any] = {"cmd_vel": Twist(), "driver_status": {}, "goal_status": {}}
        self.published_s = dict.fromkeys(("cmd_vel", "localiser/pose", "localiser/fix"), 0.0)
        self.latencies_s: list[float] = []
        self._listen(Twist, "cmd_vel"), self._listen(NavSatFix, "localiser/fix")
        self._listen(PoseWithCovarianceStamped, "localiser/pose")
        self._listen(String, "driver_status"), self._listen(String, "goal_status")

    def tick(self, command: Sequence[float]) -> None:
        self.base.drive(*command)
        self.ticks += 1
        head, base = header(1000 + self.ticks * TICK_S, "odom"), self.base
        self.out["/clock"].publish(Clock(clock=head.stamp))
        odometry = Odometry(header=head, child_frame_id="base_link")
        write_pose(
            odometry.pose.pose, Pose(base.odometry.real, base.odometry.imag, base.odometry_rad)
        )
        scan = LaserScan(angle_min=_BEAMS_RAD[0], angle_increment=0.02, range_max=12.0)
        scan.header.stamp, scan.header.frame_id = head.stamp, "base_link"
        scan.ranges = base.world.ranges_m(
            base.place, np.exp(1j * (base.yaw_rad + _BEAMS_RAD))
        ).tolist()
        self.out["scan"].publish(scan)
        self._send("odom", odometry, "cmd_vel")
        if self.ticks % 2:
            return
        scale = self.args.enlarge
        frame = image_message(cv2.resize(base.picture(self.light), None, fx=scale, fy=scale))
        frame.header.stamp, width, height = head.stamp, frame.width, frame.height
        lens = [
            scale * FOCAL_PX,
            0,
            (width - 1) / 2,
            0,
            scale * FOCAL_PX,
            (height - 1) / 2,
            0,
            0,
            1,
        ]
        info = CameraInfo(header=frame.header, width=width, height=height, k=np.array(lens, float))
        self.out["camera/camera_info"].publish(info)
        answers = ("localiser/pose", "cmd_vel") if base.speed_m_s else ("localiser/fix",)
        seconds = self._send("camera/image_raw", frame, *answers)
        if base.speed_m_s:
            self.latencies_s.append(seconds)

    def until(self, is_done: Callable[[], object], most_s: float = MOST_S) -> None:
        """Obeys `cmd_vel`."""
        end = self.ticks + most_s / TICK_S
        while not is_done() and self.ticks < end:
            self.tick((self.heard["cmd_vel"].linear.x, self.heard["cmd_vel"].angular.z))

    def tell_mount(self) -> list[str]:
        """By TF where tf2_msgs is installed. Otherwise it gives the options that say the same."""
        left_deg, down_deg = self.args.camera_left, self.args.camera_down
        self.base.left_rad, self.base.down_rad = np.radians([left_deg, down_deg])
        if not find_spec("tf2_msgs"):
            return [f"--set=sensors.camera_mount={{left_deg: {left_deg}, down_deg: {down_deg}}}"]
        from tf2_msgs.msg import TFMessage

        mount = TransformStamped(header=header(0, "base_link"), child_frame_id="camera")
        turn = Rotation.from_euler("ZYX", [left_deg - 90, 0, -90 - down_deg], True)
        told = mount.transform.rotation
        told.x, told.y, told.z, told.w = turn.as_quat()
        self.create_publisher(TFMessage, "/tf_static", latched(1)).publish(
            TFMessage(transforms=[mount])
        )
        return []

    def _send(self, topic: str, message: Any, *answers: str) -> float:
        """How long it took until each of the `answers` had been published, one after the other."""
        sent_s = after_s = time.time()
        self.out[topic].publish(message)
        if not self.count_publishers("cmd_vel"):
            time.sleep(0.004)
            return 0.0
        for name in answers:
            while self.published_s[name] < after_s and time.time() < sent_s + 0.3:
                self.spinner.spin_once(0.01)
            after_s = self.published_s[name] if self.published_s[name] > after_s else time.time()
        return after_s - sent_s

    def _listen(self, kind: type, name: str) -> None:
        def hear(message: Any, info: dict[str, Any]) -> None:
            self.heard[name] = json.loads(message.data) if kind is String else message
            self.published_s[name] = info["source_timestamp"] / 1e9

        self.create_subscription(kind, name, hear, 10 if kind is String else 1)


@contextmanager
def citynav(robot: Robot, *words: object) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "citynav.cli", *map(str, words), "--use-sim-time"]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while not robot.out["camera/image_raw"].get_subscription_count():
            if process.poll() is not None:
                raise SystemExit(process.returncode)
            time.sleep(0.1)
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        if process.wait():
            raise SystemExit(process.returncode)


def teach(args: argparse.Namespace) -> None:
    start, *places = SHORT_TOUR if args.short else TOUR
    robot = Robot(args, Base(World(args.seed), start, 1, args.seed), "noon")
    rng, kept, unnamed = np.random.default_rng(args.seed), math.exp(-1 / GPS_LASTS_S), dict(DOORS)
    error_m = rng.normal(0, GPS_ERROR_M / 2**0.5, 2)
    with citynav(robot, "teach", args.folder):
        time.sleep(1)
        for each in chain([(0, 0)] * 10, robot.base.by_hand(places)):
            robot.tick(each)
            place = robot.base.place
            for name in [name for name, door in unnamed.items() if abs(door - place) < 0.1]:
                robot.out["name_place"].publish(String(data=name))
                del unnamed[name]
            if args.gps and robot.ticks % 10 == 0:
                error_m = kept * error_m + rng.normal(
                    0, GPS_ERROR_M * ((1 - kept**2) / 2) ** 0.5, 2
                )
                lat, lng = LocalFrame(45, -30).to_lat_lng(np.add(error_m, (place.real, place.imag)))
                head = header(1000 + robot.ticks * TICK_S, "base_link")
                robot.out["gps/fix"].publish(NavSatFix(header=head, latitude=lat, longitude=lng))
    robot.destroy_node()


def trip(robot: Robot, number: int, rng: np.random.Generator) -> dict[str, Any]:
    (start, heading, door), base, args = TRIPS[number % len(TRIPS)], robot.base, robot.args
    base.put(
        start + 1j * heading * rng.uniform(-0.4, 0.4), heading * cmath.exp(1j * rng.normal(0, 0.2))
    )
    base.world.box = DOORS[door] - 3j if args.box and door == "bakery" else None
    robot.until(lambda: False, 1)
    name, began = f"trip {number}", robot.ticks
    robot.out["goal_request"].publish(String(data=json.dumps({"id": name, "place": door})))

    def is_over() -> bool:
        status = robot.heard["goal_status"]
        return status.get("id") == name and status["state"] != "accepted"

    if base.world.box:
        robot.until(lambda: is_over() or robot.heard["driver_status"]["cause"] == "obstacle")
        robot.until(is_over, BOX_S)
        assert not is_over(), "it did not wait for the box"
        base.world.box = None
    robot.until(is_over)
    status = robot.heard["goal_status"] if is_over() else {"state": "too slow", "reason": ""}
    robot.out["goal_request"].publish(String(data=json.dumps({"id": name, "cancel": True})))
    robot.until(lambda: not (robot.base.speed_m_s or robot.heard["driver_status"]["trip"]))
    found = {"door": door, "ending": status["reason"] or status["state"], "contacts": base.contacts}
    found |= {"from_door_m": round(abs(base.place - DOORS[door]), 2)}
    found |= {
        "most_aside_m": round(base.asides_m().max(), 2),
        "s": round((robot.ticks - began) * TICK_S),
    }
    print(json.dumps(found), flush=True)
    return found | {"asides_m": base.asides_m(), "track": [(at.real, at.imag) for at in base.trail]}


def repeat(args: argparse.Namespace, options: list[str]) -> dict[str, float]:
    robot = Robot(args, Base(World(args.seed), S, 1, args.seed + 1), "dusk")
    rng, options = np.random.default_rng(args.seed), [*robot.tell_mount(), *options]
    shared_mb = -psutil.disk_usage("/dev/shm").used / 2**20
    with citynav(
        robot, "robot", args.run or args.folder, "--set=driver.max_speed_m_s=1", *options
    ) as cli:
        robot.until(lambda: robot.heard["driver_status"].get("cause") == "no_goal", 3600)
        launcher = psutil.Process(cli.pid)
        used = [each.memory_info() for each in (launcher, *launcher.children())]
        shared_mb += psutil.disk_usage("/dev/shm").used / 2**20
        trips = [trip(robot, number, rng) for number in range(args.trips)]
    if args.tracks:
        args.tracks.write_text(json.dumps([each["track"] for each in trips]))
    arrived = [each for each in trips if each["ending"] == "arrived"]
    is_safe = [not t["contacts"] and t["most_aside_m"] < HALF_WIDTH_M - RADIUS_M for t in arrived]
    from_door_m = np.array([each["from_door_m"] for each in arrived])
    return {
        "trips": len(trips),
        "clean": int(((from_door_m <= 1) & np.array(is_safe, bool)).sum()),
        "false_arrivals": int((from_door_m > 1).sum()),
        "contacts": sum(each["contacts"] for each in trips),
        "aside_95_m": np.percentile(np.concatenate([each["asides_m"] for each in trips]), 95),
        "most_from_door_m": from_door_m.max(initial=0),
        "latency_median_ms": 1000 * np.median(robot.latencies_s),
        "latency_99_ms": 1000 * np.percentile(robot.latencies_s, 99),
        "idle_private_mb": sum(each.rss - each.shared for each in used) >> 20,
        "shared_mb": round(shared_mb),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", type=Path, help="another run, trained in FOLDER/city, that drives")
    parser.add_argument("--gps", action="store_true", help="teach with a receiver that errs by 3 m")
    parser.add_argument("--short", action="store_true", help="teach one corner, for the first trip")
    parser.add_argument("--trips", type=int, default=12)
    parser.add_argument("--tracks", type=Path, help="a JSON file for the trips' true positions")
    parser.add_argument("--box", action="store_true", help="put one before the bakery for a while")
    parser.add_argument("--camera-left", type=float, default=0.0, help="degrees, when it repeats")
    parser.add_argument("--camera-down", type=float, default=0.0, help="likewise")
    parser.add_argument("--enlarge", type=int, default=1, help="frames of 160x120, so many times")
    parser.add_argument("--seed", type=int, default=0, help="of the walls and of every error")
    args, options = parser.parse_known_args()
    os.environ.update(CLOSED)
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    if not args.folder.exists():
        teach(args)
    if args.trips:
        print(json.dumps({name: round(value, 2) for name, value in repeat(args, options).items()}))


if __name__ == "__main__":
    main()
