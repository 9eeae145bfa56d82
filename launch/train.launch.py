"""Train a courier: the graph of `citynav train`, with its options as launch arguments."""

import shlex
from pathlib import Path

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, LogInfo, OpaqueFunction

from citynav.learning.runs.config import asked_layer, named_classes
from citynav.learning.runs.preparation import prepare_run
from citynav.ros.bringup.dds.shared_memory import check_shared_memory
from citynav.ros.bringup.displays import with_display
from citynav.ros.bringup.launch_files import city_folders, display_of, processes, rviz_argument
from citynav.ros.bringup.programs import check_namespace
from citynav.ros.bringup.training_graph import training_graph
from citynav.user_classes import trusting

OPTIONS = {
    "city": "The folder of the city to train in, or several as a YAML list: [a, b].",
    "visit": "Other pictures of the same streets to learn from: a city's folder, or a YAML list.",
    "hold_out": "The number of one of the city's own visits not to learn, or a YAML list.",
    "transfer_from": "A run whose network is frozen, so that only the new city's pathway learns.",
    "config": "A preset (default, mapped, robot, paper, unguided, gridworld) or a YAML file.",
    "set": "Settings to change, as KEY=VALUE with spaces between them.",
    "trust": "Classes of your own that a stored run names, as MODULE:CLASS with spaces between.",
    "minutes": "How long to train.",
    "steps": "How many agent steps to train on, in place of minutes.",
    "seed": "The run's seed.",
    "device": "auto, cpu or cuda.",
    "namespace": "Of the nodes; by default one that is the run's own.",
}
FLAGS = {
    "resume": "Go on from the run's newest checkpoint.",
    "accept_actors": "Also learn from actors.launch.py, on any host that can reach this one.",
}


def expanded(path: str | None) -> str | None:
    return path and str(Path(path).expanduser())


def start_nodes(context: LaunchContext) -> list[Action]:
    given = {name: value for name, value in context.launch_configurations.items() if value}
    config, assignments = expanded(given.get("config")), shlex.split(given.get("set", ""))
    named = named_classes(config, asked_layer(assignments))
    with trusting([*shlex.split(given.get("trust", "")), *named]):
        return trusted_nodes(context, given)


def trusted_nodes(context: LaunchContext, given: dict[str, str]) -> list[Action]:
    namespace = check_namespace(given["namespace"]) if "namespace" in given else None
    check_shared_memory()
    run = prepare_run(
        Path(given["out"]).expanduser(),
        expanded(given.get("config")),
        shlex.split(given.get("set", "")),
        given["resume"] == "true",
        cities=city_folders(given.get("city", "[]")),
        visits=city_folders(given.get("visit", "[]")),
        hold_out=tuple(given.get("hold_out", "").strip("[]").replace(",", " ").split()),
        transfer_from=expanded(given.get("transfer_from")),
        **{name: given.get(name) for name in ("minutes", "steps", "seed", "device")},
    )
    if run.config.agent == "mapped":
        return [LogInfo(msg="The map is made: there is nothing to train.")]
    nodes = training_graph(run, namespace, given["accept_actors"] == "true")
    return processes(with_display(nodes, display_of(context)))


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            DeclareLaunchArgument("out", description="The run's folder."),
            *(
                DeclareLaunchArgument(
                    name, default_value="false", choices=["true", "false"], description=description
                )
                for name, description in FLAGS.items()
            ),
            *(
                DeclareLaunchArgument(name, default_value="", description=description)
                for name, description in OPTIONS.items()
            ),
            rviz_argument(False),
            OpaqueFunction(function=start_nodes),
        ]
    )
