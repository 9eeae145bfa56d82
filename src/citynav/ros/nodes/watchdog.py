"""Sends the zero on `cmd_vel` for a driver that has been killed, or hangs."""

import math
import time

from std_msgs.msg import String

from citynav.robot.odometry import Velocity
from citynav.ros.components.base_node import BEAT_S, BaseNode
from citynav.ros.components.command_publisher import CommandPublisher
from citynav.ros.components.emergency_stop import EmergencyStop
from citynav.ros.interfaces.diagnostics import ERROR, Health
from citynav.ros.interfaces.parameters import WatchdogParameters


class WatchdogNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("watchdog")
        self._given = self.declare(WatchdogParameters)
        self._commands, self._beat = CommandPublisher(self, self._given), self.heart()
        self._stop = EmergencyStop(self, self._tick)
        self._heard_s, self._is_commanding = math.inf, False
        self.create_subscription(String, "heartbeat", self._hear, 50)
        self.every(BEAT_S, self._tick)

    def health(self) -> Health:
        if self._is_driver_quiet:
            return Health("nothing from the driver: it has died or hangs", level=ERROR)
        return Health("running")

    @property
    def _is_driver_quiet(self) -> bool:
        return time.monotonic() - self._heard_s > self._given.timeout_s

    def _hear(self, beat: String) -> None:
        if beat.data in ("driver", "driver silent"):
            self._heard_s, self._is_commanding = time.monotonic(), beat.data == "driver"

    def _tick(self) -> None:
        stop_id = self._stop.stop_id
        self._beat("watchdog" if stop_id is None else f"watchdog stop {stop_id}")
        if self._is_driver_quiet and (self._is_commanding or stop_id is not None):
            self._commands.send(Velocity())
        self.report_change()
