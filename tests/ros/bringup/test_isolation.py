"""Who can hear a graph: another run, or another host."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.errors import CitynavError
from citynav.learning.preparation import prepare_run
from citynav.ros.bringup.driving import RobotOptions, robot_graph
from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.training import training_graph
from citynav.ros.dds import (
    CLOSED,
    CLOSED_PROFILE,
    OPEN_PROFILE,
    PROFILE,
    robot_environment,
)
from citynav.ros.interfaces import topics

# Says which nodes it finds, and who would get its weights and goals, once it has found argv's.
VISITOR = """
import json, sys, time, rclpy, rclpy.qos
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import UInt8MultiArray
rclpy.init()
kept = rclpy.qos.QoSProfile(depth=1, durability=rclpy.qos.DurabilityPolicy.TRANSIENT_LOCAL)
node, end_s = rclpy.create_node("visitor"), time.monotonic() + 90
offers = [node.create_publisher(UInt8MultiArray, "/closed/weights", kept)]
offers += [node.create_publisher(NavSatFix, f"/{n}/goal_fix", 1) for n in sys.argv[3:]]
spaces = lambda: sorted(f"{s}/{n}" for n, s in node.get_node_names_and_namespaces() if s != "/")
counts = lambda: [offer.get_subscription_count() for offer in offers]
while sum(counts()) < int(sys.argv[1]) and time.monotonic() < end_s:
    time.sleep(0.1)
time.sleep(float(sys.argv[2]))
print(json.dumps([spaces(), counts()]))
"""


@pytest.fixture
def on_host():
    """Gives the command that runs another on host 1 or 2. Only a cable between them joins them."""
    names = {host: f"citynav-test-{os.getpid()}-{host}" for host in (1, 2)}
    with ExitStack() as cleanup:
        for name in names.values():
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("network namespaces need root and iproute2")
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name])
        cable = f"link add eth0 type veth peer name eth0 netns {names[2]}\n"
        for host, name in names.items():
            lines = cable * (host == 1) + f"address add 10.77.0.{host}/24 dev eth0\n"
            lines += "link set eth0 up\nlink set lo up\nroute add default dev eth0\n"
            subprocess.run(["ip", "-n", name, "-b", "-"], input=lines, text=True, check=True)
        yield lambda host, command: ["ip", "netns", "exec", names[host], *command]


@pytest.mark.system
def test_another_host_is_heard_only_when_that_is_asked_for(
    on_host, probe, mapped_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "SUBNET")  # as sourcing ROS leaves it
    specs = training_graph(prepare_run(tmp_path, "gridworld"), "/closed")[1:2]
    for namespace in ("closed", "open"):
        options = RobotOptions(
            run=mapped_run, namespace=namespace, accept_hosts=namespace == "open"
        )
        specs += [node for node in robot_graph(options, "none") if node.name == "navigator"]

    def visit(host, expected, linger_s, **environment):
        command = on_host(host, [sys.executable, "-c", VISITOR, str(expected), str(linger_s)])
        command += ["closed", "open", "by_hand"]
        output = subprocess.check_output(command, env=os.environ | environment)
        return json.loads(output.splitlines()[-1])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml").write_text(
        '<profiles><participant profile_name="mine" is_default_profile="true"/></profiles>'
    )
    nodes = [subprocess.Popen(on_host(1, s.command), env=os.environ | s.environment) for s in specs]
    by_hand = replace(specs[-1], namespace="/by_hand")
    nodes.append(subprocess.Popen(on_host(1, by_hand.command)))
    with probe.running(nodes):
        assert visit(1, 4, 0)[1] == [1, 1, 1, 1]
        found, counts = visit(2, 1, 4, ROS_STATIC_PEERS="10.77.0.1")
        assert {*found} - {"/open/nav2_actions"} == {"/open/courier", "/open/driver"}
        assert counts == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ROS_STATIC_PEERS", "127.0.0.2"),
        ("ROS_DISCOVERY_SERVER", "127.0.0.1:11811"),
        ("RMW_IMPLEMENTATION", "rmw_cyclonedds_cpp"),
        (PROFILE, OPEN_PROFILE),
    ],
    ids=["peers", "server", "middleware", "profile"],
)
def test_an_environment_that_lets_hosts_in_is_refused_unless_they_are_accepted(
    monkeypatch, name, value
):
    monkeypatch.setenv(PROFILE, CLOSED_PROFILE)
    assert robot_environment(accept_hosts=False) == CLOSED
    monkeypatch.setenv(name, value)
    with pytest.raises(CitynavError, match=f"{name}.*--accept-hosts"):
        robot_environment(accept_hosts=False)
    assert name not in robot_environment(accept_hosts=True)


def test_a_node_that_is_started_by_hand_refuses_such_an_environment():
    words = [sys.executable, "-m", "citynav.ros.node_main", "driver"]
    environment = os.environ | {"ROS_STATIC_PEERS": "127.0.0.2"}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode and "CITYNAV_ACCEPT_HOSTS=1" in result.stderr


def test_only_a_trainer_that_accepts_actors_is_open(tmp_path):
    run = prepare_run(tmp_path, "gridworld")
    closed = [node.environment for node in training_graph(run)]
    asked = [node.environment for node in training_graph(run, accept_actors=True)]
    assert closed == [closed[0]] * 3 and asked[:2] == closed[:2] and asked[2] != closed[2]


def test_two_runs_do_not_hear_each_other(probe, tmp_path):
    worlds = [training_graph(prepare_run(tmp_path / name, "gridworld"))[0] for name in "ab"]
    heard = [[], []]
    for world, steps in zip(worlds, heard, strict=True):
        pose = replace(topics.POSE, name=f"{world.namespace}/pose")
        probe.listen(pose, 9, lambda step, _, steps=steps: steps.append(step))
    send = probe.publisher_of(replace(topics.ACTION, name=f"{worlds[0].namespace}/action"), 9)
    with probe.running([start_node(world) for world in worlds]):
        probe.until(lambda: all(heard))
        for step in range(5):
            send(step, np.zeros(worlds[0].parameters.agents))
        probe.until(lambda: len(heard[0]) == 6)
    assert heard == [[*range(6)], [0]]
