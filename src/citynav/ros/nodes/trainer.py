"""The learner: turns what the other nodes publish into trajectories, and those into weights."""

import time
from collections.abc import Callable

import numpy as np
import torch

from citynav.agents.actor import Decision
from citynav.agents.devices import pick_device
from citynav.envs.courier import Deliveries
from citynav.errors import CitynavError
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer
from citynav.learning.trajectories import Step
from citynav.ros import topics
from citynav.ros.nodes.base import StepNode
from citynav.ros.parameters import TrainerParameters


class TrainerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("trainer")
        given = self.declare(TrainerParameters)
        torch.set_num_threads(given.threads)
        self._trainer = Trainer(open_run(given.run), pick_device(given.device))
        self._patience_s = given.patience_s
        self._send_weights = self.publisher_of(topics.WEIGHTS, 1)
        inputs = [topics.POSE, topics.GOAL, topics.REWARD, topics.DESTINATION, topics.DECISION]
        if self._trainer.needs_views:
            inputs.append(topics.OBSERVATION)
        self._inputs = self.join(inputs, given.queue_depth, self._learn)

    def run(self, spin_once: Callable[[], None], interrupted: Callable[[], bool]) -> None:
        with self._trainer.session():
            self._trainer.survey(interrupted)
            self._publish()
            self._heard_s = time.monotonic()
            while not (interrupted() or self._trainer.finished):
                spin_once()
                if time.monotonic() - self._heard_s > self._patience_s:
                    raise CitynavError(
                        f"step {self._inputs.step} has not come on"
                        f" {', '.join(self._inputs.missing)} for {self._patience_s:g} s"
                    )

    def _learn(self) -> None:
        inputs = self._inputs.pop()
        reward, goal_reward, _ = inputs["reward"].T
        goal_node = inputs["destination"][:, 2].astype(np.int64)
        step = Step(
            inputs.get("observation"),
            topics.read_poses(inputs["pose"]),
            Deliveries(goal_node, inputs["goal"], reward, goal_reward),
            Decision.from_bytes(inputs["decision"].tobytes()),
        )
        if self._trainer.add(step):
            self._publish()
        self._heard_s = time.monotonic()

    def _publish(self) -> None:
        data = np.frombuffer(self._trainer.weights().to_bytes(), np.uint8)
        self._send_weights(self._trainer.progress.updates, data)
