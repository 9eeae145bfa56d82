"""`citynav train` and `citynav actors`."""

import click

from citynav.cli.options import display_option, options_of, trust_option
from citynav.machine import deferred_interrupts
from citynav.ros import require_ros
from citynav.ros.bringup.launching import Display, RemoteActorOptions, TrainOptions
from citynav.settings import validate


@click.command(short_help="Train an agent, in cities or on GridWorld.")
@options_of(TrainOptions)
@click.option(
    "--in-process", is_flag=True, help="One loop and no ROS; repeats exactly with --steps."
)
@display_option("none")
@trust_option
def train(in_process: bool, display: Display, **values: object) -> None:
    """Train an agent, in cities or on GridWorld, with a ROS 2 node for each part.

    A node that dies is restarted. Ctrl-C saves a checkpoint and stops them all. Under
    `torchrun --no-python`, each process is one learner of the same model.

    \b
    citynav train --city town --out run --minutes 5 --set world.agents=64
    citynav train --city town --out map --config mapped
    citynav train --out run --resume --minutes 10
    citynav train --config gridworld --out grid
    """
    from citynav.ros.bringup import training

    options = validate(TrainOptions, values)
    if (run := training.train(options, display, in_process)) is None:
        return
    out, progress = options.out, run.progress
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
@options_of(RemoteActorOptions, "trainer")
@display_option("none")
@trust_option
def actors(display: Display, **options: object) -> None:
    """Add worlds and policies to the `citynav train --accept-actors` that runs on HOST.

    Both need the same ROS_DOMAIN_ID. The actors stop after the trainer, or on Ctrl-C, and the
    training goes on without them.
    """
    from citynav.ros.bringup.processes import run_graph
    from citynav.ros.bringup.remote_actors import remote_actor_graph

    require_ros()
    nodes = remote_actor_graph(validate(RemoteActorOptions, options), display)
    with deferred_interrupts() as interrupted:
        run_graph(nodes, interrupted)
