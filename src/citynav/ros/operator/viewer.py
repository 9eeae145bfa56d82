"""The operator's page: shows a robot or an agent in a browser on this machine, and commands it."""

import os
import sys
import threading
import time
import webbrowser
import zlib
from collections.abc import Callable
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from pydantic import ValidationError
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, String

from citynav.city.store import open_city
from citynav.errors import CitynavError
from citynav.importers.bags.messages import frame_rgb
from citynav.ros.interfaces.messages import WARN, Health
from citynav.ros.interfaces.parameters import ViewerParameters
from citynav.ros.interfaces.topics import DESTINATION, POSE
from citynav.ros.node import BaseNode, SavedState, Spin, latched
from citynav.ros.operator.controls import Controls
from citynav.ros.operator.server import PageServer
from citynav.ros.operator.state import PageState, Stepped, chart

# Best effort hears any publisher, and never holds one up.
_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_RECENT = QoSProfile(depth=50, reliability=ReliabilityPolicy.BEST_EFFORT)
_COMPLAINT_S = 10.0
_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections


class ViewerNode(BaseNode):
    def __init__(self, **options: Any) -> None:
        super().__init__("viewer", **options)
        given = self._given = self.declare(ViewerParameters)
        city = open_city(given.city) if given.city else None
        frame, streets = (city.graph.frame, chart(city)) if city else (None, None)
        now = self._state = PageState(self.get_namespace(), frame, given.goal_radius_m)
        controls = Controls(self, frame, now)
        self._server = self._listen(lambda port: PageServer(port, streets, now, controls))
        self._complaint, self._complained_s = "", 0.0
        self._costly: dict[tuple[str, str], Any] = {}
        inputs: list[tuple[type, str, Callable[[Any], None], QoSProfile]] = [
            (PoseWithCovarianceStamped, "localiser/pose", self._hear_pose, _NEWEST),
            (Bool, "localiser/lost", now.localised.hear_lost, latched(1)),
            (String, "goal_state", now.hear_goals, latched(1)),
            (String, "places", now.hear_places, latched(1)),
            (Path, "route", self._hear_route, latched(1)),
            (String, "closed_streets", now.hear_closed_streets, latched(1)),
            (String, "driver_status", now.hear_driver, _NEWEST),
            (DiagnosticArray, "/diagnostics", now.problems.hear, _RECENT),
        ]
        for each in inputs:
            self._subscribe(*each)
        self.every(0.1, controls.repeat)
        self.every(0.2, self._follow_demand)

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}/"

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        print(f"watch at {self.address}", file=sys.stderr, flush=True)
        if os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
            threading.Thread(target=webbrowser.open, args=[self.address], daemon=True).start()
        try:
            super().run(spin, interrupted)
        finally:
            self._server.shutdown()
            self._server.server_close()

    def health(self) -> Health:
        if self._complaint and time.monotonic() - self._complained_s < _COMPLAINT_S:
            return Health(self._complaint, level=WARN)
        return super().health()

    def _listen(self, serve: Callable[[int], PageServer]) -> PageServer:
        """By default on the same port at every start, so that an open page finds it again."""
        if self._given.port:
            return serve(self._given.port)
        graph = f"{self.context.get_domain_id()} {self.get_namespace()}"
        saved = SavedState("viewer-port")
        try:
            server = serve(saved.read() or _PORTS[zlib.crc32(graph.encode()) % len(_PORTS)])
        except CitynavError:
            server = serve(0)
        saved.write(server.server_port)
        return server

    def _subscribe(
        self, kind: type, name: str, hear: Callable[[Any], None], qos: QoSProfile
    ) -> Any:
        def guarded(message: Any) -> None:
            """No bad message may take the stop button away."""
            try:
                with self._state.lock:
                    hear(message)
            except (ValueError, CitynavError) as error:
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                self._complaint = f"dropped a message on {name}: {cause}"
                self._complained_s = time.monotonic()

        return self.create_subscription(kind, name, guarded, qos)

    def _follow_demand(self) -> None:
        """Pictures and steps cost their senders time, so they are heard only while shown."""
        now, wanted = self._state, {}
        now.has_robot_camera |= self.count_publishers(self.resolve_topic_name("view")) > 0
        drawn = "viz/view" if self._given.city else "viz/picture"
        if now.page_demand or (now.sketch_demand and now.has_robot_camera):
            camera = "view" if now.has_robot_camera else drawn
            wanted["camera", camera] = Image, lambda image: now.camera.show(frame_rgb(image))
        if now.sketch_demand:
            wanted["sketch", "viz/picture"] = Image, lambda image: now.sketch.show(frame_rgb(image))
        if now.page_demand and not now.localised.is_heard:
            wanted["steps", POSE.name] = POSE.kind, now.stepped.hear_pose
            wanted["steps", DESTINATION.name] = DESTINATION.kind, now.stepped.hear_destination
        for use, name in self._costly.keys() - wanted.keys():
            self.destroy_subscription(self._costly.pop((use, name)))
            if use == "steps":
                now.stepped = Stepped()
            else:
                (now.camera if use == "camera" else now.sketch).show(None)
        for use, name in wanted.keys() - self._costly.keys():
            kind, hear = wanted[use, name]
            self._costly[use, name] = self._subscribe(kind, name, hear, _NEWEST)

    def _hear_pose(self, pose: PoseWithCovarianceStamped) -> None:
        self._check_frame(pose.header.frame_id)
        self._state.hear_pose(pose)

    def _hear_route(self, route: Path) -> None:
        self._check_frame(route.header.frame_id)
        self._state.hear_route(route)

    def _check_frame(self, frame: str) -> None:
        if frame not in ("", self._given.frame):
            raise ValueError(f"it is in frame {frame}, not {self._given.frame}")
