"""`citynav robot` under faults. Its nodes are real processes, and the test is the robot."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Twist, TwistStamped
from nav_msgs.msg import Odometry, Path
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image, NavSatFix, NavSatStatus
from std_msgs.msg import Bool, String

from citynav.robot.odometry import Pose, Velocity
from citynav.robot.simulator import SimulatedBase, SimulatorSettings
from citynav.ros.interfaces.messages import header, image_message, write_pose
from citynav.ros.node import latched

pytestmark = pytest.mark.system
TICK_S = 0.1


class Robot:
    """Its camera has a real one's noise, and its base never times a command out."""

    def __init__(self, probe, city, kind, topic="cmd_vel", prefix=""):
        self.probe, self.graph, self.prefix = probe, city.graph, prefix
        self.base = SimulatedBase(
            city, SimulatorSettings(day=2, field_of_view_deg=90), city.graph.xy_m[0], 0
        )
        self.far = city.graph.distances_m(city.graph.xy_m[0]).argmax()
        self.mend()
        self.clock_s, self.wheels, self.commands, self.gps = 50.0, Velocity(), 0, False
        names = {Clock: "/clock", Odometry: "odom", Image: "camera/image_raw", NavSatFix: "gps/fix"}
        names[CameraInfo] = "camera/camera_info"
        self.rng = np.random.default_rng(0)
        self.out = {each: probe.create_publisher(each, name, 5) for each, name in names.items()}
        probe.create_subscription(kind, topic, self.obey, 1)
        self.statuses = probe.collect(String, f"{prefix}goal_status", latched(9))
        self.diagnoses = probe.collect(DiagnosticArray, "/diagnostics")
        self.base.picture()
        probe.every(TICK_S, self.tick)

    def mend(self):
        self.picture, self.odometry = self.noisy_picture, "true"
        self.clock_runs, self.top_m_s, self.is_pinned = True, 0.3, False
        self.frame_age_s, self.is_calibrated = 0.0, True

    def noisy_picture(self):
        return self.rng.normal(self.base.picture(), 3).clip(0, 255).astype(np.uint8)

    def start(self, run, namespace, *options):
        words = ["robot", run, "--use-sim-time", "--namespace", namespace, *options]
        self.process = subprocess.Popen([sys.executable, "-m", "citynav.cli", *map(str, words)])
        return self.probe.running([self.process])

    def obey(self, message):
        twist, self.commands = getattr(message, "twist", message), self.commands + 1
        self.wheels = Velocity(twist.linear.x, twist.angular.z)

    def tick(self):
        if self.clock_runs:
            self.clock_s += TICK_S
        wheels = self.wheels._replace(forward_m_s=min(self.wheels.forward_m_s, self.top_m_s))
        wheels = wheels if self.top_m_s else Velocity()
        pose = self.base.pose
        self.base.drive(wheels, TICK_S)
        self.base.pose = pose if self.is_pinned else self.base.pose
        head = header(self.clock_s, "odom")
        self.out[Clock].publish(Clock(clock=head.stamp))
        if self.odometry == "true":
            self.reading = Odometry()
            write_pose(self.reading.pose.pose, self.base.odometry)
            self.reading.twist.twist.linear.x, self.reading.twist.twist.angular.z = wheels
        if self.odometry:
            self.reading.header = head
            self.out[Odometry].publish(self.reading)
        if round(self.clock_s / TICK_S) % 2 or not self.clock_runs:
            frame = image_message(self.picture())
            frame.header = header(self.clock_s - self.frame_age_s, "camera")
            width, height, k, *_ = self.base.lens
            info = CameraInfo(width=width, height=height, k=k)
            self.out[CameraInfo].publish(info if self.is_calibrated else CameraInfo())
            self.out[Image].publish(frame)
        elif self.gps:
            self.send_fix(*self.base.fix(), 2.0)

    def send_fix(self, lat_deg, lng_deg, error_m):
        fix = NavSatFix(latitude=lat_deg, longitude=lng_deg, status=NavSatStatus(status=-2))
        fix.header = header(self.clock_s, "gps")
        fix.position_covariance = np.eye(3).ravel() * error_m**2
        self.out[NavSatFix].publish(fix)

    def place(self, node):
        return float(self.graph.lat_deg[node]), float(self.graph.lng_deg[node])

    def order(self, name, node=None):
        place = self.place(self.far if node is None else node)
        request = dict(zip(("lat", "lng"), place, strict=True), id=name)
        orders = self.probe.connected(String, f"{self.prefix}goal_request")
        orders.publish(String(data=json.dumps(request)))

    def node(self, name):
        (found,) = [
            each for each in psutil.Process(self.process.pid).children() if name in each.cmdline()
        ]
        return found

    def says(self, cause):
        return any(cause in each.status[0].message for each in self.diagnoses)

    def news(self):
        return [json.loads(each.data) for each in self.statuses]

    def drives(self):
        self.probe.until(lambda: self.wheels.forward_m_s == 0.3)

    def stops(self, cause):
        """Run pytest with -s to see how soon."""
        start_s, self.diagnoses[:] = time.monotonic(), []
        self.probe.until(lambda: self.wheels == Velocity() and self.says(cause), 30)
        print(f"stopped and said {cause!r} after {time.monotonic() - start_s:.1f} s")

    def wait(self, seconds):
        end_s = time.monotonic() + seconds
        self.probe.until(lambda: time.monotonic() > end_s)


