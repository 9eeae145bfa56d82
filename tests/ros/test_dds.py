"""Fast DDS: what killed nodes leave in shared memory, and each distribution's variables."""

import json
import mmap
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

from citynav.errors import CitynavError
from citynav.learning.preparation import prepare_run
from citynav.ros.bringup.processes import Supervisor, start_node
from citynav.ros.bringup.training import training_graph
from citynav.ros.dds import (
    CLOSED,
    CLOSED_PROFILE,
    PROFILE,
    clean_shared_memory,
    open_environment,
    port_numbering,
    robot_environment,
)
from citynav.ros.interfaces import topics
from citynav.settings import CONFIG_FOLDER

# In a port of Fast DDS, the states of 1,024 listeners come just before the library's name.
LISTENERS_BYTES = 1024 * 20
IN_USE = 1  # and neither waiting (2) nor processing (4)


def ports_of(node):
    paths = (file.path for file in psutil.Process(node.pid).open_files())
    return {Path(path.removesuffix("_el")) for path in paths if re.search(r"_port\d+_el$", path)}


def kill_between_messages(node):
    """Leaves its ports as a kill at the wrong moment does: looking healthy for good."""
    process = psutil.Process(node.pid)
    ports = ports_of(node)
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        pass
    for port in ports:
        with port.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            state = memory.find(b"fastrtps\0") - LISTENERS_BYTES
            assert memory[state] & IN_USE
            memory[state] = IN_USE
    node.kill()
    node.wait()


@pytest.fixture
def world(namespace, tmp_path):
    return training_graph(prepare_run(tmp_path, "gridworld"), namespace)[0]


@pytest.mark.system
@pytest.mark.parametrize("environment", [CLOSED, open_environment()], ids=["closed", "open"])
def test_a_node_hears_those_who_sent_to_the_one_it_replaces(probe, world, environment):
    world, steps = replace(world, environment=environment), []
    probe.listen(topics.POSE, 9, lambda step, _: steps.append(step))
    restart = probe.publisher_of(topics.RESTART, 1)
    for first_step in (1000, 2000, 3000):
        with probe.running([start_node(world)]) as (node,):
            restart(first_step, np.array([0]))
            probe.until(lambda step=first_step: step in steps, timeout_s=30)
            mapped = Path("/proc/self/maps").read_text()
            assert not any(f"{port} (deleted)" in mapped for port in ports_of(node))
            kill_between_messages(node)
    clean_shared_memory()


@pytest.mark.system
def test_cleaning_takes_what_is_dead_and_nothing_else(probe, world, segments_of):
    with probe.running([start_node(world)]) as (node,):
        probe.diagnosis("gridworld", "")
        segments, ports = segments_of(node), ports_of(node)
        # Each sender makes such a file for a moment, as it opens a port.
        passing = Path(f"{max(ports)}_sl")
        passing.touch()
        clean_shared_memory()
        passing.unlink(missing_ok=True)
        assert all(path.exists() for path in (*segments, *ports))
        node.kill()
    clean_shared_memory()
    assert segments and not any(any(path.parent.glob(f"{path.name}*")) for path in segments)


@pytest.mark.system
def test_a_node_whose_port_is_removed_ends_to_be_started_again(probe, world, capfd):
    with probe.running([start_node(world)]) as (node,), Supervisor([world]) as supervisor:
        probe.diagnosis("gridworld", "")
        port = max(ports_of(node))
        port.unlink()
        probe.until(lambda: node.poll() is not None, timeout_s=30)
        assert supervisor.restarts(world, node.returncode)
    assert f"port {port.name.partition('port')[2]} was removed" in capfd.readouterr().err


def test_dead_ports_move_the_others_but_not_those_of_discovery():
    usual = 7400, (0, 10, 1, 11)
    assert port_numbering(0, 8, set()) == port_numbering(0, 8, {7300, 7661}) == usual
    base, offsets = port_numbering(1, 8, {7002, 7663, 7669})
    assert [base + 250 + offset for offset in offsets] == [7650, 7660, 7651, 7671]
    assert base - 400 + 8 < 7002


@pytest.mark.parametrize("name", ["fastdds.xml", "fastdds-network.xml"])
def test_kilteds_profiles_differ_only_in_a_tag(name):
    renamed = (CONFIG_FOLDER / name).read_text().replace("heartbeatPeriod", "heartbeat_period")
    assert (CONFIG_FOLDER / "kilted" / name).read_text() == renamed


@pytest.mark.parametrize(
    "distro, expected",
    [
        ("humble", {"ROS_LOCALHOST_ONLY": "1", "FASTRTPS_DEFAULT_PROFILES_FILE": "/fastdds.xml"}),
        ("jazzy", {"FASTRTPS_DEFAULT_PROFILES_FILE": "/fastdds.xml"}),
        ("kilted", {"FASTDDS_DEFAULT_PROFILES_FILE": "/kilted/fastdds.xml"}),
    ],
)
def test_each_is_closed_by_its_own_variables(distro, expected):
    code = "import json, citynav.ros.dds as e; print(json.dumps(e.CLOSED))"
    environment = os.environ | {"ROS_DISTRO": distro}
    closed = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert expected == {
        name: value.rpartition("/config")[2]
        for name, value in closed.items()
        if value and name.endswith(("PROFILES_FILE", "ONLY"))
    }


def test_a_copy_of_our_profile_is_accepted_and_a_changed_one_refused(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(PROFILE, shutil.copy(CLOSED_PROFILE, "mine.xml"))
    assert robot_environment(False) == CLOSED and not caplog.text
    (tmp_path / "mine.xml").write_text("<profiles/>")
    with pytest.raises(CitynavError, match=PROFILE):
        robot_environment(False)
