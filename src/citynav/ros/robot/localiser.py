"""Tells where a robot is, from its views, its odometry and any GPS, and when it is lost."""

import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from geometry_msgs.msg import PointStamped, PoseStamped, PoseWithCovarianceStamped
from rclpy.qos import QoSProfile, ReliabilityPolicy
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CompressedImage, Image, NavSatFix
from std_msgs.msg import Bool, String

from citynav.agents.devices import pick_device
from citynav.city.cameras.mounts import angles_of, is_rotation, xyzw
from citynav.city.paths.registration import View
from citynav.envs.waypoints import OFF_STREET_M
from citynav.errors import CitynavError
from citynav.importers.bags.messages import frame_rgb
from citynav.learning.run import open_run
from citynav.machine import release_memory
from citynav.robot.localiser import Localiser
from citynav.robot.odometry import ORIGIN, Estimate
from citynav.robot.recognition import (
    ENOUGH_WIDTH_PX,
    KeyframeRecogniser,
    check_rectified,
    node_shown,
    recogniser_of,
)
from citynav.robot.safety import Beat
from citynav.robot.sensors import DEFAULT_FIX_ERROR_M, stamp_s
from citynav.ros.interfaces.messages import (
    ERROR,
    OK,
    WARN,
    Health,
    estimate_message,
    fix_message,
    header,
    read_estimate,
    read_image,
    read_pose,
)
from citynav.ros.interfaces.parameters import LocaliserParameters
from citynav.ros.node import BEAT_S, latched
from citynav.ros.robot.odometry import MapToOdom, OdometryListener
from citynav.ros.steps import StepNode

_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_PROMPT_S = 0.05  # a view that takes longer is followed by a rest of the excess
_STATES = {
    Beat.LOCALISER: ("knows its place", OK),
    Beat.LOCALISER_LOST: ("lost: the camera shows no place that it is sure of", ERROR),
    Beat.LOCALISER_NO_FIX: ("no position from any source", ERROR),
    Beat.LOCALISER_OFF_STREETS: ("off the city's streets", WARN),
}


