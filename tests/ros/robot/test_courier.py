"""A robot's courier, started by hand with few parameters. The test is every other node."""

import json
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from rclpy.duration import Duration
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import Empty, String

from citynav.envs.world import Poses
from citynav.robot.odometry import Estimate, Pose
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import estimate_message, header, write_pose
from citynav.ros.node import latched


class Rig:
    """On a street that runs 300 m east. Its clock is its own, a fifth of a second a move."""

    def __init__(self, fork_node, probe, namespace, city):
        self.probe, self.graph, self.time_s, self.odometry_m = probe, city.graph, 1.0, 0.0
        self.words = ["navigator", "--ros-args"]
        self.fork_node = fork_node
        self.words += ["-r", f"__ns:={namespace}", "-p", f"city:={city.path}"]
        self.words += ["-p", "max_age_s:=0"]
        self.statuses = probe.collect(String, "goal_status", latched(9))
        self.closures = probe.collect(String, "closed_streets", latched(1))
        self.rewards, self.out = [], {}
        probe.listen(topics.REWARD, 9, lambda _, rows: self.rewards.append(rows[0, :2]))
        self.step = probe.publisher_of(topics.POSE, 9)

    def start(self):
        self.process = self.fork_node(SimpleNamespace(command=self.words, environment={}))
        return self.probe.running([self.process])

    def connect(self, kind, name):
        self.out[name] = self.out.get(name) or self.probe.connected(kind, name)
        return self.out[name]

    def send(self, name, message):
        self.connect(type(message), name).publish(message)

    def fix(self, node):
        return NavSatFix(latitude=self.graph.lat_deg[node], longitude=self.graph.lng_deg[node])

    def move(self, east_m, by_m=0.0):
        """Tells the pose, and waits until the courier has taken a step there."""
        self.time_s, self.odometry_m = self.time_s + 0.2, self.odometry_m + by_m
        odometry = Odometry(header=header(self.time_s, "odom"))
        write_pose(odometry.pose.pose, Pose(self.odometry_m, 0, 0))
        self.send("odom", odometry)
        self.take_step()
        xy_m = self.graph.xy_m[0] + (east_m, 0)
        estimate = Estimate(Pose.at(xy_m), np.diag([2, 2, 0.05]) ** 2)
        self.send("localiser/pose", estimate_message(odometry.header, estimate))
        self.take_step()

    def take_step(self):
        self.probe.until(lambda: self.step.is_heard)
        heard, goal_m = len(self.rewards), self.graph.xy_m[-1]
        poses = Poses(*map(np.array, ([30], [0.0], [False], [False], [goal_m])))
        self.step(heard, topics.pose_rows(poses))
        self.probe.until(lambda: len(self.rewards) > heard)

    def queue(self, orders):
        """Sends them while the courier is too busy to take any, and waits until it has."""
        publishers = [self.connect(type(message), name) for name, message in orders]
        self.take_step()
        os.kill(self.process.pid, signal.SIGSTOP)
        for publisher, (_, message) in zip(publishers, orders, strict=True):
            publisher.publish(message)
        os.kill(self.process.pid, signal.SIGCONT)
        assert all(each.wait_for_all_acked(Duration(seconds=60)) for each in publishers)
        for _ in range(4):
            self.take_step()

    def states(self, count):
        self.probe.until(lambda: len(self.statuses) >= count)
        return [json.loads(each.data)["state"] for each in self.statuses]


@pytest.fixture
def rig(fork_node, probe, namespace, make_city):
    return Rig(fork_node, probe, namespace, make_city([(10 * node, 0) for node in range(31)]))


