"""Timing a training's parts and the whole of it, each in a process of its own."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from citynav.agents.devices import fast_dtype, pick_device
from citynav.city.build import generate_city
from citynav.compat import python_command
from citynav.errors import CitynavError, command_error
from citynav.learning.config import assignments_layer, config_layer, merge
from citynav.learning.preparation import prepare_run
from citynav.learning.run import LOG_FOLDER
from citynav.machine import cores, tied
from citynav.user_classes import trusted

_ALONE = ("simulator", "inference", "learner")
_WHOLE = ("in_process", "nodes")
_TOWN_NODES = 1000
_CITYNAV = python_command("citynav.cli")
_SAMPLE_S = 0.2


class Measured(NamedTuple):
    output: str
    peak_mb: float  # resident less shared, summed over the command and its children


def run_measured(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> Measured:
    """Run a command and sample its memory. If it fails, raise its last line."""
    pipe, peak = subprocess.PIPE, 0
    with psutil.Popen(
        tied(command), env=environment, stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, complaints = process.communicate(timeout=_SAMPLE_S)
                    break
                with suppress(psutil.NoSuchProcess):
                    sizes = [each.memory_info() for each in (process, *process.children(True))]
                    peak = max(peak, sum(size.rss - size.shared for size in sizes))
        finally:
            if process.poll() is None:
                process.terminate()
                process.communicate()
    if process.returncode:
        raise command_error(command[0], process.returncode, complaints)
    return Measured(output, peak / 1e6)


def run_bench(
    city: str | None,
    config: str,
    assignments: tuple[str, ...],
    parts: tuple[str, ...],
    seconds: float,
    device: str,
) -> dict[str, object]:
    """Run `citynav bench` with the command's options, and return what it prints."""
    chosen = pick_device(device)
    parts = parts or tuple(p for p in _ALONE + _WHOLE if p != "nodes" or find_spec("rclpy"))
    layer = merge(config_layer(config), assignments_layer(assignments))
    if layer.get("survey") is not None:
        assignments += ("survey.share=1.0e-6",)
    summary: dict[str, object] = {"config": config, "cores": cores(), "device": chosen.type}
    summary["precision"] = str(fast_dtype(chosen)).removeprefix("torch.")
    with tempfile.TemporaryDirectory(prefix="citynav-bench-") as scratch:
        if not (city or layer.get("gridworld")):
            city = f"{scratch}/town"
            generate_city(city, nodes=_TOWN_NODES)
        for part in dict.fromkeys(parts):
            folder, minutes = Path(scratch, part), 4 * seconds / 60
            options = {"cities": (city,) if city else (), "minutes": minutes, "device": device}
            run = prepare_run(folder, config, assignments, False, **options)
            if run.config.worlds > 1:
                raise CitynavError(f"{config} has several cities: choose one with --city")
            print(f"timing {part}", file=sys.stderr)
            if part in _ALONE:
                command = python_command("citynav.evaluation.speed")
                output, peak_mb = run_measured([*command, part, folder, seconds, *trusted()])
                rate = float(output)
            else:
                mode = ["--in-process"] if part == "in_process" else []
                mode += [f"--trust={name}" for name in trusted()]
                _, peak_mb = run_measured([*_CITYNAV, "train", "--out", folder, "--resume", *mode])
                rate = _trained_per_s(folder)
            summary[part] = {"steps_per_second": round(rate), "peak_memory_mb": round(peak_mb)}
    return summary


def _trained_per_s(run: Path) -> float:
    """Agent steps a second by the run's log, leaving out its first third as a warm-up."""
    events = EventAccumulator(str(run / LOG_FOLDER)).Reload().Scalars("train/steps_per_second")
    events = events[:-1]  # the last is written after the final checkpoint
    if len(events) < 3:
        raise CitynavError("too few updates were made to time them: raise --seconds")
    first, last = events[len(events) // 3], events[-1]
    return (last.step - first.step) / (last.wall_time - first.wall_time)
