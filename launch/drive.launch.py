"""Watch a trained agent: the graph of `citynav drive`, with its options as arguments."""

from launch import LaunchDescription

from citynav.ros.bringup.driving_graph import DriveOptions, drive_graph
from citynav.ros.bringup.launch_files import describe


def generate_launch_description() -> LaunchDescription:
    return describe(DriveOptions, drive_graph, rviz=True)
