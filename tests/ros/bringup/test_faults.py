"""Killed nodes and bad messages, on real processes."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

from citynav.agents.weights import Weights
from citynav.errors import EXPLAINED_STATUS, CitynavError
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.ros.bringup.processes import MAX_FAILURES, Supervisor, run_graph, start_node
from citynav.ros.bringup.programs import TERMINATED_STATUS, NodeSpec
from citynav.ros.bringup.training import training_graph
from citynav.ros.interfaces import topics
from citynav.ros.node import latched
from citynav.ros.steps import ROUND_STEPS


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.system
@pytest.mark.parametrize(
    "launcher", ["command", pytest.param("ros2_launch", marks=pytest.mark.launch)]
)
def test_killed_nodes_are_restarted_and_a_killed_launcher_leaves_nothing(
    probe, namespace, nodes_of, segments_of, town, pretrained, tmp_path, request, launcher
):
    settings, options = pretrained, {"city": town.path, "out": tmp_path}
    options["namespace"] = namespace
    command = [sys.executable, "-m", "citynav.cli", "train", *(f"--set={s}" for s in settings)]
    command += [f"--{name}={value}" for name, value in options.items()]
    if launcher == "ros2_launch":
        command = ["ros2", "launch", request.config.rootpath / "launch" / "train.launch.py"]
        command += [f"{name}:={value}" for name, value in options.items()]
        command.append(f"set:={' '.join(settings)}")
    steps, segments = [0], []
    probe.listen(topics.ACTION, 1, lambda step, _: steps.append(step))

    def train_past(step):
        """The policy cannot take 30 steps of a round unless the trainer learns from them."""
        probe.until(lambda: steps[-1] > step and steps[-1] % ROUND_STEPS > 30)

    with probe.running([psutil.Popen(command, start_new_session=True)]) as (process,):
        train_past(0)
        for name in ("trainer", "streetlearn", "courier", "policy"):
            [node] = [each for each in nodes_of(process) if name in each.cmdline()]
            segments += segments_of(node)
            node.send_signal(signal.SIGTERM if name == "streetlearn" else signal.SIGKILL)
            with pytest.raises(CitynavError, match="another process"):
                prepare_run(tmp_path, resume=True)
            train_past((steps[-1] // ROUND_STEPS + 1) * ROUND_STEPS)
        assert int(probe.diagnosis("trainer", "training")["restarts"]) >= 4
        nodes = nodes_of(process)
        segments += [segment for node in nodes for segment in segments_of(node)]
        descendants = process.children(recursive=True)
        process.kill()
        probe.until(lambda: all(map(has_ended, descendants)))
    assert len(nodes) == 4 and len(segments) >= 8
    assert not any(segment.exists() for segment in segments)
    assert prepare_run(tmp_path, resume=True).progress.updates >= 16


@pytest.mark.system
def test_training_outlasts_bad_messages_and_a_stall_is_named(probe, namespace, tmp_path, capfd):
    """The nodes start one by one, last first. Rewards pass through a relay that maltreats them."""
    run = prepare_run(tmp_path, "gridworld", ["world.agents=4", "learner.unroll_steps=5"])
    world, policy, trainer = training_graph(run, namespace)
    trainer = replace(trainer, parameters=trainer.parameters.model_copy(update={"patience_s": 25}))
    send, weights, relayed = probe.publisher_of(topics.REWARD, 99), [], [0]
    faults = {
        3: lambda step, rows: [send(step, rows), send(step, rows)],
        20: lambda step, rows: None,
        1020: lambda step, rows: [send(step - 9, rows), send(step, rows)],
        2020: lambda step, rows: send(step, rows + np.nan),
        3020: lambda step, rows: send(step, rows[:2]),
    }

    def relay(step, rows):
        faults.get(step, send)(step, rows)
        relayed.append(step)

    probe.listen(replace(topics.REWARD, name="told"), 99, relay)
    probe.listen(topics.WEIGHTS, 1, lambda _, data: weights.append(data))
    with probe.running([start_node(policy)]) as nodes:
        probe.diagnosis("policy", "running")
        nodes.append(start_node(trainer))
        probe.until(lambda: weights)
        nodes.append(start_node(replace(world, remaps=("reward:=told",))))
        probe.until(lambda: relayed[-1] > 4030)
        assert probe.diagnosis("trainer", "training")["restarts"] == "4"

        poisoned = Weights.from_bytes(weights[-1].tobytes())
        poisoned.tensors["network.policy.bias"].fill_(np.nan)
        before = {n: probe.diagnosis(n, "")["dropped_messages"] for n in ("gridworld", "policy")}
        for topic, message in [
            (topics.ACTION, topics.ACTION.message(0, np.full(4, 99))),
            (topics.GOAL, topics.GOAL.kind()),
            (topics.WEIGHTS, topics.WEIGHTS.message(0, np.zeros(9))),
            (topics.WEIGHTS, topics.WEIGHTS.message(0, np.frombuffer(poisoned.to_bytes(), "u1"))),
        ]:
            probe.create_publisher(topic.kind, topic.name, latched(1)).publish(message)
        for name, count in before.items():
            probe.until(lambda n=name, c=count: probe.diagnosis(n, "")["dropped_messages"] != c)
        so_far = relayed[-1]
        probe.until(lambda: relayed[-1] > so_far + 30)
        assert int(probe.diagnosis("trainer", "training")["dropped_messages"]) >= 6
        assert [node.poll() for node in nodes] == [None] * 3

        os.kill(nodes[0].pid, signal.SIGSTOP)
        probe.until(lambda: nodes[1].poll() is not None)
        nodes[0].kill()
    assert nodes[1].returncode == EXPLAINED_STATUS
    assert "has not come on action, decision for 25 s" in capfd.readouterr().err
    assert open_run(tmp_path).progress.updates >= 20


@pytest.mark.system
def test_a_node_that_hangs_says_where_and_ends(namespace):
    program = """
