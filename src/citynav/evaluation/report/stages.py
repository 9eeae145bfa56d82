"""Saying on standard error which run and stage a report has come to."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import Protocol

from tqdm import tqdm


class Stage(Enum):
    """In the order of the work. A run may skip some."""

    BASELINES = "baselines"
    SCORES = "scores"
    MAPS = "maps"
    ANIMATION = "animation"
    HELD_OUT = "held-out goals"
    PROBES = "probes"


class Announce(Protocol):
    def __call__(self, stage: Stage, detail: str = "") -> None:
        """Called as a stage begins."""


@contextmanager
def showing_stages(sections: int) -> Iterator[Callable[[int, str], Announce]]:
    """Gives an `Announce` for a section's number, from 0, and title: a run in one world.

    A terminal gets one bar, and any other standard error a line for each stage.
    """
    on_terminal = sys.stderr.isatty()
    with tqdm(
        total=sections * len(Stage),
        bar_format="{percentage:3.0f}%|{bar:12}| {elapsed} {desc}",
        leave=False,
        disable=not on_terminal,
    ) as bar:

        def announce(number: int, title: str, stage: Stage, detail: str = "") -> None:
            text = f"[{number + 1}/{sections}] {title}: {stage.value}{detail and f' ({detail})'}"
            if on_terminal:
                bar.n = number * len(Stage) + list(Stage).index(stage)
                bar.set_description_str(text)
            else:
                print(text, file=sys.stderr, flush=True)

        yield lambda number, title: partial(announce, number, title)
