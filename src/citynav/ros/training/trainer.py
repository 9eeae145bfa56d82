"""The learner: turns what the other nodes publish into trajectories, and those into weights."""

import re
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import safetensors.torch
import torch
from std_msgs.msg import String

from citynav.agents.devices import pick_device
from citynav.errors import CitynavError
from citynav.learning.rollouts import HOME, Step
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer
from citynav.ros.interfaces.messages import Health
from citynav.ros.interfaces.parameters import (
    ANNOUNCEMENT,
    REMOTE_PREFIX,
    TrainerParameters,
    further_groups,
)
from citynav.ros.interfaces.topics import DESCRIPTOR
from citynav.ros.node import SPIN_S, Spin, latched
from citynav.ros.steps import StepNode
from citynav.ros.training.receiver import Receiver

MAX_REMOTE_GROUPS = 64


class TrainerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("trainer")
        given = self._given = self.declare(TrainerParameters)
        torch.set_num_threads(given.threads)
        self._run = open_run(given.run)
        self._trainer = Trainer(self._run, pick_device(given.device))
        self._own = [HOME, *further_groups(given.actor_groups)]
        for group in self._own:
            self._trainer.admit(group)
        self._receivers = {group: self._receiver(group) for group in self._own}
        self._barred: set[str] = set()
        self._driving = False
        if given.accept_actors:
            self._announcement = self.create_publisher(String, ANNOUNCEMENT, latched(1))
            self.every(1.0, self._discover_actors)
            if self._run.config.is_pretrained:
                data = safetensors.torch.save(self._run.weights.build_descriptor().state_dict())
                self.publisher_of(DESCRIPTOR, 1)(0, np.frombuffer(data, np.uint8))

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        def between_batches() -> bool:
            spin(0)  # so that diagnostics and parameters are served during the survey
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

    def _receiver(self, group: str) -> Receiver:
        return Receiver(self, self._trainer, group, self._given, partial(self._learn, group))

    def _learn(self, group: str, steps: list[Step]) -> None:
        for owed in self._trainer.add(steps, group):
            self._receivers[owed].note_unroll()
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
        room = MAX_REMOTE_GROUPS - len(self._remote)
        for group in sorted(present - self._receivers.keys() - self._barred)[:room]:
            self._trainer.admit(group)
            self._receivers[group] = self._receiver(group)
            self.get_logger().info(f"{group} has joined")
            if self._driving:
                self._receivers[group].send_weights()
