import http.client
import json
import os
import shutil
import threading
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest


class Client:
    """Asks a viewer as its page would, unless told otherwise."""

    def __init__(self, address, probe):
        self.address, self.host, self._probe = address, urlsplit(address).netloc, probe
        self.port = urlsplit(address).port

    def ask(self, method, path, body=None, headers=None):
        with closing(http.client.HTTPConnection(self.host, timeout=30)) as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply, reply.read()

    def get(self, path):
        return json.loads(self.ask("GET", path)[1])

    @property
    def token(self):
        return self.get("/state")["token"]

    def post(self, body, changes=None):
        """Returns the status, and keeps the rest as `reply`. A command is timed now by default."""
        headers = {"Origin": f"http://{self.host}", "Content-Type": "application/json"}
        headers |= {"X-Citynav-Token": self.token} | (changes or {})
        headers = {name: value for name, value in headers.items() if value is not None}
        body = body if isinstance(body, str) else json.dumps({"pressed_s": time.monotonic()} | body)
        reply, text = self.ask("POST", "/command", body, headers)
        self.reply = json.loads(text)
        return reply.status

    def state_when(self, done, tell=lambda: None):
        """`tell` is called again and again, as a best-effort topic needs."""
        states = []
        self._probe.until(lambda: tell() or states.append(self.get("/state")) or done(states[-1]))
        return states[-1]


@pytest.fixture
def start_viewer(probe, namespace, monkeypatch):
    """Runs the real node in a thread, which saves each test the start of a process."""
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.parameter import Parameter

    from citynav.ros.operator.viewer import ViewerNode

    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)

    def start(**params):
        overrides = [Parameter(name, value=value) for name, value in params.items()]
        node = ViewerNode(namespace=namespace, parameter_overrides=overrides)
        executor, stopped = SingleThreadedExecutor(), threading.Event()
        executor.add_node(node)
        thread = threading.Thread(target=node.run, args=[executor.spin_once, stopped.is_set])
        thread.start()
        ending = endings.enter_context(ExitStack())
        for step in (
            node.destroy_node,
            executor.shutdown,
            thread.join,
            stopped.set,
        ):
            ending.callback(step)
        client = Client(node.address, probe)
        client.node, client.end = node, ending.close
        return client

    with ExitStack() as endings:
        yield start


@pytest.fixture
def viewer(start_viewer, town):
    return start_viewer(city=str(town.path))


@pytest.fixture
def robot(probe):
    """The other ends of a viewer's topics."""
    import numpy as np
    from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
    from nav_msgs.msg import Path
    from sensor_msgs.msg import Image, NavSatFix
    from std_msgs.msg import Bool, Empty, String

    from citynav.ros.interfaces.messages import (
        Health,
        diagnostics_message,
        image_message,
        quaternion,
    )
    from citynav.ros.node import latched

    class Robot:
        def __init__(self):
            self._publishers = {}

        def go(self, state, refusal=None, **trip):
            self.say("goal_state", {"trip": {"state": state, "id": "a"} | trip, "refusal": refusal})

        def listen(self):
            self.stops = probe.collect(Bool, "emergency_stop", latched(10))
            self.releases = probe.collect(String, "emergency_release")
            self.requests = probe.collect(String, "goal_request")
            self.cancels = probe.collect(Empty, "goal_cancel")
            self.names = probe.collect(String, "name_place")
            self.looks = probe.collect(Empty, "look_around")
            self.goals, self.closings, self.openings = (
                probe.collect(NavSatFix, name)
                for name in ("goal_fix", "close_street", "open_street")
            )

        def send(self, name, message):
            if name not in self._publishers:
                self._publishers[name] = probe.create_publisher(type(message), name, latched(20))
            self._publishers[name].publish(message)

        def say(self, name, value):
            self.send(name, String(data=json.dumps(value)))

        def drive(self, cause=None, **changes):
            status = {"trip": 1, "travelled_m": 900, "trip_travelled_m": 120.4, "failure": ""}
            status |= {
                "emergency": False,
                "stop_id": None,
                "looking": False,
                "lateral_error_m": -0.12,
            }
            why = {"cause": cause, "hindrance": cause and cause.replace("_", " ")}
            self.say("driver_status", status | why | changes)

        def stand(self, stop_id):
            self.drive("emergency_stop", emergency=True, stop_id=stop_id)

        def place(self, xy_m, covariance_m2=((4, 0), (0, 4)), yaw_rad=0.0, frame="map", stamp=None):
            pose = PoseWithCovarianceStamped()
            pose.header.stamp = stamp or pose.header.stamp
            pose.header.frame_id, pose.pose.pose.orientation = frame, quaternion(yaw_rad)
            pose.pose.pose.position.x, pose.pose.pose.position.y = map(float, xy_m)
            pose.pose.covariance = np.pad(np.array(covariance_m2, float), (0, 4)).ravel()
            self.send("localiser/pose", pose)

        def lose(self, is_lost=True):
            self.send("localiser/lost", Bool(data=is_lost))

        def plan(self, route_m):
            poses = [PoseStamped() for _ in route_m]
            for pose, xy_m in zip(poses, route_m, strict=True):
                pose.pose.position.x, pose.pose.position.y = map(float, xy_m)
            self.send("route", Path(poses=poses))

        def show(self, name, rgb):
            self.send(name, rgb if isinstance(rgb, Image) else image_message(rgb))

        def report(self, node, text, level):
            message = diagnostics_message(node, Health(text, level=level))
            self.send("/diagnostics", message)

    return Robot()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        # Without its sandbox only as root, where it would not start with it.
        yield driver.chromium.launch(
            executable_path=path, args=offline, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 900, "height": 640}, has_touch=True) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert not errors


@pytest.fixture
def see(page, probe):
    def wait(selector, text="", tell=lambda: None, tab=page):
        found = tab.locator(selector, has_text=text)
        deadline_s = time.monotonic() + 30
        while not (tell() or found.first.is_visible()):
            assert time.monotonic() < deadline_s, f"no {selector} with {text!r}"
            pause_s = time.monotonic() + 0.05  # asking the browser is costly
            probe.until(lambda end_s=pause_s: time.monotonic() > end_s)

    return wait


@pytest.fixture
def press(page, see):
    """As from the keyboard, which does not wait for the page to hold still."""

    def click(selector, tell=lambda: None, tab=page):
        see(selector, tell=tell, tab=tab)
        tab.dispatch_event(selector, "click")

    return click
