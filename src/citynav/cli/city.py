"""`citynav city`: making cities and looking into them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from citynav.city.view_sizes import FIELD_OF_VIEW_DEG, VIEW_SIZE, Band
from citynav.cli.city_import import (
    FIELD_DEG,
    VIEW_PX,
    announce,
    day_option,
    import_,
    view_field_option,
    view_size_option,
)
from citynav.cli.options import PATH, SEED, finite, json_option, print_summary
from citynav.errors import CitynavError
from citynav.files import replace_file, spreadsheet_text

if TYPE_CHECKING:
    from citynav.city.store import City

_city_argument = click.argument("folder", metavar="CITY", type=PATH)
_field_option = click.option(
    "--field",
    "field_deg",
    metavar="DEG",
    type=FIELD_DEG,
    default=FIELD_OF_VIEW_DEG,
    callback=finite,
    help="Degrees across a view.",
)


def _png(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() != ".png":
        raise click.BadParameter(f"{path}: the name must end in .png")
    return path


@click.group(commands=[import_])
def city() -> None:
    """Make cities and look into them."""


@city.command()
@click.argument("out", type=PATH)
@click.option("--nodes", type=click.IntRange(100, 100_000), default=1000, help="About 10 m apart.")
@click.option("--seed", type=SEED, default=0, help="Decides the streets and the buildings.")
@day_option
@view_size_option
@view_field_option
def generate(out: Path, **options: Any) -> None:
    """Invent an irregular town with a river, in the new folder OUT."""
    from citynav.city.build import generate_city

    announce(generate_city(out, **options), out)


@city.command()
@_city_argument
@json_option
@click.option(
    "--preview", type=PATH, callback=_png, help="Also draw the map and some views into this PNG."
)
@_field_option
def info(folder: Path, as_json: bool, preview: Path | None, field_deg: float) -> None:
    """Describe a city, and say what to record next.

    It reads every panorama, to check for damage.

    bbox is south, west, north and east, in degrees. panorama_px is a width and a height, and
    sharpest_view_px the largest view of --field degrees that needs no enlarging.
    """
    from citynav.city.render.days import kind_of_day
    from citynav.city.store import verify_city
    from citynav.city.visits import Coverage, own_visits

    opened = _open_for_view(folder, VIEW_SIZE, field_deg)
    verify_city(opened)
    graph, band = opened.graph, Band.of(opened.panoramas)
    coverage = Coverage(opened, own_visits(opened))
    summary = {
        "nodes": len(graph),
        "edges": len(graph.edges),
        "pieces": int(graph.piece.max()) + 1,
        "landmarks": len(opened.landmarks),
        "bbox": list(graph.bbox),
        "imagery": opened.imagery,
        "panorama_px": list(band),
        "sharpest_view_px": band.sharpest_view_px(field_deg),
        "widest_field_deg": band.height_deg,
        "day": opened.day,
        "day_kind": kind_of_day(opened.day) if opened.imagery == "rendered" else None,
    }
    if preview:
        from citynav.evaluation.preview import draw_preview

        replace_file(preview, draw_preview(opened, coverage))
    seen = coverage.summary()
    if not as_json:
        seen = _for_reading(seen, opened)
    print_summary(summary | ({"credit": opened.credit} if opened.credit else {}) | seen, as_json)


def _for_reading(seen: dict[str, Any], opened: "City") -> dict[str, Any]:
    """Format the coverage as text: only what applies to this city, and a line for each gap."""
    kept = ["visits", *(["visit_coverage"] if opened.visit_folders else [])]
    kept += [] if opened.seen is None else ["nodes_seen", "street_length_seen"]
    lines = {
        str(number): "{length_m:.0f} m from {from[0]},{from[1]} to {to[0]},{to[1]},".format(**each)
        + f" setting out {each['direction']}"
        + (f" on {each['street']}" if each["street"] else "")
        for number, each in enumerate(seen["record_next"], 1)
    }
    return {key: seen[key] for key in kept} | ({"record next": lines} if lines else {})


@city.command()
@_city_argument
def nodes(folder: Path) -> None:
    """Print a city's nodes as CSV: id,lat,lng,heading_deg."""
    from citynav.city.store import open_city

    graph = open_city(folder).graph
    print("id,lat,lng,heading_deg")
    for name, *place in zip(
        graph.ids, graph.lat_deg, graph.lng_deg, graph.heading_deg, strict=True
    ):
        cell = spreadsheet_text(name)
        # Spreadsheets split at more than commas, and would run a formula that follows.
        if re.search(r'[,;"\s]', cell):
            cell = '"{}"'.format(cell.replace('"', '""'))
        print(cell, *place, sep=",")


@city.command()
@_city_argument
@click.option("--node", required=True, help="An id, as `city nodes` prints it.")
@click.option(
    "--bearing", required=True, type=float, callback=finite, help="Degrees clockwise from north."
)
@click.option("--out", required=True, type=PATH, callback=_png, help="The PNG file to write.")
@click.option(
    "--size", "size_px", metavar="PX", type=VIEW_PX, default=VIEW_SIZE, help="The view's side."
)
@_field_option
def view(
    folder: Path, node: str, bearing: float, out: Path, size_px: int, field_deg: float
) -> None:
    """Save the view that an agent has at a node.

    If only a later visit saw that way, the view is that visit's. It says so, and if none did.
    """
    import cv2

    opened = _open_for_view(folder, size_px, field_deg)
    rows = [
        row for row, name in enumerate(opened.graph.ids) if node in (name, spreadsheet_text(name))
    ]
    if not rows:
        raise CitynavError(f"--node {node}: {folder} has no such node")
    rgb = _seen_view(opened, np.array(rows[:1]), np.array([bearing]))
    replace_file(out, cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes())


def _seen_view(opened: "City", node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
    from citynav.city.visits import own_visits

    if not opened.has_seen(node, bearing_deg)[0]:
        for visit in own_visits(opened):
            if visit.has_seen(node, bearing_deg)[0]:
                click.echo(f"this view is from {visit.source.path}", err=True)
                return visit.views(node, bearing_deg)[0]
        click.echo("no camera saw most of this view: it is stretched or black there", err=True)
    return opened.views(node, bearing_deg)[0]


def _open_for_view(folder: Path, size_px: int, field_deg: float) -> "City":
    from citynav.city.projection import ViewSettings
    from citynav.city.store import open_city

    return open_city(folder, ViewSettings(size_px=size_px, field_of_view_deg=field_deg))


@city.command()
@_city_argument
@click.option("--out", required=True, type=PATH, help="The new TSV file to write.")
@click.option("--count", type=click.IntRange(1, 100_000), default=1000, help="How many routes.")
@click.option("--seed", type=SEED, default=0, help="Decides the routes.")
@click.option(
    "--max-instructions", type=click.IntRange(1, 100), default=5, help="The most in one route."
)
def routes(folder: Path, out: Path, count: int, seed: int, max_instructions: int) -> None:
    """Write routes with directions, for the instruction games.

    The file is in StreetLearn's format, and names streets where the city knows them.
    """
    from citynav.city.store import open_city
    from citynav.envs.streetlearn.routes import generate_routes, write_routes

    if out.exists():
        raise CitynavError(f"{out} already exists: choose another name")
    city = open_city(folder)
    write_routes(out, city, generate_routes(city, count, seed, max_instructions))
    click.echo(f"{out}: {count:,} routes")
    if city.credit:
        click.echo(city.credit)
