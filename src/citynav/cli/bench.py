"""`citynav bench` and `citynav experiments`."""

from typing import Any

import click

from citynav.cli.options import (
    PATH,
    device_option,
    episodes_option,
    finite,
    json_option,
    print_summary,
    trust_option,
)
from citynav.ros import require_ros

_PARTS = ("simulator", "inference", "learner", "in_process", "nodes")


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
    type=click.Choice(_PARTS),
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
@trust_option
def bench(as_json: bool, **options: Any) -> None:
    """Measure agent steps a second, and peak memory, in about three minutes.

    The simulator, inference and the learner are each timed alone on one core. Then whole
    trainings, in process and through the nodes, get every core. A survey is not timed.

    The agent is untrained, so half its views repeat. A good one's hardly do: to time that,
    --set learner.reuse_features=false.
    """
    from citynav.evaluation.bench import run_bench

    if "nodes" in options["parts"]:
        require_ros()
    print_summary(run_bench(**options), as_json)


_TABLES = ["architectures", "goal-codes", "held-out", "transfer", "probes"]


@click.command(short_help="Repeat the paper's experiments.")
@click.argument("out", type=PATH)
@click.option(
    "--source", type=PATH, help="Manhattan's nodes.txt and links.txt, to cut four regions from."
)
@click.option("--nodes", type=click.IntRange(100), default=600, help="In each region of --source.")
@click.option(
    "--city",
    "cities",
    multiple=True,
    type=PATH,
    help="Your own, in place of --source; the first is the target.",
)
@click.option(
    "--visit", type=PATH, help="Of the target, to score on; with --source, an overcast day."
)
@click.option("--table", "tables", multiple=True, type=click.Choice(_TABLES), help="Only these.")
@click.option("--config", default="default", metavar="PRESET_OR_YAML", help="Of every run.")
@click.option("--steps", type=click.IntRange(1), default=500_000, help="For each city of a run.")
@click.option(
    "--seeds", type=click.IntRange(1, 100), default=1, help="Repeat with seeds 0, 1 and so on."
)
@click.option("--jobs", type=click.IntRange(1, 256), help="Runs at once; by default one a core.")
@episodes_option
@device_option
@trust_option
def experiments(**options: Any) -> None:
    """Repeat the paper's experiments in the folder OUT, and write their tables to results.md.

    Give the same command again to go on after an interruption, or to add tables or seeds.
    """
    from citynav.evaluation.experiments import run_experiments

    click.echo(run_experiments(**options))
