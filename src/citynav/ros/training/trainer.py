"""The trainer's node: it checks the steps that actors publish, learns, and sends back weights."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import safetensors.torch
import torch
from std_msgs.msg import String

from citynav.agents.actor import PolicyOutput
from citynav.agents.devices import pick_device
from citynav.envs.tasks import TaskStep
from citynav.errors import CitynavError, parsing
from citynav.learning.rollouts import HOME, Step, step_of
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer
from citynav.ros.interfaces import parameters, topics
from citynav.ros.interfaces.messages import Health
from citynav.ros.interfaces.parameters import ANNOUNCEMENT, REMOTE_PREFIX, TrainerParameters
from citynav.ros.node import SPIN_S, Spin, latched
from citynav.ros.steps import ROUND_STEPS, StepJoin, StepNode, stall_text

_MAX_REMOTE_GROUPS = 64
MAX_BARREN_ROUNDS = 10
_STALL_S = 5.0
_START_S = 30.0
_BACKLOG_S = 1.0  # for a restarted trainer to hear what the topics have kept
_CREDIBLE_STEP = 2**30  # so that no stray message drives the count past an image's stamp
_HEARD = (
    topics.POSE,
    topics.GOAL,
    topics.REWARD,
    topics.DESTINATION,
    topics.ACTION,
    topics.DECISION,
)


class TrainerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("trainer")
        params = self._params = self.declare(TrainerParameters)
        torch.set_num_threads(params.threads)
        self._run = open_run(params.run)
        self._trainer = Trainer(self._run, pick_device(params.device))
        self._own = [HOME, *parameters.further_groups(params.actor_groups)]
        self._receivers = {group: self._admit(group) for group in self._own}
        self._barred: set[str] = set()
        self._driving = False
        if params.accept_actors:
            self._announcement = self.create_publisher(String, ANNOUNCEMENT, latched(1))
            self.every(1.0, self._discover_actors)
            if self._run.config.is_pretrained:
                data = safetensors.torch.save(self._run.weights.build_descriptor().state_dict())
                self.publisher_of(topics.DESCRIPTOR, 1)(0, np.frombuffer(data, np.uint8))

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        def between_batches() -> bool:
            spin(0)  # so that diagnostics and parameters are served during pretraining
            return interrupted()

        with self._trainer.session(interrupted):
            self._trainer.survey(between_batches)
            self._driving = True
            for receiver in self._receivers.values():
                receiver.send_weights()
            while not (interrupted() or self._trainer.finished):
                before_s = time.monotonic()
                spin(SPIN_S)
                # Time spent learning, or suspended, is not time spent waiting.
                self._supervise(min(time.monotonic() - before_s, 2 * SPIN_S))

    def health(self) -> Health:
        progress = self._trainer.progress
        values = {"survey_views": progress.survey_views, "steps": progress.steps}
        values |= {"guests": len(self._remote), **self._trainer.faults}
        return Health("training" if progress.steps else "starting", values)

    @property
    def _remote(self) -> set[str]:
        return self._receivers.keys() - self._own

    def _admit(self, group: str) -> "_Receiver":
        self._trainer.admit(group)
        return _Receiver(self, self._trainer, group, self._params, partial(self._learn, group))

    def _learn(self, group: str, steps: list[Step]) -> None:
        for owed in self._trainer.add(steps, group):
            self._receivers[owed].rounds.note_unroll()
            self._receivers[owed].send_weights()

    def _supervise(self, waited_s: float) -> None:
        for group, receiver in list(self._receivers.items()):
            try:
                receiver.supervise(waited_s)
            except CitynavError as error:
                if group in self._own:
                    self._trainer.save()
                    raise
                self._dismiss(group, f"is dismissed: {error}")
        self._trainer.save_if_due()

    def _dismiss(self, group: str, why: str) -> None:
        self._receivers.pop(group).close()
        self._trainer.dismiss(group)
        self._barred.add(group)
        self.get_logger().info(f"{group} {why}")

    def _discover_actors(self) -> None:
        """Admit the groups whose nodes have appeared, and dismiss those that have gone."""
        self._announcement.publish(String(data=self._run.summary(self._trainer.progress)))
        pattern = re.compile(rf"{self.get_namespace().rstrip('/')}/({REMOTE_PREFIX}\w+)")
        spaces = (space for _, space in self.get_node_names_and_namespaces())
        present = {found[1] for found in map(pattern.match, spaces) if found}
        for group in self._remote - present:
            self._dismiss(group, "has left")
        room = _MAX_REMOTE_GROUPS - len(self._remote)
        for group in sorted(present - self._receivers.keys() - self._barred)[:room]:
            self._receivers[group] = self._admit(group)
            self.get_logger().info(f"{group} has joined")
            if self._driving:
                self._receivers[group].send_weights()


class _Receiver:
    """The topics of one group of actors. `on_step` gets each checked step of its worlds."""

    def __init__(
        self,
        node: StepNode,
        trainer: Trainer,
        group: str,
        params: TrainerParameters,
        on_step: Callable[[list[Step]], None],
    ) -> None:
        self._node, self._trainer, self._group, self._on_step = node, trainer, group, on_step
        self._malformed, self._counted = False, 0
        root = group and f"{group}/"
        self._prefixes = [root + each for each in parameters.world_prefixes(trainer.config.worlds)]
        heard = [*_HEARD, topics.OBSERVATION] if trainer.needs_views else _HEARD
        named = [replace(t, name=prefix + t.name) for prefix in self._prefixes for t in heard]
        self.rounds = Rounds((topic.name for topic in named), params.patience_s)
        self._subscriptions = [
            node.create_subscription(
                topic.kind, topic.name, partial(self._receive, topic), latched(params.queue_depth)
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
        """Lets the group act on new weights. The frozen tensors are sent the first time only."""
        trainer = self._trainer
        if self._is_first and trainer.frozen:
            self._send(topics.FROZEN_WEIGHTS, 0, np.frombuffer(trainer.frozen.to_bytes(), np.uint8))
        self._is_first = False
        if trainer.config.curriculum:
            steps = trainer.progress.world_steps(trainer.config)
            self._send(topics.PROGRESS, trainer.progress.updates, np.array([steps]))
        weights = trainer.weights(self._group)
        weights.metadata["first_step"] = self.rounds.steps.first_step
        weights.metadata["act_until_step"] = self.rounds.allow(weights.metadata["act_until_step"])
        data = np.frombuffer(weights.to_bytes(), np.uint8)
        self._send(topics.WEIGHTS, weights.metadata["version"], data)

    def supervise(self, waited_s: float) -> None:
        """Open a new round after a fault. Raises if the group is past help."""
        rounds, trainer = self.rounds, self._trainer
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
        rounds = self.rounds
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
    decision = PolicyOutput.from_bytes(inputs[prefix + "decision"].tobytes())
    if not np.array_equal(inputs[prefix + "action"], decision.action):
        raise ValueError("the world was sent other actions than those decided")
    if not np.array_equal(first > 0, poses.first):
        raise ValueError("pose and reward disagree on whose episodes start")
    task_step = TaskStep(goal_node, inputs[prefix + "goal"], reward, goal_reward, terminal > 0)
    return step_of(inputs.get(prefix + "observation"), poses, task_step, decision)


class Rounds:
    """Decides which of a group's messages may be learned from, and when it must start afresh.

    A round is an unbroken run of steps that opens with new episodes. A restarted node knows nothing
    of the round, and either stays silent or replays it. Both are a `fault`, after which nothing is
    accepted until `open_round`.
    """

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
        """Takes one message. Returns every topic's values if it completes a step."""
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
        """Counts time without a step. A stall is a fault, and one past the patience is raised."""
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
