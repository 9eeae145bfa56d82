"""`citynav eval`."""

from pathlib import Path

import click

from citynav.cli.options import DEVICE, PATH, SEED, json_option, print_facts
from citynav.errors import CitynavError
from citynav.files import replace_file


@click.command("eval")
@click.argument("subject", metavar="RUN|oracle|heuristic")
@click.option("--city", "city_folder", type=PATH, help="For a baseline, or a run whose city moved.")
@click.option("--episodes", type=click.IntRange(1, 10_000), default=64, help="Of 1000 steps each.")
@click.option("--seed", type=SEED, default=0, help="No evaluation seed is ever trained on.")
@click.option("--device", type=DEVICE, default="auto", help="auto means CUDA when there is a card.")
@click.option("--blank-views", is_flag=True, help="Show the agent only black.")
@click.option("--animation", type=PATH, help="Write a GIF of the first episode's start here.")
@json_option
def evaluate(
    subject: str,
    city_folder: Path | None,
    episodes: int,
    seed: int,
    device: str,
    blank_views: bool,
    animation: Path | None,
    as_json: bool,
) -> None:
    """Score a run, or a baseline, against the oracle on the same starts and goals.

    The score is oracle_ratio: the mean goal reward over the oracle's.
    """
    from citynav.agents.devices import pick_device
    from citynav.city.store import open_city
    from citynav.envs.courier import TaskSettings
    from citynav.evaluation.animation import animate
    from citynav.evaluation.episodes import heuristic, oracle, play, trained
    from citynav.evaluation.metrics import measure
    from citynav.learning.run import open_run

    if animation and (animation.suffix.lower() != ".gif" or not animation.parent.is_dir()):
        raise CitynavError(f"--animation {animation}: give a .gif in a folder that exists")
    if subject in ("oracle", "heuristic"):
        if city_folder is None:
            raise CitynavError(f"the {subject} needs a --city")
        city, task = open_city(city_folder), TaskSettings()
        driver = oracle(city, task) if subject == "oracle" else heuristic(city)
    else:
        run = open_run(subject)
        if run.checkpoint is None:
            raise CitynavError(f"{subject} has no checkpoint yet")
        city, task = run.open_city(city_folder), run.config.task
        driver = trained(run.checkpoint, pick_device(device), blank_views)
    played = play(city, task, driver, episodes, seed)
    best = played if subject == "oracle" else play(city, task, oracle(city, task), episodes, seed)
    print_facts(
        measure(city.graph, task.goal_radius_m, played, best) | {"episodes": episodes}, as_json
    )
    if animation:
        replace_file(animation, animate(city, task.goal_radius_m, played))
        click.echo(f"the animation is {animation}", err=True)
