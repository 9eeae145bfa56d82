"""The ROS 2 nodes, their messages, and the graph that they form."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from citynav.errors import CitynavError


def require_ros(advice: str = "") -> None:
    """Raises unless rclpy can be used. `advice` ends the message."""
    if (rclpy := find_spec("rclpy")) is None:
        raise CitynavError(f"rclpy is missing: install the extra `ros` or source ROS 2{advice}")
    if _is_ours(find_spec("ros_wheels_bootstrapper")) and not _is_ours(rclpy):
        raise CitynavError(
            f"{sys.prefix} has the extra `ros`, whose wheels crash beside a sourced ROS 2:"
            f" use a shell without ROS, or an environment without the extra{advice}"
        )


def _is_ours(module: ModuleSpec | None) -> bool:
    """Whether a module is installed in this Python environment."""
    return module is not None and Path(sys.prefix) in Path(module.origin or "").parents


def ros_distro() -> str:
    """The ROS 2 distribution that is sourced, or whose wheels are installed."""
    if sourced := os.environ.get("ROS_DISTRO"):
        return sourced
    return "kilted" if any(distributions(name="ros-kilted-rclpy")) else "jazzy"


def has_nav2_actions() -> bool:
    """Whether nav2_msgs is installed. A bare folder of that name, as in Nav2's source, is not."""
    spec = find_spec("nav2_msgs")
    return spec is not None and spec.origin is not None
