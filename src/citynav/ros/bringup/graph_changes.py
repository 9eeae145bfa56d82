"""Applying `--set`, `--remap`, `--display` and `--record` to a driving graph."""

import re
from dataclasses import replace
from typing import Any

from citynav.envs.goals import CodeSettings
from citynav.errors import CitynavError
from citynav.learning.config import assignments_layer
from citynav.ros.bringup.displays import Display, screens, visualizer
from citynav.ros.bringup.driving_options import DrivingOptions
from citynav.ros.bringup.programs import NodeSpec, Program, check_bag
from citynav.ros.interfaces import parameters
from citynav.settings import validate
from citynav.user_classes import trusted

_TOPIC = r"/?[A-Za-z][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*"
# A parameter that is set on one node, and the others that must then agree with it.
_FOLLOWERS = {
    ("driver", "stamped"): ("watchdog", "robot_sim"),
    ("driver", "base_frame"): ("watchdog", "localiser"),
    ("sensors", "max_age_s"): ("driver",),
    ("courier", "frame"): ("localiser", "nav2_actions", "robot_sim"),
}


def completed(nodes: list[NodeSpec], options: DrivingOptions, display: Display) -> list[Program]:
    """With the user's changes, a visualizer, a screen and a recorder."""
    for remap in options.remap:
        if not re.fullmatch(f"{_TOPIC}:={_TOPIC}", remap):
            raise CitynavError(f"--remap {remap}: expected FROM:=TO, with two topics' names")
    changes = _changes(options, nodes)
    nodes = [node.trusting(trusted()) for node in nodes]
    nodes = [replace(_changed(node, changes), remaps=options.remap + node.remaps) for node in nodes]
    shown = _changed(visualizer(nodes), changes)
    extras = screens(shown, display)
    if options.record:
        out = str(check_bag(options.record).resolve())
        recorder = nodes[0].beside("recorder", parameters.RecorderParameters(out=out))
        extras.append(replace(recorder, restartable=False))
    extras = [_changed(each, changes) if isinstance(each, NodeSpec) else each for each in extras]
    programs = [*nodes, shown, *extras]
    if unknown := changes.keys() - {program.label for program in programs}:
        names = ", ".join(each.label for each in programs if isinstance(each, NodeSpec))
        raise CitynavError(f"--set {min(unknown)}: no such node; the nodes are {names}")
    return programs


def _changes(options: DrivingOptions, nodes: list[NodeSpec]) -> dict[str, Any]:
    """The parameters to change, by node."""
    changes = assignments_layer(options.set)
    for name, change in changes.items():
        if not isinstance(change, dict):
            raise CitynavError(f"--set {name}: expected {name}.NAME=VALUE")
    if learned := changes.get("courier", {}).keys() & CodeSettings.model_fields.keys():
        raise CitynavError(f"--set courier.{min(learned)}: the agent knows only its own goal code")
    for (leader, name), followers in _FOLLOWERS.items():
        if (value := changes.get(leader, {}).get(name, "auto")) != "auto":
            for follower in {node.name for node in nodes}.intersection(followers):
                changes.setdefault(follower, {}).setdefault(name, value)
    return changes


def _changed(node: NodeSpec, changes: dict[str, Any]) -> NodeSpec:
    change = changes.get(node.name, {})
    try:
        return replace(
            node, parameters=validate(type(node.parameters), dict(node.parameters) | change)
        )
    except CitynavError as error:
        raise CitynavError(f"--set {node.name}: {error}") from error
