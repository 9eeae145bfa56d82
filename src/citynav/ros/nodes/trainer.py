"""The learner: turns what the other nodes publish into trajectories, and those into weights."""

import time
from collections.abc import Callable
from dataclasses import replace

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
from citynav.ros.health import Health
from citynav.ros.nodes.base import SPIN_S, Spin, StepNode
from citynav.ros.parameters import TrainerParameters, world_prefixes


class TrainerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("trainer")
        given = self.declare(TrainerParameters)
        torch.set_num_threads(given.threads)
        run = open_run(given.run)
        self._prefixes = world_prefixes(run.config.worlds)
        self._trainer = Trainer(run, pick_device(given.device))
        self._patience_s = given.patience_s
        self._send_weights = self.publisher_of(topics.WEIGHTS, 1)
        inputs = [topics.POSE, topics.GOAL, topics.REWARD, topics.DESTINATION, topics.DECISION]
        if self._trainer.needs_views:
            inputs.append(topics.OBSERVATION)
        inputs = [replace(t, name=prefix + t.name) for prefix in self._prefixes for t in inputs]
        self._inputs = self.join(inputs, given.queue_depth, self._learn)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        def between_batches() -> bool:
            spin(0)  # so that diagnostics and parameters are served during the survey
            return interrupted()

        with self._trainer.session():
            self._trainer.survey(between_batches)
            self._publish()
            self._heard_s = time.monotonic()
            while not (interrupted() or self._trainer.finished):
                spin(SPIN_S)
                if time.monotonic() - self._heard_s > self._patience_s:
                    raise CitynavError(
                        f"step {self._inputs.step} has not come on"
                        f" {', '.join(self._inputs.missing)} for {self._patience_s:g} s"
                    )

    def health(self) -> Health:
        progress = self._trainer.progress
        facts = {"survey_views": progress.survey_views, "steps": progress.steps}
        return Health("training" if progress.steps else "starting", facts)

    def _learn(self) -> None:
        inputs = self._inputs.pop()
        if self._trainer.add([_step(inputs, prefix) for prefix in self._prefixes]):
            self._publish()
        self._heard_s = time.monotonic()

    def _publish(self) -> None:
        data = np.frombuffer(self._trainer.weights().to_bytes(), np.uint8)
        self._send_weights(self._trainer.progress.updates, data)


def _step(inputs: dict[str, np.ndarray], prefix: str) -> Step:
    reward, goal_reward, _, terminal = inputs[prefix + "reward"].T
    goal_node = inputs[prefix + "destination"][:, 2].astype(np.int64)
    return Step(
        inputs.get(prefix + "observation"),
        topics.read_poses(inputs[prefix + "pose"]),
        Deliveries(goal_node, inputs[prefix + "goal"], reward, goal_reward, terminal > 0),
        Decision.from_bytes(inputs[prefix + "decision"].tobytes()),
    )
