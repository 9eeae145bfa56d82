"""`citynav teach`, `citynav drive` and `citynav robot`."""

import math
import os
import shlex
import time
from pathlib import Path
from typing import Any

import click

from citynav.city.places import is_position
from citynav.cli.options import PATH, Coordinates, display_option, finite, options_of, trust_option
from citynav.errors import CitynavError
from citynav.files import require_unused
from citynav.machine import deferred_interrupts
from citynav.ros import require_ros
from citynav.ros.bringup.launching import Display, DriveOptions, RobotOptions
from citynav.settings import validate

_LEAST_TAUGHT_M = 5.0
_minutes_option = click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    callback=finite,
    help="Stop then, or else on Ctrl-C.",
)


class _PlaceOrName(Coordinates):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value, param, ctx) if is_position(value) else value


_goal_option = click.option(
    "--goal",
    "goals",
    type=_PlaceOrName("LAT,LNG"),
    metavar="LAT,LNG|NAME",
    multiple=True,
    help="Where to go: a position or a named place; several are visited in turn.",
)
_stops_option = click.option(
    "--stops", type=PATH, help="The same, as a CSV file of latitudes and longitudes."
)


@click.command()
@click.argument("run", type=PATH)
@_goal_option
@_stops_option
@options_of(DriveOptions, "run", "goal", "stops")
@_minutes_option
@display_option("auto")
@trust_option
def drive(display: Display, minutes: float | None, **options: Any) -> None:
    """Watch the agent of RUN in its city or on its board.

    It goes where rviz's goal tool, --goal or --stops sends it, and otherwise to random goals.
    """
    require_ros()
    from citynav.ros.bringup.driving import drive_graph
    from citynav.ros.bringup.processes import hand_over

    hand_over(drive_graph(validate(DriveOptions, _with_stops(**options)), display), minutes)


@click.command(short_help="Let a run's agent drive a real or a simulated robot.")
@click.argument("run", type=PATH)
@_goal_option
@_stops_option
@options_of(RobotOptions, "run", "goal", "stops")
@_minutes_option
@display_option("none")
@trust_option
def robot(display: Display, minutes: float | None, **options: Any) -> None:
    """Let the agent of RUN drive a robot, from camera/image_raw to cmd_vel.

    It stands until it has a goal, from --goal, --stops, rviz or the topic goal_fix. It finds its
    place by its camera and odom, and by gps/fix if there is one. It stops for obstacles only if it
    has scan or points. True on emergency_stop halts it.
    """
    require_ros()
    from citynav.ros.bringup.driving import robot_graph
    from citynav.ros.bringup.processes import hand_over

    hand_over(robot_graph(validate(RobotOptions, _with_stops(**options)), display), minutes)


def _with_stops(goals: tuple, stops: Path | None, **options: Any) -> dict[str, Any]:
    if goals and stops:
        raise CitynavError("give either --goal or --stops")
    return options | {"stops": stops or goals}


@click.command(short_help="Record while you drive a robot, and leave a map of that path.")
@click.argument("out", type=PATH)
@click.option("--extend", type=PATH, metavar="RUN", help="Add to this run's city, or to this city.")
@click.option(
    "--origin",
    type=Coordinates("LAT,LNG"),
    help="Where the odometry is zero, for a robot without GPS. By default it is 0,0.",
)
@_minutes_option
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="sensors.NAME=VALUE",
    help="Change a parameter, such as sensors.field_of_view_deg=80.",
)
@click.option("--remap", multiple=True, metavar="FROM:=TO", help="Rename a topic.")
@click.option("--namespace", default="/", help="Of the robot's topics.")
@click.option("--use-sim-time", is_flag=True, help="Take the time from /clock, as for a bag.")
@click.option("--accept-hosts", is_flag=True, help="Also hear other hosts.")
def teach(
    out: Path,
    extend: Path | None,
    origin: tuple[float, ...] | None,
    minutes: float | None,
    assignments: tuple[str, ...],
    remap: tuple[str, ...],
    namespace: str,
    use_sim_time: bool,
    accept_hosts: bool,
) -> None:
    """Record camera/image_raw, odom and any gps/fix while you drive the robot along its paths.

    Drive each path in both directions. Type a name and Enter to name the place where the robot is.
    Ctrl-C then makes the folder OUT, which is all that `citynav robot OUT` needs.
    """
    require_ros()
    from citynav.importers.city import open_extendable
    from citynav.learning.config import assignments_layer
    from citynav.learning.run import RECORDING
    from citynav.robot.sensors import SensorSettings
    from citynav.ros.bringup.programs import check_namespace, check_remap
    from citynav.ros.dds import robot_environment
    from citynav.ros.robot.teacher import record

    changes = assignments_layer(assignments)
    if changes.keys() - {"sensors"} or not isinstance(sensors := changes.get("sensors", {}), dict):
        raise CitynavError("--set: expected sensors.NAME=VALUE")
    settings = validate(SensorSettings, sensors)
    renames = [f"__ns:={check_namespace(namespace)}", *map(check_remap, remap)]
    arguments = [word for each in renames for word in ("-r", each)]
    arguments += ["-p", "use_sim_time:=true"] * use_sim_time
    require_unused(out)
    if extend:
        open_extendable(extend)  # so that one that cannot be extended is refused before the drive
    os.environ.update(robot_environment(accept_hosts))
    click.echo("drive the robot; type a name to name its place; Ctrl-C ends the drive", err=True)
    end_s, bag = time.monotonic() + 60 * (minutes or math.inf), out / RECORDING
    with deferred_interrupts() as interrupted:
        drive = record(bag, settings, arguments, lambda: interrupted() or time.monotonic() > end_s)
    if drive.driven_m < _LEAST_TAUGHT_M or not drive.frames:
        bag.unlink()
        raise CitynavError(
            f"{drive.frames} frames were taken in {drive.driven_m:.1f} m, and a path needs"
            f" {_LEAST_TAUGHT_M:g} m: nothing was kept"
        )
    how: dict[str, Any] = {"field_of_view": 360} if drive.is_sphere else {}
    if not drive.has_gps:
        how |= {"topic": "/odom", "origin": origin or (None if extend else (0, 0))}
    _make_map([*filter(None, [extend]), bag], out, how)
    click.echo(f"the map is made: drive it with `citynav robot {out}`", err=True)


def _make_map(sources: list[Path], out: Path, how: dict[str, Any]) -> None:
    from citynav.city.store import RUNS_CITY
    from citynav.importers.importing import import_city
    from citynav.learning.preparation import prepare_run

    folder = out / RUNS_CITY
    options = [
        f"--{name.replace('_', '-')}={','.join(map(str, v)) if isinstance(v, tuple) else v}"
        for name, v in how.items()
        if v is not None
    ]
    click.echo("the drive is saved; if making its map is cut short, finish it with:", err=True)
    for words in (
        ["city", "import", *sources, folder, *options],
        ["train", "--city", folder, "--config", "mapped", "--out", out],
    ):
        click.echo(f"  citynav {shlex.join(map(str, words))}", err=True)
    if not import_city(sources, folder, **how).has_paths:
        raise CitynavError(
            f"{sources[-1]} teaches no path: its frames are over 1 m apart, or show too little"
        )
    prepare_run(out, "mapped", cities=(str(folder),))
