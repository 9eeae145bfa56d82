"""The base of the nodes that touch a robot, which its operator can switch on and off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rclpy.lifecycle import LifecycleNodeMixin, LifecycleState, TransitionCallbackReturn

from citynav.ros.interfaces.messages import OK
from citynav.ros.node import SavedState, Spin
from citynav.ros.steps import StepNode


class ManagedNode(LifecycleNodeMixin, StepNode):
    strict = True
    autostart: bool

    def __init__(self, name: str) -> None:
        StepNode.__init__(self, name)
        LifecycleNodeMixin.__init__(self)
        self._said, self._was_active = "", SavedState(f"{name}-active")
        service = self._service_change_state
        service.callback = partial(self._change_if_possible, service.callback)

    def switch(self, active: bool) -> None:
        raise NotImplementedError

    @contextmanager
    def running(self, spin: Spin) -> Iterator[None]:
        was_active = self._was_active.read()  # before a restart
        if self.autostart or was_active is not None:
            self.trigger_configure()
        if self.autostart if was_active is None else was_active:
            self.trigger_activate()
        self.every(5.0, self._log_trouble)
        try:
            yield
        finally:
            self.switch(False)

    def destroy_node(self) -> None:
        """Also destroys the state machine, which rclpy forgets, and which would stay in DDS."""
        super().destroy_node()
        self._state_machine.destroy_when_not_in_use()

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.switch(True)
        self._was_active.write(True)
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.switch(False)
        self._was_active.write(False)
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_deactivate

    def _change_if_possible(self, change: Callable[..., Any], request: Any, response: Any) -> Any:
        """Changes state if that transition is available. Otherwise rclpy would end the node."""
        ids = [number for number, *_ in self._state_machine.available_transitions]
        is_safe = request.transition.label or request.transition.id in ids
        return change(request, response) if is_safe else response

    def _log_trouble(self) -> None:
        """Logs each new fault, for those who do not watch `/diagnostics`."""
        health = self.health()
        gist = health.gist if health.level != OK else ""
        if gist and gist != self._said:
            self.get_logger().warning(health.message)
        self._said = gist
