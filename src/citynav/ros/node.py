"""What the nodes have in common: parameters, timers, health, saved state and executors."""

import inspect
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor, await_or_execute
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.timer import Timer
from std_msgs.msg import String

from citynav.files import reading, replace_file, writing
from citynav.ros.bringup.programs import STATE_VARIABLE
from citynav.ros.dds import IS_HUMBLE
from citynav.ros.interfaces.base_parameters import from_parameter, to_parameter
from citynav.ros.interfaces.messages import Health, diagnostics_message
from citynav.settings import SettingsT, validate
from citynav.user_classes import trusting

Spin = Callable[[float], None]  # handles one event, waiting at most so many seconds for it
SPIN_S = 0.1
BEAT_S = 0.1
_PRESENCE_S = 0.25


class BaseNode(Node):
    """A node with typed parameters, which reports its `health` on /diagnostics each second."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self.process = f"process {os.getpid()} on {socket.gethostname()}"
        self._trust = ExitStack()  # for as long as the node lives
        self._wall = Clock(clock_type=ClockType.STEADY_TIME)
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 1)
        self._reported_gist = ""
        self.companions: list[BaseNode] = []  # further nodes of the same process
        self.every(1.0, self._report)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        with ExitStack() as running:
            for node in reversed([self, *self.companions]):
                running.enter_context(node.running(spin))
            while not interrupted():
                spin(SPIN_S)

    @contextmanager
    def running(self, spin: Spin) -> Iterator[None]:
        """Wraps the time for which the process spins. A subclass sets up and tidies up here."""
        yield

    def destroy_node(self) -> None:
        self._trust.close()
        super().destroy_node()

    def health(self) -> Health:
        return Health("running")

    def every(self, period_s: float, callback: Callable[[], None]) -> Timer:
        """A timer on the wall's clock, which goes on when a simulated one stands still."""
        return self.create_timer(period_s, callback, clock=self._wall)

    def now_s(self) -> float:
        return self.get_clock().now().nanoseconds / 1e9

    def heart(self) -> Callable[[str], None]:
        """Starts publishing `presence`, and returns a function that publishes a `heartbeat`."""
        presence = self.create_publisher(String, "presence", 10)
        message = String(data=f"{self.get_name()} {self.process}")
        self.every(_PRESENCE_S, lambda: presence.publish(message))
        publisher = self.create_publisher(String, "heartbeat", 10)
        return lambda beat: publisher.publish(String(data=getattr(beat, "value", beat)))

    def declare(self, kind: type[SettingsT]) -> SettingsT:
        """Declare each field of `kind` as a read-only parameter, and return their values."""
        values = {}
        for name, field in kind.model_fields.items():
            # Dynamic typing lets `radius:=100` stand for 100.0; `validate` checks the types.
            descriptor = ParameterDescriptor(
                description=field.description, read_only=True, dynamic_typing=True
            )
            default = "" if field.is_required() else field.default
            value = self.declare_parameter(name, to_parameter(default), descriptor).value
            values[name] = from_parameter(name, value, default)
        params = validate(kind, values)
        self._trust.enter_context(trusting(getattr(params, "trust", ())))
        return params

    def report_change(self) -> None:
        """Publishes the health at once if it has changed, so that a fault is not delayed."""
        gist = self.health().gist
        if gist != self._reported_gist:
            self._reported_gist = gist
            self._report()

    def _report(self) -> None:
        if self._diagnostics.get_subscription_count():
            message = diagnostics_message(self.get_fully_qualified_name(), self.health())
            message.header.stamp = self.get_clock().now().to_msg()
            self._diagnostics.publish(message)


def latched(depth: int) -> QoSProfile:
    """QoS that keeps messages for late subscribers, so that nodes may start in any order."""
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class SavedState:
    """A JSON value that lasts as long as the launcher. A node started by hand keeps none."""

    def __init__(self, name: str, folder: Path | str | None = None) -> None:
        folder = folder or os.environ.get(STATE_VARIABLE)
        self.path = Path(folder, f"{name}.json") if folder else None
        self._text = ""

    def read(self) -> Any:
        """The saved value, which is None at the first start."""
        if not (self.path and self.path.exists()):
            return None
        with reading(self.path, "; delete it to start afresh"):
            return json.loads(self.path.read_bytes())

    def write(self, value: Any) -> None:
        if (text := json.dumps(value)) != self._text and self.path:
            replace_file(self.path, text.encode())
        self._text = text


def lasting_state(topic: str, name: str) -> SavedState:
    """State that outlasts the launcher and a reboot. It belongs to a topic of this ROS domain."""
    domain = os.environ.get("ROS_DOMAIN_ID") or "0"
    folder = platformdirs.user_state_path("citynav") / f"domain-{domain}" / quote(topic, safe="")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return SavedState(name, folder)


class _HumbleExecutor(SingleThreadedExecutor):
    """Passes a message's info to a callback with two arguments, as rclpy does after Humble."""

    def _take_subscription(self, sub: Any) -> Any:
        with sub.handle:
            return sub.handle.take_message(sub.msg_type, sub.raw)

    async def _execute_subscription(self, sub: Any, taken: Any) -> None:
        if taken is None:
            return
        try:
            inspect.signature(sub.callback).bind(None)
            taken = taken[:1]
        except TypeError:
            pass
        await await_or_execute(sub.callback, *taken)


InfoExecutor: Any = _HumbleExecutor if IS_HUMBLE else SingleThreadedExecutor


class StepExecutor(InfoExecutor):
    """Takes subscriptions' messages itself, and leaves timers and services to rclpy.

    For each message, rclpy builds a wait set, a timer and a task in Python, which costs as much
    as a simulator's step. Actions and service clients are served only when a timer is due.
    """

    def __init__(self) -> None:
        super().__init__()
        self._wait_set: Any = None
        self._sizes: tuple[int, ...] = ()

    def spin_once(self, timeout_sec: float | None = None) -> None:
        """Handle one message of each subscription that has any, or else a timer or a request."""
        [node] = self.get_nodes()
        if getattr(node, "needs_message_info", False):
            return super().spin_once(timeout_sec)
        subscriptions = list(node.subscriptions)
        wait_set = self._filled(subscriptions, list(node.timers), list(node.services))
        wait_set.wait(-1 if timeout_sec is None else int(timeout_sec * 1e9))
        if wait_set.get_ready_entities("timer") or wait_set.get_ready_entities("service"):
            super().spin_once(0)
            return
        ready = wait_set.get_ready_entities("subscription")
        for subscription in subscriptions:
            handle = subscription.handle
            if handle.pointer in ready and (
                taken := handle.take_message(subscription.msg_type, False)
            ):
                subscription.callback(taken[0])

    def _filled(self, subscriptions: list[Any], timers: list[Any], services: list[Any]) -> Any:
        sizes = len(subscriptions), 0, len(timers), 0, len(services), 0
        if sizes != self._sizes:
            self._wait_set = rclpy_implementation.WaitSet(*sizes, self.context.handle)
            self._sizes = sizes
        self._wait_set.clear_entities()
        for subscription in subscriptions:
            self._wait_set.add_subscription(subscription.handle)
        for timer in timers:
            self._wait_set.add_timer(timer.handle)
        for service in services:
            self._wait_set.add_service(service.handle)
        return self._wait_set

    def shutdown(self, timeout_sec: float | None = None) -> bool:
        self._wait_set, self._sizes = None, ()  # it would keep the context alive
        return bool(super().shutdown(timeout_sec))
