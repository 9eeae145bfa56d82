"""`citynav city import`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from citynav.city.graph import REGIONS
from citynav.city.view_sizes import (
    FIELD_OF_VIEW_DEG,
    MAX_FIELD_DEG,
    MAX_VIEW_PX,
    MIN_FIELD_DEG,
    MIN_VIEW_PX,
    VIEW_SIZE,
)
from citynav.cli.options import PATH, Coordinates, finite
from citynav.errors import CitynavError

if TYPE_CHECKING:
    from citynav.city.store import City

VIEW_PX = click.IntRange(MIN_VIEW_PX, MAX_VIEW_PX)
FIELD_DEG = click.FloatRange(MIN_FIELD_DEG, MAX_FIELD_DEG)

day_option = click.option(
    "--day",
    type=click.IntRange(0),
    default=0,
    help="Render the same streets on another day: 1 is sunny, 2 overcast, 3 dusk, 4 night, 5 sunny"
    " again, and so on, each with its own parked vehicles and people.",
)
view_size_option = click.option(
    "--view-size",
    "view_size_px",
    metavar="PX",
    type=VIEW_PX,
    default=VIEW_SIZE,
    help="Store panoramas fine enough for views of this side. 224 takes seven times the disk.",
)
view_field_option = click.option(
    "--view-field",
    "view_field_deg",
    metavar="DEG",
    type=FIELD_DEG,
    default=FIELD_OF_VIEW_DEG,
    callback=finite,
    help="The field of those views. More than 67.5 stores taller panoramas.",
)
_RECORDING_OPTIONS = [
    click.option(
        "--heading",
        type=click.Choice(["auto", "recorded", "travel"]),
        default="auto",
        help="Of recordings. auto is the recorded one, unless it is a placeholder.",
    ),
    click.option(
        "--heading-offset",
        type=float,
        default=0.0,
        callback=finite,
        help="Degrees clockwise from that heading to the pictures' middle.",
    ),
    click.option(
        "--rotate",
        type=click.Choice([0, 90, 180, 270]),
        help="Degrees clockwise that make the pictures upright, from how a viewer shows them. It"
        " overrules their looks, and the roll in their tags or TF.",
    ),
    click.option(
        "--topic", multiple=True, help="Of a bag's cameras, fixes or IMUs, the one to use."
    ),
    click.option(
        "--field-of-view",
        metavar="DEG",
        type=click.FloatRange(10, 360),
        callback=finite,
        help="Across a flat camera's picture, where its files do not say.",
    ),
    click.option(
        "--track", metavar="GPX", multiple=True, type=PATH, help="Where a video was filmed."
    ),
    click.option(
        "--start-time",
        metavar="ISO8601",
        help="Of a video's first frame, by the track's clock; UTC unless it names a zone.",
    ),
    click.option(
        "--time-lapse",
        metavar="FACTOR",
        type=click.FloatRange(0.01, 10_000),
        callback=finite,
        help="Real seconds for each second of video, where its file does not say.",
    ),
    click.option(
        "--origin",
        type=Coordinates("LAT,LNG"),
        help="Where a bag's odometry or SLAM pose is zero, for places without GPS.",
    ),
    click.option(
        "--server", metavar="URL", help="A Panoramax server's API, for the source panoramax."
    ),
]


def recording_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_RECORDING_OPTIONS):
        command = option(command)
    return command


@click.command("import")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=PATH)
@click.argument("out", type=PATH)
@click.option(
    "--center",
    type=Coordinates("LAT,LNG"),
    help="Count hops from the node nearest here, and not from the middle of the largest piece.",
)
@click.option("--depth", type=click.IntRange(0), help="Keep nodes at most this many hops away.")
@click.option("--max-nodes", type=click.IntRange(1), help="Keep this many, the nearest by hops.")
@click.option("--bbox", type=Coordinates("S,W,N,E"), help="Keep the nodes in this box.")
@click.option("--region", type=click.Choice(list(REGIONS)), help="Cut as the paper does.")
@click.option(
    "--buildings",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Render the panoramas from this OpenStreetMap file's buildings.",
)
@click.option(
    "--spacing",
    type=click.FloatRange(0, 100),
    default=10.0,
    callback=finite,
    help="Metres between nodes, for OpenStreetMap and recordings; 0 thins no walk.",
)
@click.option("--footpaths", is_flag=True, help="Take OpenStreetMap's paths and cycleways too.")
@recording_options
@click.option(
    "--private-roads",
    is_flag=True,
    help="Take OpenStreetMap's roads that are closed to the public too.",
)
@day_option
@view_size_option
@view_field_option
def import_(sources: tuple[Path, ...], out: Path, region: str | None, **options: Any) -> None:
    """Make the city OUT from each SOURCE, which is never changed.

    \b
    Any number of recordings, with any camera:
      a folder of photographs that are geotagged or have a poses.csv
      a video with a GPS track in it or in a GPX file
      a ROS 1 or ROS 2 bag with a NavSatFix, odometry or a SLAM pose
      the word panoramax, with --bbox, for open street photographs

    \b
    Or one map:
      an OpenStreetMap file: .osm, .osm.bz2 or .osm.pbf
      StreetLearn's LevelDB, or its JPEG folder with tables of nodes and links
      a folder with only nodes.txt (id, heading, lat, lng) and links.txt (from, heading, to)

    Where there are no pictures, panoramas are rendered. Every node is kept unless a region is cut.
    """
    from citynav.importers.importing import import_city

    announce(import_city(sources, out, region=region, **options), out)
    if region:
        click.echo(f"the paper's {region} has {REGIONS[region].paper_nodes:,} nodes", err=True)


def announce(made: "City", out: Path) -> None:
    from citynav.envs.goals import GoalSettings, start_nodes

    graph = made.graph
    sizes = np.bincount(graph.piece)
    message = f"{out}: {len(graph):,} nodes, {len(graph.edges):,} edges, {made.imagery} panoramas"
    if len(sizes) > 1:
        message += f"; in {len(sizes):,} unconnected pieces, the largest of {sizes.max():,} nodes"
    click.echo(message, err=True)
    try:
        start_nodes(made, GoalSettings())
    except CitynavError as error:
        click.echo(f"for training, {error}", err=True)
