"""`citynav teach`."""

import math
import os
import shlex
import time
from pathlib import Path
from typing import Any

import click

from citynav.cli.options import PATH, Coordinates, finite
from citynav.errors import CitynavError
from citynav.files import require_unused
from citynav.ros import require_ros
from citynav.settings import validate
from citynav.signals import deferred_interrupts

_LEAST_M = 5.0


@click.command(short_help="Record while you drive a robot, and leave a map of that path.")
@click.argument("out", type=PATH)
@click.option("--extend", type=PATH, metavar="RUN", help="Add to this run's city, or to this city.")
@click.option(
    "--origin",
    type=Coordinates("LAT,LNG"),
    help="Where the odometry is zero, for a robot without GPS. By default it is 0,0.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    callback=finite,
    help="Stop then, or else on Ctrl-C.",
)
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
    from citynav.importers.city import read_city
    from citynav.learning.config import assignments_layer
    from citynav.learning.run import RECORDING
    from citynav.robot.sensors import SensorSettings
    from citynav.ros.bringup.dds.environment import robot_environment
    from citynav.ros.bringup.programs import check_namespace, check_remap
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
        read_city(extend)  # so that one that cannot be extended is refused before the drive
    os.environ.update(robot_environment(accept_hosts))
    click.echo("drive the robot; type a name to name its place; Ctrl-C ends the drive", err=True)
    end_s, bag = time.monotonic() + 60 * (minutes or math.inf), out / RECORDING
    with deferred_interrupts() as interrupted:
        drive = record(bag, settings, arguments, lambda: interrupted() or time.monotonic() > end_s)
    if drive.driven_m < _LEAST_M or not drive.frames:
        bag.unlink()
        raise CitynavError(
            f"{drive.frames} frames were taken in {drive.driven_m:.1f} m, and a path needs"
            f" {_LEAST_M:g} m: nothing was kept"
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
