"""Turns actions into `cmd_vel`, and into zero whenever the robot should not move."""

import time
from collections import deque
from typing import Any

from geometry_msgs.msg import Twist, TwistStamped
from nav_msgs.msg import Odometry as OdometryMessage
from rclpy.duration import Duration
from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from std_msgs.msg import Bool, String, UInt32

from citynav.city.geodesy import yaw_rad_of
from citynav.envs.world import check_actions
from citynav.robot.moves import Odometry, Velocity
from citynav.robot.pilot import NO_GOAL, Pilot
from citynav.robot.senses import stamp_s
from citynav.ros.components.base_node import latched
from citynav.ros.components.lifecycle_node import ManagedNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.diagnostics import OK, WARN, Health
from citynav.ros.interfaces.parameters import DriverParameters

_PERIOD_S = 0.05


class DriverNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("driver")
        given = self._given = self.declare(DriverParameters)
        self.autostart, self._pilot = given.autostart, Pilot(given)
        kind = TwistStamped if given.stamped else Twist
        self._commands = self.create_publisher(kind, "cmd_vel", 1)
        self._ready = self.create_publisher(UInt32, "ready", 1)
        self._sent, self._sent_s, self._stopped_ns = Velocity(), 0.0, 0
        self._odometry_s = 0.0
        self._stops_ns: deque[int] = deque(maxlen=1000)
        self._actions = self.join([topics.ACTION], given.queue_depth, self._take)
        self.create_subscription(UInt32, "trip", self._set_trip, latched(1))
        self.create_subscription(String, "heartbeat", self._hear, 10)
        self.create_subscription(OdometryMessage, "odom", self._measure, qos_profile_sensor_data)
        stop: Any = self._stop  # rclpy's types know no callback that takes the message's info
        # No one subscription hears every publisher, gets lost stops again and learns of old ones.
        for qos in (qos_profile_sensor_data, QoSProfile(depth=10), latched(10)):
            quiet = SubscriptionEventCallbacks(use_default_callbacks=False)
            self.create_subscription(Bool, "emergency_stop", stop, qos, event_callbacks=quiet)
        self.every(_PERIOD_S, self._tick)

    def switch(self, active: bool) -> None:
        was_active, self._pilot.active = self._pilot.active, active
        if was_active:
            self._send(self._pilot.steer(self.now_s()))
            self._commands.wait_for_all_acked(Duration(seconds=0.5))

    def health(self) -> Health:
        pilot = self._pilot
        values = {"step": self._actions.step, "control": "odom" if pilot.odometry else "timed"}
        if hindrance := pilot.hindrance:
            return Health(f"stopped: {hindrance}", values, OK if hindrance == NO_GOAL else WARN)
        if pilot.stalls:
            return Health("odom showed too little motion to finish the last move", values, WARN)
        return Health("driving", values)

    def _take(self) -> None:
        actions = self._actions.pop()["action"]
        check_actions(actions, 1)
        self._pilot.take(int(actions[0]), self.now_s())
        self._steer()

    def _hear(self, beat: String) -> None:
        self._pilot.hear(beat.data)

    def _set_trip(self, trip: UInt32) -> None:
        self._pilot.trip = trip.data
        self._steer()

    def _measure(self, message: OdometryMessage) -> None:
        if stamp_s(message) and stamp_s(message) == self._odometry_s:
            return  # a base that repeats its last reading measures nothing
        pose, self._odometry_s = message.pose.pose, stamp_s(message)
        self._pilot.measure(
            Odometry(pose.position.x, pose.position.y, yaw_rad_of(pose.orientation))
        )
        self._steer(repeat=True)

    def _stop(self, stop: Bool, info: dict[str, Any]) -> None:
        """Each message may come three times, in any order: its time tells it from the others."""
        sent_ns = info["source_timestamp"]
        if sent_ns not in self._stops_ns and (stop.data or sent_ns > self._stopped_ns):
            self._pilot.emergency = stop.data
            self._stopped_ns = sent_ns if stop.data else self._stopped_ns
            self._steer()
        self._stops_ns.append(sent_ns)

    def _tick(self) -> None:
        if self._pilot.looking:
            self._ask()  # again, for a sensors node that has only just started
        self._steer(repeat=time.monotonic() - self._sent_s > _PERIOD_S / 2)

    def _steer(self, repeat: bool = False) -> None:
        velocity = self._pilot.steer(self.now_s())
        if self._pilot.active and (repeat or velocity != self._sent):
            self._send(velocity)
        if self._pilot.wants_look():
            self._ask()

    def _ask(self) -> None:
        self._ready.publish(UInt32(data=self._actions.step))

    def _send(self, velocity: Velocity) -> None:
        command = TwistStamped()
        command.twist.linear.x, command.twist.angular.z = velocity
        command.header.stamp = self.get_clock().now().to_msg()
        command.header.frame_id = self._given.base_frame
        self._commands.publish(command if self._given.stamped else command.twist)
        self._sent, self._sent_s = velocity, time.monotonic()
