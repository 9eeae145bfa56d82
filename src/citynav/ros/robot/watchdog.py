"""Sends the zero on `cmd_vel` for a driver that has been killed, or hangs."""

import math
import time
from typing import Any

from std_msgs.msg import Empty, String

from citynav.robot.odometry import Velocity
from citynav.robot.safety import Beat
from citynav.ros.interfaces.base_parameters import WatchdogParameters
from citynav.ros.interfaces.messages import ERROR, Health
from citynav.ros.node import BEAT_S, BaseNode
from citynav.ros.robot.commands import CommandPublisher, EmergencyStop


class WatchdogNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("watchdog")
        self._given = self.declare(WatchdogParameters)
        self._commands, self._beat = CommandPublisher(self, self._given), self.heart()
        self._stop = EmergencyStop(self, self._tick)
        self._heard_s, self._is_commanding = math.inf, False
        self._cancelled_ns = 0
        self.create_subscription(String, "heartbeat", self._hear, 50)
        note: Any = self._note_cancel  # rclpy's types know no callback that takes a message's info
        self.create_subscription(Empty, "goal_cancel", note, 10)
        self.every(BEAT_S, self._tick)

    def health(self) -> Health:
        if self._is_driver_quiet:
            return Health("nothing from the driver: it has died or hangs", level=ERROR)
        return Health("running")

    @property
    def _is_driver_quiet(self) -> bool:
        return time.monotonic() - self._heard_s > self._given.timeout_s

    def _hear(self, beat: String) -> None:
        if beat.data in (Beat.DRIVER, Beat.DRIVER_SILENT):
            self._heard_s, self._is_commanding = time.monotonic(), beat.data == Beat.DRIVER

    def _note_cancel(self, _: Empty, info: dict[str, Any]) -> None:
        self._cancelled_ns = info["received_timestamp"]

    def _tick(self) -> None:
        stop_id = self._stop.stop_id
        news = f" stop {stop_id}" * (stop_id is not None)
        self._beat(
            Beat.WATCHDOG.value + news + f" cancel {self._cancelled_ns}" * bool(self._cancelled_ns)
        )
        if self._is_driver_quiet and (self._is_commanding or stop_id is not None):
            self._commands.send(Velocity())
        self.report_change()
