"""What the nodes have in common: declared parameters, and topics that carry numbered steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile

from citynav.envs.courier import Deliveries
from citynav.ros.parameters import from_parameter, to_parameter
from citynav.ros.steps import StepJoin
from citynav.ros.topics import DESTINATION, GOAL, REWARD, Topic
from citynav.settings import SettingsT, validate


class StepNode(Node):
    def run(self, spin_once: Callable[[], None], interrupted: Callable[[], bool]) -> None:
        while not interrupted():
            spin_once()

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
        return validate(kind, values)

    def publisher_of(self, topic: Topic, depth: int) -> Callable[[int, np.ndarray], None]:
        """A function that publishes a step's values."""
        publisher = self.create_publisher(topic.kind, topic.name, _qos(depth))
        return lambda step, values: publisher.publish(topic.message(step, values))

    def deliveries_publisher(
        self, xy_m: np.ndarray, depth: int
    ) -> Callable[[int, Deliveries, np.ndarray], None]:
        """A function that publishes a step's deliveries and `first`, given the nodes' places."""
        goal, reward, destination = (
            self.publisher_of(t, depth) for t in (GOAL, REWARD, DESTINATION)
        )

        def publish(step: int, now: Deliveries, first: np.ndarray) -> None:
            goal(step, now.goal_code)
            reward(step, np.column_stack([now.reward, now.goal_reward, first, now.terminal]))
            destination(step, np.column_stack([xy_m[now.goal_node], now.goal_node]))

        return publish

    def listen(self, topic: Topic, depth: int, receive: Callable[[int, np.ndarray], None]) -> None:
        def on_message(message: Any) -> None:
            receive(*topic.read(message))

        self.create_subscription(topic.kind, topic.name, on_message, _qos(depth))

    def join(self, topics: Sequence[Topic], depth: int, on_ready: Callable[[], None]) -> StepJoin:
        """Subscribe to `topics`, calling `on_ready` whenever a step has come on all of them."""
        join = StepJoin(topic.name for topic in topics)

        def receive(name: str, step: int, values: np.ndarray) -> None:
            join.add(name, step, values)
            if join.ready:
                on_ready()

        for topic in topics:
            self.listen(topic, depth, partial(receive, topic.name))
        return join


def _qos(depth: int) -> QoSProfile:
    # Kept for late subscribers, so that the nodes may start in any order.
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)
