"""Deciding which of a group's messages may be learned from, and when it must start afresh.

A round is an unbroken run of steps that opens with new episodes. A node that is restarted knows
nothing of the round, and so either stays silent or replays it. Both end the round.
"""

from collections.abc import Iterable

import numpy as np

from citynav.errors import CitynavError
from citynav.ros.steps import ROUND_STEPS, StepJoin, stall_text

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
