"""The entry point, and the one place where errors become a line on standard error."""

import atexit
import gc
import signal
import sys
from typing import NoReturn

import click

from citynav.cli.actors import actors
from citynav.cli.bench import bench
from citynav.cli.check import check
from citynav.cli.city import city
from citynav.cli.drive import drive, robot
from citynav.cli.evaluate import evaluate
from citynav.cli.experiments import experiments
from citynav.cli.export import export
from citynav.cli.play import play
from citynav.cli.report import report
from citynav.cli.train import train
from citynav.errors import CitynavError
from citynav.machine import keep_large_blocks
from citynav.signals import on_stop_signals


@click.group(
    commands=[
        city,
        train,
        actors,
        evaluate,
        report,
        drive,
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
@click.version_option(package_name="citynav")
def citynav() -> None:
    """Teach an agent to cross a city from its camera alone.

    \b
    citynav city generate town
    citynav train --city town --out run --minutes 5
    citynav eval run
    citynav drive run
    """


def main() -> None:
    keep_large_blocks()
    atexit.register(gc.freeze)  # or collecting PyTorch's objects takes a last second
    try:
        # Unwinding, unlike dying, removes what was half written.
        with on_stop_signals(signal.default_int_handler):
            citynav.main(prog_name="citynav", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except (CitynavError, OSError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo("citynav: " + " ".join(message.splitlines()), err=True)
    sys.exit(status)
