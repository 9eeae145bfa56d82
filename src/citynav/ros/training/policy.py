"""The policy's node: views, goal codes and rewards come in, and actions go out."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from citynav.agents.actor import Actor
from citynav.agents.agent import Policy, trained_policy
from citynav.agents.checkpoint import load_checkpoint
from citynav.agents.devices import pick_device
from citynav.agents.weights import Weights
from citynav.envs.seeding import Stream, stream_seed
from citynav.errors import CitynavError, parsing
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import PolicyParameters
from citynav.ros.node import BEAT_S, SPIN_S, Spin
from citynav.ros.steps import StepNode


class PolicyNode(StepNode):
    def __init__(self) -> None:
        super().__init__("policy")
        params = self._params = self.declare(PolicyParameters)
        torch.set_num_threads(params.threads)
        self._device = pick_device(params.device)
        self._seed = stream_seed(params.seed, Stream.POLICY, params.start_step)
        self._pathway, self.resync = params.pathway, params.resync
        self.strict = bool(params.run) and not params.resync
        self._actor: Policy | None = None
        self._frozen: Weights | None = None
        self._digest: str | None = None  # of the frozen part of the actor's weights
        self._pending: Weights | None = None  # weights whose frozen part has not come yet
        self._act_until_step = math.inf
        self._send_action = self.publisher_of(topics.ACTION, params.queue_depth)
        self._send_decision = self.publisher_of(topics.DECISION, params.queue_depth)
        self._send_value = self.optional_publisher_of(topics.VALUE)
        if params.run:
            weights = load_checkpoint(params.run)
            self._actor = trained_policy(weights, self._device, self._seed, self._pathway)
            self._actor.warm_up()
            self.every(BEAT_S, partial(self.heart(), "policy"))
        else:
            self.listen(topics.WEIGHTS, 1, self._hear_weights)
            self.listen(topics.FROZEN_WEIGHTS, 1, self._hear_frozen)
        self._view_topic = topics.FEATURES if params.features else topics.OBSERVATION
        inputs = [self._view_topic, topics.GOAL, topics.REWARD]
        self._inputs = self.join(inputs, params.queue_depth, self._act)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        if not self._params.guest:
            return super().run(spin, interrupted)
        name, wait_s = self.resolve_topic_name(topics.WEIGHTS.name), self._params.wait_s
        start_s = served_s = time.monotonic()
        # A trainer that has gone may be restarting.
        while not interrupted() and time.monotonic() - served_s < wait_s:
            spin(SPIN_S)
            if self.count_publishers(name):
                served_s = time.monotonic()
        if interrupted():
            return
        if served_s == start_s:
            raise CitynavError(
                f"no trainer has offered {name} in {wait_s:g} s: it is full, or gone"
            )
        self.get_logger().info("the trainer has stopped, or has dismissed these actors")

    def awaited(self) -> list[str]:
        return super().awaited() or [
            (topics.FROZEN_WEIGHTS if self._pending else topics.WEIGHTS).name
        ]

    def _hear_frozen(self, _version: int, data: np.ndarray) -> None:
        with self.dropping(), parsing("a message on topic frozen_weights"):
            self._frozen = _read_weights(data)
            if self._pending:
                self._load(self._pending)
        self._act()

    def _hear_weights(self, _version: int, data: np.ndarray) -> None:
        with self.dropping(), parsing("a message on topic weights"):
            self._load(_read_weights(data))
        self._act()

    def _load(self, weights: Weights) -> None:
        first_step = int(weights.metadata.get("first_step", 0))
        act_until_step = int(weights.metadata["act_until_step"])
        digest = weights.metadata.get("frozen_digest")
        if isinstance(self._actor, Actor) and digest == self._digest:
            self._actor.load(weights)
        else:
            if digest:
                if not self._frozen or self._frozen.metadata.get("frozen_digest") != digest:
                    self._pending = weights
                    return
                weights = weights.joined(self._frozen)
            self._actor = Actor(weights, self._device, self._seed, True, self._pathway)
        self._pending, self._digest, self._act_until_step = None, digest, act_until_step
        if first_step != self._inputs.first_step:
            self._inputs.restart(first_step)

    def _act(self) -> None:
        while self._actor and self._inputs.ready and self._inputs.step < self._act_until_step:
            with self.dropping():
                self._answer(self._actor, self._inputs.step, self._inputs.pop())

    def _answer(self, actor: Policy, step: int, inputs: dict[str, np.ndarray]) -> None:
        reward, _, first, *_ = inputs["reward"].T
        observed = inputs[self._view_topic.name], inputs["goal"], reward
        actor.check(*observed)
        if not isinstance(actor, Actor):  # only a network has a decision and a value to show
            return self._send_action(step, actor.choose(*observed, first > 0))
        decision = actor.act(*observed, first > 0)
        self._send_action(step, decision.action.numpy())
        self._send_decision(step, np.frombuffer(decision.to_bytes(), np.uint8))
        self._send_value(step, lambda: actor.outputs.value[0].numpy(force=True))


def _read_weights(data: np.ndarray) -> Weights:
    weights = Weights.from_bytes(data.tobytes())
    weights.check_finite()
    return weights
