import http.client
import json
import re
import threading
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest


class Client:
    """Asks a viewer as its page would, unless told otherwise."""

    def __init__(self, address, probe):
        self.address, self.host, self._probe = address, urlsplit(address).netloc, probe
        self.token = re.search('data-token="(.+?)"', self.ask("GET", "/")[1].decode())[1]

    def ask(self, method, path, body=None, headers=None):
        with closing(http.client.HTTPConnection(self.host, timeout=30)) as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply, reply.read()

    def get(self, path):
        return json.loads(self.ask("GET", path)[1])

    def post(self, body, changes=None):
        headers = {"Origin": f"http://{self.host}", "Content-Type": "application/json"}
        headers |= {"X-Citynav-Token": self.token} | (changes or {})
        headers = {name: value for name, value in headers.items() if value is not None}
        body = body if isinstance(body, str) else json.dumps(body)
        return self.ask("POST", "/command", body, headers)[0].status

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

    from citynav.ros.nodes.viewer import ViewerNode

    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)

    def start(**given):
        overrides = [Parameter(name, value=value) for name, value in given.items()]
        node = ViewerNode(namespace=namespace, parameter_overrides=overrides)
        executor, stopped = SingleThreadedExecutor(), threading.Event()
        executor.add_node(node)
        thread = threading.Thread(target=node.run, args=[executor.spin_once, stopped.is_set])
        thread.start()
        ending = endings.enter_context(ExitStack())
        for step in (node.destroy_node, executor.shutdown, thread.join, stopped.set):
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

    from citynav.ros.components.base_node import latched
    from citynav.ros.interfaces.diagnostics import Health, diagnostics_message
    from citynav.ros.interfaces.messages import image_message, quaternion

    class Robot:
        def __init__(self):
            self._publishers = {}

        def listen(self):
            self.stops = probe.collect(Bool, "emergency_stop", latched(10))
            self.cancels = probe.collect(Empty, "goal_cancel")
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

        def drive(self, hindrance=None, emergency=False):
            told = {"trip": 1, "travelled_m": 120.4, "failure": None}
            self.say("driver_status", told | {"hindrance": hindrance, "emergency": emergency})

        def place(self, xy_m, covariance_m2=((4, 0), (0, 4)), yaw_rad=0.0, frame="map"):
            pose = PoseWithCovarianceStamped()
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
