"""Turns a route or a policy's actions into `cmd_vel`, and into zero whenever it is in doubt."""

import json
import math
import time
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry, Path
from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Empty, String, UInt32

from citynav.envs.world import check_actions
from citynav.robot.interlock import EMERGENCY, INACTIVE
from citynav.robot.motion_check import effort_m
from citynav.robot.odometry import Velocity
from citynav.robot.pilot import NO_GOAL, Pilot
from citynav.robot.routes import Route
from citynav.robot.senses import stamp_s
from citynav.ros.components.base_node import BEAT_S, latched
from citynav.ros.components.command_publisher import CommandPublisher
from citynav.ros.components.emergency_stop import EmergencyStop
from citynav.ros.components.graph_check import GraphCheck
from citynav.ros.components.lifecycle_node import ManagedNode
from citynav.ros.components.nav2_goals import Nav2Goals
from citynav.ros.interfaces import poses, topics
from citynav.ros.interfaces.diagnostics import ERROR, OK, WARN, Health
from citynav.ros.interfaces.parameters import DriverParameters

_PERIOD_S, _STATUS_S = 0.05, 0.2
_LAST_ZEROS_S = 0.5
_UNANSWERED_S = 2.0
_STANDING_S, _STANDING_M = 0.5, 0.02
_LEVELS = {NO_GOAL: OK, INACTIVE: WARN, EMERGENCY: WARN}


class DriverNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("driver")
        given = self._given = self.declare(DriverParameters)
        self.autostart, self._pilot = given.autostart, Pilot(given)
        self.resync, self.strict = given.resync, not given.resync
        self._commands, self._beat = CommandPublisher(self, given), self.heart()
        self._ready = self.create_publisher(UInt32, "ready", 1)
        self._status = self.create_publisher(String, "driver_status", 10)
        self._way_ahead = self.create_publisher(Path, "way_ahead", 1)
        self._commanded = self.create_publisher(Odometry, "driver/odom", qos_profile_sensor_data)
        self._sent, self._sent_s, self._busy_s = Velocity(), 0.0, -math.inf
        self._step, self._asked_s, self._odometry_frame = 0, 0.0, "odom"
        self._measured_s, self._trip_ns = -math.inf, 0
        self._graph = GraphCheck(self, given.needs_collision_monitor)
        self._nav2 = Nav2Goals(self, given.nav2_namespace) if given.nav2_namespace else None
        if given.guide == "policy":
            self._actions = self.join([topics.ACTION], given.queue_depth, self._take)
        else:
            self.create_subscription(Path, "route", self._follow, latched(1))
        self.create_subscription(PoseWithCovarianceStamped, "localiser/pose", self._locate, 1)
        set_trip: Any = self._set_trip  # rclpy's types know no callback that takes a message's info
        cancel: Any = self._cancel
        self.create_subscription(UInt32, "trip", set_trip, latched(1))
        self.create_subscription(Empty, "goal_cancel", cancel, 10)
        self.create_subscription(Empty, "look_around", lambda _: self._pilot.search(), 10)
        self.create_subscription(String, "heartbeat", self._hear, 50)
        if not given.open_loop:
            self.create_subscription(Odometry, "odom", self._measure, qos_profile_sensor_data)
        self._stop = EmergencyStop(self, self._steer)
        self.every(_PERIOD_S, self._tick)
        self.every(BEAT_S, lambda: self._beat("driver" if self._is_commanding else "driver silent"))
        self.every(_STATUS_S, self._tell)

    def switch(self, active: bool) -> None:
        was_commanding, self._pilot.interlock.active = self._is_commanding, active
        if was_commanding and not active:
            self._commands.send(self._pilot.steer(self.now_s()))
            self._commands.flush()

    def health(self) -> Health:
        pilot, unheard = self._pilot, self._commands.complaint
        values = {"step": self._step, "control": "timed" if self._given.open_loop else "odom"}
        if pilot.interlock.emergency and not self._is_stop_confirmed:
            return Health("emergency stop, but the base is not seen to stand", values, ERROR)
        if hindrance := pilot.hindrance:
            level = _LEVELS.get(hindrance, ERROR)
            also = f"; {unheard}" if unheard else ""
            return Health(f"stopped: {hindrance}{also}", values, max(level, WARN if also else OK))
        return Health(unheard, values, ERROR) if unheard else Health("driving", values)

    @property
    def _is_commanding(self) -> bool:
        is_idle = time.monotonic() - self._busy_s > _LAST_ZEROS_S
        return self._pilot.interlock.active and not (is_idle and self._given.silent_when_idle)

    @property
    def _is_stop_confirmed(self) -> bool:
        """Unless our zeros alone steer the base, the odometry must show that it stands."""
        if self._stop.stop_id is None:
            return False
        is_heard = self._pilot.interlock.active and not self._commands.complaint
        if is_heard and not self._given.silent_when_idle:
            return True
        motion = self._pilot.track.motion_over(_STANDING_S)
        is_fresh = time.monotonic() - self._measured_s < self._given.timeout_s
        return is_fresh and effort_m(motion.length_m, motion.yaw_rad) < _STANDING_M

    def _take(self) -> None:
        step, actions = self._actions.step, self._actions.pop()["action"]
        with self.dropping():
            check_actions(actions, 1)
            if step == self._step or not self.resync:
                self._step = step + 1
                self._pilot.take(int(actions[0]))
                self._steer(repeat=True)

    def _hear(self, beat: String) -> None:
        """The watchdog passes on a stop that was pressed while this node was being restarted."""
        name, _, stop_id = beat.data.partition(" stop ")
        if stop_id.isdecimal():
            self._stop.stop(int(stop_id))
        self._pilot.hear(name)

    def _follow(self, path: Path) -> None:
        """A route's stamp is the number of its trip."""
        points_m = np.array([poses.read_pose(each.pose)[:2] for each in path.poses])
        is_sound = len(points_m) and np.isfinite(points_m).all()
        self._pilot.follow(path.header.stamp.sec, Route(points_m) if is_sound else None)

    def _locate(self, message: PoseWithCovarianceStamped) -> None:
        if estimate := poses.read_estimate(message):
            self._pilot.locate(stamp_s(message), estimate)
            self._steer(repeat=True)

    def _cancel(self, _: Empty, info: dict[str, Any]) -> None:
        """A trip that came after it is a later order."""
        if info["received_timestamp"] >= self._trip_ns:
            self._pilot.cancel()

    def _set_trip(self, trip: UInt32, info: dict[str, Any]) -> None:
        if trip.data != self._pilot.trip:
            self._trip_ns = info["received_timestamp"]
            self._pilot.begin(trip.data)
            self._steer()

    def _measure(self, message: Odometry) -> None:
        if 0 < self._given.max_age_s < abs(self.now_s() - stamp_s(message)):
            return self._pilot.hear("odometry late")
        self._measured_s = time.monotonic()
        twist, self._odometry_frame = message.twist.twist, message.header.frame_id
        reported = Velocity(twist.linear.x, twist.angular.z)
        self._pilot.measure(stamp_s(message), poses.read_pose(message.pose.pose), reported)
        self._steer(repeat=True)

    def _tick(self) -> None:
        pilot = self._pilot
        if pilot.looking and self.resync and time.monotonic() - self._asked_s > _UNANSWERED_S:
            self._step, self._asked_s = self._step + 1, time.monotonic()  # lost in a restart
        if pilot.looking:
            self._ready.publish(UInt32(data=self._step))  # again, for a node that has just started
        self._steer(repeat=time.monotonic() - self._sent_s > _PERIOD_S / 2)
        if self._given.open_loop and pilot.track.reading:
            message = Odometry(header=poses.header(pilot.track.time_s, self._odometry_frame))
            poses.write_pose(message.pose.pose, pilot.track.reading)
            self._commanded.publish(message)

    def _steer(self, repeat: bool = False) -> None:
        pilot, wall_s = self._pilot, time.monotonic()
        pilot.interlock.emergency = self._stop.stop_id is not None
        pilot.interlock.graph_fault = self._graph.fault
        velocity = pilot.steer(self.now_s())
        if pilot.trip or pilot.interlock.emergency or any(velocity):
            self._busy_s = wall_s
        if self._is_commanding and (repeat or velocity != self._sent):
            self._commands.send(velocity)
            self._sent, self._sent_s = velocity, wall_s
        # With no goal it looks only so that displays have something to show.
        if (pilot.trip or wall_s - self._asked_s > _STATUS_S) and pilot.wants_look():
            self._ready.publish(UInt32(data=self._step))
            self._asked_s = wall_s

    def _tell(self) -> None:
        pilot, stop_id = self._pilot, self._stop.stop_id
        if stop_id is not None and self._nav2:
            self._nav2.cancel_all()
        status = {
            "driver": self.process,
            "trip": pilot.trip,
            "hindrance": pilot.hindrance or self._commands.complaint,
            "travelled_m": round(pilot.check.travelled_m, 2),
            "trip_travelled_m": round(pilot.trip_travelled_m, 2),
            "failure": pilot.failure,
            "cancelled": pilot.is_cancelled,
            "looking": pilot.is_searching,
            "stop_id": None if stop_id is None else str(stop_id),
            "emergency": self._is_stop_confirmed,
        }
        self._status.publish(String(data=json.dumps(status)))
        if self._way_ahead.get_subscription_count():
            head = poses.header(self.now_s(), self._odometry_frame)
            self._way_ahead.publish(poses.path_message(head, pilot.way_ahead))
        self.report_change()
