"""requirements-robot.txt, the lighter install of a robot that only drives."""

import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

LINES = (Path(__file__).parents[1] / "requirements-robot.txt").read_text().splitlines()
ROBOT = {Requirement(line) for line in LINES if not line.startswith("#")}
FULL = {Requirement(line) for line in requires("citynav") if "extra ==" not in line}
START_THE_NODES = """
import pkgutil, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import citynav.cli.main, citynav.ros.bringup.driving
from citynav.ros.node_main import _NODES
for node in "sensors localiser navigator watchdog policy viewer robot_sim".split():
    pkgutil.resolve_name(_NODES[node])
"""


def test_its_versions_are_those_of_the_full_install():
    assert ROBOT < FULL


@pytest.mark.system
def test_a_robots_nodes_load_without_the_other_libraries():
    pytest.importorskip("rclpy")
    others = {canonicalize_name(each.name) for each in FULL - ROBOT}
    absent = [
        module
        for module, names in packages_distributions().items()
        if others & set(map(canonicalize_name, names))
    ]
    assert {"matplotlib", "rosbags", "tensorboard"} <= set(absent)
    subprocess.run([sys.executable, "-c", START_THE_NODES, *absent], check=True)
