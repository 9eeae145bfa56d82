"""`citynav eval`, `citynav report` and `citynav export`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np

from citynav.cli.options import (
    PATH,
    change_option,
    device_option,
    episodes_option,
    evaluation_seed_option,
    json_option,
    print_scores,
    print_summary,
    trust_option,
    visit_option,
)
from citynav.errors import CitynavError
from citynav.files import replace_file
from citynav.settings import validate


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
@click.option("--animation", type=PATH, help="Write a GIF of the first episode's start here.")
@json_option
@trust_option
def evaluate(subject: str, as_json: bool, **given: Any) -> None:
    """Score a run, or a baseline, against the oracle on the same starts and goals.

    The score is oracle_ratio: the mean goal reward over the oracle's. For a run in several cities
    it is the mean over them, and each city's own follows.

    With --visit or --change it is the mean over those pictures, which the agent never saw, beside
    the score of the same episodes on the training pictures. With both, changes apply to the visits.
    """
    from citynav.evaluation.scoring import BASELINES, ScoringOptions, score_policy, score_run
    from citynav.learning.run import open_run

    options = validate(ScoringOptions, given)
    is_baseline = subject in BASELINES
    scores = (
        score_policy(subject, options) if is_baseline else score_run(open_run(subject), options)
    )
    if as_json or not (options.visits or options.changes):
        print_summary(scores.summary, as_json)
    else:
        print_scores(scores.summary)
    if scores.summary.get("unseen_sets") == 0:
        click.echo("none of these pictures count as unseen, so neither does the score", err=True)
    if options.animation:
        replace_file(options.animation, scores.animate())
        click.echo(f"the animation is {options.animation}", err=True)


@click.command(short_help="Write a page of scores, curves and maps.")
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="The page; by default report.html in the first run.")
@click.option("--city", "moved", multiple=True, type=PATH, help="Where a run's city has moved to.")
@visit_option
@change_option
@click.option("--no-probes", is_flag=True, help="Leave out the probes, which are slow.")
@click.option(
    "--no-animation",
    "--no-animations",
    is_flag=True,
    help="Leave out the animations, which are most of the page's size.",
)
@episodes_option
@evaluation_seed_option
@device_option
@trust_option
def report(
    folders: tuple[Path, ...],
    out: Path | None,
    moved: tuple[Path, ...],
    visits: tuple[Path, ...],
    changes: tuple[str, ...],
    no_probes: bool,
    no_animation: bool,
    episodes: int,
    seed: int,
    device: str,
) -> None:
    """Write one HTML page of scores, curves, maps, probes and an animation.

    The headline is the score on unseen pictures: --visit and --change, or else --change mixed.
    Several runs are also compared, with the mean and spread of those that differ only in seed.
    """
    from citynav.evaluation.report.findings import ReportOptions
    from citynav.evaluation.report.page import write_report

    options = ReportOptions(
        episodes, seed, changes, probes=not no_probes, animation=not no_animation
    )
    click.echo(write_report(folders, options, out=out, moved=moved, visits=visits, device=device))


@click.command(short_help="Write a run's agent as ONNX.")
@click.argument("run_folder", metavar="RUN", type=PATH)
@click.option("--out", type=PATH, help="A new file; by default RUN/agent.onnx, which is replaced.")
@click.option("--city", type=PATH, help="The city, if it has moved or the run knows several.")
@trust_option
def export(run_folder: Path, out: Path | None, city: Path | None) -> None:
    """Write one step of RUN's agent as ONNX, with its recurrent state as input and output."""
    if not find_spec("onnxscript"):
        raise CitynavError("onnxscript is missing: install the extra `export`")
    if out and out.exists():
        raise CitynavError(f"{out} already exists: choose another name")
    import torch

    from citynav.agents.export import to_onnx
    from citynav.envs.goals import landmarks_xy_m
    from citynav.evaluation.policies import one_trained_agent
    from citynav.learning.run import open_run

    if torch.__version__ < "2.9":  # which compares as a version
        raise CitynavError(
            "exporting needs PyTorch 2.9 or later: copy the run to a machine with it"
        )
    run, pathway, metadata = open_run(run_folder), -1, {}
    if run.weights.is_mapped:
        raise CitynavError(f"{run_folder} holds the mapped agent, which is no network to export")
    if city or not run.weights.board:
        agent = one_trained_agent(run, torch.device("cpu"), city)
        task, pathway = agent.task, agent.pathway
        metadata = task.model_dump(include={"goal_code", "landmark_alpha_per_m", "goal_radius_m"})
        metadata["field_of_view_deg"] = run.config.view.field_of_view_deg
        if task.goal_code == "landmarks":
            places = agent.city.graph.frame.to_lat_lng(landmarks_xy_m(agent.city, task))
            metadata["landmarks"] = np.column_stack(places).tolist()
    out = out or run_folder / "agent.onnx"
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    replace_file(out, to_onnx(run.weights.build_network(), pathway, metadata))
    click.echo(out)
