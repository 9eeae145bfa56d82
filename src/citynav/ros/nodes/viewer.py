"""The visualizer's picture as a live page on this machine, for those who have no rviz2."""

import os
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
from sensor_msgs.msg import Image

from citynav.city.sources.bags.frames import frame_rgb
from citynav.errors import CitynavError
from citynav.ros.components.base_node import BaseNode, Spin
from citynav.ros.interfaces.parameters import ViewerParameters

_PAGE = b"""<!doctype html><title>citynav</title><link rel="icon" href="data:,">
<body style="margin:0;background:#222">
<img src="live" alt="The agent" style="width:100vw;height:100vh;object-fit:contain;display:block">
"""


class _Server(ThreadingHTTPServer):
    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.jpeg, self.news = b"", threading.Condition()


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        # Checking the host keeps other sites' pages, by rebinding their names, from the camera.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif self.path == "/":
            self._begin("text/html")
            self.wfile.write(_PAGE)
        elif self.path == "/live":
            self._begin("multipart/x-mixed-replace; boundary=picture")
            with suppress(ConnectionError):
                self._stream()
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, *_: object) -> None:
        pass

    def _begin(self, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _stream(self) -> None:
        while True:
            with self.server.news:
                self.server.news.wait(1.0)
            if jpeg := self.server.jpeg:
                head = b"--picture\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                self.wfile.write(head % len(jpeg) + jpeg + b"\r\n")


class ViewerNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("viewer")
        port = self.declare(ViewerParameters).port
        try:
            self._server = _Server(port)
        except OSError as error:
            raise CitynavError(f"port {port}: {error.strerror}") from error
        self.create_subscription(Image, "viz/picture", self._show, 1)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        address = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        print(f"watch at {address}", file=sys.stderr, flush=True)
        if os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        super().run(spin, interrupted)

    def _show(self, picture: Image) -> None:
        bgr = cv2.cvtColor(frame_rgb(picture), cv2.COLOR_RGB2BGR)
        with self._server.news:
            self._server.jpeg = cv2.imencode(".jpg", bgr)[1].tobytes()
            self._server.news.notify_all()
