"""`citynav city routes`."""

from pathlib import Path

import click

from citynav.cli.options import PATH, SEED
from citynav.errors import CitynavError


@click.command()
@click.argument("folder", metavar="CITY", type=PATH)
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
