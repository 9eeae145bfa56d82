"""The ROS 2 nodes, their messages, and the graph that they form."""

from importlib.util import find_spec

from citynav.errors import CitynavError


def require_ros(advice: str = "") -> None:
    if find_spec("rclpy") is None:
        raise CitynavError(f"rclpy is missing: install the extra `ros` or source ROS 2{advice}")
