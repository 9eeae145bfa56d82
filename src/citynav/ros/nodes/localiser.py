"""Tells where a robot is, from its views, its odometry and any GPS, and when it is lost."""

import math
import time
from pathlib import Path

import numpy as np
import torch
from geometry_msgs.msg import PointStamped, PoseWithCovarianceStamped
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image, NavSatFix
from std_msgs.msg import Bool

from citynav.agents.devices import pick_device
from citynav.envs.waypoints import OFF_STREET_M
from citynav.learning.run import open_run
from citynav.robot.localiser import Estimate, Localiser
from citynav.robot.odometry import ORIGIN
from citynav.robot.recognition import KeyframeRecogniser, recogniser_of
from citynav.robot.senses import UNTOLD_ERROR_M, stamp_s
from citynav.ros.components.base_node import BEAT_S, latched
from citynav.ros.components.odometry_listener import OdometryListener
from citynav.ros.components.photo_orders import PhotoOrders
from citynav.ros.components.step_node import StepNode
from citynav.ros.interfaces import poses
from citynav.ros.interfaces.diagnostics import ERROR, OK, WARN, Health
from citynav.ros.interfaces.messages import read_image
from citynav.ros.interfaces.parameters import LocaliserParameters

_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_PROMPT_S = 0.05  # a view that takes longer is followed by a rest of the excess
_STATES = {
    "localiser": ("knows its place", OK),
    "localiser lost": ("lost: the camera shows no place that it is sure of", ERROR),
    "localiser no fix": ("no position from any source", ERROR),
    "localiser astray": ("off the city's streets", WARN),
}


class LocaliserNode(StepNode):
    def __init__(self) -> None:
        super().__init__("localiser")
        given = self._given = self.declare(LocaliserParameters)
        torch.set_num_threads(given.threads)
        run = open_run(given.run)
        city = run.open_city(Path(given.city))
        recogniser = recogniser_of(run, city, pick_device(given.device))
        self._graph, self._describe = city.graph, recogniser.describe
        # The first view takes far longer than the rest, so spend it on nothing.
        blank = self._describe(np.zeros(recogniser.view_shape, np.uint8))
        Localiser(city.graph, recogniser.database).see(blank, ORIGIN)
        self._localiser = Localiser(city.graph, recogniser.database)
        self._odometry, self._rested_s = OdometryListener(self), -math.inf
        topic = "rectified_view" if isinstance(recogniser, KeyframeRecogniser) else "view"
        self.create_subscription(Image, topic, self._see, _NEWEST)
        PhotoOrders(self, recogniser)
        self._estimate: Estimate | None = None
        self._heard_s = dict.fromkeys(("view", "fix"), -math.inf)
        self._state, self._is_astray, self._beat = "", False, self.heart()
        self._poses = self.create_publisher(PoseWithCovarianceStamped, "localiser/pose", 10)
        self._fixes = self.create_publisher(NavSatFix, "localiser/fix", 10)
        self._lost = self.create_publisher(Bool, "localiser/lost", latched(1))
        if given.gps:
            self.create_subscription(PoseWithCovarianceStamped, "gps/pose", self._hear_gps, 10)
            self.create_subscription(PointStamped, "position", self._hear_position, 10)
        self.every(BEAT_S, self._tell_state)

    def health(self) -> Health:
        sources = [name for name in ("view", "fix", "odom") if self._has(name)]
        values: dict[str, object] = {"sources": ", ".join(sources)}
        values["overruled_fixes"] = self._localiser.overruled_fixes
        if self._estimate:
            values["error_m"] = round(self._estimate.error_m, 1)
        message, level = _STATES[self._state or "localiser no fix"]
        return Health(message, values, level)

    def _has(self, source: str) -> bool:
        heard_s = self._odometry.heard_s if source == "odom" else self._heard_s[source]
        return time.monotonic() - heard_s < self._given.timeout_s

    def _see(self, message: Image) -> None:
        with self.dropping():
            view, start_s = read_image(message), time.monotonic()
            if not self._has("odom") and self._has("view"):
                self._localiser.drift(start_s - self._heard_s["view"])
            if start_s >= self._rested_s:
                self._localiser.see(self._describe(view), self._odometry.track.at(stamp_s(message)))
                # Or a slow model would leave no time for the odometry, which moves the estimate.
                self._rested_s = 2 * time.monotonic() - start_s - _PROMPT_S
            self._publish("view", stamp_s(message))

    def _hear_gps(self, message: PoseWithCovarianceStamped) -> None:
        if told := poses.read_estimate(message):
            self._fix(np.array(told.pose[:2]), told.error_m, stamp_s(message))

    def _hear_position(self, message: PointStamped) -> None:
        """From a node of the user's."""
        xy_m = np.array([message.point.x, message.point.y])
        if np.isfinite(xy_m).all():
            self._fix(xy_m, UNTOLD_ERROR_M, stamp_s(message))

    def _fix(self, xy_m: np.ndarray, error_m: float, time_s: float) -> None:
        self._localiser.fix(xy_m, error_m, self._odometry.track.at(time_s))
        self._publish("fix", time_s)

    def _publish(self, source: str, time_s: float) -> None:
        """Where the robot is at the newest odometry, and with its stamp."""
        self._heard_s[source] = time.monotonic()
        time_s = self._odometry.track.time_s if self._has("odom") else time_s
        estimate = self._estimate = self._localiser.estimate(self._odometry.track.pose)
        if estimate:
            self._poses.publish(
                poses.estimate_message(poses.header(time_s, self._given.frame), estimate)
            )
            away_m = self._graph.distances_m(np.array(estimate.pose)).min()
            self._is_astray = bool(away_m > OFF_STREET_M)
        if self._fixes.get_subscription_count():
            head = poses.header(time_s, self._given.base_frame)
            self._fixes.publish(poses.fix_message(head, estimate, self._graph.frame))
        if self._present_state != self._state:
            self._tell_state()

    @property
    def _present_state(self) -> str:
        if not (self._has("view") or self._has("fix")):
            return "localiser no fix"
        if self._estimate is None:
            return "localiser lost"
        return "localiser astray" if self._is_astray else "localiser"

    def _tell_state(self) -> None:
        before, self._state = self._state, self._present_state
        self._beat(self._state)
        if self._state != before:
            self._lost.publish(Bool(data=self._state in ("localiser lost", "localiser no fix")))
            self.report_change()
