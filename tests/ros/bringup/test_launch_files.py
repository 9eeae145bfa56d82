"""The launch files and `ros2 run`'s executables, from a Python that has none of our libraries."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("rclpy")

from citynav.cli.main import launch
from citynav.errors import CitynavError
from citynav.learning.run import open_run
from citynav.ros.bringup.launching import declarations, read_arguments
from citynav.ros.bringup.processes import run_graph
from citynav.ros.node_main import _NODES

ROOT = Path(__file__).parents[3]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def entry_script(path, python):
    script(path, f"#!/bin/sh\nexec {python} -c 'import _citynav_start as s; s.ros()' \"$@\"\n")


@pytest.fixture
def prefix(tmp_path):
    """Laid out as pip and colcon install the package."""
    shutil.copytree(ROOT / "launch", tmp_path / "prefix/share/citynav/launch")
    shutil.copytree(ROOT / "resource/executables", tmp_path / "prefix/lib/citynav")
    return tmp_path / "prefix"


def run_node(prefix, **environment):
    """`-S` leaves Python without its site-packages."""
    python = Path(sys.base_prefix, "bin", "python3")
    command = [
        python,
        "-S",
        prefix / "lib/citynav/streetlearn",
        "--ros-args",
        "-p",
        "city:=nowhere",
    ]
    environment = os.environ | {"PATH": "/nonexistent"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("where", ["prefix", "path", "variable"])
def test_a_node_starts_under_the_python_that_has_citynav(prefix, tmp_path, where):
    # As after a colcon build that the system's Python ran.
    script(prefix / "bin/citynav-ros", "#!/bin/sh\nexit 1\n")
    folder = prefix / "bin" if where == "prefix" else tmp_path / "venv"
    entry_script(folder / "citynav-ros", sys.executable)
    environments = {"path": {"PATH": str(folder)}, "variable": {"CITYNAV_PYTHON": sys.executable}}
    result = run_node(prefix, **environments.get(where, {}))
    assert result.stderr == "citynav streetlearn: nowhere is not a city: no such folder\n"


def test_without_such_a_python_one_line_says_what_to_do(prefix):
    result = run_node(prefix, CITYNAV_PYTHON="/nonexistent/python")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "CITYNAV_PYTHON" in line and "/nonexistent/python" in line


def test_every_node_has_an_executable():
    assert {each.name for each in (ROOT / "resource/executables").iterdir()} == set(_NODES)


def test_the_launch_files_import_nothing_of_ours():
    allowed = {*sys.stdlib_module_names, "launch"}
    for file in [*ROOT.glob("launch/*.py"), ROOT / "resource/run_node"]:
        lines = [line.split() for line in file.read_text().splitlines()]
        imports = {w[1].partition(".")[0] for w in lines if w[:1] in (["import"], ["from"])}
        assert imports <= allowed, file


@pytest.mark.parametrize("graph", ["train", "drive", "robot", "actors"])
def test_every_argument_is_described_and_one_is_required(graph):
    arguments = json.loads(json.dumps(declarations(graph)))
    assert all(each["description"] for each in arguments.values())
    required = [name for name, each in arguments.items() if each.get("default_value") is None]
    assert required == [{"train": "out", "actors": "trainer"}.get(graph, "run")]


@pytest.mark.system
def test_the_supervisor_trains_with_a_prefix_before_the_chosen_node(tmp_path):
    script(tmp_path / "note", f'#!/bin/sh\necho "$@" >> {tmp_path}/noted\nexec "$@"\n')
    arguments = {"out": str(tmp_path / "run"), "config": "gridworld", "steps": "200"}
    arguments |= {"set": "world.agents=4 'learner.unroll_steps=5'"}
    launch(
        "train", arguments | {"launch-prefix": f"{tmp_path}/note", "launch-prefix-filter": "pol"}
    )
    assert open_run(tmp_path / "run").progress.steps == 200
    [noted] = (tmp_path / "noted").read_text().splitlines()
    assert " policy --ros-args" in noted


def test_a_node_under_a_prefix_that_forks_is_stopped_and_waited_for(tmp_path, namespace):
    script(tmp_path / "fork", '#!/bin/sh\n"$@"\nexit\n')
    saves = f"trap 'sleep 0.3; touch {tmp_path}/saved; exit' TERM; touch {tmp_path}/begun"
    command = ["sh", "-c", f"{saves}; while :; do sleep 0.05; done"]
    node = SimpleNamespace(
        label="node", namespace=namespace, command=command, environment={}, essential=True
    )
    run_graph([node], (tmp_path / "begun").exists, lambda _: [tmp_path / "fork"])
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize("name, text", [("set", "a='b"), ("city", "[a, b"), ("visit", "[[a]]")])
def test_a_malformed_argument_is_named(tmp_path, name, text):
    with pytest.raises(CitynavError, match=name):
        launch("train", {"out": str(tmp_path), name: text})


def test_arguments_are_read_as_the_commands_options():
    texts = {"out": "~/run", "city": "[a, ~/b]", "visit": "c", "hold_out": "[1, 2]"}
    train = read_arguments("train", texts | {"set": "a=1 'b=[2, 3]'", "resume": "True"})
    assert (train.out, train.cities) == (Path.home() / "run", ("a", str(Path.home() / "b")))
    assert (train.visits, train.hold_out, train.resume) == (("c",), (1, 2), True)
    assert train.assignments == ("a=1", "b=[2, 3]") and train.minutes is None
    robot = read_arguments("robot", {"run": "r", "city": "c", "goal": "the shop", "day": "0"})
    assert (robot.city, robot.goal, robot.day, robot.simulate) == (Path("c"), "the shop", 0, False)


def test_a_drive_is_handed_over_with_rviz_and_its_prefix(board_run, tmp_path, monkeypatch):
    script(tmp_path / "rviz2", "#!/bin/sh\n")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    calls = []
    monkeypatch.setattr("citynav.ros.bringup.processes.hand_over", lambda *c: calls.append(c))
    texts = {"run": str(board_run), "namespace": "a", "rviz": "true"}
    launch("drive", texts | {"launch-prefix": "gdb --args", "launch-prefix-filter": "pol"})
    [((world, policy, _, rviz), _, prefix_of)] = calls
    assert (prefix_of(world), prefix_of(policy)) == ([], ["gdb", "--args"])
    assert rviz.command[2].endswith("gridworld.rviz") and rviz.command[-1] == "__ns:=/a"
    assert not rviz.essential and rviz.environment == world.environment


def ros2_launch(*words):
    command = ["ros2", "launch", *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.launch
def test_a_misspelt_argument_is_refused(tmp_path):
    file = ROOT / "launch/gridworld.launch.py"
    status, said = ros2_launch(file, f"out:={tmp_path}/run", "minuts:=1")
    assert status == 1 and not (tmp_path / "run").exists()
    assert "minuts is not an argument of gridworld.launch.py; the nearest is minutes" in said


@pytest.mark.launch
def test_a_file_that_includes_ours_keeps_its_own_arguments_and_ends_with_it(tmp_path):
    (tmp_path / "gridworld.launch.xml").write_text(
        f"""<launch><arg name="colour"/><executable cmd="sleep 1000"/>
        <include file="{ROOT}/launch/gridworld.launch.py">
        <arg name="out" value="{tmp_path}/run"/><arg name="steps" value="640"/>
        <arg name="sead" value="1"/></include></launch>"""
    )
    status, said = ros2_launch(tmp_path / "gridworld.launch.xml", "colour:=red")
    assert status == 0 and open_run(tmp_path / "run").progress.steps >= 640
    assert "the nearest is seed" in said and "colour is not" not in said


@pytest.mark.launch
def test_bad_input_fails_with_its_line(tmp_path):
    status, said = ros2_launch(ROOT / "launch/drive.launch.py", f"run:={tmp_path}/none")
    assert status == 1 and f"citynav: {tmp_path}/none" in said and "Traceback" not in said


@pytest.mark.launch
def test_sigint_to_ros2_alone_stops_the_nodes_at_a_terminal(tmp_path, probe, namespace):
    command = ["ros2", "launch", ROOT / "launch/gridworld.launch.py", f"out:={tmp_path}"]
    _, terminal = os.openpty()
    process = subprocess.Popen([*command, f"namespace:={namespace}"], stdin=terminal)
    with probe.running([process]):
        probe.diagnosis("trainer", "training")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
