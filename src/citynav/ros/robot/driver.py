"""Publishes the navigator's velocity on `cmd_vel`, and tells it of the base and the other nodes."""

import math
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import PurePosixPath

from action_msgs.srv import CancelGoal
from nav_msgs.msg import Odometry, Path
from rclpy.client import Client
from rclpy.node import NodeNameNonExistentError
from rclpy.qos import qos_profile_sensor_data
from rclpy.task import Future
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Empty, String, UInt32

from citynav.envs.world import check_actions
from citynav.errors import parsing
from citynav.robot.navigator import Navigator
from citynav.robot.odometry import Velocity
from citynav.robot.safety import Beat, Cause
from citynav.robot.sensors import cloud_points, stamp_s
from citynav.ros.goals import GoalTopics
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import (
    ERROR,
    OK,
    WARN,
    Health,
    header,
    path_message,
    read_pose,
    write_pose,
)
from citynav.ros.interfaces.parameters import DriverParameters
from citynav.ros.node import BEAT_S, BaseNode
from citynav.ros.robot.lifecycle import ManagedNode
from citynav.ros.robot.watchdog import CommandPublisher, EmergencyStop

_PERIOD_S, _STATUS_S = 0.05, 0.2
_LAST_ZEROS_S = 0.5
_UNANSWERED_S = 2.0
_STANDING_S, _STANDING_M = 0.5, 0.02
_SAME_ORDER_NS = 10**8  # within which two nodes receive one message
_LEVELS = {
    Cause.NO_GOAL: OK,
    Cause.INACTIVE: WARN,
    Cause.EMERGENCY_STOP: WARN,
    Cause.OBSTACLE: WARN,
}
_NEWS = r" (stop|cancel) (\d+)"  # which the watchdog adds to its heartbeat
_LOOK_S, _ALIVE_S = 0.25, 1.0
_MONITOR = "collision_monitor"
_COMMAND_TYPES = {"geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"}
# The callers come first, or they would answer a cancelled motion with the next.
_NAV2_ACTIONS = (
    "follow_waypoints",
    "follow_gps_waypoints",
    "dock_robot",
    "undock_robot",
    "navigate_to_pose",
    "navigate_through_poses",
    "follow_path",
    "spin",
    "backup",
    "drive_on_heading",
    "assisted_teleop",
)


class DriverNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("driver")
        self.params = self.declare(DriverParameters)
        self.autostart, self.resync = self.params.autostart, self.params.resync
        self.strict = not self.resync

    def serve(self, navigator: Navigator, goals: GoalTopics) -> None:
        params, self._navigator, self._goals = self.params, navigator, goals
        self._commands, self._beat = CommandPublisher(self, params), self.heart()
        self._ready = self.create_publisher(UInt32, "ready", 1)
        self._status = self.create_publisher(String, "driver_status", 10)
        self._way_ahead = self.create_publisher(Path, "way_ahead", 1)
        self._commanded = self.create_publisher(Odometry, "driver/odom", qos_profile_sensor_data)
        self._sent, self._sent_s, self._busy_s = Velocity(), 0.0, -math.inf
        self._step, self._asked_s, self._odometry_frame = 0, 0.0, "odom"
        self._measured_s = -math.inf
        self._resumed_trip = navigator.goals.trip if goals.is_resumed else 0
        self._graph = _GraphCheck(self, params.needs_collision_monitor)
        self._nav2_cancels: dict[Client, Future | None] = {}  # with the last request of each
        for action in _NAV2_ACTIONS if params.nav2_namespace else ():
            name = PurePosixPath(params.nav2_namespace, action, "_action/cancel_goal")
            self._nav2_cancels[self.create_client(CancelGoal, str(name))] = None
        if params.guide == "policy":
            self._actions = self.join([topics.ACTION], params.queue_depth, self._take)
        self.create_subscription(Empty, "look_around", lambda _: navigator.search(), 10)
        self.create_subscription(String, "heartbeat", self._hear, 50)
        self.create_subscription(PointCloud2, "obstacle_points", self._sense, 1)
        if not params.open_loop:
            self.create_subscription(Odometry, "odom", self._measure, qos_profile_sensor_data)
        self._stop = EmergencyStop(self, self.steer)
        self.every(_PERIOD_S, self._tick)
        self.every(
            BEAT_S, lambda: self._beat(Beat.DRIVER if self._is_commanding else Beat.DRIVER_SILENT)
        )
        self.every(_STATUS_S, self._publish_status)

    def switch(self, active: bool) -> None:
        was_commanding, self._navigator.safety.active = self._is_commanding, active
        if was_commanding and not active:
            self._commands.send(self._navigator.steer(self.now_s()))
            self._commands.flush()

    def health(self) -> Health:
        navigator, unheard = self._navigator, self._commands.complaint
        values: dict[str, object] = {"step": self._step}
        values["control"] = "timed" if self.params.open_loop else "odom"
        if (lateral_m := navigator.status().lateral_error_m) is not None:
            values["lateral_error_m"] = round(lateral_m, 2)
        if navigator.safety.emergency and not self._is_stop_confirmed:
            return Health("emergency stop, but the base is not seen to stand", values, ERROR)
        if fault := navigator.fault:
            also = f"; {unheard}" if unheard else ""
            level = max(_LEVELS.get(fault.cause, ERROR), WARN if also else OK)
            return Health(f"stopped: {fault.text}{also}", values, level)
        return Health(unheard, values, ERROR) if unheard else Health("driving", values)

    def steer(self, repeat: bool = False) -> None:
        navigator, wall_s = self._navigator, time.monotonic()
        navigator.safety.emergency = self._stop.stop_id is not None
        navigator.safety.graph_fault = self._graph.fault
        velocity, trip = navigator.steer(self.now_s()), navigator.goals.trip
        if trip or navigator.safety.emergency or any(velocity):
            self._busy_s = wall_s
        if self._is_commanding and (repeat or velocity != self._sent):
            self._commands.send(velocity)
            self._sent, self._sent_s = velocity, wall_s
        if (trip or wall_s - self._asked_s > _STATUS_S) and navigator.wants_look():
            self._ready.publish(UInt32(data=self._step))
            self._asked_s = wall_s

    @property
    def _is_commanding(self) -> bool:
        is_idle = time.monotonic() - self._busy_s > _LAST_ZEROS_S
        return self._navigator.safety.active and not (is_idle and self.params.silent_when_idle)

    @property
    def _is_stop_confirmed(self) -> bool:
        """Whether the base stands. Odometry must show it, unless only our zeros steer the base."""
        if self._stop.stop_id is None:
            return False
        is_heard = self._navigator.safety.active and not self._commands.complaint
        if is_heard and not self.params.silent_when_idle:
            return True
        motion = self._navigator.track.motion_over(_STANDING_S)
        is_fresh = time.monotonic() - self._measured_s < self.params.timeout_s
        return is_fresh and motion.effort_m < _STANDING_M

    def _take(self) -> None:
        step, actions = self._actions.step, self._actions.pop()["action"]
        with self.dropping():
            check_actions(actions, 1)
            if step == self._step or not self.resync:
                self._step = step + 1
                self._navigator.take(int(actions[0]))
                self.steer(repeat=True)

    def _hear(self, beat: String) -> None:
        """Takes from the watchdog a stop or a cancel that came while this node was restarting."""
        news = {name: int(sent_ns) for name, sent_ns in re.findall(_NEWS, beat.data)}
        if "stop" in news:
            self._stop.stop(news["stop"])
        is_resumed = self._navigator.goals.trip == self._resumed_trip
        if is_resumed and news.get("cancel", 0) > self._goals.obeyed_ns + _SAME_ORDER_NS:
            self._navigator.goals.cancel()
        with suppress(ValueError):
            self._navigator.hear(Beat(re.sub(_NEWS, "", beat.data)))

    def _sense(self, cloud: PointCloud2) -> None:
        with self.dropping(), parsing("a message on topic obstacle_points"):
            self._navigator.sense(stamp_s(cloud), cloud_points(cloud)[:, :2])
        self.steer()

    def _measure(self, message: Odometry) -> None:
        if 0 < self.params.max_age_s < abs(self.now_s() - stamp_s(message)):
            return self._navigator.hear(Beat.ODOMETRY_LATE)
        self._measured_s = time.monotonic()
        twist, self._odometry_frame = message.twist.twist, message.header.frame_id
        reported = Velocity(twist.linear.x, twist.angular.z)
        self._navigator.measure(stamp_s(message), read_pose(message.pose.pose), reported)
        self.steer(repeat=True)

    def _tick(self) -> None:
        navigator = self._navigator
        if navigator.is_looking:
            if self.resync and time.monotonic() - self._asked_s > _UNANSWERED_S:
                self._step, self._asked_s = self._step + 1, time.monotonic()  # lost in a restart
            self._ready.publish(UInt32(data=self._step))  # again, for a node that has just started
        self.steer(repeat=time.monotonic() - self._sent_s > _PERIOD_S / 2)
        if self.params.open_loop and navigator.track.reading:
            message = Odometry(header=header(navigator.track.time_s, self._odometry_frame))
            write_pose(message.pose.pose, navigator.track.reading)
            self._commanded.publish(message)

    def _publish_status(self) -> None:
        status, stop_id = self._navigator.status(), self._stop.stop_id
        if stop_id is not None:
            self._cancel_nav2_goals()
        if not status.cause and (unheard := self._commands.complaint):
            status.cause, status.hindrance = Cause.GRAPH, unheard
        status.driver, status.emergency = self.process, self._is_stop_confirmed
        status.stop_id = None if stop_id is None else str(stop_id)
        self._status.publish(String(data=status.model_dump_json()))
        if self._way_ahead.get_subscription_count():
            head = header(self.now_s(), self._odometry_frame)
            self._way_ahead.publish(path_message(head, self._navigator.way_ahead))
        self.report_change()

    def _cancel_nav2_goals(self) -> None:
        """Cancels all of Nav2's goals, by a request that names no goal and no time."""
        for client, unanswered in self._nav2_cancels.items():
            if unanswered:
                client.remove_pending_request(unanswered)
            is_ready = client.service_is_ready()
            self._nav2_cancels[client] = (
                client.call_async(CancelGoal.Request()) if is_ready else None
            )


