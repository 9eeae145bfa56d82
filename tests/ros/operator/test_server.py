"""The viewer between real topics and plain HTTP requests."""

import json
import math
import time
import urllib.request
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import Image
from std_msgs.msg import Bool, String

from citynav.envs.waypoints import Streets
from citynav.errors import CitynavError
from citynav.ros.bringup.displays import screens
from citynav.ros.bringup.programs import STATE_VARIABLE, NodeSpec
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import ERROR, OK, WARN, Health, diagnostics_message
from citynav.ros.interfaces.parameters import VisualizerParameters
from citynav.ros.node import latched
from citynav.ros.operator.state import PageState, Problems, ellipse

STOP, RELEASE = {"command": "stop"}, {"command": "release", "stop_id": "1"}


def test_commands_are_offered_to_listeners_and_reach_them(viewer, robot, probe, town):
    assert viewer.get("/state")["controls"] == []
    assert viewer.post({"command": "goal", "xy_m": [0, 0]}) == 409
    robot.listen()
    viewer.state_when(lambda state: len(state["controls"]) == 8)
    places = {"goal": robot.goals, "close": robot.closings, "open": robot.openings}
    for node, (command, heard) in enumerate(places.items()):
        assert viewer.post({"command": command, "xy_m": town.graph.xy_m[node].tolist()}) == 200
        probe.until(heard.__len__)
        (fix,) = heard
        place = town.graph.lat_deg[node], town.graph.lng_deg[node]
        assert (fix.latitude, fix.longitude) == pytest.approx(place, abs=1e-7)
        assert fix.status.status == 0
    assert viewer.post({"command": "look"}) == viewer.post(STOP) == 200
    late = probe.collect(Bool, "emergency_stop", latched(10))
    probe.until(lambda: robot.looks and robot.stops and late)

    for subscription in list(probe.subscriptions):
        probe.destroy_subscription(subscription)
    viewer.state_when(lambda state: not state["controls"])


def test_the_default_port_is_the_same_after_a_restart(start_viewer, monkeypatch, tmp_path):
    first = start_viewer()
    first.end()
    second = start_viewer()
    assert second.port == first.port
    # A viewer that found that port taken keeps its other one, for as long as its launcher runs.
    monkeypatch.setenv(STATE_VARIABLE, str(tmp_path))
    third = start_viewer()
    assert third.port != first.port
    second.end()
    third.end()
    assert start_viewer().port == third.port


def test_only_its_own_page_commands_it(viewer, start_viewer, robot, probe):
    robot.listen()
    viewer.state_when(lambda state: len(state["controls"]) == 8)
    other = start_viewer()
    for changes in [
        {"Origin": None},
        {"Origin": "null"},
        {"Origin": f"http://{other.host}"},
        {"Host": "site.invalid", "Origin": "http://site.invalid"},
        {"X-Citynav-Token": None},
        {"X-Citynav-Token": other.token},
        {"X-Citynav-Token": "é"},
    ]:
        assert viewer.post(RELEASE, changes) == 403, changes
    assert viewer.post(RELEASE, {"Content-Type": "text/plain"}) == 415
    assert viewer.post("", {"Content-Length": "2000"}) == 413
    assert viewer.post("", {"Content-Length": "-1"}) == 411
    places = [math.nan, 0], [0, math.inf], [1e300, 0], [0, 2e7], ["1", 2], [True, 0], [1], None
    bodies = ["", "[" * 1000, {"command": "fly"}, RELEASE | {"more": 1}]
    for body in [*bodies, *({"command": "goal", "xy_m": xy_m} for xy_m in places)]:
        assert viewer.post(body) == 400, body
    for path in ("/", "/state", "/live", "/camera"):
        assert viewer.ask("GET", path, headers={"Host": "localhost.invalid"})[0].status == 403
    for path in ("/command", "/../server.py"):
        assert viewer.ask("GET", path)[0].status == 404
    assert "frame-ancestors 'none'" in viewer.ask("GET", "/")[0].headers["Content-Security-Policy"]
    assert viewer.post(STOP) == 200
    probe.until(lambda: robot.stops)
    assert [stop.data for stop in robot.stops] == [True] and not robot.goals
    with pytest.raises(CitynavError, match=r"port \d+: Address already in use"):
        start_viewer(port=viewer.port)


