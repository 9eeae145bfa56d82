"""The options of each graph, from which both its command and its launch file are made.

A field's alias, or else its name, is the option's name. Its title stands for the value in `--help`.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import ConfigDict, Field
from pydantic.fields import FieldInfo

from citynav.bounded_yaml import parse_yaml
from citynav.errors import parsing
from citynav.settings import Settings, validate

Display = Literal["auto", "rviz", "browser", "none"]
_Device = Literal["auto", "cpu", "cuda"]
# A launch argument is one text. These hold words, and the other lists are YAML.
_WORD_LISTS = ("set", "remap", "trust")
_PATHS = ("run", "out", "city", "visit", "record", "goal_photo", "config", "transfer_from")


class GraphOptions(Settings):
    model_config = ConfigDict(populate_by_name=True)
    trust: tuple[str, ...] = ()
    """A class of your own, as MODULE:CLASS, that a stored run names and that may be imported."""


class TrainOptions(GraphOptions):
    out: Path
    """The run's folder: new, unless resuming."""
    cities: tuple[str, ...] = Field(default=(), alias="city", title="CITY")
    """A city to train in; several train jointly."""
    visits: tuple[str, ...] = Field(default=(), alias="visit", title="CITY")
    """Other pictures of the same streets to learn from too."""
    hold_out: tuple[int, ...] = Field(default=(), title="N")
    """Do not learn CITY/visits/N, so that eval can score it as unseen."""
    transfer_from: str | None = Field(default=None, title="RUN")
    """Freeze this run's network, and add the new city to it."""
    config: str | None = Field(default=None, title="PRESET_OR_YAML")
    """default, guided, mapped, robot, unguided, paper, gridworld, or a file."""
    assignments: tuple[str, ...] = Field(default=(), alias="set", title="KEY=VALUE")
    """Change a setting, as KEY=VALUE; a run's config.yaml lists them all."""
    minutes: float | None = None
    """How long to learn, after the features (10 for the default preset)."""
    steps: int | None = None
    """How many agent steps to train on, in place of minutes."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """The run's seed (0)."""
    device: _Device | None = None
    """auto, the default, means cuda when there is a GPU and otherwise cpu."""
    namespace: str | None = None
    """The nodes' namespace; by default one that is the run's own."""
    resume: bool = False
    """Go on: to the planned end, for so many minutes more, or to so many steps in all."""
    accept_actors: bool = False
    """Also learn from remote actors, on any host that can reach this one."""


class RemoteActorOptions(GraphOptions):
    trainer: str = Field(min_length=1)
    """The name or IPv4 address of the host on which a trainer accepts actors."""
    city: tuple[str, ...] = Field(default=(), title="CITY")
    """This host's copy of each of the run's cities, unless it lies where the trainer's does."""
    visit: tuple[str, ...] = Field(default=(), title="CITY")
    """This host's copy of each visit that the run was given."""
    namespace: str | None = None
    """The trainer's namespace, if its host has several that accept actors."""
    wait_s: float = Field(default=60.0, gt=0, le=86_400)
    """How long to look for the trainer, at first and once it has gone."""
    device: _Device = "auto"
    """auto means cuda when there is a GPU, and otherwise cpu."""


class DrivingOptions(GraphOptions):
    run: Path
    """A trained run's folder."""
    city: Path | None = None
    """The city, if it has moved or the run knows several."""
    stops: Any = ()  # checked as `Stops` once the graph is planned, to keep `--help` quick
    """Goals to visit in turn: a CSV file of latitudes and longitudes."""
    goal: str = ""
    """The name of a place to go to, in place of stops."""
    record: Path | None = None
    """Write a bag: NAME.mcap, or else a rosbag2 folder."""
    set: tuple[str, ...] = Field(default=(), title="NODE.NAME=VALUE")
    """Change a node's parameter, such as policy.threads=2."""
    remap: tuple[str, ...] = Field(default=(), title="FROM:=TO")
    """Rename a topic, as FROM:=TO."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the start and every random choice."""
    device: _Device = "auto"
    """auto means cuda when there is a GPU, and otherwise cpu."""


class DriveOptions(DrivingOptions):
    pace: float = Field(default=5.0, ge=0.01, le=1000)
    """How many steps the agent takes in a second."""
    namespace: str | None = None
    """The nodes' namespace; by default one of their own."""


class RobotOptions(DrivingOptions):
    simulate: bool = False
    """Start a simulated robot too."""
    speedup: float = Field(default=1.0, ge=0.5, le=1e4)
    """How much faster than real time the simulated robot may run."""
    day: int | None = Field(default=None, ge=0)
    """Show the simulated robot a rendered city on this day."""
    visit: Path | None = Field(default=None, title="CITY")
    """Show the simulated robot these pictures of the same streets."""
    goal_photo: Path | None = None
    """Go to the place that this photograph shows."""
    nav2: bool = False
    """Run beside Nav2: under citynav/, and steering by cmd_vel_nav."""
    dry_run: bool = False
    """Start no driver, so that nothing moves."""
    use_sim_time: bool = False
    """Take the time from /clock, as for a bag or another simulator."""
    accept_hosts: bool = False
    """Also hear other hosts, any of which can then send goals."""
    namespace: str | None = None
    """The nodes' namespace; by default the root, or /sim for a simulated robot."""


_OPTIONS: dict[str, type[GraphOptions]] = {
    "train": TrainOptions,
    "actors": RemoteActorOptions,
    "drive": DriveOptions,
    "robot": RobotOptions,
}


def _fields(graph: str) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in _OPTIONS[graph].model_fields.items()}


def declarations(graph: str) -> dict[str, dict[str, Any]]:
    """The launch file's arguments by name. One whose `default_value` is None must be given."""
    arguments: dict[str, dict[str, Any]] = {}
    for name, field in _fields(graph).items():
        description = str(field.description)
        if get_origin(field.annotation) is tuple:
            form = "with spaces between them" if name in _WORD_LISTS else "as [a, b]"
            description += f" Give several {form}."
        default = None if field.is_required() else str(field.default or "")
        arguments[name] = {"description": description, "default_value": default}
    arguments["rviz"] = {
        "description": "Show it in rviz2, or in the browser where there is no rviz2.",
        "default_value": str(graph == "drive").lower(),
        "choices": ["true", "false", "True", "False"],
    }
    return arguments


def read_arguments(graph: str, texts: Mapping[str, str]) -> Any:
    """The graph's options, from those of its launch arguments that are not empty."""
    values = {}
    for name, field in _fields(graph).items():
        if name in texts:
            with parsing(name):
                values[name] = _read(name, texts[name], get_origin(field.annotation) is tuple)
    return validate(_OPTIONS[graph], values)


def _read(name: str, text: str, is_list: bool) -> str | list[str]:
    if name in _WORD_LISTS:
        return shlex.split(text)
    if name == "hold_out":
        return text.strip("[]").replace(",", " ").split()
    if is_list:
        folders = parse_yaml(text, name, as_text=True) if text.startswith("[") else [text]
        return [str(Path(folder).expanduser()) for folder in folders]
    return str(Path(text).expanduser()) if name in _PATHS else text
