"""`citynav eval`."""

from typing import Any

import click

from citynav.cli.options import (
    PATH,
    device_option,
    episodes_option,
    evaluation_seed_option,
    json_option,
    print_summary,
    trust_option,
)
from citynav.cli.pictures import change_option, print_scores, visit_option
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
