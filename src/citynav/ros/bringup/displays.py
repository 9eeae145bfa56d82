"""The programs that show a running graph."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

from citynav.errors import CitynavError
from citynav.ros.bringup.programs import NodeSpec, Program
from citynav.ros.interfaces.parameters import ViewerParameters, VisualizerParameters
from citynav.settings import CONFIG_FOLDER, validate

Display = Literal["auto", "rviz", "browser", "none"]


@dataclass(frozen=True)
class Rviz:
    namespace: str
    config: str
    frame: str
    environment: Mapping[str, str] = field(default_factory=dict)
    label: str = "rviz2"
    essential: bool = False
    restartable: bool = False

    @property
    def command(self) -> list[str]:
        shown = ["-d", str(CONFIG_FOLDER / self.config), "-f", self.frame]
        return ["rviz2", *shown, "--ros-args", "-r", f"__ns:={self.namespace}"]


def check_display(display: Display) -> Display:
    """`auto` is rviz2 where it is installed, and otherwise a page in the browser."""
    if display == "rviz" and not shutil.which("rviz2"):
        raise CitynavError("rviz2 is not installed: use --display browser")
    if display == "auto":
        return "rviz" if shutil.which("rviz2") else "browser"
    return display


def visualizer(world: list[NodeSpec]) -> NodeSpec:
    """For the world whose node comes first in `world`, and its courier."""
    first = world[0]
    told = {
        name: value
        for node in world
        if node.prefix == first.prefix
        for name, value in node.parameters
        if value is not None
    }
    known = {name: told[name] for name in VisualizerParameters.model_fields.keys() & told.keys()}
    given = validate(VisualizerParameters, known)
    return first.beside("visualizer", given, essential=False)


def screens(shown: NodeSpec, display: Display) -> list[Program]:
    """What puts a visualizer's topics before a person."""
    assert isinstance(shown.parameters, VisualizerParameters)
    display = check_display(display)
    if display == "browser":
        shared = shown.parameters.model_dump(include={"city", "frame", "goal_radius_m"})
        return [shown.beside("viewer", ViewerParameters(**shared), essential=False)]
    config = "gridworld.rviz" if shown.parameters.board else "city.rviz"
    namespace = str(PurePosixPath(shown.namespace, shown.prefix))
    rviz = Rviz(namespace, config, shown.parameters.frame, shown.environment)
    return [rviz] if display == "rviz" else []


def with_display(nodes: list[NodeSpec], display: Display) -> list[Program]:
    """A training graph, which has no visualizer unless it is to be shown."""
    if display == "none":
        return [*nodes]
    shown = visualizer(nodes)
    return [*nodes, shown, *screens(shown, display)]
