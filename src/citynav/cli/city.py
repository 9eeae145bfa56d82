"""`citynav city`: making cities and looking into them."""

import csv
import sys
from pathlib import Path

import click
import numpy as np

from citynav.city.sources.tables import as_text
from citynav.cli.city_import import announce, day_option, import_
from citynav.cli.city_routes import routes
from citynav.cli.options import PATH, SEED, finite, json_option, print_summary
from citynav.errors import CitynavError
from citynav.files import replace_file, require_unused

city_argument = click.argument("folder", metavar="CITY", type=PATH)


def _png(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() != ".png":
        raise click.BadParameter(f"{path}: the name must end in .png")
    return path


@click.group(commands=[import_, routes])
def city() -> None:
    """Make cities and look into them."""


@city.command()
@click.argument("out", type=PATH)
@click.option("--nodes", type=click.IntRange(100, 100_000), default=1000, help="About 10 m apart.")
@click.option("--seed", type=SEED, default=0, help="Decides the streets and the buildings.")
@day_option
def generate(out: Path, nodes: int, seed: int, day: int) -> None:
    """Invent an irregular town with a river, in the new folder OUT."""
    from citynav.city.build import build_invented_city
    from citynav.city.sources.town import generate_town

    require_unused(out)
    graph, river = generate_town(nodes, seed)
    announce(build_invented_city(out, graph, seed, river, day), out)


@city.command()
@city_argument
@json_option
@click.option(
    "--preview", type=PATH, callback=_png, help="Also draw the map and some views into this PNG."
)
def info(folder: Path, as_json: bool, preview: Path | None) -> None:
    """Print a city's size, box, kind of pictures and day.

    The box is south, west, north and east, in degrees.
    """
    from citynav.city.render.days import kind_of_day
    from citynav.city.store import open_city

    opened = open_city(folder)
    graph = opened.graph
    summary = {
        "nodes": len(graph),
        "edges": len(graph.edges),
        "pieces": int(graph.piece.max()) + 1,
        "landmarks": len(opened.landmarks),
        "bbox": list(graph.bbox),
        "imagery": opened.imagery,
        "day": opened.day,
        "day_kind": kind_of_day(opened.day) if opened.imagery == "rendered" else None,
    }
    if preview:
        from citynav.evaluation.drawing.preview import draw_preview

        replace_file(preview, draw_preview(opened))
    print_summary(summary | ({"credit": opened.credit} if opened.credit else {}), as_json)


@city.command()
@city_argument
def nodes(folder: Path) -> None:
    """Print a city's nodes as CSV: id,lat,lng,heading_deg."""
    from citynav.city.store import open_city

    graph = open_city(folder).graph
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["id", "lat", "lng", "heading_deg"])
    ids = map(as_text, graph.ids)
    writer.writerows(zip(ids, graph.lat_deg, graph.lng_deg, graph.heading_deg, strict=True))


@city.command()
@city_argument
@click.option("--node", required=True, help="An id, as `city nodes` prints it.")
@click.option(
    "--bearing", required=True, type=float, callback=finite, help="Degrees clockwise from north."
)
@click.option("--out", required=True, type=PATH, callback=_png, help="The PNG file to write.")
def view(folder: Path, node: str, bearing: float, out: Path) -> None:
    """Save the 84x84 view that an agent has at a node."""
    import cv2

    from citynav.city.store import open_city

    opened = open_city(folder)
    rows = [row for row, name in enumerate(opened.graph.ids) if node in (name, as_text(name))]
    if not rows:
        raise CitynavError(f"--node {node}: {folder} has no such node")
    rgb = opened.views(np.array(rows[:1]), np.array([bearing]))[0]
    replace_file(out, cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes())
