"""Executors: one for Humble's rclpy, and one for nodes that step a hundred times a second."""

import inspect
from typing import Any

from rclpy.executors import SingleThreadedExecutor, await_or_execute
from rclpy.impl.implementation_singleton import rclpy_implementation

from citynav.ros.bringup.dds.environment import IS_HUMBLE


class MessageInfoExecutor(SingleThreadedExecutor):
    """Gives a message's info to a callback that needs a second argument, as later ones do."""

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


InfoExecutor: Any = MessageInfoExecutor if IS_HUMBLE else SingleThreadedExecutor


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
