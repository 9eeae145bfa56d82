"""The commands `citynav` and `citynav-ros`, and how their errors are printed."""

import atexit
import gc
import json
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NoReturn

import click

from citynav.cli.check import check
from citynav.cli.city import city
from citynav.cli.evaluate import bench, evaluate, experiments, export, report
from citynav.cli.play import play
from citynav.cli.robot import drive, robot, teach
from citynav.cli.train import actors, train
from citynav.compat import VERSION
from citynav.errors import CitynavError, parsing
from citynav.machine import deferred_interrupts, keep_large_blocks, on_stop_signals
from citynav.ros import require_ros
from citynav.ros.bringup.launching import Display, declarations, read_arguments
from citynav.user_classes import trusting

_TRAINING = train, actors, evaluate, report, export, experiments, bench
_DRIVING = drive, teach, check, robot


@contextmanager
def _one_line_failures() -> Iterator[None]:
    """Turns bad input and stop signals into one line on standard error and an exit status."""
    keep_large_blocks()
    atexit.register(gc.freeze)  # or collecting PyTorch's objects takes a last second
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt  # unwinding, unlike dying, removes what was half written

    try:
        with on_stop_signals(interrupt):
            yield
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (Exception, KeyboardInterrupt) as error:
        # A library that is interrupted while it loads raises an error of its own.
        if received or isinstance(error, click.Abort | KeyboardInterrupt):
            _fail("interrupted", 130)
        if isinstance(error, ModuleNotFoundError):  # as in a robot's lighter install
            _fail(f"{error}: install citynav with all of its dependencies", 1)
        if isinstance(error, CitynavError | OSError):
            _fail(str(error), 1)
        raise


def _fail(message: str, status: int) -> NoReturn:
    click.echo("citynav: " + " ".join(message.splitlines()), err=True)
    sys.exit(status)


@click.group(
    commands=[*_TRAINING, *_DRIVING, city, play],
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
    with _one_line_failures():
        citynav.main(prog_name="citynav", standalone_mode=False)


def ros() -> None:
    """The internal script by which the launch files and `ros2 run` reach citynav's interpreter."""
    with _one_line_failures():
        # A system's Python may have enough to get this far.
        if missing := [name for name in ("torch", "numba", "pydantic") if not find_spec(name)]:
            raise CitynavError(f"{sys.executable} lacks {', '.join(missing)}")
        require_ros()
        match sys.argv[1:]:
            case ["check"]:
                pass
            case ["arguments", graph]:
                print(json.dumps(declarations(graph)))
            case ["launch", graph, texts]:
                launch(graph, json.loads(texts))
            case ["node", name, *_]:
                from citynav.ros.node_main import main as run_node

                run_node(name)
            case _:
                raise CitynavError("citynav-ros serves the launch files: use `citynav`")


def launch(graph: str, texts: Mapping[str, str]) -> None:
    """Runs a launch file's graph, given those of its arguments that are not empty."""
    from citynav.learning.config import asked_layer, named_classes
    from citynav.ros.bringup import driving, processes

    def prefix_of(program: Any) -> list[str]:
        with parsing("launch-prefix or launch-prefix-filter"):
            is_chosen = re.match(texts.get("launch-prefix-filter", ""), program.label)
            return shlex.split(texts.get("launch-prefix", "")) if is_chosen else []

    options = read_arguments(graph, texts)
    display: Display = "auto" if texts.get("rviz", "").lower() == "true" else "none"
    with trusting(options.trust):
        if graph == "train":
            from citynav.ros.bringup import training

            with trusting(named_classes(options.config, asked_layer(options.assignments))):
                run = training.train(options, display, prefix_of=prefix_of)
            if run and run.config.method == "mapped":
                print("The map is made: there is nothing to train.")
        elif graph == "actors":
            from citynav.ros.bringup.remote_actors import remote_actor_graph

            nodes = remote_actor_graph(options, display)
            with deferred_interrupts() as interrupted:
                processes.run_graph(nodes, interrupted, prefix_of)
        else:
            plan = driving.drive_graph if graph == "drive" else driving.robot_graph
            processes.hand_over(plan(options, display), None, prefix_of)
