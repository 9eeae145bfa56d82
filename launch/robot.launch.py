"""Let an agent drive a robot: the nodes of `citynav robot`, with its options as arguments."""

import runpy
from pathlib import Path

from launch import LaunchDescription


def generate_launch_description() -> LaunchDescription:
    common = runpy.run_path(str(Path(__file__).with_name("common.py")))
    return common["describe"](__file__, "robot")
