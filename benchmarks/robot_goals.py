"""Send the simulated robot to goals 300 to 600 m away, and count its arrivals.

Usage: python benchmarks/robot_goals.py RUN [GOALS] [options of `citynav robot`]

A trip fails after 300 actions, or 50 m off the streets, where the driver stops.
The robot starts anew, elsewhere and in other light, after every five goals and after a failure.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import rclpy
from geometry_msgs.msg import PointStamped
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import String

from citynav.city.graph import StreetGraph
from citynav.city.store import open_city
from citynav.envs.tasks.waypoints import OFF_STREET_M
from citynav.learning.runs.folder import open_run
from citynav.ros.components.base_node import latched
from citynav.ros.components.step_node import StepNode
from citynav.ros.interfaces import topics

NEAREST_M, FURTHEST_M = 300, 600
MOST_ACTIONS = 300
GOALS_AN_OUTING = 5


class Dispatcher(StepNode):
    def __init__(self, namespace: str) -> None:
        super().__init__("dispatcher", namespace=namespace)
        self.xy_m, self.actions, self.states = None, 0, []
        self.orders = self.create_publisher(NavSatFix, "goal_fix", 1)
        self.create_subscription(PointStamped, "position", self.locate, 1)
        self.create_subscription(String, "goal_status", self.note, latched(9))
        self.listen(topics.ACTION, 9, lambda step, _: setattr(self, "actions", step))

    def locate(self, at: PointStamped) -> None:
        self.xy_m = np.array([at.point.x, at.point.y])

    def note(self, status: String) -> None:
        self.states.append(json.loads(status.data)["state"])

    def until(self, done: Callable[[], object]) -> None:
        deadline_s = time.monotonic() + 900
        while not done():
            if time.monotonic() > deadline_s:
                raise TimeoutError("the robot's nodes have stalled")
            rclpy.spin_once(self, timeout_sec=0.1)

    def trip(self, graph: StreetGraph, rng: np.random.Generator) -> tuple[bool, int]:
        """Whether it arrived, and after how many actions."""
        self.until(lambda: self.xy_m is not None and self.actions)
        self.until(self.orders.get_subscription_count)
        away_m = graph.distances_m(self.xy_m)
        in_reach = graph.piece == graph.piece[away_m.argmin()]
        goal = rng.choice(np.flatnonzero(in_reach & (away_m >= NEAREST_M) & (away_m <= FURTHEST_M)))
        self.states, start = [], self.actions
        self.orders.publish(NavSatFix(latitude=graph.lat_deg[goal], longitude=graph.lng_deg[goal]))
        self.until(
            lambda: (
                "arrived" in self.states
                or self.actions - start >= MOST_ACTIONS
                or graph.distances_m(self.xy_m).min() > OFF_STREET_M
            )
        )
        arrived, actions = "arrived" in self.states, self.actions - start
        print(f"{away_m[goal]:.0f} m: {'arrived' if arrived else 'failed'}, {actions} actions")
        return arrived, actions


def main(run: str, goals: str = "30", *options: str) -> None:
    graph = open_city(open_run(Path(run)).config.cities[0]).graph
    rng, trips, seed = np.random.default_rng(0), [], 0
    rclpy.init()
    while len(trips) < int(goals):
        namespace = f"/goals_{os.getpid()}_{seed}"
        command = [sys.executable, "-m", "citynav.cli", "robot", run, "--simulate"]
        command += ["--speedup=1000", "--set=robot_sim.camera_hz=1", f"--seed={seed}"]
        robot = subprocess.Popen([*command, "--namespace", namespace, *options])
        dispatcher, seed = Dispatcher(namespace), seed + 1
        try:
            for _ in range(min(GOALS_AN_OUTING, int(goals) - len(trips))):
                trips.append(dispatcher.trip(graph, rng))
                if not trips[-1][0]:
                    break
        finally:
            robot.terminate()
            robot.wait()
            dispatcher.destroy_node()
    actions = [count for arrived, count in trips if arrived]
    print(f"{len(actions)} of {len(trips)} goals, in a median of {np.median(actions):.0f} actions")


if __name__ == "__main__":
    os.environ.setdefault("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    main(*sys.argv[1:])