def test_only_a_pose_that_the_odometry_bears_out_arrives_and_it_earns_nothing(rig, probe):
    with rig.start():
        rig.send("goal_fix", rig.fix(30))
        assert rig.states(1) == ["accepted"]
        rig.connect(PoseWithCovarianceStamped, "localiser/pose")
        for east_m in range(230, 251, 2):
            rig.move(east_m, 2)
        assert not probe.count_subscribers(probe.resolve_topic_name("position"))
        for _ in range(20):
            rig.move(294)
        assert rig.states(1) == ["accepted"]
        for east_m in np.arange(294, 306, 0.5):
            rig.move(east_m, 0.5)
        assert rig.states(2) == ["accepted", "arrived"]
    assert not np.any(rig.rewards)


def test_the_later_order_wins(rig):
    with rig.start():
        rig.connect(Empty, "goal_cancel"), rig.connect(String, "goal_request")
        rig.send("goal_fix", rig.fix(30))
        assert rig.states(1) == ["accepted"]
        goals = [("goal_fix", rig.fix(node)) for node in (5, 10, 15, 20)]
        rig.queue([*goals[:2], ("goal_cancel", Empty())])
        assert rig.states(2)[-1] == "cancelled"
        rig.queue([*goals[2:], ("goal_request", String(data='{"cancel": true}'))])
        assert rig.states(2)[-1] == "cancelled"
        photograph = {"lat": goals[0][1].latitude, "lng": goals[0][1].longitude}
        photograph["received_ns"] = time.time_ns()
        rig.queue([("goal_cancel", Empty()), ("goal_request", String(data=json.dumps(photograph)))])
        assert rig.states(2)[-1] == "cancelled"
        rig.queue([("goal_cancel", Empty()), goals[1]])
        assert rig.states(2)[-1] == "accepted"


def test_a_street_stays_closed_when_everything_is_restarted(rig, probe):
    with rig.start():
        rig.queue([("open_street", rig.fix(15)), ("close_street", rig.fix(15))])
        assert json.loads(rig.closures[-1].data)
    closed = rig.closures[-1]
    rig.closures.clear()
    with rig.start():
        probe.until(lambda: rig.closures)
    assert rig.closures == [closed]


def test_a_place_is_named_for_good_and_is_then_a_goal(rig, probe):
    places = probe.collect(String, "places", latched(1))
    place = {"name": "Caf\u00e9", "lat": rig.graph.lat_deg[20], "lng": rig.graph.lng_deg[20]}
    with rig.start():
        rig.queue([("name_place", String(data="nowhere"))])  # it does not know where it is
        for _ in range(3):
            rig.move(50)
        names = "home", json.dumps(place), json.dumps(place | {"name": "far", "lat": 9})
        rig.queue([("name_place", String(data=name)) for name in names])
    named = json.loads(places[-1].data)
    assert named.keys() == {"home", "Caf\u00e9"}
    assert rig.graph.frame.to_xy_m(*named["home"]) == pytest.approx(rig.graph.xy_m[5], abs=0.01)
    with rig.start():
        for name in ("bakery", "CAF\u00c9"):
            rig.send("goal_request", String(data=json.dumps({"place": name})))
        assert rig.states(2) == ["refused", "accepted"]
    refused, accepted = (json.loads(each.data) for each in rig.statuses)
    assert "home" in refused["reason"] and accepted["lng"] == pytest.approx(place["lng"])


def test_a_refusal_leaves_the_trip_in_the_goals_state_and_goes_with_the_next_news(rig, probe):
    states = probe.collect(String, "goal_state", latched(9))

    def state_after(request):
        rig.queue([("goal_request", String(data=json.dumps(request)))])
        states.clear()
        probe.until(lambda: len(states) > 1)
        state = json.loads(states[-1].data)
        return state["trip"]["id"], state["trip"]["state"], bool(state["refusal"])

    goal = {"lat": rig.graph.lat_deg[20], "lng": rig.graph.lng_deg[20]}
    with rig.start():
        assert state_after(goal | {"id": "a"}) == ("a", "accepted", False)
        assert state_after({"id": "b", "lat": 9, "lng": 9}) == ("a", "accepted", True)
        assert state_after({"cancel": True}) == ("a", "cancelled", False)