import time
from citynav.ros import node_main
from citynav.ros.training.simulators import GridWorldNode

def hang(node, spin, interrupted):
    node.every(1.5, lambda: time.sleep(999))
    while True:
        spin(0.1)

GridWorldNode.run, node_main._HUNG_SOONER_S["gridworld"] = hang, 1
node_main.main("gridworld")
"""
    command = [sys.executable, "-c", program, "--ros-args", "-r", f"__ns:={namespace}"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "Timeout" in ended.stderr and "in hang" in ended.stderr


@pytest.mark.system
def test_a_hang_in_shutting_down_keeps_the_status_and_the_error(namespace, tmp_path):
    program = """
import ctypes, signal
from citynav.errors import CitynavError
from citynav.ros import node_main
from citynav.ros.training.simulators import GridWorldNode

def run(*_):
    {}

def destroy_node(node):
    ctypes.PyDLL(None).sleep(999)  # with the GIL held

GridWorldNode.run, GridWorldNode.destroy_node = run, destroy_node
node_main._SHUTDOWN_S = 2
node_main.main("gridworld")
"""
    endings = {
        "pass": (0, False, ""),
        "signal.raise_signal(signal.SIGINT)": (0, False, ""),
        "signal.raise_signal(signal.SIGTERM)": (TERMINATED_STATUS, True, ""),
        "raise CitynavError('bad input')": (EXPLAINED_STATUS, False, "gridworld: bad input"),
        "raise RuntimeError('the cause')": (1, True, "RuntimeError: the cause"),
    }
    words = ["--ros-args", "-r", f"__ns:={namespace}"]
    commands = ([sys.executable, "-c", program.format(ending), *words] for ending in endings)
    nodes = [subprocess.Popen(each, stderr=subprocess.PIPE, text=True) for each in commands]
    world = training_graph(prepare_run(tmp_path, "gridworld"), namespace)[0]
    said = [node.communicate(timeout=120)[1] for node in nodes]
    with Supervisor([world]) as supervisor:
        for node, errors, (status, again, cause) in zip(nodes, said, endings.values(), strict=True):
            assert node.returncode == status and supervisor.restarts(world, status) == again
            assert cause in errors and "in destroy_node" in errors
        supervisor.check_end(world, TERMINATED_STATUS)
        with pytest.raises(CitynavError, match="signal 14"):
            supervisor.check_end(world, -signal.SIGALRM)


class Crashing(NodeSpec):
    @property
    def command(self):
        return [sys.executable, "-c", "raise MemoryError('no room')"]


def test_a_node_that_keeps_failing_ends_the_run_with_its_error(namespace, tmp_path, capfd):
    world, policy, _ = training_graph(prepare_run(tmp_path, "gridworld"), namespace)
    with pytest.raises(CitynavError, match="policy node failed with status 1, and has failed 5"):
        run_graph([world, Crashing(**vars(policy))], lambda: False)
    assert capfd.readouterr().err.count("MemoryError: no room") == MAX_FAILURES
    assert not any("gridworld" in each.cmdline() for each in psutil.Process().children())


def test_failures_are_forgiven_once_training_gets_on(namespace, tmp_path):
    nodes = training_graph(prepare_run(tmp_path, "gridworld"), namespace)
    (tmp_path / "checkpoints").mkdir()
    with Supervisor(nodes) as supervisor:
        assert not supervisor.restarts(nodes[0], EXPLAINED_STATUS)
        for number in range(3):
            assert all(supervisor.restarts(nodes[0], -9) for _ in range(MAX_FAILURES - 1))
            (tmp_path / "checkpoints" / f"{number:08}.safetensors").touch()
