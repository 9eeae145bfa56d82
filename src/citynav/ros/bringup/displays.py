"""The programs that show a graph: the visualizer, and rviz2 or the operator's page."""

import shutil
from pathlib import PurePosixPath

from citynav.errors import CitynavError
from citynav.ros.bringup.launching import Display
from citynav.ros.bringup.programs import Command, NodeSpec, Program
from citynav.ros.interfaces.parameters import ViewerParameters, VisualizerParameters
from citynav.settings import CONFIG_FOLDER, validate


def check_display(display: Display) -> Display:
    """Resolves `auto` to rviz2 where that is installed, and otherwise to the browser."""
    if display == "rviz" and not shutil.which("rviz2"):
        raise CitynavError("rviz2 is not installed: use --display browser")
    if display == "auto":
        return "rviz" if shutil.which("rviz2") else "browser"
    return display


def visualizer(nodes: list[NodeSpec]) -> NodeSpec:
    """A visualizer for the first node's world, with the parameters that it shares with it."""
    shared = {
        name: value
        for node in nodes
        if node.prefix == nodes[0].prefix
        for name, value in node.parameters
        if value is not None and name in VisualizerParameters.model_fields
    }
    return nodes[0].beside("visualizer", validate(VisualizerParameters, shared), essential=False)


def screens(shown: NodeSpec, display: Display) -> list[Program]:
    """The viewer, rviz2 or nothing, to show the topics of the visualizer `shown`."""
    params, display = shown.parameters, check_display(display)
    assert isinstance(params, VisualizerParameters)
    if display == "none":
        return []
    if display == "browser":
        shared = params.model_dump(include={"city", "frame", "goal_radius_m"})
        return [shown.beside("viewer", ViewerParameters(**shared), essential=False)]
    config = CONFIG_FOLDER / ("gridworld.rviz" if params.board else "city.rviz")
    namespace = str(PurePosixPath(shown.namespace, shown.prefix))
    words = ["rviz2", "-d", str(config), "-f", params.frame]
    words += ["--ros-args", "-r", f"__ns:={namespace}"]
    return [Command("rviz2", namespace, words, shown.environment)]


def with_display(nodes: list[NodeSpec], display: Display) -> list[Program]:
    """Adds a visualizer and a screen to a training graph, unless `display` is none."""
    if display == "none":
        return [*nodes]
    shown = visualizer(nodes)
    return [*nodes, shown, *screens(shown, display)]