class _GraphCheck:
    """Finds faults of the ROS graph: a node that runs twice, or a missing collision monitor."""

    def __init__(self, node: BaseNode, needs_monitor: bool) -> None:
        self._node, self._needs_monitor = node, needs_monitor
        self._topic = node.resolve_topic_name("cmd_vel")
        # A killed node stays in ROS's own list for a while, beside the one that replaces it.
        self._heard_s: dict[str, dict[str, float]] = defaultdict(dict)
        node.create_subscription(String, "presence", self._hear, 50)
        node.every(_LOOK_S, self._look)
        self._look()

    def _hear(self, presence: String) -> None:
        name, _, process = presence.data.partition(" ")
        self._heard_s[name][process] = time.monotonic()

    def _look(self) -> None:
        self.fault = self._duplicate() or self._other_driver() or self._missing_monitor()

    def _duplicate(self) -> str | None:
        for name, heard_s in self._heard_s.items():
            alive = [each for each, at_s in heard_s.items() if time.monotonic() - at_s < _ALIVE_S]
            if len(alive) > 1:
                return f"a second {name} node is running: stop {' or '.join(sorted(alive))}"
        return None

    def _other_driver(self) -> str | None:
        """Finds the driver of another citynav graph that steers the same base."""
        node = self._node
        for each in node.get_publishers_info_by_topic(self._topic):
            space = each.node_namespace
            is_other = each.node_name == "driver" and space != node.get_namespace()
            if is_other and node.count_publishers(f"{space.rstrip('/')}/driver_status"):
                return f"a second driver node, under {space}, also publishes {self._topic}"
        return None

    def _missing_monitor(self) -> str | None:
        """Follows the commands from node to node, as through Nav2's velocity smoother."""
        if not self._needs_monitor:
            return None
        node, topics = self._node, [self._topic]
        for topic in topics:
            for each in node.get_subscriptions_info_by_topic(topic):
                if each.node_name == _MONITOR:
                    return None
                if not each.node_namespace.startswith("/"):  # its node is not yet discovered
                    continue
                with suppress(NodeNameNonExistentError):
                    outputs = node.get_publisher_names_and_types_by_node(
                        each.node_name, each.node_namespace
                    )
                    found = {name for name, types in outputs if _COMMAND_TYPES & set(types)}
                    topics += found - set(topics)
        return (
            f"{self._topic} reaches no {_MONITOR}: start one,"
            " or set driver.needs_collision_monitor=false"
        )