def test_it_stops_for_each_fault_names_it_and_goes_on(probe, namespace, town, village, mapped_run):
    robot, rng = Robot(probe, town, TwistStamped), np.random.default_rng(0)
    way_ahead, fixes = probe.collect(Path, "way_ahead"), probe.collect(NavSatFix, "localiser/fix")
    robot.frame_age_s, robot.is_calibrated, robot.odometry = 1.4, False, None
    with robot.start(mapped_run, namespace, "--set=driver.look_around_turns=0.6"):
        robot.order("first")
        robot.stops("set sensors.max_lag_s")
        robot.frame_age_s = 0
        robot.stops("the lens is unknown")
        robot.is_calibrated = True
        robot.stops("nothing from the odometry")
        assert robot.base.odometry == (0, 0, 0)
        robot.mend()
        for name, value, cause in [
            ("is_pinned", True, "wheels turn on the spot"),
            ("picture", lambda: np.zeros((120, 160, 3), np.uint8), "picture is black"),
            ("picture", lambda: rng.integers(256, size=(120, 160, 3), dtype=np.uint8), "noise"),
            ("picture", "frozen", "picture is frozen"),
            ("odometry", None, "nothing from the odometry"),
            ("odometry", "frozen", "odometry is frozen"),
            ("clock_runs", False, "clock is frozen"),
            ("top_m_s", 0, "no progress"),
        ]:
            robot.drives()
            is_still = (name, value) == ("picture", "frozen")
            setattr(robot, name, robot.base.picture().copy if is_still else value)
            robot.stops(cause)
            robot.mend()
            if name == "is_pinned":  # someone pulls it free
                robot.base.pose = robot.base.pose.then(Pose(-0.4, 0, 0))

        robot.drives()
        probe.until(lambda: len(way_ahead[-1].poses) > 5)
        told_m = town.graph.frame.to_xy_m(fixes[-1].latitude, fixes[-1].longitude)
        assert np.linalg.norm(told_m - robot.base.pose[:2]) < 7.5
        assert fixes[-1].status.status == 0 and 1 < fixes[-1].position_covariance[0] < 50

        (driver := robot.node("navigator")).send_signal(signal.SIGSTOP)
        robot.stops("nothing from the driver")
        driver.send_signal(signal.SIGCONT)
        robot.drives()
        driver.kill()
        robot.stops("nothing from the driver")
        button = probe.connected(Bool, "emergency_stop")
        button.publish(Bool(data=True))
        robot.stops("stopped: emergency stop")
        probe.until(lambda: button.get_subscription_count() >= 4)
        button.publish(Bool(data=False))
        robot.drives()
        assert {(each["state"], each["id"]) for each in robot.news()} == {("accepted", "first")}

        elsewhere = SimulatedBase(
            village, SimulatorSettings(day=2, field_of_view_deg=90), (0, 0), 0
        )
        start, there = robot.base.pose, Pose.at(village.graph.xy_m[50])

        def carried():
            elsewhere.pose = there.then(start.to(robot.base.pose))
            return elsewhere.picture()

        robot.picture = carried
        robot.stops("lost")
        probe.until(lambda: fixes[-1].status.status == NavSatStatus.STATUS_NO_FIX)
        probe.until(lambda: robot.news()[-1]["state"] == "failed")
        assert "lost" in robot.news()[-1]["reason"]
        assert np.linalg.norm(np.subtract(robot.base.pose, start)[:2]) < 3


