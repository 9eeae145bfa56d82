"""Write docs/settings.md from the definitions of the settings and of the nodes' parameters."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from inspect import isclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from citynav.envs.grid import Board
from citynav.learning.config import RunConfig, config_layer
from citynav.ros.interfaces import base_parameters, parameters
from citynav.settings import Settings

PAGE = Path(__file__).with_name("settings.md")
NODES = {
    "streetlearn": parameters.StreetLearnParameters,
    "gridworld": parameters.GridWorldParameters,
    "courier": parameters.CourierParameters,
    "policy": parameters.PolicyParameters,
    "trainer": parameters.TrainerParameters,
    "visualizer": parameters.VisualizerParameters,
    "viewer": parameters.ViewerParameters,
    "recorder": parameters.RecorderParameters,
}
ROBOT_NODES = {
    "sensors": parameters.SensorsParameters,
    "localiser": parameters.LocaliserParameters,
    "courier": parameters.RobotCourierParameters,
    "driver": parameters.DriverParameters,
    "watchdog": base_parameters.WatchdogParameters,
    "nav2_actions": parameters.Nav2ActionsParameters,
    "robot_sim": parameters.RobotSimParameters,
}
TEXT = """# Settings and parameters

These tables are generated from the code by `make docs`.

## Training

Change a setting with `--set KEY=VALUE` or in [a file](training.md). The values are those of preset
`default`. Where that leaves a group out, they are the ones that the group starts with.

{training}

## Nodes

These are the ROS parameters of [the nodes](nodes.md). Lists and groups are given as YAML text.

{nodes}

## Robot

Change a parameter of [a robot's nodes](robot.md) with `--set NODE.NAME=VALUE`.

{robot}
"""


def group_of(field: FieldInfo) -> type[Settings] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    if isinstance(field.default, tuple) or Board in kinds:  # a board has a page of its own
        return None
    return next((kind for kind in kinds if isclass(kind) and issubclass(kind, Settings)), None)


def shown(value: Any) -> str:
    if isinstance(value, Settings) or value in ("", (), {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(to_jsonable_python(value))}`"


def default(field: FieldInfo) -> str:
    return (
        "required" if field.is_required() else shown(field.get_default(call_default_factory=True))
    )


def meaning(field: FieldInfo) -> str:
    """Its description, and its choices unless that names them all."""
    text = field.description
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) < 2 or all(choice in text for choice in choices):
        return text
    return f"{text} It is {', '.join(map(shown, choices[:-1]))} or {shown(choices[-1])}."


def table(header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in rows]
    return "\n".join([f"| {header} |", "|---" * (header.count("|") + 1) + "|", *lines])


def settings(
    kind: type[Settings], preset: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, FieldInfo, str]]:
    """Each setting's key, its definition and its value."""
    for name, field in kind.model_fields.items():
        if group := group_of(field):
            yield from settings(group, preset.get(name) or {}, f"{prefix}{name}.")
        else:
            yield prefix + name, field, shown(preset[name]) if name in preset else default(field)


def node_tables(nodes: dict[str, type[Settings]], keys: dict[tuple[str, str], str]) -> str:
    """Parameters that several nodes share stand once. `keys` names those that are settings too."""
    owners, parts = defaultdict(list), []
    for node, kind in nodes.items():
        for name, field in kind.model_fields.items():
            if (name, field.description) not in keys:
                owners[f"`{name}`", default(field), meaning(field)].append(node)
    shared = [
        (name, "all" if len(some) == len(nodes) else ", ".join(some), value, text)
        for (name, value, text), some in owners.items()
        if len(some) > 1
    ]
    parts.append(table("Shared parameter | Nodes | Default | Meaning", shared))
    for node, kind in nodes.items():
        parts.append(f"### `{node}`")
        same = [keys.get((name, field.description)) for name, field in kind.model_fields.items()]
        if names := ", ".join(f"`{key.rpartition('.')[2]}`" for key in same if key):
            parts.append(f"It takes these [settings](#training) too: {names}.")
        if own := [row for row, some in owners.items() if some == [node]]:
            parts.append(table("Parameter | Default | Meaning", own))
    return "\n\n".join(parts)


def page() -> str:
    found = list(settings(RunConfig, config_layer("default")))
    rows = ((f"`{key}`", value, meaning(field)) for key, field, value in found)
    keys = {
        (key.rpartition(".")[2], field.description): key for key, field, _ in found if "." in key
    }
    return TEXT.format(
        training=table("Setting | Value | Meaning", rows),
        nodes=node_tables(NODES, keys),
        robot=node_tables(ROBOT_NODES, keys),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
