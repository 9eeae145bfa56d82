"""Add worlds and policies to a running trainer: the graph of `citynav actors`."""

from launch import LaunchDescription

from citynav.ros.guests import GuestOptions, guest_graph
from citynav.ros.launching import describe


def generate_launch_description() -> LaunchDescription:
    return describe(GuestOptions, guest_graph, rviz=False)
