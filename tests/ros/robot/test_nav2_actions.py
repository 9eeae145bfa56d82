"""The navigator's process, with the test in the place of Nav2's clients."""

import signal
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

from action_msgs.msg import GoalStatus
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from lifecycle_msgs.srv import GetState
from rclpy.action import ActionClient

from citynav.errors import CitynavError
from citynav.ros import has_nav2_actions
from citynav.ros.node import latched
from citynav.ros.robot.nav2_actions import Nav2ActionsNode

WAIT_S = 60


class Client:
    def __init__(self, probe, kind, name):
        self.probe, self.kind, self.feedback = probe, kind, []
        self.client = ActionClient(probe, kind, name)
        probe.until(self.client.server_is_ready, WAIT_S)

    def wait(self, future):
        self.probe.until(future.done, WAIT_S)
        return future.result()

    def send(self, **fields):
        """Gives its handle, and the future of its result."""
        goal, feedback = self.kind.Goal(**fields), []
        handle = self.wait(self.client.send_goal_async(goal, lambda m: feedback.append(m.feedback)))
        self.feedback = feedback
        return handle, handle.get_result_async()

    def succeeded(self, future):
        reply = self.wait(future)
        assert reply.status == GoalStatus.STATUS_SUCCEEDED
        return reply.result

    def aborted(self, future, reason):
        reply = self.wait(future)
        assert reply.status == GoalStatus.STATUS_ABORTED
        assert reason in getattr(reply.result, "error_msg", reason)
        assert getattr(reply.result, "error_code", None) != 0

    def cancels(self, handle, future):
        handle.cancel_goal_async()
        return self.wait(future).status == GoalStatus.STATUS_CANCELED


def pose(east_m, north_m=0, frame="map"):
    message = PoseStamped()
    message.header.frame_id = frame
    message.pose.position.x, message.pose.position.y = float(east_m), float(north_m)
    return message


@pytest.fixture
def actions():
    pytest.importorskip("nav2_msgs")
    return pytest.importorskip("nav2_msgs.action")


@pytest.fixture
def rig(actions, probe, start_rig):
    rig = start_rig(goal=None, guide="route", max_speed_m_s=4, max_accel_m_s2=4)
    with probe.running([rig.process]):
        yield rig


def test_without_nav2_msgs_it_says_so(monkeypatch):
    for name in ("nav2_msgs", "nav2_msgs.action"):
        monkeypatch.setitem(sys.modules, name, None)
    assert not has_nav2_actions()
    with pytest.raises(CitynavError, match=r"^nav2_msgs cannot be imported"):
        Nav2ActionsNode(None, None, "map")


def test_what_a_basic_navigator_waits_for_comes(rig, probe):
    for name in ("amcl", "bt_navigator"):
        client = probe.create_client(GetState, f"{name}/get_state")
        probe.until(client.service_is_ready)
        probe.until((reply := client.call_async(GetState.Request())).done)
        assert reply.result().current_state.label == "active"
    poses = probe.collect(PoseWithCovarianceStamped, "amcl_pose", latched(1))
    probe.until(lambda: poses)
    assert poses[0].header.frame_id == "map"


def test_navigate_to_pose(rig, probe, actions):
    client = Client(probe, actions.NavigateToPose, "navigate_to_pose")
    client.succeeded(client.send(pose=pose(10, 1, ""))[1])
    assert abs(rig.pose.x_m - 10) < 1.5
    _, first = client.send(pose=pose(400))
    probe.until(lambda: client.feedback and client.feedback[-1].estimated_time_remaining.sec)
    feedback = client.feedback[-1]
    assert feedback.current_pose.pose.position.x + feedback.distance_remaining == pytest.approx(
        400, abs=2
    )
    client.aborted(client.send(pose=pose(1, 1, "odom"))[1], "in frame odom, not map")
    client.aborted(client.send(pose=pose("inf"))[1], "no position")
    client.aborted(client.send(pose=pose(0, 20))[1], "20.0 m from the streets")
    assert not first.done()
    second = client.send(pose=pose(390))
    client.aborted(first, "newer goal")
    assert client.cancels(*second)
    rig.stands("no goal")

    _, result = client.send(pose=pose(400))
    probe.until(lambda: rig.speed_m_s)
    rig.process.terminate()
    client.aborted(result, "was stopped")
    assert rig.process.wait(WAIT_S) == -signal.SIGTERM


def test_navigate_through_poses(rig, probe, actions):
    client = Client(probe, actions.NavigateThroughPoses, "navigate_through_poses")
    poses = client.kind.Goal().poses
    getattr(poses, "goals", poses).extend([pose(10), pose(20)])  # Kilted wraps them
    client.succeeded(client.send(poses=poses)[1])
    assert abs(rig.pose.x_m - 20) < 1.5
    assert {each.number_of_poses_remaining for each in client.feedback} == {1, 2}


@pytest.mark.parametrize("name", ["follow_waypoints", "follow_gps_waypoints"])
def test_waypoints_are_followed_and_misses_are_listed(rig, probe, actions, name):
    is_gps = "gps" in name
    if not (kind := getattr(actions, "FollowGPSWaypoints" if is_gps else "FollowWaypoints", None)):
        pytest.skip("Humble has no such action")
    client = Client(probe, kind, name)

    def send(*xy_m):
        if not is_gps:
            return client.send(poses=[pose(*each) for each in xy_m])
        from geographic_msgs.msg import GeoPoint, GeoPose

        places = np.transpose(rig.city.graph.frame.to_lat_lng(np.reshape(xy_m, (-1, 2)))).tolist()
        points = [GeoPoint(latitude=lat, longitude=lng) for lat, lng in places]
        return client.send(gps_poses=[GeoPose(position=each) for each in points])

    (missed,) = client.succeeded(send((10, 0), (0, 300), (20, 0))[1]).missed_waypoints
    assert getattr(missed, "index", getattr(missed, "waypoint_index", missed)) == 1
    assert abs(rig.pose.x_m - 20) < 1.5
    client.aborted(send()[1], "no waypoint 0")
    sent = send((20, 0), (400, 0))
    probe.until(lambda: client.feedback and client.feedback[-1].current_waypoint == 1, WAIT_S)
    assert client.cancels(*sent)
