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
    print_summary,
)
from citynav.cli.pictures import change_option, print_scores, refuse_pictures, visit_option
from citynav.errors import CitynavError
from citynav.files import replace_file

Summary = dict[str, Any]
Outcome = tuple[Summary, Callable[[], bytes]]  # the measures, and what draws the animation


@click.command("eval", short_help="Score a run, or a baseline, against the oracle.")
@click.argument("subject", metavar="RUN|oracle|heuristic")
@click.option(
    "--city",
    "cities",
    multiple=True,
    type=PATH,
    help="For a baseline; or some of a run's cities, or those that moved.",
)
@visit_option
@change_option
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
    visits: tuple[Path, ...],
    changes: tuple[str, ...],
    episodes: int,
    seed: int,
    animation: Path | None,
    as_json: bool,
    **of_runs: Any,
) -> None:
    """Score a run, or a baseline, against the oracle on the same starts and goals.

    The score is oracle_ratio: the mean goal reward over the oracle's. For a run in several cities
    it is the mean over them, and each city's own follows.

    With --visit or --change it is the mean over those pictures, which the agent never saw, beside
    the score of the same episodes on the training pictures. With both, changes apply to the visits.
    """
    if animation and (animation.suffix.lower() != ".gif" or not animation.parent.is_dir()):
        raise CitynavError(f"--animation {animation}: give a .gif in a folder that exists")
    if of_runs["probes"] and of_runs["blank_views"]:
        raise CitynavError("--probes and --blank-views do not go together")
    if of_runs["blank_views"] and (visits or changes):
        raise CitynavError("beside --visit or --change, give --change blank for --blank-views")
    if subject not in ("oracle", "heuristic"):
        summary, draw = _run(subject, cities, visits, changes, episodes, seed, **of_runs)
    elif of_runs["goals"] != "all" or of_runs["probes"]:
        raise CitynavError(f"--goals and --probes are for a trained run, not the {subject}")
    else:
        summary, draw = _baseline(subject, cities, visits, changes, episodes, seed)
    summary |= {"episodes": episodes}
    if as_json or not (visits or changes):
        print_summary(summary, as_json)
    else:
        print_scores(summary)
    if summary.get("unseen_sets") == 0:
        click.echo("none of these pictures count as unseen, so neither does the score", err=True)
    if animation:
        replace_file(animation, draw())
        click.echo(f"the animation is {animation}", err=True)


def _baseline(
    name: str,
    folders: tuple[Path, ...],
    visits: tuple[Path, ...],
    changes: tuple[str, ...],
    episodes: int,
    seed: int,
) -> Outcome:
    from citynav.city.store import open_city
    from citynav.envs.tasks.courier import TaskSettings
    from citynav.evaluation.pictures import picture_sets, visits_by_city
    from citynav.evaluation.policies import heuristic, oracle
    from citynav.evaluation.scorecard import score_pictures

    if len(folders) != 1:
        raise CitynavError(f"the {name} needs a --city, and takes only one")
    city, task = open_city(folders[0]), TaskSettings()
    sets = picture_sets(visits_by_city([city], visits)[0], changes, {city.fingerprint})
    policy = oracle(city, task) if name == "oracle" else heuristic(city)
    scorecard = score_pictures(city, task, policy, sets, episodes, seed, looks=False)
    return scorecard.summary(), lambda: scorecard.animate(city, task.goal_radius_m)


def _run(
    folder: str,
    cities: tuple[Path, ...],
    visits: tuple[Path, ...],
    changes: tuple[str, ...],
    episodes: int,
    seed: int,
    device: str,
    goals: str,
    probes: bool,
    blank_views: bool,
) -> Outcome:
    from citynav.agents.devices import pick_device
    from citynav.evaluation.drawing.animation import animate_grid
    from citynav.evaluation.grid import measure_grid
    from citynav.evaluation.pictures import picture_sets, visits_by_city
    from citynav.evaluation.policies import trained
    from citynav.evaluation.probes import probe
    from citynav.evaluation.scorecard import mean_summary, score_pictures
    from citynav.evaluation.subjects import trained_agents
    from citynav.learning.runs.folder import open_run

    run, picked = open_run(folder), pick_device(device)
    if board := run.config.gridworld:
        if cities or goals != "all" or probes:
            raise CitynavError(
                f"{folder} learned GridWorld: it takes no --city, --goals or --probes"
            )
        refuse_pictures(folder, visits, changes)
        policy, steps = trained(run.weights, picked, blank_views), run.config.world.episode_steps
        summary: Summary = measure_grid(board, steps, policy, episodes, seed)
        return summary, lambda: animate_grid(board, steps, policy, seed)
    agents, by_city = trained_agents(run, picked, cities), {}
    if probes and agents[0].is_mapped:
        raise CitynavError(f"{folder} is a mapped agent: it has no goal LSTM for --probes")
    for agent, own in zip(agents, visits_by_city([a.city for a in agents], visits), strict=True):
        if visits and not own:
            click.echo(f"{agent.city.path} is left out: no visit covers it", err=True)
            continue
        tested = agent.with_goals(goals.replace("-", "_"))
        policy, sets = tested.policy(blank_views), picture_sets(own, changes, tested.seen)
        scorecard = score_pictures(
            tested.city, tested.task, policy, sets, episodes, seed, tested.roaming
        )
        summary = by_city[str(tested.city.path)] = scorecard.summary()
        if probes:
            summary.get("training_pictures", summary).update(probe(tested, seed).errors)
    summary = mean_summary(list(by_city.values()))
    if len(by_city) > 1:
        summary = summary | {"cities": by_city}
    return summary, lambda: scorecard.animate(tested.city, tested.task.goal_radius_m)
