"""`citynav report`."""

from pathlib import Path

import click

from citynav.cli.options import (
    PATH,
    device_option,
    episodes_option,
    evaluation_seed_option,
    trust_option,
)
from citynav.cli.pictures import change_option, visit_option


@click.command(short_help="Write a page of scores, curves and maps.")
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="The page; by default report.html in the first run.")
@click.option("--city", "moved", multiple=True, type=PATH, help="Where a run's city has moved to.")
@visit_option
@change_option
@click.option("--no-probes", is_flag=True, help="Leave out the probes, which are slow.")
@click.option(
    "--no-animation",
    "--no-animations",
    is_flag=True,
    help="Leave out the animations, which are most of the page's size.",
)
@episodes_option
@evaluation_seed_option
@device_option
@trust_option
def report(
    folders: tuple[Path, ...],
    out: Path | None,
    moved: tuple[Path, ...],
    visits: tuple[Path, ...],
    changes: tuple[str, ...],
    no_probes: bool,
    no_animation: bool,
    episodes: int,
    seed: int,
    device: str,
) -> None:
    """Write one HTML page of scores, curves, maps, probes and an animation.

    The headline is the score on unseen pictures: --visit and --change, or else --change mixed.
    Several runs are also compared, with the mean and spread of those that differ only in seed.
    """
    from citynav.evaluation.report.findings import ReportOptions
    from citynav.evaluation.report.write import write_report

    options = ReportOptions(
        episodes, seed, changes, probes=not no_probes, animation=not no_animation
    )
    click.echo(write_report(folders, options, out=out, moved=moved, visits=visits, device=device))
