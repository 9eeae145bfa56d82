"""The trainer's topics for one group of actors: its steps in, and its weights out."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from citynav.agents.actor import PolicyOutput
from citynav.envs.tasks import TaskStep
from citynav.errors import CitynavError, parsing
from citynav.learning.rollouts import Step, step_of
from citynav.learning.trainer import Trainer
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import REMOTE_PREFIX, TrainerParameters, world_prefixes
from citynav.ros.node import latched
from citynav.ros.steps import ROUND_STEPS, StepJoin, StepNode, stall_text

# Deciding which of a group's messages may be learned from, and when it must start afresh.
# A round is an unbroken run of steps that opens with new episodes. A node that is restarted knows
# nothing of the round, and so either stays silent or replays it. Both end the round.

MAX_BARREN_ROUNDS = 10
_STALL_S = 5.0
_START_S = 30.0
_BACKLOG_S = 1.0  # for a restarted trainer to hear what the topics have kept
_CREDIBLE_STEP = 2**30  # so that no stray message drives the count past an image's stamp


class Rounds:
    """Once there is a `fault`, nothing more is accepted until `open_round`."""

    def __init__(self, topics: Iterable[str], patience_s: float) -> None:
        self.steps, self._patience_s = StepJoin(topics), patience_s
        self.fault = ""
        self.dropped = 0
        self._act_until_step = self._highest_step = self._barren_rounds = 0
        self._latest: dict[str, np.ndarray] = {}
        self._round_quiet_s = self._quiet_s = 0.0

    def allow(self, round_steps: int) -> int:
        """Let the actors go so far into the round. Returns the step before which they stop."""
        self._act_until_step = self.steps.first_step + round_steps
        return self._act_until_step

    def hear(self, topic: str, step: int, values: np.ndarray) -> dict[str, np.ndarray] | None:
        """Every topic's values, if these are the last that a step needed."""
        if step < _CREDIBLE_STEP:
            self._highest_step = max(self._highest_step, step)
        is_echo = step == self.steps.due(topic) - 1 and np.array_equal(
            values, self._latest.get(topic, ())
        )
        if self.fault or is_echo or not self.steps.first_step <= step <= self._act_until_step:
            self.dropped += 1
            return None
        try:
            self.steps.add(topic, step, values)
        except CitynavError as error:
            self.report_fault(str(error))
            return None
        self._latest[topic] = values
        if not self.steps.ready:
            return None
        self._round_quiet_s = self._quiet_s = 0.0
        return self.steps.pop()

    def report_fault(self, reason: str) -> None:
        self.dropped += 1
        self.fault = reason

    def note_unroll(self) -> None:
        self._barren_rounds = 0

    def wait(self, seconds: float) -> None:
        """Time has passed. A stall is a fault, and one past the patience is raised."""
        if self.steps.step >= self._act_until_step:
            return
        self._round_quiet_s += seconds
        self._quiet_s += seconds
        step, missing = self.steps.step, self.steps.missing
        if self._quiet_s > self._patience_s:
            raise CitynavError(stall_text(step, missing, self._patience_s))
        if not step and self._highest_step > self._act_until_step and self._quiet_s > _BACKLOG_S:
            self.fault = f"the actors are already at step {self._highest_step}"
        # Doubling lets even a very slow graph finish an unroll.
        limit_s = _STALL_S * 2**self._barren_rounds if step or self.dropped else _START_S
        if self._round_quiet_s > limit_s and not self.fault:
            self.fault = stall_text(step, missing, limit_s)

    def open_round(self) -> int:
        """Returns its first step, which lies past every message that is still on its way."""
        self._barren_rounds += 1
        if self._barren_rounds > MAX_BARREN_ROUNDS:
            raise CitynavError(f"{MAX_BARREN_ROUNDS} restarts gave no unroll: {self.fault}")
        passed = max(self._act_until_step, self._highest_step)
        self.steps.restart((passed // ROUND_STEPS + 1) * ROUND_STEPS)
        self.fault, self._round_quiet_s = "", 0.0
        return self.steps.first_step


_HEARD = (
    topics.POSE,
    topics.GOAL,
    topics.REWARD,
    topics.DESTINATION,
    topics.ACTION,
    topics.DECISION,
)


class Receiver:
    """Calls `on_step` with the next step of each world, once that has passed every check."""

    def __init__(
        self,
        node: StepNode,
        trainer: Trainer,
        group: str,
        given: TrainerParameters,
        on_step: Callable[[list[Step]], None],
    ) -> None:
        self._node, self._trainer, self._group, self._on_step = node, trainer, group, on_step
        self._malformed, self._counted = False, 0
        root = group and f"{group}/"
        self._prefixes = [root + prefix for prefix in world_prefixes(trainer.config.worlds)]
        heard = [*_HEARD, topics.OBSERVATION] if trainer.needs_views else _HEARD
        named = [replace(t, name=prefix + t.name) for prefix in self._prefixes for t in heard]
        self._rounds = Rounds((topic.name for topic in named), given.patience_s)
        self._subscriptions = [
            node.create_subscription(
                topic.kind, topic.name, partial(self._receive, topic), latched(given.queue_depth)
            )
            for topic in named
        ]
        self._publishers = {
            topic: node.create_publisher(topic.kind, root + topic.name, latched(1))
            for topic in (
                topics.WEIGHTS,
                topics.RESTART,
                *[topics.PROGRESS] * bool(trainer.config.curriculum),
                *[topics.FROZEN_WEIGHTS] * trainer.config.is_pretrained,
            )
        }
        self._is_first = True

    def send_weights(self) -> None:
        """Once the survey is over. The frozen ones go with the first."""
        trainer = self._trainer
        if self._is_first and trainer.frozen:
            self._send(topics.FROZEN_WEIGHTS, 0, np.frombuffer(trainer.frozen.to_bytes(), np.uint8))
        self._is_first = False
        if trainer.config.curriculum:
            steps = trainer.progress.world_steps(trainer.config)
            self._send(topics.PROGRESS, trainer.progress.updates, np.array([steps]))
        weights = trainer.weights(self._group)
        weights.metadata["first_step"] = self._rounds.steps.first_step
        weights.metadata["act_until_step"] = self._rounds.allow(weights.metadata["act_until_step"])
        data = np.frombuffer(weights.to_bytes(), np.uint8)
        self._send(topics.WEIGHTS, weights.metadata["version"], data)

    def note_unroll(self) -> None:
        self._rounds.note_unroll()

    def supervise(self, waited_s: float) -> None:
        """Open a new round after a fault. Raises if the group is past help."""
        rounds, trainer = self._rounds, self._trainer
        rounds.wait(waited_s)
        trainer.faults["dropped_messages"] += rounds.dropped - self._counted
        self._counted = rounds.dropped
        if not (fault := rounds.fault):
            return
        if self._malformed and self._group.startswith(REMOTE_PREFIX):
            raise CitynavError(fault)
        first_step = rounds.open_round()
        self._node.get_logger().warning(f"{fault}: new episodes start at step {first_step}")
        trainer.faults["restarts"] += 1
        trainer.admit(self._group)
        self.send_weights()
        start_step = trainer.progress.world_steps(trainer.config)
        self._send(topics.RESTART, first_step, np.array([start_step]))

    def close(self) -> None:
        for publisher in self._publishers.values():
            self._node.destroy_publisher(publisher)
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)

    def _send(self, topic: topics.Topic, step: int, values: np.ndarray) -> None:
        self._publishers[topic].publish(topic.message(step, values))

    def _receive(self, topic: topics.Topic, message: object) -> None:
        rounds = self._rounds
        try:
            inputs = rounds.hear(topic.name, *topic.read(message))
        except CitynavError as error:
            rounds.dropped += 1
            self._node.warn_of_drop(error)
            return
        if inputs is None:
            return
        try:
            with parsing(f"step {rounds.steps.step - 1}"):
                steps = [_step(inputs, prefix) for prefix in self._prefixes]
                self._trainer.check(steps)
                opens = rounds.steps.step - 1 == rounds.steps.first_step
                if opens and not all(step["first"].all() for step in steps):
                    raise ValueError("it opens a round in the middle of an episode")
        except CitynavError as error:
            self._malformed = True
            rounds.report_fault(str(error))
            return
        self._on_step(steps)


def _step(inputs: dict[str, np.ndarray], prefix: str) -> Step:
    reward, goal_reward, first, terminal, *_ = inputs[prefix + "reward"].T
    goal_node = topics.node_numbers(inputs[prefix + "destination"][:, 2])
    poses = topics.read_poses(inputs[prefix + "pose"])
    policy_output = PolicyOutput.from_bytes(inputs[prefix + "decision"].tobytes())
    if not np.array_equal(inputs[prefix + "action"], policy_output.action):
        raise ValueError("the world was sent other actions than those decided")
    if not np.array_equal(first > 0, poses.first):
        raise ValueError("pose and reward disagree on whose episodes start")
    task_step = TaskStep(goal_node, inputs[prefix + "goal"], reward, goal_reward, terminal > 0)
    return step_of(inputs.get(prefix + "observation"), poses, task_step, policy_output)
