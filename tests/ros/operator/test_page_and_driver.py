"""The operator's page in Chromium, commanding the navigator's and the watchdog's own processes."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import TwistStamped
from nav_msgs.msg import Odometry
from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Bool, String

from citynav.robot.sensors import stamp_s
from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.programs import STATE_VARIABLE, NodeSpec
from citynav.ros.interfaces.base_parameters import WatchdogParameters
from citynav.ros.interfaces.messages import read_pose

pytestmark = pytest.mark.system


class Rig:
    """The test is the sensors and the localiser. No silence of theirs stops this driver."""

    def __init__(self, probe, namespace, robot, town, state_folder, navigator_spec):
        self._probe, self._robot, self._graph = probe, robot, town.graph
        self._environment = {STATE_VARIABLE: str(state_folder)}
        self._specs = {
            "navigator": navigator_spec(
                town, guide="route", open_loop=True, timeout_s=600, max_speed_m_s=0.02, stamped=True
            ),
            "watchdog": NodeSpec("watchdog", namespace, WatchdogParameters(stamped=True)),
        }
        self.processes, self.is_lost = {}, False
        self._commands = probe.collect(TwistStamped, "cmd_vel", 1000)
        self._odometry = probe.collect(Odometry, "driver/odom", qos_profile_sensor_data)
        self._beat = probe.heart()
        probe.every(0.1, self._sense)
        self.start("navigator", "watchdog")

    def _sense(self):
        for beat in ("camera", "localiser lost" if self.is_lost else "localiser"):
            self._beat(beat)
        self._robot.lose(self.is_lost)
        if self._odometry and not self.is_lost:
            latest = self._odometry[-1]
            *moved_m, yaw_rad = read_pose(latest.pose.pose)
            xy_m = self._graph.xy_m[0] + moved_m
            self._robot.place(xy_m, yaw_rad=yaw_rad, stamp=latest.header.stamp)

    def start(self, *names):
        for name in names:
            self.processes[name] = start_node(self._specs[name], self._environment)

    def end(self, *names):
        for name in names:
            self.processes[name].terminate()
        for name in names:
            self.processes.pop(name).wait(60)

    def order(self, name):
        """A trip to a far node, from outside the page."""
        graph = self._graph
        far = np.argsort(graph.distances_m(graph.xy_m[0]))[-len(name)]
        goal = {"id": name, "lat": graph.lat_deg[far], "lng": graph.lng_deg[far]}
        feedback = self._probe.collect(String, "goal_feedback")
        timer = self._probe.every(0.2, lambda: self._robot.say("goal_request", goal))
        self._probe.until(lambda: any(f'"{name}"' in each.data for each in feedback))
        timer.cancel()
        self.until(True)

    def until(self, is_moving):
        """Returns the time by which the driver was seen to move the base, or to hold it."""
        start_s = self._probe.now_s()
        self._probe.until(lambda: [*map(any, self.velocities(start_s))][-1:] == [is_moving], 60)
        return stamp_s(self._commands[-1])

    def stays(self, is_moving, seconds=1.0, since_s=None):
        since_s, end_s = since_s or self.until(is_moving), self._probe.now_s() + seconds
        self._probe.until(lambda: self.velocities(end_s))
        assert set(map(any, self.velocities(since_s))) == {is_moving}

    def velocities(self, since_s):
        twists = [each.twist for each in self._commands if stamp_s(each) >= since_s]
        return [(twist.linear.x, twist.angular.z) for twist in twists]


@pytest.fixture
def rig(page, viewer, probe, namespace, robot, town, tmp_path, navigator_spec):
    rig = Rig(probe, namespace, robot, town, tmp_path, navigator_spec)
    try:
        page.goto(viewer.address)
        yield rig
    finally:
        rig.end(*rig.processes)


@pytest.fixture
def release(press):
    def confirm():
        press("#release")
        press("#confirm-release")

    return confirm


def test_a_release_never_overtakes_a_later_stop(page, see, release, rig, viewer, robot, probe):
    rig.order("a")
    other = page.context.new_page()
    other.goto(viewer.address)
    see("#headline", "Driving", tab=other)
    page.keyboard.press("Space")
    stopped_s = rig.until(False)

    held = []

    def hold_releases(route):
        held.append(route) if "release" in route.request.post_data else route.continue_()

    page.route("**/command", hold_releases)
    for tab in (page, other):
        release()
        probe.until(lambda: page.wait_for_timeout(1) or held)
        with tab.expect_response("**/command"):
            tab.keyboard.press("Space")
        held.pop().continue_()
        see("#notices", "The release")
        rig.stays(False, 0.7, stopped_s)
        assert not held
    page.unroute("**/command")
    other.close()
    release()
    rig.until(True)

    page.keyboard.press("Space")
    see("#release")
    see("#headline", "Driving", lambda: robot.send("emergency_stop", Bool(data=False)))
    rig.stays(True, 1.5)
    assert page.inner_text("#headline") == "Driving"


def test_a_stop_and_a_cancel_outlast_a_network_cut(page, see, press, release, rig):
    cut = page.context.set_offline
    rig.order("a")
    see("#headline", "Driving")
    cut(True)
    page.tap("#stop")
    see("#headline", "Stop not confirmed")
    rig.stays(True, 2.0)
    cut(False)
    rig.until(False)
    release()
    rig.until(True)

    # A cancel that comes after another goal leaves that goal alone.
    see("#headline", "Driving")
    cut(True)
    press("#cancel")
    see("#headline", "Cancel not confirmed")
    rig.order("bb")
    cut(False)
    see("#notices", "The cancel was not sent: another trip has begun")
    rig.stays(True)

    # The robot stands while the navigator is down, and does not set off when it is back.
    see("#headline", "Driving")
    rig.end("navigator")
    cut(True)
    press("#cancel")
    see("#headline", "Cancel not confirmed")
    cut(False)
    stopped_s = rig.until(False)
    see("#headline", "Cancel sent")
    rig.start("navigator")
    see("#headline", "Trip cancelled")
    rig.stays(False, 0.3, stopped_s)


def test_an_open_page_outlasts_restarts(page, see, press, release, rig, viewer, start_viewer, town):
    rig.is_lost = True
    see("#headline", "Lost")
    press("#look")
    rig.until(True)
    press("#cancel")
    rig.until(False)
    press("#look")
    see("#headline", "Finding its place")
    rig.stays(True, 0.5)
    assert not any(forward_m_s for forward_m_s, _ in rig.velocities(0))
    rig.is_lost = False
    see("#headline", "No goal")
    rig.until(False)

    rig.order("a")
    viewer.end()
    see("#offline")
    page.tap("#stop")
    rig.stays(True, 0.3)
    viewer = start_viewer(city=str(town.path))
    rig.until(False)
    release()
    rig.until(True)

    # Everything restarts, and the page reloads for a viewer with no map, with a stop still to send.
    viewer.end()
    rig.end("navigator", "watchdog")
    page.tap("#stop")
    start_viewer()
    rig.start("navigator", "watchdog")
    see(".mapless #headline", "Emergency stop")
    rig.stays(False, 0.5)
    release()
    rig.until(True)
