"""`citynav bench`."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click

from citynav.cli.options import device_option, finite, json_option, print_summary, require_ros
from citynav.errors import CitynavError
from citynav.machine import cores

_ALONE = ("simulator", "inference", "learner")
_WHOLE = ("in_process", "nodes")
_TOWN_NODES = 1000
_CITYNAV = (sys.executable, "-P", "-m", "citynav.cli")


@click.command(short_help="Measure speed and memory on this machine.")
@click.option("--city", metavar="CITY", help="By default a generated town of 1,000 nodes.")
@click.option("--config", metavar="PRESET_OR_YAML", default="paper", help="The training to time.")
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change one of its settings."
)
@click.option(
    "--part",
    "parts",
    multiple=True,
    type=click.Choice([*_ALONE, *_WHOLE]),
    help="Time only these. By default all, and the nodes if there is rclpy.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.1, 3600),
    default=10.0,
    callback=finite,
    help="For each part. A whole training runs four times as long.",
)
@device_option
@json_option
def bench(
    city: str | None,
    config: str,
    assignments: tuple[str, ...],
    parts: tuple[str, ...],
    seconds: float,
    device: str,
    as_json: bool,
) -> None:
    """Measure agent steps a second, and peak memory, in about three minutes.

    The simulator, inference and the learner are each timed alone on one core. Then whole
    trainings, in process and through the nodes, get every core. A survey is not timed.

    The agent is untrained, so half its views repeat. A good one's hardly do: to time that,
    --set learner.reuse_features=false.
    """
    from citynav.agents.devices import fast_dtype, pick_device
    from citynav.evaluation.benchmark.memory import run_measured
    from citynav.learning.runs.config import assignments_layer, config_layer, merge
    from citynav.learning.runs.preparation import prepare_run

    chosen = pick_device(device)
    if "nodes" in parts:
        require_ros()
    parts = parts or tuple(p for p in _ALONE + _WHOLE if p != "nodes" or find_spec("rclpy"))
    layer = merge(config_layer(config), assignments_layer(assignments))
    if layer.get("survey") is not None:
        assignments += ("survey.share=1.0e-6",)
    summary: dict[str, object] = {"config": config, "cores": cores(), "device": chosen.type}
    summary["precision"] = str(fast_dtype(chosen)).removeprefix("torch.")
    with tempfile.TemporaryDirectory(prefix="citynav-bench-") as scratch:
        if not (city or layer.get("gridworld")):
            city = f"{scratch}/town"
            run_measured([*_CITYNAV, "city", "generate", city, "--nodes", _TOWN_NODES])
        for part in dict.fromkeys(parts):
            folder, minutes = Path(scratch, part), 4 * seconds / 60
            options = {"cities": (city,) if city else (), "minutes": minutes, "device": device}
            run = prepare_run(folder, config, assignments, False, **options)
            if run.config.worlds > 1:
                raise CitynavError(f"{config} has several cities: choose one with --city")
            click.echo(f"timing {part}", err=True)
            if part in _ALONE:
                command = [sys.executable, "-P", "-m", "citynav.evaluation.benchmark.speed"]
                output, peak_mb = run_measured([*command, part, folder, seconds])
                rate = float(output)
            else:
                mode = ["--in-process"] if part == "in_process" else []
                _, peak_mb = run_measured([*_CITYNAV, "train", "--out", folder, "--resume", *mode])
                rate = _trained_per_s(folder)
            summary[part] = {"steps_per_second": round(rate), "peak_memory_mb": round(peak_mb)}
    print_summary(summary, as_json)


def _trained_per_s(run: Path) -> float:
    """From the run's log, over all but its first third."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from citynav.learning.runs.folder import LOG_FOLDER

    events = EventAccumulator(str(run / LOG_FOLDER)).Reload().Scalars("train/steps_per_second")
    events = events[:-1]  # the last is written after the final checkpoint
    if len(events) < 3:
        raise CitynavError("too few updates were made to time them: raise --seconds")
    first, last = events[len(events) // 3], events[-1]
    return (last.step - first.step) / (last.wall_time - first.wall_time)
