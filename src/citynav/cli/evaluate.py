"""The commands that measure or export an agent: eval, report, export, experiments and bench."""

import logging
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np

from citynav.cli.options import (
    PATH,
    SEED,
    device_option,
    finite,
    json_option,
    print_summary,
    trust_option,
)
from citynav.errors import CitynavError
from citynav.files import replace_file
from citynav.ros import require_ros
from citynav.settings import validate

_PARTS = ("simulator", "inference", "learner", "in_process", "nodes")
_TABLES = ["architectures", "goal-codes", "held-out", "transfer", "probes"]
_DIGITS = {
    "oracle_ratio": 3,
    "oracle_ratio_stderr": 3,
    "goal_reward": 1,
    "fail_rate": 3,
    "half_trip_steps": 1,
    "spl": 3,
}
_episodes_option = click.option(
    "--episodes",
    type=click.IntRange(1, 10_000),
    default=64,
    help="To score on; 1000 steps each in a city.",
)
_seed_option = click.option(
    "--seed", type=SEED, default=0, help="No evaluation seed is ever trained on."
)
_visit_option = click.option(
    "--visit",
    "visits",
    multiple=True,
    type=PATH,
    metavar="CITY",
    help="Score on this city's pictures of the same streets.",
)
_change_option = click.option(
    "--change",
    "changes",
    multiple=True,
    metavar="NAME",
    help="Score on changed views: exposure, colour, grey, noise, blur, tilt, occlusion or sky;"
    " all for each in turn, mixed for one an episode, blank for no picture.",
)


@click.command("eval", short_help="Score a run, or a baseline, against the oracle.")
@click.argument("subject", metavar="RUN|oracle|heuristic")
@click.option(
    "--city",
    "cities",
    multiple=True,
    type=PATH,
    help="For a baseline; or some of a run's cities, or those that moved.",
)
@_visit_option
@_change_option
@_episodes_option
@_seed_option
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
def evaluate(subject: str, as_json: bool, **values: Any) -> None:
    """Score a run, or a baseline, against the oracle on the same starts and goals.

    The score is oracle_ratio: the mean goal reward over the oracle's. For a run in several cities
    it is the mean over them, and each city's own follows.

    With --visit or --change it is the mean over those pictures, which the agent never saw, beside
    the score of the same episodes on the training pictures. With both, changes apply to the visits.
    """
    from citynav.evaluation.scoring import BASELINES, ScoringOptions, score_policy, score_run
    from citynav.learning.run import open_run

    options = validate(ScoringOptions, values)
    is_baseline = subject in BASELINES
    scores = (
        score_policy(subject, options) if is_baseline else score_run(open_run(subject), options)
    )
    if as_json or not (options.visits or options.changes):
        print_summary(scores.summary, as_json)
    else:
        _print_scores(scores.summary)
    if scores.summary.get("unseen_sets") == 0:
        click.echo("none of these pictures count as unseen, so neither does the score", err=True)
    if options.animation:
        replace_file(options.animation, scores.animate())
        click.echo(f"the animation is {options.animation}", err=True)


def _print_scores(summary: Mapping[str, Any]) -> None:
    """Print the main measures, and then a row for each set of pictures."""
    training = summary["training_pictures"]
    print_summary({name: v for name, v in summary.items() if not isinstance(v, Mapping)}, False)
    if probes := {name: value for name, value in training.items() if name not in summary}:
        print_summary({"training_pictures": probes}, False)
    for title, scores in {"pictures": summary, **summary.get("cities", {})}.items():
        rows = list(_rows(scores))
        width = max(len(title), *(len(label) for label, _, _ in rows))
        click.echo(f"\n{title:{width}}  {'  '.join(name.rjust(5) for name in _DIGITS)}")
        for label, measures, remark in rows:
            cells = (_cell(name, measures[name]) for name in _DIGITS)
            click.echo(f"{label:{width}}  {'  '.join(cells)}  {remark}".rstrip())


