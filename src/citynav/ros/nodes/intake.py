"""The trainer's topics for one group of actors: its steps in, and its weights out."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from safetensors import SafetensorError

from citynav.agents.actor import Decision
from citynav.agents.weights import Weights
from citynav.envs.courier import Deliveries
from citynav.errors import CitynavError
from citynav.learning.trajectories import Step
from citynav.ros import topics
from citynav.ros.nodes.base import StepNode, latched
from citynav.ros.parameters import world_prefixes
from citynav.ros.steps import StepJoin

_HEARD = (topics.POSE, topics.GOAL, topics.REWARD, topics.DESTINATION, topics.DECISION)


class Intake:
    """Calls `on_step` with the next step of each world. The first `fault` ends that."""

    def __init__(
        self,
        node: StepNode,
        group: str,
        worlds: int,
        with_views: bool,
        depth: int,
        check: Callable[[list[Step]], None] | None,
        on_step: Callable[[list[Step]], None],
    ) -> None:
        self._node, self._check, self._on_step = node, check, on_step
        self._act_until_step = 0
        root = group and f"{group}/"
        self._prefixes = [root + prefix for prefix in world_prefixes(worlds)]
        heard = [*_HEARD, topics.OBSERVATION] if with_views else _HEARD
        named = [replace(t, name=prefix + t.name) for prefix in self._prefixes for t in heard]
        self.steps = StepJoin(topic.name for topic in named)
        self.fault: CitynavError | None = None
        self._subscriptions = [
            node.create_subscription(topic.kind, topic.name, self._receiver(topic), latched(depth))
            for topic in named
        ]
        self._weights = node.create_publisher(
            topics.WEIGHTS.kind, root + topics.WEIGHTS.name, latched(1)
        )

    def send(self, weights: Weights) -> None:
        self._act_until_step = weights.facts["act_until_step"]
        data = np.frombuffer(weights.to_bytes(), np.uint8)
        self._weights.publish(topics.WEIGHTS.message(weights.facts["version"], data))

    def close(self) -> None:
        self._node.destroy_publisher(self._weights)
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)

    def _receiver(self, topic: topics.Topic) -> Callable[[object], None]:
        def receive(message: object) -> None:
            try:
                steps = None if self.fault else self._complete(topic.name, *topic.read(message))
            except CitynavError as error:
                self.fault = error
                return
            if steps:
                self._on_step(steps)

        return receive

    def _complete(self, topic: str, step: int, values: np.ndarray) -> list[Step] | None:
        """Every world's step, if these values are the last that it needed."""
        self.steps.add(topic, step, values)
        if step > self._act_until_step:
            raise CitynavError(f"topic {topic} has run ahead of its weights, to step {step}")
        if not self.steps.ready:
            return None
        inputs = self.steps.pop()
        try:
            steps = [_step(inputs, prefix) for prefix in self._prefixes]
        except (SafetensorError, LookupError, TypeError, ValueError) as error:
            raise CitynavError(f"step {step} is malformed: {error}") from error
        if self._check:
            self._check(steps)
        return steps


def _step(inputs: dict[str, np.ndarray], prefix: str) -> Step:
    reward, goal_reward, _, terminal = inputs[prefix + "reward"].T
    goal_node = inputs[prefix + "destination"][:, 2].astype(np.int64)
    return Step(
        inputs.get(prefix + "observation"),
        topics.read_poses(inputs[prefix + "pose"]),
        Deliveries(goal_node, inputs[prefix + "goal"], reward, goal_reward, terminal > 0),
        Decision.from_bytes(inputs[prefix + "decision"].tobytes()),
    )
