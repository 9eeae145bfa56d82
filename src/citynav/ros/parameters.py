"""The nodes' parameters. Free of rclpy, so that a launcher can use them too."""

import json
from typing import Any

import yaml
from pydantic import Field
from pydantic_core import to_jsonable_python

from citynav.envs.courier import TaskSettings
from citynav.envs.curriculum import Curriculum
from citynav.envs.goals import GoalSettings
from citynav.envs.grid.board import Board
from citynav.envs.roaming import RoamingSettings
from citynav.envs.streets import MotionSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.settings import Settings


def to_parameter(value: Any) -> bool | int | float | str:
    """ROS parameters do not nest, so lists and groups of settings travel as YAML text."""
    return value if isinstance(value, int | float | str) else json.dumps(to_jsonable_python(value))


def from_parameter(name: str, value: Any, default: Any) -> Any:
    if not (isinstance(value, str) and isinstance(default, tuple | Settings | None)):
        return value
    try:
        return yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise CitynavError(f"{name} is not valid YAML") from error


def world_prefixes(worlds: int) -> list[str]:
    """What each world's topics start with, under the trainer's namespace."""
    return [f"city_{world}/" for world in range(worlds)] if worlds > 1 else [""]


class NodeParameters(Settings):
    queue_depth: int = Field(default=128, ge=1)
    """Steps that a topic keeps for a subscriber that is busy or starts late."""


class _Seeded(NodeParameters):
    seed: int = Field(default=0, ge=0)
    """The run's seed."""
    start_step: int = Field(default=0, ge=0)
    """Agent steps that a resumed run has already trained on."""


class _InCity(_Seeded):
    city: str = Field(min_length=1)
    """The city's folder."""


class _Computing(NodeParameters):
    device: str = "auto"
    """auto, cpu or cuda; auto means CUDA when there is a card."""
    threads: int = Field(default=1, ge=1)
    """CPU threads for the network while agents move."""


class StreetLearnParameters(_InCity, WorldSettings, GoalSettings, MotionSettings):
    """It knows of goals so that nobody starts in a piece of the city that is too small for them."""

    roaming: RoamingSettings | None = None
    """In YAML, with the keys of the setting `roaming`; null keeps agents on the nodes."""


class CourierParameters(_InCity, TaskSettings, Curriculum):
    pass


class GridWorldParameters(_Seeded, WorldSettings):
    board: Board = Board()
    """In YAML, with the keys of the setting `gridworld`."""


class PolicyParameters(_Seeded, _Computing):
    pathway: int = -1
    """Which city's goal pathway acts, counted from 0, or back from the last."""


class TrainerParameters(_Computing):
    run: str = Field(min_length=1)
    """The run's folder, which holds its config.yaml."""
    patience_s: float = Field(default=120.0, gt=0)
    """How long to wait for a step before giving up and naming the silent topics."""
