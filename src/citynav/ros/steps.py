"""Matching the messages of several topics by their step."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from citynav.errors import CitynavError


class StepJoin:
    """Every topic must bring steps 0, 1, 2 and so on. Anything else is an error, never a guess."""

    def __init__(self, topics: Iterable[str]) -> None:
        self._waiting: dict[str, deque[np.ndarray]] = {topic: deque() for topic in topics}
        self.step = 0  # the one that `pop` gives next

    def add(self, topic: str, step: int, values: np.ndarray) -> None:
        due = self.step + len(self._waiting[topic])
        if step != due:
            raise CitynavError(f"topic {topic} brought step {step}, but step {due} was due")
        self._waiting[topic].append(values)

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
