"""`citynav bench`."""

from typing import Any

import click

from citynav.cli.options import device_option, finite, json_option, print_summary, trust_option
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
    from citynav.evaluation.benchmark.bench import run_bench

    if "nodes" in options["parts"]:
        require_ros()
    print_summary(run_bench(**options), as_json)
