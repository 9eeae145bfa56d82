"""Serves the page to this machine, and takes commands from that page alone."""

import hashlib
import json
import re
import secrets
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from citynav.errors import CitynavError
from citynav.ros.operator.controls import Controls
from citynav.ros.operator.state import PageState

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


class PageServer(ThreadingHTTPServer):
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
    server: PageServer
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
        """Another site can point a name of its own at this machine, and would then be let read."""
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
        """A picture is repeated each second: browsers show one only when the next begins."""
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