def test_bad_messages_are_dropped_and_told(viewer, robot):
    for name, tell in [
        ("localiser/pose", lambda: robot.place([math.nan, 0])),
        ("localiser/pose", lambda: robot.place([0, 0], [[math.inf, 0], [0, 1]])),
        ("localiser/pose", lambda: robot.place([0, 0], frame="odom")),
        ("route", lambda: robot.plan([[math.inf, 0]])),
        ("closed_streets", lambda: robot.say("closed_streets", [[[1e300, 0]]])),
        ("closed_streets", lambda: robot.say("closed_streets", [[1, 2]])),
        ("goal_state", lambda: robot.send("goal_state", String(data="{"))),
        ("places", lambda: robot.say("places", {"home": [1e300, 0]})),
        ("driver_status", lambda: robot.say("driver_status", [])),
        ("view", lambda: robot.show("view", Image(encoding="rgb8", width=9, height=9))),
    ]:
        viewer.node._complaint = ""
        viewer.state_when(lambda _, name=name: f"on {name}:" in viewer.node.health().message, tell)
    state = viewer.get("/state")
    assert not any(state[key] for key in ("position", "trip", "driver", "camera", "revision"))


def test_an_agent_without_a_localiser_is_shown_from_its_steps(viewer, robot):
    def tell():
        robot.send(
            "pose", topics.POSE.message(0, np.array([[3, 4, 1, 0, 0, 0], [5, 6, 0, 0, 0, 0]]))
        )
        robot.send("destination", topics.DESTINATION.message(0, np.array([[30.0, 40, 7]])))
        robot.show("viz/view", np.zeros((84, 84, 3), np.uint8))

    state = viewer.state_when(lambda s: s["position"] and s["destination_m"] and s["camera"], tell)
    assert state["position"]["xy_m"] == [3, 4] and state["position"]["others_m"] == [[5, 6]]
    assert state["position"]["yaw_rad"] == pytest.approx(1)
    assert state["destination_m"] == [30, 40] and not state["is_robot"]


def test_live_has_the_camera_of_a_robot_without_steps(viewer, robot, probe):
    timer = probe.every(0.05, lambda: robot.show("view", np.zeros((64, 64, 3), np.uint8)))
    with urllib.request.urlopen(f"{viewer.address}live", timeout=30) as stream:
        viewer.state_when(lambda state: state["camera"])
        head = [stream.readline() for _ in range(4)]
        jpeg = np.frombuffer(stream.read(int(head[2].split()[1])), np.uint8)
    timer.cancel()
    assert cv2.imdecode(jpeg, cv2.IMREAD_COLOR).shape == (64, 64, 3)


def test_a_refusal_is_short_and_goes_if_the_courier_falls_silent(town, monkeypatch):
    with pytest.raises(CitynavError) as outside:
        Streets(town).node_at(-1.5, 2.5)
    found = PageState("/", town.graph.frame, 10)
    found.hear_goals(String(data=json.dumps({"refusal": str(outside.value)})))
    assert found.summary()["refusal"] == "it is outside the trained city"
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 7)
    monkeypatch.setattr("citynav.ros.operator.state.time", later)
    assert found.summary()["refusal"] is None

    warnings = Problems("/")
    warnings.hear(diagnostics_message("/courier", Health("goal refused: no", level=WARN)))
    assert not warnings.summary()


def test_problems_are_of_one_namespace_and_include_silence(monkeypatch):
    found = Problems("/")
    for node, level in {"/a": WARN, "/b": ERROR, "/c": OK, "/sim/d": ERROR}.items():
        found.hear(diagnostics_message(node, Health("text", level=level)))
    assert [(p["node"], p["level"]) for p in found.summary()] == [("b", "error"), ("a", "warning")]
    monkeypatch.setattr(
        "citynav.ros.operator.state.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60)
    )
    assert [p["text"][:6] for p in found.summary()] == ["silent"] * 3


def test_the_ellipse_holds_95_in_100():
    covariance_m2 = np.array([[30.0, -18], [-18, 16]])
    drawn = ellipse(covariance_m2)
    places = np.random.default_rng(0).multivariate_normal([0, 0], covariance_m2, 20_000) @ [1, 1j]
    turned = places * np.exp(-1j * drawn["yaw_rad"])
    inside = np.hypot(turned.real / drawn["major_m"], turned.imag / drawn["minor_m"]) < 1
    assert inside.mean() == pytest.approx(0.95, abs=0.005)


def test_the_viewer_is_told_the_visualizers_city_and_frame():
    shown = NodeSpec("visualizer", "/a", VisualizerParameters(city="town", frame="city"))
    (viewer,) = screens(shown, "browser")
    assert (viewer.parameters.city, viewer.parameters.frame) == ("town", "city")
