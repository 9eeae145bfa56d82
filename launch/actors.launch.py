"""Add worlds and policies to a running trainer: the graph of `citynav actors`."""

from launch import LaunchDescription

from citynav.ros.bringup.launch_files import describe
from citynav.ros.bringup.remote_actors import RemoteActorOptions, remote_actor_graph


def generate_launch_description() -> LaunchDescription:
    return describe(RemoteActorOptions, remote_actor_graph, rviz=False)