def test_a_stop_outlasts_the_command_and_early_stamps_are_taken_when_declared(
    probe, namespace, town, mapped_run
):
    robot, statuses = Robot(probe, town, Twist), probe.collect(String, "driver_status")
    robot.frame_age_s = 1.4
    options = ["--goal={},{}".format(*robot.place(robot.far)), "--set=sensors.max_lag_s=1.5"]
    with robot.start(mapped_run, namespace, *options):
        robot.drives()
        (button := probe.connected(Bool, "emergency_stop")).publish(Bool(data=True))
        robot.stops("emergency stop")
    stopped_at = robot.base.odometry
    with robot.start(mapped_run, namespace, *options):
        probe.until(lambda: len(robot.news()) == 2)
        probe.diagnosis("localiser", "")
        robot.wait(2)
        assert json.loads(statuses[-1].data)["emergency"] and robot.base.odometry == stopped_at
        button.publish(Bool(data=False))
        robot.drives()


@pytest.mark.usefixtures("resnet_weights")
def test_a_run_with_the_papers_encoder_drives_beside_nav2(probe, namespace, town, robot_run):
    robot = Robot(probe, town, Twist, "cmd_vel_nav", "citynav/")
    robot.gps, robot.top_m_s = True, 1
    options = ["--set=driver.max_speed_m_s=1", "--set=courier.goal_radius_m=50"]
    monitor = rclpy.create_node("collision_monitor", namespace=namespace)
    monitor.create_subscription(Twist, "cmd_vel_nav", lambda _: None, 1)
    with robot.start(robot_run, namespace, "--nav2", *options):
        probe.until(lambda: robot.says("stopped: no goal"))
        assert not robot.commands and not probe.count_publishers("cmd_vel")
        assert not probe.count_subscribers("goal_pose")
        robot.order("first")
        for error_m in (1000.0, 1.0):
            probe.until(lambda: any(robot.wheels))
            robot.send_fix(*robot.place(robot.far), error_m)
            robot.wait(0.7)
        assert robot.says("declares an error of 1,000 m") or probe.diagnosis(
            "citynav/sensors", "1,000 m"
        )
        for node in [robot.node("policy"), robot.node("sensors")]:
            node.kill()
        robot.stops("nothing from the camera or the policy")
        probe.until(lambda: any(robot.wheels))
        assert [each["state"] for each in robot.news()] == ["accepted"]

        home = robot.base.pose
        robot.base.pose = Pose.at(town.graph.xy_m[0] + 2000)
        robot.stops("off the city's streets")
        robot.base.pose = home
        probe.until(lambda: any(robot.wheels))
        robot.order("home", 0)
        probe.until(lambda: robot.news()[-1]["state"] == "arrived")
        robot.wait(2)
        sent = robot.commands
        robot.wait(0.5)
        assert robot.commands == sent and robot.wheels == Velocity()
    monitor.destroy_node()
