"""`citynav city import`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from citynav.city.named_regions import REGIONS
from citynav.cli.options import PATH, Coordinates, finite
from citynav.errors import CitynavError

if TYPE_CHECKING:
    from citynav.city.graph import StreetGraph
    from citynav.city.store import City

day_option = click.option(
    "--day",
    type=click.IntRange(0),
    default=0,
    help="Render the same streets on another day: 1 is sunny, 2 overcast, 3 dusk, 4 night, 5 sunny"
    " again, and so on, each with its own parked vehicles and people.",
)


@click.command("import")
@click.argument("source", type=PATH)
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
    help="Metres between nodes, for OpenStreetMap, photographs and bags; 0 thins no walk.",
)
@click.option("--footpaths", is_flag=True, help="Take OpenStreetMap's paths and cycleways too.")
@click.option(
    "--heading",
    type=click.Choice(["auto", "recorded", "travel"]),
    default="auto",
    help="Of photographs and bags. auto is the recorded one, unless it is a placeholder.",
)
@click.option(
    "--heading-offset",
    type=float,
    default=0.0,
    callback=finite,
    help="Degrees clockwise from that heading to the pictures' middle.",
)
@click.option("--topic", multiple=True, help="Of a bag's cameras, fixes or IMUs, the one to use.")
@day_option
def import_(
    source: Path,
    out: Path,
    region: str | None,
    center: tuple[float, ...] | None,
    depth: int | None,
    max_nodes: int | None,
    bbox: tuple[float, ...] | None,
    buildings: Path | None,
    day: int,
    **how: Any,
) -> None:
    """Make the city OUT from SOURCE, whose files are never changed.

    \b
    SOURCE is one of:
      an OpenStreetMap file: .osm, .osm.bz2 or .osm.pbf
      a folder of geotagged 360-degree photographs
      a ROS 1 or ROS 2 bag with a panoramic camera and a NavSatFix
      StreetLearn's LevelDB, or its JPEG folder with tables of nodes and links
      a folder with only nodes.txt (id, heading, lat, lng) and links.txt (from, heading, to)

    Where there are no pictures, panoramas are rendered. Every node is kept unless a region is cut.
    """
    from citynav.city.importing import import_city
    from citynav.city.sources.source import Reading

    cut = _cutter(source, region, center, depth, max_nodes, bbox)
    announce(import_city(source, out, Reading(**how), cut, buildings, day), out)
    if region:
        click.echo(f"the paper's {region} has {REGIONS[region].paper_nodes:,} nodes", err=True)


def _cutter(
    source: Path,
    region: str | None,
    center: tuple[float, ...] | None,
    depth: int | None,
    max_nodes: int | None,
    bbox: tuple[float, ...] | None,
) -> Callable[["StreetGraph"], "StreetGraph"]:
    """Checks the options at once, before the source is read."""
    from citynav.city.regions import cut_around, cut_box, middle_node, nearest_node

    if region:
        if center or bbox:
            raise CitynavError("--region takes the place of --center and --bbox")
        _, center, paper_depth, bbox = REGIONS[region]
        depth = paper_depth if depth is None else depth
    by_hops = depth is not None or max_nodes is not None
    if center is not None and not by_hops:
        raise CitynavError("--center needs --depth or --max-nodes")
    if bbox is not None and bbox[0] > bbox[2]:
        raise CitynavError("--bbox has its south above its north: the order is S,W,N,E")

    def cut(graph: "StreetGraph") -> "StreetGraph":
        try:
            graph = graph if bbox is None else cut_box(graph, bbox)
            if not by_hops:
                return graph
            start = middle_node(graph) if center is None else nearest_node(graph, center)
            return cut_around(graph, start, depth, max_nodes)
        except CitynavError as error:
            if region:
                raise CitynavError(f"{source} does not cover --region {region}: {error}") from error
            raise

    return cut


def announce(made: "City", out: Path) -> None:
    from citynav.envs.tasks.goals import GoalSettings, start_nodes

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
