"""What every node's parameters share, and the watchdog's. This module is quick to import."""

import json
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_jsonable_python

from citynav.bounded_yaml import parse_yaml
from citynav.settings import Settings


def to_parameter(value: Any) -> bool | int | float | str:
    """Converts a setting to a ROS parameter. Those do not nest, so lists and groups become YAML."""
    return value if isinstance(value, int | float | str) else json.dumps(to_jsonable_python(value))


def from_parameter(name: str, value: Any, default: Any) -> Any:
    if not (isinstance(value, str) and isinstance(default, tuple | Settings | None)):
        return value
    return parse_yaml(value, name)


class NodeParameters(Settings):
    queue_depth: int = Field(default=128, ge=1)
    """Steps that a topic keeps for a subscriber that is busy or starts late."""


class CommandParameters(NodeParameters):
    stamped: bool | Literal["auto"] = "auto"
    """Whether `cmd_vel` is TwistStamped and not Twist; auto goes by what subscribes to it."""
    base_frame: str = "base_link"
    """The frame in a TwistStamped's header."""


class WatchdogParameters(CommandParameters):
    timeout_s: float = Field(default=0.5, gt=0)
    """The watchdog sends zeros once the driver has been quiet for this long."""
