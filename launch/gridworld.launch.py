"""Train on GridWorld: train.launch.py, with its arguments, and the preset `gridworld`."""

from pathlib import Path

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription
from launch.substitutions import LaunchConfiguration


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            DeclareLaunchArgument("out", description="The run's folder."),
            DeclareLaunchArgument(
                "config", default_value="gridworld", description="A preset or a YAML file."
            ),
            IncludeLaunchDescription(
                str(Path(__file__).with_name("train.launch.py")),
                launch_arguments=[("out", LaunchConfiguration("out"))],
            ),
        ]
    )
