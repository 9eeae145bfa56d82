"""Send the simulated robot, without GPS, to goals 300 to 600 m away, and judge it by its true pose.

Usage: python benchmarks/robot_goals.py RUN [--goals N] [--days D...] [options of `citynav robot`]

Each day has five goals in turn. The robot starts anew, lost and elsewhere, for each day and after
a failure. A trip also fails after four times the time that its shortest way needs.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rclpy
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import String

from citynav.city.store import City, open_city
from citynav.learning.run import open_run
from citynav.robot.odometry import Pose
from citynav.robot.routes import Router
from citynav.robot.sensors import stamp_s
from citynav.ros.interfaces.messages import read_estimate
from citynav.ros.node import BaseNode, latched

NEAREST_M, FURTHEST_M, RADIUS_M = 300, 600, 15
GOALS_AN_OUTING, PATIENCE = 5, 4
CHI2_95 = 5.991


class Result(NamedTuple):
    announced: bool
    off_m: float
    driven_m: float
    seconds: float


class Dispatcher(BaseNode):
    def __init__(self, namespace: str, errors: list[tuple[float, float]]) -> None:
        super().__init__("dispatcher", namespace=namespace)
        self.spinner = SingleThreadedExecutor()
        self.spinner.add_node(self)
        self.truth: dict[float, np.ndarray] = {}
        self.errors, self.statuses, self.hindrance = errors, [], None
        self.xy_m, self.time_s, self.driven_m = None, 0.0, 0.0
        self.orders = self.create_publisher(NavSatFix, "goal_fix", 1)
        self.create_subscription(PoseStamped, "robot_sim/true_pose", self.follow, 100)
        self.create_subscription(PoseWithCovarianceStamped, "localiser/pose", self.compare, 10)
        self.create_subscription(String, "goal_status", self.note, latched(9))
        self.create_subscription(String, "driver_status", self.hear_driver, 1)

    def follow(self, truth: PoseStamped) -> None:
        xy_m = np.array([truth.pose.position.x, truth.pose.position.y])
        self.driven_m += 0 if self.xy_m is None else math.dist(self.xy_m, xy_m)
        self.xy_m, self.time_s = xy_m, stamp_s(truth)
        self.truth[self.time_s] = xy_m

    def compare(self, message: PoseWithCovarianceStamped) -> None:
        if (true_m := self.truth.get(stamp_s(message))) is not None:
            pose, covariance = read_estimate(message)
            error_m = pose[:2] - true_m
            squared = error_m @ np.linalg.solve(covariance[:2, :2], error_m)
            self.errors.append((np.linalg.norm(error_m), squared))

    def note(self, status: String) -> None:
        self.statuses.append(json.loads(status.data))

    def hear_driver(self, status: String) -> None:
        self.hindrance = json.loads(status.data)["hindrance"]

    def until(self, done: Callable[[], object]) -> None:
        deadline_s = time.monotonic() + 1800
        while not done():
            if time.monotonic() > deadline_s:
                raise TimeoutError("the robot's nodes have stalled")
            self.spinner.spin_once(0.1)

    def trip(self, city: City, speed_m_s: float, rng: np.random.Generator) -> Result:
        self.until(lambda: self.xy_m is not None and self.hindrance == "no goal")
        self.until(self.orders.get_subscription_count)
        graph = city.graph
        away_m = graph.distances_m(self.xy_m)
        in_reach = graph.piece == graph.piece[away_m.argmin()]
        goal = rng.choice(np.flatnonzero(in_reach & (away_m >= NEAREST_M) & (away_m <= FURTHEST_M)))
        router = Router(city)
        way_m = router.route(Pose.at(self.xy_m), router.goal_at(graph.xy_m[goal], goal)).left_m
        self.statuses, self.driven_m, start_s = [], 0.0, self.time_s
        self.orders.publish(NavSatFix(latitude=graph.lat_deg[goal], longitude=graph.lng_deg[goal]))
        end_s = start_s + PATIENCE * way_m / speed_m_s
        self.until(lambda: len(self.statuses) > 1 or self.time_s > end_s)
        last = self.statuses[1] if self.statuses[1:] else {"state": "too slow", "reason": ""}
        off_m, seconds = math.dist(self.xy_m, graph.xy_m[goal]), self.time_s - start_s
        print(
            f"{way_m:.0f} m of streets: {last['state']} {off_m:.1f} m from the goal, after"
            f" {self.driven_m:.0f} m and {seconds:.0f} s. {last['reason']}",
            flush=True,
        )
        return Result(last["state"] == "arrived", off_m, self.driven_m, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--goals", type=int, default=60)
    parser.add_argument("--days", type=int, nargs="+", default=[5, 6, 7, 8])
    parser.add_argument("--speed", type=float, default=2.0, help="the limit, in m/s")
    parser.add_argument("--camera-hz", type=float, default=2.0)
    given, options = parser.parse_known_args()
    city = open_city(open_run(given.run).config.cities[0])
    rng, trips, errors, seed = np.random.default_rng(0), [], [], 0
    rclpy.init()
    while len(trips) < given.goals:
        outing, done = divmod(len(trips), GOALS_AN_OUTING)
        namespace, day = f"/goals_{os.getpid()}_{seed}", given.days[outing % len(given.days)]
        print(f"day {day}")
        command = [sys.executable, "-m", "citynav.cli", "robot", given.run, "--simulate"]
        command += ["--speedup=40", f"--seed={seed}", f"--day={day}", "--set=robot_sim.gps=false"]
        command += [f"--set=robot_sim.camera_hz={given.camera_hz}"]
        command += [f"--set=driver.max_speed_m_s={given.speed}"]
        robot = subprocess.Popen([*command, "--namespace", namespace, *options])
        dispatcher, seed = Dispatcher(namespace, errors), seed + 1
        try:
            for _ in range(min(GOALS_AN_OUTING - done, given.goals - len(trips))):
                trips.append(dispatcher.trip(city, given.speed, rng))
                if not trips[-1].announced:
                    break
        finally:
            robot.terminate()
            robot.wait()
            dispatcher.destroy_node()
    announced, off_m, driven_m, seconds = map(np.array, zip(*trips, strict=True))
    errors_m, squared = np.transpose(errors)
    summary = {
        "goals": len(trips),
        "arrived": int((announced & (off_m <= RADIUS_M)).sum()),
        "false_arrivals": int((announced & (off_m > RADIUS_M)).sum()),
        "share_of_speed_limit": driven_m.sum() / seconds.sum() / given.speed,
        "median_error_m": np.median(errors_m),
        "error_99_m": np.percentile(errors_m, 99),
        "within_95_ellipse": (squared <= CHI2_95).mean(),
    }
    print(json.dumps({name: round(value, 3) for name, value in summary.items()}))


if __name__ == "__main__":
    os.environ.setdefault("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    main()
