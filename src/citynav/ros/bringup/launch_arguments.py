"""The launch files' arguments, as `DeclareLaunchArgument` takes them."""

from typing import Any

from citynav.ros.bringup.driving_options import DriveOptions, RobotOptions
from citynav.ros.bringup.remote_actors import RemoteActorOptions
from citynav.settings import Settings

OPTIONS: dict[str, type[Settings]] = {
    "drive": DriveOptions,
    "robot": RobotOptions,
    "actors": RemoteActorOptions,
}
_TRAIN_OPTIONS = {
    "city": "The folder of the city to train in, or several as a YAML list: [a, b].",
    "visit": "Other pictures of the same streets to learn from: a city's folder, or a YAML list.",
    "hold_out": "The number of one of the city's own visits not to learn, or a YAML list.",
    "transfer_from": "A run whose network is frozen, so that only the new city's pathway learns.",
    "config": "default, guided, mapped, robot, paper, unguided, gridworld, or a YAML file.",
    "set": "Settings to change, as KEY=VALUE with spaces between them.",
    "trust": "Classes of your own that a stored run names, as MODULE:CLASS with spaces between.",
    "minutes": "How long to train.",
    "steps": "How many agent steps to train on, in place of minutes.",
    "seed": "The run's seed.",
    "device": "auto, cpu or cuda.",
    "namespace": "Of the nodes; by default one that is the run's own.",
}
_TRAIN_FLAGS = {
    "resume": "Go on from the run's newest checkpoint.",
    "accept_actors": "Also learn from actors.launch.py, on any host that can reach this one.",
}


def declarations(graph: str) -> dict[str, dict[str, Any]]:
    """By name. An argument without a `default_value` must be given."""
    arguments: dict[str, dict[str, Any]] = {}
    if graph == "train":
        arguments["out"] = {"description": "The run's folder."}
        arguments |= {name: _flag(text, False) for name, text in _TRAIN_FLAGS.items()}
        for name, text in _TRAIN_OPTIONS.items():
            arguments[name] = {"description": text, "default_value": ""}
    else:
        for name, field in OPTIONS[graph].model_fields.items():
            default = None if field.is_required() else str(field.default or "")
            arguments[name] = {"description": field.description, "default_value": default}
    shown = "Show it in rviz2, or in the browser where there is no rviz2."
    return arguments | {"rviz": _flag(shown, graph == "drive")}


def _flag(description: str, default: bool) -> dict[str, Any]:
    choices = ["true", "false", "True", "False"]
    return {"description": description, "default_value": str(default).lower(), "choices": choices}
