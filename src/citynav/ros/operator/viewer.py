"""The operator's page: shows a robot or an agent in a browser on this machine, and commands it."""

import hashlib
import json
import os
import re
import secrets
import sys
import threading
import time
import webbrowser
import zlib
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path as PathMessage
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
from citynav.ros.operator.state import AgentPositions, PageState, chart

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_JSON = "application/json"
_MAX_BODY_BYTES = 1024
# Any port, since a tunnel may change it.
_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Best effort hears any publisher, and never holds one up.
_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_RECENT = QoSProfile(depth=50, reliability=ReliabilityPolicy.BEST_EFFORT)
_COMPLAINT_S = 10.0
_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections


class ViewerNode(BaseNode):
    def __init__(self, **options: Any) -> None:
        super().__init__("viewer", **options)
        params = self._params = self.declare(ViewerParameters)
        city = open_city(params.city) if params.city else None
        frame, streets = (city.graph.frame, chart(city)) if city else (None, None)
        state = self._state = PageState(self.get_namespace(), frame, params.goal_radius_m)
        controls = Controls(self, frame, state)
        self._server = self._listen(lambda port: _Server(port, streets, state, controls))
        self._complaint, self._complained_s = "", 0.0
        self._on_demand: dict[tuple[str, str], Any] = {}
        inputs: list[tuple[type, str, Callable[[Any], None], QoSProfile]] = [
            (PoseWithCovarianceStamped, "localiser/pose", self._hear_pose, _NEWEST),
            (Bool, "localiser/lost", state.robot.hear_lost, latched(1)),
            (String, "goal_state", state.hear_goals, latched(1)),
            (String, "places", state.hear_places, latched(1)),
            (PathMessage, "route", self._hear_route, latched(1)),
            (String, "closed_streets", state.hear_closed_streets, latched(1)),
            (String, "driver_status", state.hear_driver, _NEWEST),
            (DiagnosticArray, "/diagnostics", state.problems.hear, _RECENT),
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

    def _listen(self, serve: Callable[[int], "_Server"]) -> "_Server":
        """Binds the same port at every start if it can, so that an open page finds it again."""
        if self._params.port:
            return serve(self._params.port)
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
            """Guards a callback, so that no bad message can take the stop button away."""
            try:
                with self._state.lock:
                    hear(message)
            except (ValueError, CitynavError) as error:
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                self._complaint = f"dropped a message on {name}: {cause}"
                self._complained_s = time.monotonic()

        return self.create_subscription(kind, name, guarded, qos)

    def _follow_demand(self) -> None:
        """Subscribes to pictures and steps only while they are shown, as they cost senders time."""
        state, wanted = self._state, {}
        state.has_robot_camera |= self.count_publishers(self.resolve_topic_name("view")) > 0
        drawn = "viz/view" if self._params.city else "viz/picture"
        if state.page_demand or (state.sketch_demand and state.has_robot_camera):
            camera = "view" if state.has_robot_camera else drawn
            wanted["camera", camera] = Image, lambda image: state.camera.show(frame_rgb(image))
        if state.sketch_demand:
            wanted["sketch", "viz/picture"] = (
                Image,
                lambda image: state.sketch.show(frame_rgb(image)),
            )
        if state.page_demand and not state.robot.is_heard:
            wanted["steps", POSE.name] = POSE.kind, state.agents.hear_pose
            wanted["steps", DESTINATION.name] = DESTINATION.kind, state.agents.hear_destination
        for use, name in self._on_demand.keys() - wanted.keys():
            self.destroy_subscription(self._on_demand.pop((use, name)))
            if use == "steps":
                state.agents = AgentPositions()
            else:
                (state.camera if use == "camera" else state.sketch).show(None)
        for use, name in wanted.keys() - self._on_demand.keys():
            kind, hear = wanted[use, name]
            self._on_demand[use, name] = self._subscribe(kind, name, hear, _NEWEST)

    def _hear_pose(self, pose: PoseWithCovarianceStamped) -> None:
        self._check_frame(pose.header.frame_id)
        self._state.hear_pose(pose)

    def _hear_route(self, route: PathMessage) -> None:
        self._check_frame(route.header.frame_id)
        self._state.hear_route(route)

    def _check_frame(self, frame: str) -> None:
        if frame not in ("", self._params.frame):
            raise ValueError(f"it is in frame {frame}, not {self._params.frame}")


class _Server(ThreadingHTTPServer):
    """Serves the page and its state on 127.0.0.1, and takes commands from that page alone."""

    request_queue_size = 64  # a connection that does not fit, perhaps a stop's, waits a second

    def __init__(
        self, port: int, chart: dict[str, Any] | None, state: PageState, controls: Controls
    ) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise CitynavError(f"port {port}: {error.strerror}") from error
        self.state, self.controls = state, controls
        self.token = secrets.token_urlsafe(32)
        self.files = {
            f"/{path.name}": (f"{_TYPES[path.suffix]}; charset=utf-8", path.read_bytes())
            for path in sorted(_STATIC.iterdir())
            if path.suffix in _TYPES
        }
        self.files["/chart"] = _JSON, _json(chart)
        kind, page = self.files.pop("/index.html")
        page = page.replace(b"{namespace}", state.namespace.encode())
        # An open page outlives a restart of the viewer, and reloads only if this changes.
        bodies = [page, *(body for _, body in self.files.values())]
        self.edition = hashlib.sha256(b"".join(bodies)).hexdigest()
        self.files["/"] = kind, page.replace(b"{edition}", self.edition.encode())


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        server, path = self.server, self.path.partition("?")[0]
        if not self._is_our_host():
            self._refuse(HTTPStatus.FORBIDDEN, "the host must be 127.0.0.1 or localhost")
        elif path in server.files:
            self._send(*server.files[path])
        elif path == "/state":
            state = server.state.summary() | server.controls.summary()
            self._send(_JSON, _json(state | {"edition": server.edition, "token": server.token}))
        elif path == "/layers":
            self._send(_JSON, _json(server.state.layers()))
        elif path == "/camera" and (jpeg := server.state.camera.jpeg()):
            self._send("image/jpeg", jpeg)
        elif path == "/live":
            self._stream()
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such thing here")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch("[0-9]{1,18}", length):
            return self._refuse(HTTPStatus.LENGTH_REQUIRED, "the length is missing")
        if int(length) > _MAX_BODY_BYTES:
            return self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "it is too long")
        body = self.rfile.read(int(length))
        if not self._is_our_page():
            self._refuse(HTTPStatus.FORBIDDEN, "it did not come from this viewer's page")
        elif self.path != "/command":
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such thing here")
        elif self.headers.get_content_type() != _JSON:
            self._refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "it is not JSON")
        else:
            self._obey(body)

    def _is_our_host(self) -> bool:
        """Guards against DNS rebinding, by which another site could read the page."""
        return bool(_HOST.fullmatch(self.headers.get("Host", "")))

    def _is_our_page(self) -> bool:
        token = self.headers.get("X-Citynav-Token", "")
        return (
            self._is_our_host()
            and self.headers.get("Origin") == f"http://{self.headers['Host']}"
            and secrets.compare_digest(token.encode(), self.server.token.encode())
        )

    def _obey(self, body: bytes) -> None:
        try:
            is_done = self.server.controls.obey(body)
        except CitynavError as error:
            self._refuse(HTTPStatus.CONFLICT, str(error))
        except ValueError:
            self._refuse(HTTPStatus.BAD_REQUEST, "it is no command, or its place is not on Earth")
        else:
            self._send(_JSON, _json({"is_done": is_done}))

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(_JSON, _json({"error": reason}), status)

    def _send(self, content_type: str, body: bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        own = {"Content-Length": str(len(body)), "Cross-Origin-Resource-Policy": "same-origin"}
        self._begin(status, {"Content-Type": content_type, **own})
        self.wfile.write(body)

    def _begin(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self) -> None:
        """Streams pictures, repeated each second, as browsers show one when the next begins."""
        kind = "multipart/x-mixed-replace; boundary=picture"
        self._begin(HTTPStatus.OK, {"Content-Type": kind})
        head = b"--picture\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
        sent = None
        while True:
            picture = self.server.state.live_picture()
            now = picture.count, int(time.monotonic())
            if now != sent and (jpeg := picture.jpeg()):
                self.wfile.write(head % len(jpeg) + jpeg + b"\r\n")
            sent = now
            time.sleep(1 / 60)


def _json(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