def _rows(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    if summary["unseen_sets"]:
        yield "unseen, mean", summary, ""
    yield "training pictures", summary["training_pictures"], ""
    for folder, visit in summary["visits"].items():
        remark = f"covers {visit['coverage']:.1%} of the city"
        if visit["coverage"] < 1:
            remark += f"; {visit['uncovered_steps']:.1%} of the steps had no picture"
        yield folder, visit, remark if visit["unseen"] else f"not unseen: trained on; {remark}"
        yield from ((f"  + {name}", each, "") for name, each in visit["changes"].items())
    for name, measures in summary["changes"].items():
        if name == "blank":
            yield name, measures, "a control: not in the mean"
        elif not summary["visits"]:
            yield name, measures, ""


def _cell(name: str, value: float | None) -> str:
    return ("-" if value is None else f"{value:.{_DIGITS[name]}f}").rjust(len(name))


@click.command(short_help="Write a page of scores, curves and maps.")
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="The page; by default report.html in the first run.")
@click.option("--city", "moved", multiple=True, type=PATH, help="Where a run's city has moved to.")
@_visit_option
@_change_option
@click.option("--no-probes", is_flag=True, help="Leave out the probes, which are slow.")
@click.option(
    "--no-animation",
    "--no-animations",
    is_flag=True,
    help="Leave out the animations, which are most of the page's size.",
)
@_episodes_option
@_seed_option
@device_option
@trust_option
def report(
    folders: tuple[Path, ...],
    changes: tuple[str, ...],
    no_probes: bool,
    no_animation: bool,
    episodes: int,
    seed: int,
    **others: Any,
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
    click.echo(write_report(folders, options, **others))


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


@click.command(short_help="Measure speed and memory on this machine.")
@click.option("--city", metavar="CITY", help="By default a generated town of 1,000 nodes.")
@click.option("--config", metavar="PRESET_OR_YAML", default="paper", help="The training to time.")
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change one of its settings."
)
@click.option(
    "--part",
    "parts",
    multiple=True,
    type=click.Choice(_PARTS),
    help="Time only these. By default all, and the nodes if there is rclpy.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.1, 3600),
    default=10.0,
    callback=finite,
    help="For each part. A whole training runs four times as long.",
)
@device_option
@json_option
@trust_option
def bench(as_json: bool, **options: Any) -> None:
    """Measure agent steps a second, and peak memory, in about three minutes.

    The simulator, inference and the learner are each timed alone on one core. Then whole
    trainings, in process and through the nodes, get every core. A survey is not timed.

    The agent is untrained, so half its views repeat. A good one's hardly do: to time that,
    --set learner.reuse_features=false.
    """
    from citynav.evaluation.bench import run_bench

    if "nodes" in options["parts"]:
        require_ros()
    print_summary(run_bench(**options), as_json)


@click.command(short_help="Repeat the paper's experiments.")
@click.argument("out", type=PATH)
@click.option(
    "--source", type=PATH, help="Manhattan's nodes.txt and links.txt, to cut four regions from."
)
@click.option("--nodes", type=click.IntRange(100), default=600, help="In each region of --source.")
@click.option(
    "--city",
    "cities",
    multiple=True,
    type=PATH,
    help="Your own, in place of --source; the first is the target.",
)
@click.option(
    "--visit", type=PATH, help="Of the target, to score on; with --source, an overcast day."
)
@click.option("--table", "tables", multiple=True, type=click.Choice(_TABLES), help="Only these.")
@click.option("--config", default="default", metavar="PRESET_OR_YAML", help="Of every run.")
@click.option("--steps", type=click.IntRange(1), default=500_000, help="For each city of a run.")
@click.option(
    "--seeds", type=click.IntRange(1, 100), default=1, help="Repeat with seeds 0, 1 and so on."
)
@click.option("--jobs", type=click.IntRange(1, 256), help="Runs at once; by default one a core.")
@_episodes_option
@device_option
@trust_option
def experiments(**options: Any) -> None:
    """Repeat the paper's experiments in the folder OUT, and write their tables to results.md.

    Give the same command again to go on after an interruption, or to add tables or seeds.
    """
    from citynav.evaluation.experiments import run_experiments

    click.echo(run_experiments(**options))
