"""The node's process, with the test in the place of the courier and of Nav2's clients."""

import json
import signal
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

from action_msgs.msg import GoalStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.action import ActionClient
from std_msgs.msg import String

from citynav.errors import CitynavError
from citynav.ros import has_nav2_actions
from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.programs import NodeSpec
from citynav.ros.interfaces.parameters import Nav2ActionsParameters
from citynav.ros.node import latched
from citynav.ros.robot.nav2_actions import Nav2ActionsNode

WAIT_S = 30


class Rig:
    """Its courier refuses goals west of the middle, and arrives at those north of it at once."""

    def __init__(self, probe, namespace, city):
        self.probe, self.frame = probe, city.graph.frame
        given = Nav2ActionsParameters(city=str(city.path), frame="city")
        self.process = start_node(NodeSpec("nav2_actions", namespace, given))
        self.orders, self.cancels, self.feedback = {}, [], []
        self.status = probe.create_publisher(String, "goal_status", latched(100))
        self.status.publish(String(data="no JSON"))
        self.say("accepted", "earlier")
        probe.create_subscription(String, "goal_request", self.answer, 10)
        distances = probe.create_publisher(String, "goal_feedback", 10)
        poses = probe.create_publisher(PoseWithCovarianceStamped, "localiser/pose", 1)
        pose = PoseWithCovarianceStamped()
        pose.header.frame_id, pose.pose.pose.position.x = "city", 7.0
        self.distance_m = 500.0

        def report():
            poses.publish(pose)
            self.distance_m -= 0.1
            for name in list(self.orders)[-1:]:
                text = json.dumps({"id": name, "distance_m": self.distance_m})
                distances.publish(String(data=text))

        probe.every(0.1, report)

    def say(self, state, name, reason=""):
        self.status.publish(String(data=json.dumps({"state": state, "id": name, "reason": reason})))

    def answer(self, message):
        request = json.loads(message.data)
        name = request["id"]
        if request.get("cancel"):
            self.cancels.append(name)
            self.say("cancelled", name)
        elif name not in self.orders:
            xy_m = self.frame.to_xy_m(request["lat"], request["lng"])
            east_m, north_m = self.orders[name] = xy_m.round(3).tolist()
            self.say(*("refused", name, "no street") if east_m < 0 else ("accepted", name))
            if north_m > 0:
                self.say("arrived", name)

    def connect(self, kind, name):
        self.client, self.feedback = ActionClient(self.probe, kind, name), []
        self.probe.until(self.client.server_is_ready, WAIT_S)

    def wait(self, future):
        self.probe.until(future.done, WAIT_S)
        return future.result()

    def send(self, goal):
        """Gives its handle, and the future of its result."""
        feedback = self.feedback
        sent = self.client.send_goal_async(goal, lambda told: feedback.append(told.feedback))
        handle = self.wait(sent)
        return handle, handle.get_result_async()

    def aborted(self, future, reason):
        reply = self.wait(future)
        assert reply.status == GoalStatus.STATUS_ABORTED
        assert reason in getattr(reply.result, "error_msg", reason)
        assert getattr(reply.result, "error_code", None) != 0


@pytest.fixture
def actions():
    pytest.importorskip("nav2_msgs")
    return pytest.importorskip("nav2_msgs.action")


@pytest.fixture
def rig(actions, probe, namespace, make_city):
    rig = Rig(probe, namespace, make_city([(0, 0), (10, 0)]))
    with probe.running([rig.process]):
        yield rig


def test_without_nav2_msgs_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "nav2_msgs", None)
    assert not has_nav2_actions()
    with pytest.raises(CitynavError, match=r"^nav2_msgs is missing"):
        Nav2ActionsNode()


def test_both_actions(rig, actions):
    """In one process, since starting it takes most of the time."""
    if hasattr(actions, "FollowGPSWaypoints"):
        check_follow_gps_waypoints(rig, actions)
    check_navigate_to_pose(rig, actions)


def check_navigate_to_pose(rig, actions):
    def send(east_m, north_m, frame="city"):
        goal = actions.NavigateToPose.Goal()
        goal.pose.header.frame_id = frame
        goal.pose.pose.position.x, goal.pose.pose.position.y = float(east_m), float(north_m)
        return rig.send(goal)

    def under_way(east_m):
        sent = send(east_m, 0)
        rig.probe.until(lambda: [east_m, 0] in rig.orders.values(), WAIT_S)
        return *sent, list(rig.orders)[-1]

    assert has_nav2_actions()
    rig.connect(actions.NavigateToPose, "navigate_to_pose")
    _, first, _ = under_way(100)
    rig.probe.until(lambda: rig.feedback and rig.feedback[-1].estimated_time_remaining.sec, WAIT_S)
    told = rig.feedback[-1]
    assert told.current_pose.pose.position.x == 7 and 400 < told.distance_remaining < 500
    assert told.navigation_time.sec or told.navigation_time.nanosec
    rig.aborted(send(1, 1, "map")[1], "in frame map, not city")
    rig.aborted(send("inf", 1)[1], "no position")
    assert not first.done()
    assert rig.wait(send(1, 1, "")[1]).status == GoalStatus.STATUS_SUCCEEDED
    rig.aborted(first, "newer goal")
    rig.aborted(send(-1, 0)[1], "refused: no street")

    handle, result, name = under_way(200)
    handle.cancel_goal_async()
    assert rig.wait(result).status == GoalStatus.STATUS_CANCELED
    rig.probe.until(lambda: name in rig.cancels, WAIT_S)

    _, result, name = under_way(300)
    rig.process.terminate()
    rig.aborted(result, "was stopped")
    rig.probe.until(lambda: name in rig.cancels, WAIT_S)
    assert rig.process.wait(WAIT_S) == -signal.SIGTERM


def check_follow_gps_waypoints(rig, actions):
    from geographic_msgs.msg import GeoPoint, GeoPose

    def send(xy_m, **fields):
        places = np.transpose(rig.frame.to_lat_lng(np.reshape(xy_m, (-1, 2)))).tolist()
        poses = [GeoPose(position=GeoPoint(latitude=lat, longitude=lng)) for lat, lng in places]
        return rig.send(actions.FollowGPSWaypoints.Goal(gps_poses=poses, **fields))

    rig.connect(actions.FollowGPSWaypoints, "follow_gps_waypoints")
    xy_m = [[10, 10], [-20, 0], [30, 10]]
    reply = rig.wait(send(xy_m, goal_index=2, number_of_loops=1)[1])
    assert reply.status == GoalStatus.STATUS_SUCCEEDED and not reply.result.error_code
    assert list(rig.orders.values()) == xy_m[2:] + xy_m
    (missed,) = reply.result.missed_waypoints
    is_jazzy = hasattr(missed, "index")
    assert (missed.index if is_jazzy else missed.waypoint_index) == 1 and missed.error_code
    pose = missed.goal if is_jazzy else missed.waypoint_pose
    assert pose.header.frame_id == "city" and pose.pose.position.x == pytest.approx(-20)
    rig.aborted(send([])[1], "no waypoint 0")

    rig.feedback.clear()
    handle, result = send([[10, 10], [50, 0]])
    rig.probe.until(lambda: rig.feedback and rig.feedback[-1].current_waypoint == 1, WAIT_S)
    handle.cancel_goal_async()
    assert rig.wait(result).status == GoalStatus.STATUS_CANCELED
