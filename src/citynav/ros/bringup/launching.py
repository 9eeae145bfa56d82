"""The launch files' arguments, and running the graph that their text asks for."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from citynav.bounded_yaml import parse_yaml
from citynav.errors import parsing
from citynav.learning.config import asked_layer, named_classes
from citynav.learning.preparation import prepare_run
from citynav.machine import deferred_interrupts
from citynav.ros.bringup.driving import DriveOptions, RobotOptions, drive_graph, robot_graph
from citynav.ros.bringup.processes import hand_over, run_graph
from citynav.ros.bringup.programs import Program, check_namespace
from citynav.ros.bringup.remote_actors import RemoteActorOptions, remote_actor_graph
from citynav.ros.bringup.training import Display, training_graph, with_display
from citynav.ros.dds import check_shared_memory
from citynav.settings import Settings, validate
from citynav.user_classes import trusting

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
_GRAPHS: dict[str, Callable[[Any, Display], list[Program]]] = {
    "drive": drive_graph,
    "robot": robot_graph,
    "actors": remote_actor_graph,
}
_PATHS = ("run", "city", "record", "visit", "goal_photo")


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


def launch(graph: str, given: Mapping[str, str]) -> None:
    """`given` has the arguments that are not empty."""
    display: Display = "auto" if _is_set(given, "rviz") else "none"
    trust = _words(given, "trust")
    if graph == "train":
        trust += named_classes(_expanded(given.get("config")), asked_layer(_words(given, "set")))
    with trusting(trust):
        if graph == "train":
            programs = _training_programs(given, display)
        else:
            programs = _GRAPHS[graph](_options(graph, given), display)
    if not programs:
        print("The map is made: there is nothing to train.")
        return
    if graph in ("drive", "robot"):
        hand_over(programs, None, partial(_prefix, given))
    with deferred_interrupts() as interrupted:
        run_graph(programs, interrupted, partial(_prefix, given))


def _training_programs(given: Mapping[str, str], display: Display) -> list[Program]:
    namespace = check_namespace(given["namespace"]) if "namespace" in given else None
    check_shared_memory()
    named: dict[str, Any] = {key: given.get(key) for key in ("minutes", "steps", "seed", "device")}
    run = prepare_run(
        Path(given["out"]).expanduser(),
        _expanded(given.get("config")),
        _words(given, "set"),
        _is_set(given, "resume"),
        cities=_folders(given, "city"),
        visits=_folders(given, "visit"),
        hold_out=tuple(given.get("hold_out", "").strip("[]").replace(",", " ").split()),
        transfer_from=_expanded(given.get("transfer_from")),
        **named,
    )
    if run.config.method == "mapped":
        return []
    return with_display(training_graph(run, namespace, _is_set(given, "accept_actors")), display)


def _options(graph: str, given: Mapping[str, str]) -> Any:
    values: dict[str, Any] = {}
    for name in OPTIONS[graph].model_fields.keys() & given.keys():
        if name in ("set", "remap", "trust"):
            values[name] = _words(given, name)
        elif graph == "actors" and name in ("city", "visit"):
            values[name] = _folders(given, name)
        else:
            values[name] = Path(given[name]).expanduser() if name in _PATHS else given[name]
    return validate(OPTIONS[graph], values)


def _prefix(given: Mapping[str, str], program: Program) -> Sequence[str]:
    """What `ros2 launch --launch-prefix` puts before the program's command."""
    with parsing("launch-prefix-filter"):
        is_chosen = re.match(given.get("launch-prefix-filter", ""), program.label)
    return _words(given, "launch-prefix") if is_chosen else ()


def _is_set(given: Mapping[str, str], name: str) -> bool:
    return given.get(name, "").lower() == "true"


def _words(given: Mapping[str, str], name: str) -> list[str]:
    with parsing(name):
        return shlex.split(given.get(name, ""))


def _folders(given: Mapping[str, str], name: str) -> tuple[str, ...]:
    """From one folder, or a YAML list of them."""
    text = given.get(name, "[]")
    folders = parse_yaml(text, name, as_text=True) if text.startswith("[") else [text]
    with parsing(name):
        return tuple(str(Path(folder).expanduser()) for folder in folders)


def _expanded(path: str | None) -> str | None:
    return path and str(Path(path).expanduser())
