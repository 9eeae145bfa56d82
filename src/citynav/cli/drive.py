"""`citynav drive` and `citynav robot`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from citynav.city.places import is_position
from citynav.cli.options import (
    PATH,
    SEED,
    Coordinates,
    device_option,
    display_option,
    finite,
    trust_option,
)
from citynav.errors import CitynavError
from citynav.ros import require_ros
from citynav.settings import validate


class _PlaceOrName(Coordinates):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value, param, ctx) if is_position(value) else value


_SHARED = [
    click.argument("run", type=PATH),
    click.option("--city", type=PATH, help="The city, if it has moved or the run knows several."),
    click.option(
        "--goal",
        "goals",
        type=_PlaceOrName("LAT,LNG"),
        metavar="LAT,LNG|NAME",
        multiple=True,
        help="Where to go: a position or a named place; several are visited in turn.",
    ),
    click.option("--stops", type=PATH, help="The same, as a CSV file of latitudes and longitudes."),
    click.option("--record", type=PATH, help="Write a bag: NAME.mcap, or else a rosbag2 folder."),
    click.option(
        "--minutes",
        type=click.FloatRange(0, min_open=True),
        callback=finite,
        help="Stop then, or else on Ctrl-C.",
    ),
    click.option(
        "--set",
        multiple=True,
        metavar="NODE.NAME=VALUE",
        help="Change a node's parameter, such as policy.threads=2.",
    ),
    click.option("--remap", multiple=True, metavar="FROM:=TO", help="Rename a topic."),
    click.option("--seed", type=SEED, default=0, help="Of the start and of every random choice."),
    device_option,
]


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SHARED):
        command = option(command)
    return command


@click.command()
@_shared_options
@click.option("--pace", type=float, default=5.0, help="Steps a second.")
@click.option("--namespace", help="Of the nodes; by default one of their own.")
@display_option("auto")
@trust_option
def drive(display: Any, minutes: float | None, **options: Any) -> None:
    """Watch the agent of RUN in its city or on its board.

    It goes where rviz's goal tool, --goal or --stops sends it, and otherwise to random goals.
    """
    require_ros()
    from citynav.ros.bringup.driving import DriveOptions, drive_graph
    from citynav.ros.bringup.processes import hand_over

    hand_over(drive_graph(validate(DriveOptions, _with_stops(**options)), display), minutes)


@click.command(short_help="Let a run's agent drive a real or a simulated robot.")
@_shared_options
@click.option("--simulate", is_flag=True, help="Start a simulated robot too.")
@click.option("--speedup", type=float, default=1.0, help="Of the simulated robot's clock.")
@click.option(
    "--day", type=click.IntRange(0), help="Show the simulated robot a rendered city on this day."
)
@click.option("--visit", type=PATH, metavar="CITY", help="Show it these pictures of the streets.")
@click.option("--goal-photo", type=PATH, help="Go to the place that this photograph shows.")
@click.option(
    "--nav2", is_flag=True, help="Run beside Nav2: under citynav/, and steering by cmd_vel_nav."
)
@click.option("--dry-run", is_flag=True, help="Start no driver, so that nothing moves.")
@click.option("--use-sim-time", is_flag=True, help="Take the time from /clock, as for a bag.")
@click.option(
    "--accept-hosts", is_flag=True, help="Also hear other hosts, any of which can then send goals."
)
@click.option("--namespace", help="Of the nodes; by default the root, or /sim with --simulate.")
@display_option("none")
@trust_option
def robot(display: Any, minutes: float | None, **options: Any) -> None:
    """Let the agent of RUN drive a robot, from camera/image_raw to cmd_vel.

    It stands until it has a goal, from --goal, --stops, rviz or the topic goal_fix. It finds its
    place by its camera and odom, and by gps/fix if there is one. It stops for obstacles only if it
    has scan or points. True on emergency_stop halts it.
    """
    require_ros()
    from citynav.ros.bringup.driving import RobotOptions, robot_graph
    from citynav.ros.bringup.processes import hand_over

    hand_over(robot_graph(validate(RobotOptions, _with_stops(**options)), display), minutes)


def _with_stops(goals: tuple, stops: Path | None, **options: Any) -> dict[str, Any]:
    if goals and stops:
        raise CitynavError("give either --goal or --stops")
    return options | {"stops": stops or goals}
