"""The `citynav` command."""

import click

from citynav.cli.actors import actors
from citynav.cli.bench import bench
from citynav.cli.check import check
from citynav.cli.city import city
from citynav.cli.drive import drive, robot
from citynav.cli.evaluate import evaluate
from citynav.cli.experiments import experiments
from citynav.cli.export import export
from citynav.cli.failures import one_line_failures
from citynav.cli.play import play
from citynav.cli.report import report
from citynav.cli.teach import teach
from citynav.cli.train import train
from citynav.compat import VERSION


@click.group(
    commands=[
        city,
        train,
        actors,
        evaluate,
        report,
        drive,
        teach,
        check,
        robot,
        export,
        play,
        experiments,
        bench,
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(VERSION)
def citynav() -> None:
    """Teach an agent to cross a city from its camera alone.

    \b
    citynav city generate town
    citynav train --city town --out run --minutes 5
    citynav eval run
    citynav drive run
    """


def main() -> None:
    with one_line_failures():
        citynav.main(prog_name="citynav", standalone_mode=False)