class LocaliserNode(StepNode):
    def __init__(self) -> None:
        super().__init__("localiser")
        params = self._params = self.declare(LocaliserParameters)
        torch.set_num_threads(params.threads)
        run = open_run(params.run)
        city = run.open_city(Path(params.city))
        self._recogniser = recogniser = recogniser_of(run, city, pick_device(params.device))
        self._graph, self._by_keyframes = city.graph, isinstance(recogniser, KeyframeRecogniser)
        # The first view takes far longer than the rest, so spend it on nothing.
        blank = recogniser.describe(np.zeros(recogniser.view_shape, np.uint8))
        Localiser(city.graph, recogniser.database).see(blank, ORIGIN)
        paths = city.paths() if params.taught_paths else None
        self._localiser = Localiser(city.graph, recogniser.database, paths)
        self._odometry, self._rested_s = OdometryListener(self), -math.inf
        self._transform = MapToOdom(self, params.frame, params.publish_tf, self._odometry)
        self._mount, self._pitch_rad = ORIGIN, 0.0
        self.create_subscription(PoseStamped, "view_mount", self._hear_mount, latched(1))
        if paths or self._by_keyframes:
            self.create_subscription(Image, "rectified_view", self._see_rectified, _NEWEST)
        if not self._by_keyframes:
            self.create_subscription(Image, "view", self._see, _NEWEST)
        self.create_subscription(PoseWithCovarianceStamped, "initialpose", self._suggest, 10)
        self._requests = self.create_publisher(String, "goal_request", 10)
        order: Any = self._order  # rclpy's types know no callback that takes the message's info
        self.create_subscription(Image, "goal_image", order, 1)
        self.create_subscription(CompressedImage, "goal_image/compressed", order, 1)
        self._estimate: Estimate | None = None
        self._heard_s = dict.fromkeys(("view", "fix"), -math.inf)
        self._state: Beat | None = None
        self._is_off_streets, self._beat = False, self.heart()
        self._poses = self.create_publisher(PoseWithCovarianceStamped, "localiser/pose", 10)
        self._fixes = self.create_publisher(NavSatFix, "localiser/fix", 10)
        self._lost = self.create_publisher(Bool, "localiser/lost", latched(1))
        if params.gps:
            self.create_subscription(PoseWithCovarianceStamped, "gps/pose", self._hear_gps, 10)
            self.create_subscription(PointStamped, "position", self._hear_position, 10)
        self.every(BEAT_S, self._publish_state)
        del run
        release_memory()

    def health(self) -> Health:
        sources = [name for name in ("view", "fix", "odom") if self._has(name)]
        values: dict[str, object] = {"sources": ", ".join(sources)}
        values["overruled_fixes"] = self._localiser.filter.overruled_fixes
        if self._estimate:
            values["error_m"] = round(self._estimate.error_m, 2)
        values["on_taught_path"] = bool(self._localiser.on_path(ORIGIN))
        message, level = _STATES[self._state or Beat.LOCALISER_NO_FIX]
        return Health(message, values, level)

    def _has(self, source: str) -> bool:
        heard_s = self._odometry.heard_s if source == "odom" else self._heard_s[source]
        return time.monotonic() - heard_s < self._params.timeout_s

    def _hear_mount(self, message: PoseStamped) -> None:
        turn = message.pose.orientation
        if is_rotation(turn) and np.isfinite(pose := read_pose(message.pose)).all():
            self._mount = pose
            self._pitch_rad = -math.radians(angles_of(Rotation.from_quat(xyzw(turn)))[1])
            # The agent's own view is cut facing ahead.
            self._localiser.mount = pose if self._by_keyframes else pose._replace(yaw_rad=0.0)

    def _see_rectified(self, message: Image) -> None:
        with self.dropping():
            view = View.of(check_rectified(read_image(message)), self._pitch_rad)
            odometry = self._odometry.track.at(stamp_s(message))
            self._localiser.track(view, self._mount, odometry)
            if self._localiser.on_path(odometry):
                self._publish("view", stamp_s(message))
            if self._by_keyframes:
                self._see(message)

    def _see(self, message: Image) -> None:
        if not self._localiser.wants_query:
            return
        with self.dropping():
            view, start_s = read_image(message), time.monotonic()
            if not self._has("odom") and self._has("view"):
                self._localiser.filter.drift(start_s - self._heard_s["view"])
            if start_s >= self._rested_s:
                query = self._recogniser.describe(view)
                self._localiser.see(query, self._odometry.track.at(stamp_s(message)))
                # Or a slow model would leave no time for the odometry, which moves the estimate.
                self._rested_s = 2 * time.monotonic() - start_s - _PROMPT_S
            self._publish("view", stamp_s(message))

    def _suggest(self, message: PoseWithCovarianceStamped) -> None:
        with self.dropping():
            frame, estimate = message.header.frame_id, read_estimate(message)
            if frame not in ("", self._params.frame) or not estimate:
                raise CitynavError(f"initialpose must be finite, and in frame {self._params.frame}")
            self._localiser.suggest(estimate, self._odometry.track.pose)

    def _order(self, photograph: Image | CompressedImage, info: dict[str, Any]) -> None:
        """Asks the courier for the place that a photograph shows, or says why it shows none."""
        request: dict[str, object]
        try:
            node = node_shown(frame_rgb(photograph, ENOUGH_WIDTH_PX), self._recogniser)
            request = {"lat": self._graph.lat_deg[node], "lng": self._graph.lng_deg[node]}
            request["received_ns"] = info["received_timestamp"]  # a cancel may have come since
        except ValueError as error:
            request = {"refused": str(error)}
        self._requests.publish(String(data=json.dumps(request)))

    def _hear_gps(self, message: PoseWithCovarianceStamped) -> None:
        if estimate := read_estimate(message):
            self._fix(np.array(estimate.pose[:2]), estimate.error_m, stamp_s(message))

    def _hear_position(self, message: PointStamped) -> None:
        """Takes a position from a node of the user's as a fix."""
        xy_m = np.array([message.point.x, message.point.y])
        if np.isfinite(xy_m).all():
            self._fix(xy_m, DEFAULT_FIX_ERROR_M, stamp_s(message))

    def _fix(self, xy_m: np.ndarray, error_m: float, time_s: float) -> None:
        self._localiser.fix(xy_m, error_m, self._odometry.track.at(time_s))
        self._publish("fix", time_s)

    def _publish(self, source: str, time_s: float) -> None:
        """Publishes the pose at the newest odometry, with that odometry's stamp."""
        self._heard_s[source] = time.monotonic()
        time_s = self._odometry.track.time_s if self._has("odom") else time_s
        estimate = self._estimate = self._localiser.estimate(self._odometry.track.pose)
        if estimate:
            self._poses.publish(estimate_message(header(time_s, self._params.frame), estimate))
            self._transform.publish(estimate.pose)
            away_m = self._graph.distances_m(np.array(estimate.pose)).min()
            self._is_off_streets = bool(away_m > OFF_STREET_M)
        if self._fixes.get_subscription_count():
            head = header(time_s, self._params.base_frame)
            self._fixes.publish(fix_message(head, estimate, self._graph.frame))
        if self._present_state != self._state:
            self._publish_state()

    @property
    def _present_state(self) -> Beat:
        if not (self._has("view") or self._has("fix")):
            return Beat.LOCALISER_NO_FIX
        if self._estimate is None:
            return Beat.LOCALISER_LOST
        return Beat.LOCALISER_OFF_STREETS if self._is_off_streets else Beat.LOCALISER

    def _publish_state(self) -> None:
        before, self._state = self._state, self._present_state
        self._beat(self._state)
        if self._state != before:
            is_lost = self._state in (Beat.LOCALISER_LOST, Beat.LOCALISER_NO_FIX)
            self._lost.publish(Bool(data=is_lost))
            self.report_change()
