"""`citynav city`: making cities and looking into them."""

import csv
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from citynav.city.named_regions import REGIONS
from citynav.cli.options import PATH, SEED, Coordinates, finite, json_option, print_facts
from citynav.errors import CitynavError
from citynav.files import replace_file, require_unused

if TYPE_CHECKING:
    from citynav.city.store import City

city_argument = click.argument("folder", metavar="CITY", type=PATH)


@click.group()
def city() -> None:
    """Make cities and look into them."""


@city.command()
@click.argument("out", type=PATH)
@click.option("--nodes", type=click.IntRange(100, 100_000), default=1000, help="About 10 m apart.")
@click.option("--seed", type=SEED, default=0, help="Decides the streets and the buildings.")
def generate(out: Path, nodes: int, seed: int) -> None:
    """Invent an irregular town with a river, in the new folder OUT."""
    from citynav.city.build import build_rendered_city
    from citynav.city.sources.town import generate_town

    require_unused(out)
    graph, river = generate_town(nodes, seed)
    _announce(out, build_rendered_city(out, graph, seed, river))


@city.command("import")
@click.argument("source", type=PATH)
@click.argument("out", type=PATH)
@click.option(
    "--center", type=Coordinates("LAT,LNG"), help="Count hops from the node nearest here."
)
@click.option("--depth", type=click.IntRange(0), help="Keep nodes at most this many hops away.")
@click.option("--max-nodes", type=click.IntRange(1), help="Keep this many, the nearest by hops.")
@click.option("--bbox", type=Coordinates("S,W,N,E"), help="Keep the nodes in this box.")
@click.option("--region", type=click.Choice(list(REGIONS)), help="Cut as the paper does.")
def import_(
    source: Path,
    out: Path,
    region: str | None,
    center: tuple[float, ...] | None,
    depth: int | None,
    max_nodes: int | None,
    bbox: tuple[float, ...] | None,
) -> None:
    """Make the city OUT from the nodes.txt and links.txt in the folder SOURCE.

    nodes.txt has rows of id, heading, lat, lng; links.txt of from, heading, to. The panoramas are
    rendered, with invented buildings. Every node is kept unless a region is cut.
    """
    from citynav.city.build import build_rendered_city
    from citynav.city.regions import cut_around, cut_box, nearest_node
    from citynav.city.sources.nodes_links import read_graph

    if region:
        if center or bbox:
            raise CitynavError("--region takes the place of --center and --bbox")
        _, center, paper_depth, bbox = REGIONS[region]
        depth = paper_depth if depth is None else depth
    by_hops = depth is not None or max_nodes is not None
    if by_hops and center is None:
        raise CitynavError("--depth and --max-nodes need a --center")
    if center is not None and not by_hops:
        raise CitynavError("--center needs --depth or --max-nodes")
    if bbox is not None and bbox[0] > bbox[2]:
        raise CitynavError("--bbox has its south above its north: the order is S,W,N,E")
    require_unused(out)
    graph = read_graph(source)
    try:
        if bbox is not None:
            graph = cut_box(graph, bbox)
        if center is not None:
            graph = cut_around(graph, nearest_node(graph, center), depth, max_nodes)
    except CitynavError as error:
        if region:
            raise CitynavError(f"{source} does not cover --region {region}: {error}") from error
        raise
    _announce(out, build_rendered_city(out, graph))
    if region:
        click.echo(f"the paper's {region} has {REGIONS[region].paper_nodes:,} nodes", err=True)


@city.command()
@city_argument
@json_option
def info(folder: Path, as_json: bool) -> None:
    """Print a city's size, its box (south, west, north, east) and where its pictures came from."""
    from citynav.city.store import open_city

    opened = open_city(folder)
    graph = opened.graph
    facts = {
        "nodes": len(graph),
        "edges": len(graph.edges),
        "pieces": int(graph.piece.max()) + 1,
        "landmarks": len(opened.landmarks),
        "bbox": list(graph.bbox),
        "imagery": opened.imagery,
    }
    print_facts(facts, as_json)


@city.command()
@city_argument
def nodes(folder: Path) -> None:
    """Print a city's nodes as CSV: id,lat,lng,heading_deg."""
    from citynav.city.store import open_city

    graph = open_city(folder).graph
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["id", "lat", "lng", "heading_deg"])
    ids = map(_as_text, graph.ids)
    writer.writerows(zip(ids, graph.lat_deg, graph.lng_deg, graph.heading_deg, strict=True))


@city.command()
@city_argument
@click.option("--node", required=True, help="An id, as `city nodes` prints it.")
@click.option(
    "--bearing", required=True, type=float, callback=finite, help="Degrees clockwise from north."
)
@click.option("--out", required=True, type=PATH, help="The PNG file to write.")
def view(folder: Path, node: str, bearing: float, out: Path) -> None:
    """Save the 84x84 view that an agent has at a node."""
    import cv2

    from citynav.city.store import open_city

    if out.suffix.lower() != ".png":
        raise CitynavError(f"--out {out}: the name must end in .png")
    opened = open_city(folder)
    rows = [row for row, name in enumerate(opened.graph.ids) if node in (name, _as_text(name))]
    if not rows:
        raise CitynavError(f"--node {node}: {folder} has no such node")
    rgb = opened.views(np.array(rows[:1]), np.array([bearing]))[0]
    replace_file(out, cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes())


def _as_text(node_id: str) -> str:
    """Quote an id that a spreadsheet would run. Plain ids, Street View's `-abc_1` too, stay."""
    harmless = not node_id.startswith(("=", "+", "-", "@")) or re.fullmatch(r"-[\w-]*", node_id)
    return node_id if harmless else f"'{node_id}"


def _announce(out: Path, made: "City") -> None:
    graph = made.graph
    sizes = np.bincount(graph.piece)
    message = f"{out}: {len(graph):,} nodes, {len(graph.edges):,} edges, {made.imagery} panoramas"
    if len(sizes) > 1:
        message += f"; in {len(sizes):,} unconnected pieces, the largest of {sizes.max():,} nodes"
    click.echo(message, err=True)
