"""`citynav eval`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from citynav.cli.options import (
    PATH,
    device_option,
    episodes_option,
    evaluation_seed_option,
    json_option,
    print_facts,
)
from citynav.errors import CitynavError
from citynav.files import replace_file

Facts = dict[str, Any]
Outcome = tuple[Facts, Callable[[], bytes]]  # the measures, and what draws the animation


@click.command("eval", short_help="Score a run, or a baseline, against the oracle.")
@click.argument("subject", metavar="RUN|oracle|heuristic")
@click.option(
    "--city",
    "cities",
    multiple=True,
    type=PATH,
    help="For a baseline; or some of a run's cities, or those that moved.",
)
@episodes_option
@evaluation_seed_option
@device_option
@click.option(
    "--goals",
    type=click.Choice(["all", "held-out", "training"]),
    default="all",
    help="For a run with task.held_out: which squares the goals lie in.",
)
@click.option("--probes", is_flag=True, help="Also decode position and goal from the goal LSTM.")
@click.option("--blank-views", is_flag=True, help="Show the agent only black.")
@click.option("--animation", type=PATH, help="Write a GIF of the first episode's start here.")
@json_option
def evaluate(
    subject: str,
    cities: tuple[Path, ...],
    episodes: int,
    seed: int,
    animation: Path | None,
    as_json: bool,
    **of_runs: Any,
) -> None:
    """Score a run, or a baseline, against the oracle on the same starts and goals.

    The score is oracle_ratio: the mean goal reward over the oracle's. For a run in several cities
    it is the mean over them, and each city's own follows.
    """
    if animation and (animation.suffix.lower() != ".gif" or not animation.parent.is_dir()):
        raise CitynavError(f"--animation {animation}: give a .gif in a folder that exists")
    if of_runs["probes"] and of_runs["blank_views"]:
        raise CitynavError("--probes and --blank-views do not go together")
    if subject not in ("oracle", "heuristic"):
        facts, draw = _run(subject, cities, episodes, seed, **of_runs)
    elif of_runs["goals"] != "all" or of_runs["probes"]:
        raise CitynavError(f"--goals and --probes are for a trained run, not the {subject}")
    else:
        facts, draw = _baseline(subject, cities, episodes, seed)
    print_facts(facts | {"episodes": episodes}, as_json)
    if animation:
        replace_file(animation, draw())
        click.echo(f"the animation is {animation}", err=True)


def _baseline(name: str, folders: tuple[Path, ...], episodes: int, seed: int) -> Outcome:
    from citynav.city.store import open_city
    from citynav.envs.courier import TaskSettings
    from citynav.evaluation.animation import animate
    from citynav.evaluation.drivers import heuristic, oracle
    from citynav.evaluation.metrics import score

    if len(folders) != 1:
        raise CitynavError(f"the {name} needs a --city, and takes only one")
    city, task = open_city(folders[0]), TaskSettings()
    driver = oracle(city, task) if name == "oracle" else heuristic(city)
    facts, played = score(city, task, driver, episodes, seed)
    return facts, lambda: animate(city, task.goal_radius_m, played)


def _run(
    folder: str,
    cities: tuple[Path, ...],
    episodes: int,
    seed: int,
    device: str,
    goals: str,
    probes: bool,
    blank_views: bool,
) -> Outcome:
    from citynav.agents.devices import pick_device
    from citynav.evaluation.animation import animate, animate_grid
    from citynav.evaluation.drivers import trained
    from citynav.evaluation.grid import measure_grid
    from citynav.evaluation.metrics import mean_measures, score
    from citynav.evaluation.probes import probe
    from citynav.evaluation.subjects import couriers
    from citynav.learning.run import open_run

    run, picked = open_run(folder), pick_device(device)
    if board := run.config.gridworld:
        if cities or goals != "all" or probes:
            raise CitynavError(
                f"{folder} learned GridWorld: it takes no --city, --goals or --probes"
            )
        driver, steps = trained(run.weights, picked, blank_views), run.config.world.episode_steps
        facts: Facts = measure_grid(board, steps, driver, episodes, seed)
        return facts, lambda: animate_grid(board, steps, driver, seed)
    by_city = {}
    for courier in couriers(run, picked, cities):
        tested = courier.with_goals(goals.replace("-", "_"))
        driver = tested.driver(blank_views)
        facts, played = score(tested.city, tested.task, driver, episodes, seed, tested.roaming)
        by_city[str(tested.city.path)] = facts | (probe(tested, seed).errors if probes else {})
    facts = mean_measures(list(by_city.values()))
    if len(by_city) > 1:
        facts = facts | {"cities": by_city}
    return facts, lambda: animate(tested.city, tested.task.goal_radius_m, played)
