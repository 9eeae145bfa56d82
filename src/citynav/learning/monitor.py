"""The TensorBoard log and the progress bar of a training."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from citynav.errors import CitynavError
from citynav.files import make_subfolder, writing
from citynav.learning.rollouts import Rollout
from citynav.learning.run import Progress
from citynav.progress import progress_bar

_WRITE_EVERY_S = 2.0


def rollout_measures(rollouts: Sequence[Rollout], version: int) -> dict[str, float]:
    """The rewards and the policy lag in a batch that the weights of that `version` learn from."""
    lag = version - np.stack([each.version[:-1].numpy() for each in rollouts])
    earned = defaultdict(list)
    for rollout in rollouts:
        earned[rollout.pathway].append(1000 * rollout.goal_reward[1:].mean().item())
    means = [fmean(each) for each in earned.values()]
    measures = {
        "train/goal_reward": fmean(means),
        "train/policy_lag": float(lag.mean()),
        "train/policy_lag_max": float(lag.max()),
        "train/groups": len(rollouts) / len(means),
    }
    if len(means) > 1:
        measures |= {f"city_{world}/goal_reward": each for world, each in enumerate(means)}
    return measures


class Monitor:
    """Averages each measure between writes; a count or a `..._max` keeps its largest value."""

    def __init__(self, folder: Path, progress: Progress, done: float, quiet: bool) -> None:
        make_subfolder(folder)
        # Readers take the files in the order of their names.
        self._path = folder / "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        with writing(self._path):
            self._records = RecordWriter(self._path.open("xb"))
        self._add_event(file_version="brain.Event:2")
        self._progress = progress
        self._values: dict[str, list[float]] = defaultdict(list)
        self._written_s = time.monotonic()
        self._written_steps = progress.steps
        self._summary = ""
        self._bar = progress_bar(
            total=1.0,
            initial=done,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            smoothing=0,
            miniters=0,
            disable=quiet,
        )

    def record(self, measures: dict[str, float], done: float) -> None:
        """Note one update's measures, and the share of the run that is `done`."""
        for name, value in measures.items():
            self._values[name].append(value)
        if time.monotonic() - self._written_s >= _WRITE_EVERY_S:
            self.write()
            self._bar.set_postfix_str(self._summary, refresh=False)
            self._bar.update(min(done, 1.0) - self._bar.n)

    def write(self) -> None:
        progress, now_s = self._progress, time.monotonic()
        values = {}
        for name, each in self._values.items():
            is_peak = name.endswith("_max") or name.startswith("faults/")
            values[name] = max(each) if is_peak else fmean(each)
        if any(name.startswith("survey/") for name in values):
            self._summary = (
                f"survey: {progress.survey_views:,} views, loss {sum(values.values()):.2f}"
            )
        elif values:
            rate = (progress.steps - self._written_steps) / (now_s - self._written_s)
            values["train/steps_per_second"] = rate
            self._summary = (
                f"{progress.steps:,} steps, {rate:,.0f}/s,"
                f" goal reward {values['train/goal_reward']:.0f} per 1000 steps"
            )
        self._values.clear()
        self._written_s, self._written_steps = now_s, progress.steps
        for name, value in values.items():
            at = progress.survey_views if name.startswith("survey/") else progress.steps
            self._add_event(step=at, summary={"value": [{"tag": name, "simple_value": value}]})
        with writing(self._path):
            self._records.flush()

    def close(self, done: float) -> None:
        """Close the log. A full disk raises nothing, lest it hide the error that ended the run."""
        with suppress(CitynavError):
            self.write()
        with suppress(OSError):
            self._records.close()
        self._bar.update(min(done, 1.0) - self._bar.n)
        self._bar.close()

    def _add_event(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
