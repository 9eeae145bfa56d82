"""Train a courier: the graph of `citynav train`, with its options as launch arguments."""

import shlex
from pathlib import Path

import yaml
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, LogInfo, OpaqueFunction, Shutdown
from launch.events.process import ProcessExited

from citynav.learning.preparation import prepare_run
from citynav.ros.graph import (
    ENVIRONMENT,
    GRACE_S,
    check_namespace,
    check_shared_memory,
    training_graph,
)

OPTIONS = {
    "city": "The folder of the city to train in, or several as a YAML list: [a, b].",
    "transfer_from": "A run whose network is frozen, so that only the new city's pathway learns.",
    "config": "A preset (default, robot, paper, unguided, gridworld) or a YAML file.",
    "set": "Settings to change, as KEY=VALUE with spaces between them.",
    "minutes": "How long to train.",
    "steps": "How many agent steps to train on, in place of minutes.",
    "seed": "The run's seed.",
    "device": "auto, cpu or cuda.",
    "namespace": "Of the nodes; by default one that is the run's own.",
}


def on_exit(event: ProcessExited, context: LaunchContext) -> list[Action]:
    if event.returncode and not context.is_shutdown:
        # Only an exception makes `ros2 launch` itself exit with a failure.
        raise RuntimeError(f"{event.process_name} failed with status {event.returncode}")
    return [] if context.is_shutdown else [Shutdown(reason=f"{event.process_name} has finished")]


def expanded(path: str | None) -> str | None:
    return path and str(Path(path).expanduser())


def start_nodes(context: LaunchContext) -> list[Action]:
    given = {name: value for name, value in context.launch_configurations.items() if value}
    namespace = check_namespace(given["namespace"]) if "namespace" in given else None
    check_shared_memory()
    city = given.get("city", "[]")
    cities = yaml.load(city, yaml.BaseLoader) if city.startswith("[") else [city]
    run = prepare_run(
        Path(given["out"]).expanduser(),
        expanded(given.get("config")),
        shlex.split(given.get("set", "")),
        given["resume"] == "true",
        cities=tuple(map(expanded, cities)),
        transfer_from=expanded(given.get("transfer_from")),
        **{name: given.get(name) for name in ("minutes", "steps", "seed", "device")},
    )
    nodes = training_graph(run, namespace)
    check_shared_memory(len(nodes))
    processes = [
        ExecuteProcess(
            cmd=node.command,
            name=node.label.replace("/", "."),
            additional_env=ENVIRONMENT,
            output="screen",
            sigterm_timeout=str(GRACE_S),
            on_exit=on_exit,
        )
        for node in nodes
    ]
    return [LogInfo(msg=f"topics are under {nodes[0].namespace}"), *processes]


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            DeclareLaunchArgument("out", description="The run's folder."),
            DeclareLaunchArgument(
                "resume",
                default_value="false",
                choices=["true", "false"],
                description="Go on from the run's newest checkpoint.",
            ),
            *(
                DeclareLaunchArgument(name, default_value="", description=description)
                for name, description in OPTIONS.items()
            ),
            OpaqueFunction(function=start_nodes),
        ]
    )
