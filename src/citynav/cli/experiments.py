"""`citynav experiments`."""

from typing import Any

import click

from citynav.cli.options import PATH, device_option, episodes_option, trust_option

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
    from citynav.evaluation.benchmark.experiments import run_experiments

    click.echo(run_experiments(**options))
