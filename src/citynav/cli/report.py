"""`citynav report`."""

from pathlib import Path

import click

from citynav.cli.options import PATH, device_option, episodes_option, evaluation_seed_option
from citynav.cli.pictures import change_option, refuse_pictures, visit_option
from citynav.errors import CitynavError
from citynav.files import replace_file


@click.command(short_help="Write a page of scores, curves and maps.")
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="The page; by default report.html in the first run.")
@click.option("--city", "moved", multiple=True, type=PATH, help="Where a run's city has moved to.")
@visit_option
@change_option
@episodes_option
@evaluation_seed_option
@device_option
def report(
    folders: tuple[Path, ...],
    out: Path | None,
    moved: tuple[Path, ...],
    visits: tuple[Path, ...],
    changes: tuple[str, ...],
    episodes: int,
    seed: int,
    device: str,
) -> None:
    """Write one HTML page of scores, curves, maps, probes and an animation.

    The headline is the score on unseen pictures: --visit and --change, or else --change mixed.
    Several runs are also compared, with the mean and spread of those that differ only in seed.
    """
    from tqdm import tqdm

    from citynav.agents.devices import pick_device
    from citynav.evaluation.pictures import visits_by_city
    from citynav.evaluation.report.findings import examine_city, examine_grid
    from citynav.evaluation.report.page import render_page
    from citynav.evaluation.subjects import city_folders_of, trained_agents
    from citynav.learning.runs.folder import open_run

    picked = pick_device(device)
    runs = [open_run(folder) for folder in {f.resolve(): f for f in folders}.values()]
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise CitynavError(f"--out {out}: give a .html in a folder that exists")
    for run in runs:
        if run.config.gridworld:
            refuse_pictures(run.folder, visits, changes)
    agents = [trained_agents(run, picked, city_folders_of(run, moved)) for run in runs]
    cities = [agent.city for in_cities in agents for agent in in_cities]
    visits_of = dict(zip(cities, visits_by_city(cities, visits), strict=True))
    findings = []
    for run, in_cities in zip(
        tqdm(runs, unit=" runs", leave=False, disable=None), agents, strict=True
    ):
        findings += [
            examine_city(run, agent, episodes, seed, visits_of[agent.city], changes)
            for agent in in_cities
        ]
        if board := run.config.gridworld:
            findings.append(examine_grid(run, board, picked, episodes, seed))
    replace_file(out, render_page(findings, episodes, seed).encode(errors="replace"))
    click.echo(out)
