"""`citynav train` and `citynav actors`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from citynav.cli.options import DEVICE, PATH, SEED, device_option, display_option, trust_option
from citynav.machine import deferred_interrupts
from citynav.ros import require_ros
from citynav.settings import validate


@click.command(short_help="Train an agent, in cities or on GridWorld.")
@click.option("--out", required=True, type=PATH, help="The run's folder: new, unless resuming.")
@click.option(
    "--city",
    "cities",
    multiple=True,
    metavar="CITY",
    help="A city to train in; several train jointly.",
)
@click.option(
    "--visit",
    "visits",
    multiple=True,
    metavar="CITY",
    help="Other pictures of the same streets to learn from too; may be repeated.",
)
@click.option(
    "--hold-out",
    multiple=True,
    type=int,
    metavar="N",
    help="Do not learn CITY/visits/N, so that eval can score it as unseen; may be repeated.",
)
@click.option(
    "--transfer-from", metavar="RUN", help="Freeze its network, and add the new city to it."
)
@click.option(
    "--config",
    metavar="PRESET_OR_YAML",
    help="default, guided, mapped, robot, unguided, paper, gridworld, or a file.",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting; a run's config.yaml lists them all.",
)
@click.option(
    "--minutes",
    type=float,
    help="How long to learn, after the features (10 for the default preset).",
)
@click.option("--steps", type=int, help="How many agent steps to train on, in place of minutes.")
@click.option("--seed", type=SEED, help="The run's seed (0).")
@click.option("--device", type=DEVICE, help="auto, the default, means CUDA when there is a GPU.")
@click.option("--namespace", help="Of the nodes; by default one that is the run's own.")
@click.option(
    "--in-process", is_flag=True, help="One loop and no ROS; repeats exactly with --steps."
)
@click.option(
    "--resume",
    is_flag=True,
    help="Go on: to the planned end, for --minutes more, or to --steps in all.",
)
@click.option(
    "--accept-actors",
    is_flag=True,
    help="Also learn from `citynav actors`, on any host that can reach this one.",
)
@display_option("none")
@trust_option
def train(
    out: Path,
    config: str | None,
    assignments: tuple[str, ...],
    namespace: str | None,
    in_process: bool,
    resume: bool,
    accept_actors: bool,
    display: Any,
    **options: Any,
) -> None:
    """Train an agent, in cities or on GridWorld, with a ROS 2 node for each part.

    A node that dies is restarted. Ctrl-C saves a checkpoint and stops them all. Under
    `torchrun --no-python`, each process is one learner of the same model.

    \b
    citynav train --city town --out run --minutes 5 --set world.agents=64
    citynav train --city town --out map --config mapped
    citynav train --out run --resume --minutes 10
    citynav train --config gridworld --out grid
    """
    from citynav.learning.preparation import prepare_run
    from citynav.ros.bringup.training import run_training

    prepare = partial(prepare_run, out, config, assignments, resume, **options)
    how = in_process, namespace, accept_actors, display
    if (run := run_training(out, prepare, options["cities"], *how)) is None:
        return
    progress = run.progress
    if run.config.method == "mapped":
        click.echo(f"{out}: mapped in {progress.feature_seconds / 60:.1f} minutes", err=True)
        return
    spent = f"{progress.steps:,} steps and {progress.seconds / 60:.1f} minutes"
    if not progress.finished(run.config):
        state = f"saved after {spent}" if run.checkpoint else "stopped before training began"
        click.echo(f"{out}: {state}; go on with --resume", err=True)
        raise SystemExit(130)
    click.echo(f"{out}: finished after {spent}", err=True)


@click.command(short_help="Add actors to a training on this host or another.")
@click.argument("trainer", metavar="HOST")
@click.option(
    "--city",
    multiple=True,
    metavar="CITY",
    help="This host's copy of each of the run's cities, unless it lies where the trainer's does.",
)
@click.option(
    "--visit",
    multiple=True,
    metavar="CITY",
    help="The same for each --visit of the run.",
)
@click.option("--namespace", help="The trainer's, if its host has several that accept actors.")
@click.option(
    "--wait-s",
    type=float,
    default=60.0,
    help="How long to look for the trainer, at first and once it has gone.",
)
@device_option
@display_option("none")
@trust_option
def actors(display: Any, **options: object) -> None:
    """Add worlds and policies to the `citynav train --accept-actors` that runs on HOST.

    Both need the same ROS_DOMAIN_ID. The actors stop after the trainer, or on Ctrl-C, and the
    training goes on without them.
    """
    from citynav.ros.bringup.processes import run_graph
    from citynav.ros.bringup.remote_actors import RemoteActorOptions, remote_actor_graph

    require_ros()
    nodes = remote_actor_graph(validate(RemoteActorOptions, options), display)
    with deferred_interrupts() as interrupted:
        run_graph(nodes, interrupted)
