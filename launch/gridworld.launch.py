"""Train on GridWorld: train.launch.py, with the preset `gridworld`."""

import runpy
from pathlib import Path

from launch import LaunchDescription


def generate_launch_description() -> LaunchDescription:
    common = runpy.run_path(str(Path(__file__).with_name("common.py")))
    return common["describe"](__file__, "train", config="gridworld")
