"""The ROS 2 nodes, their messages, and the graph that they form."""

from importlib.util import find_spec

from citynav.errors import CitynavError


def require_ros(advice: str = "") -> None:
    if find_spec("rclpy") is None:
        raise CitynavError(f"rclpy is missing: install the extra `ros` or source ROS 2{advice}")


def has_nav2_actions() -> bool:
    """Whether nav2_msgs is installed. A bare folder of that name, as in Nav2's source, is not."""
    spec = find_spec("nav2_msgs")
    return spec is not None and spec.origin is not None
