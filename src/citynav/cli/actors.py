"""`citynav actors`."""

from typing import Any

import click

from citynav.cli.options import device_option, display_option, trust_option
from citynav.ros import require_ros
from citynav.settings import validate
from citynav.signals import deferred_interrupts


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
