"""A simulated robot that speaks only what a real one would: sensor topics and `cmd_vel`."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped, Twist, TwistStamped
from nav_msgs.msg import Odometry
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image, Imu, NavSatFix, NavSatStatus

from citynav.city.store import open_city
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.waypoints import Streets
from citynav.robot.odometry import Velocity
from citynav.robot.sensors import stamp_s
from citynav.robot.simulator import SimulatedBase
from citynav.ros.interfaces.messages import Health, image_message, quaternion, write_pose
from citynav.ros.interfaces.parameters import RobotSimParameters
from citynav.ros.node import BaseNode, Spin

_TICK_S = 0.1
_TICKS_A_FIX = 10
_COMMAND_LASTS_S = 0.5
_ANSWER_S = 0.1
_FRAMES_AHEAD, _LOCALISER_LASTS_S = 1.5, 1.0
_TOPICS = {
    Clock: "/clock",
    Odometry: "odom",
    Imu: "imu/data",
    NavSatFix: "gps/fix",
    CameraInfo: "camera/camera_info",
    Image: "camera/image_raw",
    PoseStamped: "robot_sim/true_pose",
}


class RobotSimNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("robot_sim")
        params = self._params = self.declare(RobotSimParameters)
        city, seed = open_city(params.city, params.view), stream_seed(params.seed, Stream.WORLD)
        largest = np.flatnonzero(city.graph.piece == np.bincount(city.graph.piece).argmax())
        node = np.random.default_rng(seed).choice(largest)
        if params.start:
            node = Streets(city, np.arange(len(city.graph))).node_at(*params.start)
        self._base = SimulatedBase(city, params, city.graph.xy_m[node], seed)
        self._base.picture()  # compiles the renderer before anything waits for a frame
        self._out = {kind: self.create_publisher(kind, name, 5) for kind, name in _TOPICS.items()}
        self._ticks, self._frames_due = 0, 0.0
        self._wheels, self._commanded_tick, self._commanded_s = Velocity(), 0, -math.inf
        kind = TwistStamped if params.stamped else Twist
        self.create_subscription(kind, "cmd_vel", self._command, 1)
        self._located_tick, self._located_s = 0, -math.inf
        self._most_behind_ticks = _FRAMES_AHEAD * max(1 / (params.camera_hz * _TICK_S), 1)
        self.create_subscription(NavSatFix, "localiser/fix", self._hear_localiser, 1)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        """Runs the clock. Above real time, it waits a moment for the localiser and the driver."""
        while not interrupted():
            start_s = time.monotonic()
            is_steered = start_s - self._commanded_s < _COMMAND_LASTS_S
            is_located = start_s - self._located_s < _LOCALISER_LASTS_S
            self._tick()
            spin(0)
            while True:
                is_awaited = is_steered and self._commanded_tick < self._ticks
                is_awaited |= (
                    is_located and self._ticks - self._located_tick > self._most_behind_ticks
                )
                wait_s = max(_TICK_S / self._params.speedup, _ANSWER_S * is_awaited)
                if (left_s := start_s + wait_s - time.monotonic()) <= 0:
                    break
                spin(left_s)

    def health(self) -> Health:
        return Health("running", {"simulated_s": round(self._ticks * _TICK_S)})

    def _command(self, message: Twist | TwistStamped) -> None:
        twist = message.twist if self._params.stamped else message
        wheels = Velocity(twist.linear.x, twist.angular.z)
        self._wheels = wheels if all(abs(speed) < 100 for speed in wheels) else Velocity()
        self._commanded_tick, self._commanded_s = self._ticks, time.monotonic()

    def _hear_localiser(self, fix: NavSatFix) -> None:
        self._located_tick, self._located_s = round(stamp_s(fix) / _TICK_S), time.monotonic()

    def _tick(self) -> None:
        if (self._ticks - self._commanded_tick) * _TICK_S >= _COMMAND_LASTS_S:
            self._wheels = Velocity()
        self._base.drive(self._wheels, _TICK_S)
        self._ticks += 1
        self._stamp = Time(nanoseconds=self._ticks * round(_TICK_S * 1e9)).to_msg()
        self._out[Clock].publish(Clock(clock=self._stamp))
        self._send(self._odometry(), "odom")
        if self._out[PoseStamped].get_subscription_count():
            truth = PoseStamped()
            write_pose(truth.pose, self._base.pose)
            self._send(truth, self._params.frame)
        if self._params.gps and self._ticks % _TICKS_A_FIX == 0:
            self._send(self._fix(), "base_link")
        self._frames_due += self._params.camera_hz * _TICK_S
        if self._frames_due >= 1 - 1e-9:
            self._frames_due -= 1
            self._send(Imu(orientation=quaternion(self._base.compass_yaw_rad())), "base_link")
            self._send(self._calibration(), "camera")
            self._send(image_message(self._base.picture()), "camera")

    def _send(self, message: Any, frame: str) -> None:
        message.header.stamp, message.header.frame_id = self._stamp, frame
        self._out[type(message)].publish(message)

    def _odometry(self) -> Odometry:
        message = Odometry(child_frame_id="base_link")
        write_pose(message.pose.pose, self._base.odometry)
        message.twist.twist.linear.x, message.twist.twist.angular.z = self._wheels
        return message

    def _fix(self) -> NavSatFix:
        message = NavSatFix(position_covariance_type=NavSatFix.COVARIANCE_TYPE_DIAGONAL_KNOWN)
        message.latitude, message.longitude = self._base.fix()
        message.status.status, message.status.service = NavSatStatus.STATUS_FIX, 1
        message.position_covariance = np.eye(3).ravel() * self._params.gps_noise_m**2
        return message

    def _calibration(self) -> CameraInfo:
        width, height, matrix, *_ = self._base.lens
        message = CameraInfo(width=width, height=height, distortion_model="plumb_bob", d=[0.0] * 5)
        message.k, message.r = matrix, np.eye(3).ravel()
        message.p = np.pad(np.reshape(matrix, (3, 3)), [(0, 0), (0, 1)]).ravel()
        return message
