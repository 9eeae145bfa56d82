"""The learner: turns what the other nodes publish into trajectories, and those into weights."""

import re
import time
from collections.abc import Callable
from functools import partial

import torch
from std_msgs.msg import String

from citynav.agents.devices import pick_device
from citynav.errors import CitynavError
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer
from citynav.learning.trajectories import HOME, Step
from citynav.ros.health import Health
from citynav.ros.nodes.base import SPIN_S, Spin, StepNode, latched
from citynav.ros.nodes.intake import Intake
from citynav.ros.parameters import GUEST_PREFIX, INVITATION, TrainerParameters

MAX_GUESTS = 64


class TrainerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("trainer")
        given = self._given = self.declare(TrainerParameters)
        torch.set_num_threads(given.threads)
        self._run = open_run(given.run)
        self._trainer = Trainer(self._run, pick_device(given.device))
        self._intakes = {HOME: self._intake(HOME)}
        self._barred: set[str] = set()
        self._driving = False
        if given.accept_actors:
            self._invitation = self.create_publisher(String, INVITATION, latched(1))
            self.every(1.0, self._take_roll)

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        def between_batches() -> bool:
            spin(0)  # so that diagnostics and parameters are served during the survey
            return interrupted()

        home, patience_s = self._intakes[HOME], self._given.patience_s
        with self._trainer.session(interrupted):
            self._trainer.survey(between_batches)
            self._driving = True
            for group in self._intakes:
                self._send_weights(group)
            self._heard_s = time.monotonic()
            while not (interrupted() or self._trainer.finished):
                spin(SPIN_S)
                if home.fault:
                    raise home.fault
                if time.monotonic() - self._heard_s > patience_s:
                    raise CitynavError(
                        f"step {home.steps.step} has not come on"
                        f" {', '.join(home.steps.missing)} for {patience_s:g} s"
                    )

    def health(self) -> Health:
        progress = self._trainer.progress
        facts = {"survey_views": progress.survey_views, "steps": progress.steps}
        facts["guests"] = len(self._intakes) - 1
        return Health("training" if progress.steps else "starting", facts)

    def _intake(self, group: str) -> Intake:
        shape = self._run.config.worlds, self._trainer.needs_views, self._given.queue_depth
        check = None if group == HOME else self._trainer.check
        return Intake(self, group, *shape, check, partial(self._learn, group))

    def _learn(self, group: str, steps: list[Step]) -> None:
        for owed in self._trainer.add(steps, group):
            self._send_weights(owed)
        if group == HOME:
            self._heard_s = time.monotonic()

    def _send_weights(self, group: str) -> None:
        self._intakes[group].send(self._trainer.weights(group))

    def _take_roll(self) -> None:
        """Admit the groups whose nodes have appeared; dismiss those that have gone, or erred."""
        self._invitation.publish(String(data=self._run.summary(self._trainer.progress)))
        pattern = re.compile(rf"{self.get_namespace().rstrip('/')}/({GUEST_PREFIX}\w+)")
        spaces = (space for _, space in self.get_node_names_and_namespaces())
        present = {found[1] for found in map(pattern.match, spaces) if found}
        for group in self._intakes.keys() - {HOME}:
            if (fault := self._intakes[group].fault) or group not in present:
                self._intakes.pop(group).close()
                self._trainer.dismiss(group)
                self._barred.add(group)
                why = f"is dismissed: {fault}" if fault else "has left"
                self.get_logger().info(f"{group} {why}")
        room = MAX_GUESTS + 1 - len(self._intakes)
        for group in sorted(present - self._intakes.keys() - self._barred)[:room]:
            self._trainer.admit(group)
            self._intakes[group] = self._intake(group)
            self.get_logger().info(f"{group} has joined")
            if self._driving:
                self._send_weights(group)
