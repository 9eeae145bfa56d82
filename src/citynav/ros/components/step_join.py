"""Matching the messages of several topics by their step."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from citynav.errors import CitynavError

ROUND_STEPS = 1000  # a round opens on a multiple of this


class StepJoin:
    """Every topic must bring steps 0, 1, 2 and so on. Anything else is refused, never a guess.

    With `rounds`, the count may be told to `restart` further on.
    """

    def __init__(self, topics: Iterable[str], rounds: bool = False) -> None:
        self._waiting: dict[str, deque[np.ndarray]] = {topic: deque() for topic in topics}
        self._rounds = rounds
        self._early: dict[str, tuple[int, np.ndarray]] = {}
        self.first_step = 0  # of the round
        self.step = 0  # the one that `pop` gives next

    def due(self, topic: str) -> int:
        return self.step + len(self._waiting[topic])

    def add(self, topic: str, step: int, values: np.ndarray) -> None:
        due = self.due(topic)
        if step == due:
            self._waiting[topic].append(values)
        elif self._rounds and step > due and step % ROUND_STEPS == 0:
            # A round's first step may overtake the order to restart.
            self._early[topic] = step, values
        else:
            raise CitynavError(f"topic {topic} brought step {step}, but step {due} was due")

    def restart(self, first_step: int) -> None:
        self.step = self.first_step = first_step
        for waiting in self._waiting.values():
            waiting.clear()
        for topic, (step, values) in self._early.items():
            if step == first_step:
                self._waiting[topic].append(values)
        self._early = {topic: kept for topic, kept in self._early.items() if kept[0] > first_step}

    @property
    def missing(self) -> list[str]:
        """The topics that have not yet brought the next step."""
        return [topic for topic, waiting in self._waiting.items() if not waiting]

    @property
    def ready(self) -> bool:
        return not self.missing

    def pop(self) -> dict[str, np.ndarray]:
        self.step += 1
        return {topic: waiting.popleft() for topic, waiting in self._waiting.items()}


class NewestJoin(StepJoin):
    """Only each topic's newest step counts, since a robot's nodes are restarted one by one."""

    def add(self, topic: str, step: int, values: np.ndarray) -> None:
        self._early[topic] = step, values
        self.step = step
        for name, waiting in self._waiting.items():
            waiting.clear()
            if name in self._early and self._early[name][0] == step:
                waiting.append(self._early[name][1])

    def pop(self) -> dict[str, np.ndarray]:
        self._early.clear()
        return super().pop()


def stall_text(step: int, topics: Iterable[str], waited_s: float) -> str:
    return f"step {step} has not come on {', '.join(topics)} for {waited_s:g} s"
