"""A run's learning curve, read from its TensorBoard logs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

from citynav.files import reading, reading_stored
from citynav.learning.run import LOG_FOLDER, Run

_MAX_LOG_MB = 1024


class Curve(NamedTuple):
    steps: np.ndarray
    goal_reward: np.ndarray  # for 1000 steps


def learning_curve(run: Run, world: int) -> Curve:
    """Empty if the logs are gone. Where a resumed run repeated steps, the repeat counts."""
    tag = f"city_{world}/goal_reward" if run.config.worlds > 1 else "train/goal_reward"
    points: list[tuple[int, float]] = []
    with reading(run.folder / LOG_FOLDER) as folder:
        files = [each for each in folder.glob("*tfevents*") if each.stat().st_size]
    for path in sorted(files):
        with reading_stored(path, _MAX_LOG_MB):
            logs = EventAccumulator(str(path), {SCALARS: 0}, purge_orphaned_data=False).Reload()
        for event in logs.Scalars(tag) if tag in logs.Tags()[SCALARS] else []:
            while points and points[-1][0] >= event.step:
                points.pop()
            if math.isfinite(event.value):
                points.append((event.step, event.value))
    return Curve(*np.array(points).reshape(-1, 2).T)


def mean_and_spread(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, mean and standard deviation, as far as the shortest of the curves goes."""
    steps = min((curve.steps for curve in curves), key=lambda steps: steps[-1])
    rewards = np.stack([np.interp(steps, *curve) for curve in curves])
    return steps, rewards.mean(axis=0), rewards.std(axis=0, ddof=len(curves) > 1)
