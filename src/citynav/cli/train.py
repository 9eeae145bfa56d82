"""`citynav train`."""

from importlib.util import find_spec
from pathlib import Path

import click

from citynav.cli.options import DEVICE, PATH, SEED
from citynav.errors import CitynavError
from citynav.signals import deferred_interrupts


@click.command()
@click.option("--out", required=True, type=PATH, help="The run's folder: new, unless resuming.")
@click.option(
    "--city",
    "cities",
    multiple=True,
    metavar="CITY",
    help="A city to train in; several train jointly.",
)
@click.option(
    "--transfer-from", metavar="RUN", help="Freeze its network, and add the new city to it."
)
@click.option(
    "--config",
    metavar="PRESET_OR_YAML",
    help="default (guided), robot, unguided, paper, gridworld, or a file.",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting; a run's config.yaml lists them all.",
)
@click.option("--minutes", type=float, help="How long to train (20 for the default preset).")
@click.option("--steps", type=int, help="How many agent steps to train on, in place of minutes.")
@click.option("--seed", type=SEED, help="The run's seed (0).")
@click.option("--device", type=DEVICE, help="auto, the default, means CUDA when there is a card.")
@click.option("--namespace", help="Of the nodes; by default one that is the run's own.")
@click.option(
    "--in-process", is_flag=True, help="One loop and no ROS; repeats exactly with --steps."
)
@click.option(
    "--resume",
    is_flag=True,
    help="Go on: to the planned end, for --minutes more, or to --steps in all.",
)
def train(
    out: Path,
    config: str | None,
    assignments: tuple[str, ...],
    namespace: str | None,
    in_process: bool,
    resume: bool,
    **options: object,
) -> None:
    """Train an agent, in cities or on GridWorld, with a ROS 2 node for each part.

    Ctrl-C saves a checkpoint and stops them all.
    """
    from citynav.learning.in_process import train_in_process
    from citynav.learning.preparation import prepare_run
    from citynav.learning.run import open_run
    from citynav.ros.graph import check_namespace, check_shared_memory, training_graph
    from citynav.ros.processes import run_graph

    if not in_process and find_spec("rclpy") is None:
        raise CitynavError(
            "rclpy is missing: install the extra `ros`, source ROS 2, or use --in-process"
        )
    namespace = namespace and check_namespace(namespace)
    if not in_process:
        check_shared_memory()
    run = prepare_run(out, config, assignments, resume, **options)
    with deferred_interrupts() as interrupted:
        if in_process:
            train_in_process(run, interrupted)
        else:
            nodes = training_graph(run, namespace or None)
            check_shared_memory(len(nodes))
            click.echo(f"topics are under {nodes[0].namespace}", err=True)
            run_graph(nodes, interrupted)
    run = open_run(out)
    progress = run.progress
    spent = f"{progress.steps:,} steps and {progress.seconds / 60:.1f} minutes"
    if not progress.finished(run.config):
        state = f"saved after {spent}" if run.checkpoint else "stopped before training began"
        click.echo(f"{out}: {state}; go on with --resume", err=True)
        raise SystemExit(130)
    click.echo(f"{out}: finished after {spent}", err=True)
