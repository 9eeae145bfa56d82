"""Let a trained agent drive a robot: the graph of `citynav robot`, with the same options."""

from launch import LaunchDescription

from citynav.ros.bringup.driving_graph import RobotOptions, robot_graph
from citynav.ros.bringup.launch_files import describe


def generate_launch_description() -> LaunchDescription:
    return describe(RobotOptions, robot_graph, rviz=False)
