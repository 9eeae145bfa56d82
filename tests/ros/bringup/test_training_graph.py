"""The real node processes, over DDS."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytest.importorskip("rclpy")

from rcl_interfaces.srv import DescribeParameters

from citynav.agents.checkpoint import load_checkpoint
from citynav.envs.simulation import GridSimulation, Simulation
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.ros.bringup.training import training_graph
from citynav.ros.interfaces import topics


@pytest.fixture
def options(town, tmp_path, small, namespace):
    settings = [f"--set={setting}" for setting in small]
    return ["--city", town.path, "--out", tmp_path / "run", "--namespace", namespace, *settings]


@pytest.fixture
def launch_command(town, tmp_path, small, namespace, request):
    out, settings = tmp_path / "run", " ".join(small)
    command = ["ros2", "launch", request.config.rootpath / "launch" / "train.launch.py"]
    command += [f"city:={town.path}", f"out:={out}", f"set:={settings}", f"namespace:={namespace}"]
    return command


@pytest.fixture
def train(command, forked_graphs):
    def run(*words):
        status, _, errors = command(shlex.join(["train", *map(str, words)]))
        assert status == 0, errors

    return run


@pytest.fixture
def training(probe, nodes_of):
    """Yields a command's process, and its nodes' processes, once they have learned a little."""

    @contextmanager
    def run(command):
        versions = [0]
        probe.listen(topics.WEIGHTS, 1, lambda version, _: versions.append(version))
        process = subprocess.Popen(list(map(str, command)), start_new_session=True)
        with probe.running([process]):
            probe.until(lambda: versions[-1] >= 3 or process.poll() is not None)
            nodes = nodes_of(process)
            assert len(nodes) == 4
            yield process, nodes

    return run


def reward_rows(now):
    task_step = now.task_step
    return np.column_stack(
        [task_step.reward, task_step.goal_reward, now.poses.first, task_step.terminal]
    )


def train_command(options):
    return [sys.executable, "-m", "citynav.cli", "train", *options, "--minutes", 10]


def test_the_world_and_the_courier_publish_what_the_simulation_holds(
    town, tmp_path, probe, namespace, fork_node
):
    settings = ["world.agents=3", "world.episode_steps=12", "task.coin_share=0.5"]
    settings += [
        "network.encoder=paper",  # with features, a view from before it is heard would be lost
        "task.held_out=fine",
        "task.forward=nearest",
        "task.goal_radius_m=20",
        f"task.landmarks={town.landmarks[:3].tolist()}",
    ]
    run = prepare_run(tmp_path / "run", None, settings, cities=[str(town.path)], seed=5)
    now = Simulation(town, run.config.world, run.config.task, seed=5)
    heard = probe.join(
        [topics.OBSERVATION, topics.POSE, topics.GOAL, topics.REWARD], 9, lambda: None
    )
    send_action = probe.publisher_of(topics.ACTION, 9)
    with probe.running([fork_node(node) for node in training_graph(run, namespace)[:2]]):
        for step, actions in enumerate(np.random.default_rng(0).integers(5, size=(40, 3))):
            probe.until(lambda: heard.ready)
            got = heard.pop()
            np.testing.assert_array_equal(got["observation"], now.views())
            np.testing.assert_array_equal(got["pose"], topics.pose_rows(now.poses))
            np.testing.assert_array_equal(got["goal"], now.task_step.goal_code)
            np.testing.assert_array_equal(got["reward"], reward_rows(now))
            send_action(step, actions)
            now.step(actions)
        send_action(41, actions)
        probe.until(lambda: probe.diagnosis("streetlearn", "")["dropped_messages"] == "1")
        assert probe.diagnosis("streetlearn", "")["step"] == "40"


def test_gridworld_publishes_on_the_citys_topics(tmp_path, probe, namespace, fork_node):
    run = prepare_run(tmp_path / "run", "gridworld", ["world.agents=16"], seed=5)
    now = GridSimulation(run.config.gridworld, run.config.world, seed=5)
    heard = probe.join(
        [topics.OBSERVATION, topics.POSE, topics.GOAL, topics.REWARD], 9, lambda: None
    )
    send_action, arrivals = probe.publisher_of(topics.ACTION, 9), 0
    with probe.running([fork_node(training_graph(run, namespace)[0])]):
        for step, actions in enumerate(np.random.default_rng(0).integers(5, size=(60, 16))):
            probe.until(lambda: heard.ready)
            got = heard.pop()
            np.testing.assert_array_equal(
                np.hstack([got["observation"], got["goal"]]), now.batch.states()
            )
            np.testing.assert_array_equal(got["pose"][:, :2], now.batch.agent_xy * (1, -1))
            np.testing.assert_array_equal(got["reward"], reward_rows(now))
            arrivals += now.task_step.terminal.sum()
            send_action(step, actions)
            now.step(actions)
    assert arrivals > 0


@pytest.mark.system
def test_the_same_nodes_learn_gridworld_from_rewards(train, command, tmp_path):
    train("--config", "gridworld", "--out", tmp_path, "--steps", 50_000)
    score = json.loads(command(f"eval {tmp_path} --episodes 200 --json")[1])
    assert score["fail_rate"] < 0.1 and score["return"] > -1


@pytest.mark.system
@pytest.mark.parametrize(
    ("preset", "steps", "settings", "least"),
    [("default", 80_000, [], 0.5), ("guided", 30_000, ["survey.batch_views=64"], 0.25)],
)
def test_the_nodes_learn_a_town_and_know_it_by_night(
    train, command, town, night, resnet_weights, monkeypatch, preset, steps, settings, least
):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 250)
    options = [f"--set={each}" for each in ("world.agents=32", *settings)]
    train("--city", town.path, "--out", "run", "--config", preset, "--steps", steps, *options)
    assert open_run("run").config.network.encoder == "resnet18"
    line = f"eval run --visit {night.path} --change blank --episodes 8 --json"
    score = json.loads(command(line)[1])
    assert score["training_pictures"]["oracle_ratio"] > least
    assert score["oracle_ratio"] > 0.4 * least
    assert score["changes"]["blank"]["oracle_ratio"] < 0.08


def test_two_cities_train_jointly_under_one_trainer(train, town, village, tmp_path, small):
    options = ["--city", town.path, "--city", village.path, *(f"--set={s}" for s in small)]
    train("--out", tmp_path, "--steps", 400, "--set=task.goal_code=binned", *options)
    run = open_run(tmp_path)
    assert (run.progress.steps, run.progress.updates) == (400, 5)
    assert len(set(run.checkpoint.metadata["goal_sizes"])) == 2
    log = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {"city_0/goal_reward", "city_1/goal_reward"} < set(log.Tags()["scalars"])
    assert max(event.value for event in log.Scalars("train/policy_lag_max")) == 1
    assert {"faults/dropped_messages", "faults/restarts"} < set(log.Tags()["scalars"])


def test_four_processes_train_with_bounded_lag(train, town, tmp_path):
    out = tmp_path / "a run: it's #1"
    settings = ["world.agents=8", "learner.unroll_steps=5", "learner.max_lag=2"]
    options = ["--config", "paper", "--steps", 600, *(f"--set={s}" for s in settings)]
    train("--city", town.path, "--out", out, *options)
    assert open_run(out).progress.steps == 600
    assert load_checkpoint(out).metadata["version"] == 15
    lags = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("train/policy_lag_max")
    assert 1 <= max(event.value for event in lags) <= 2


@pytest.mark.system
def test_the_graph_is_as_designed_and_ctrl_c_saves(probe, training, namespace, options, tmp_path):
    with training(train_command(options)) as (process, nodes):
        heard = probe.subscriptions_of("policy")
        probe.until(lambda: len(heard()) >= 5)
        assert heard() == {"observation", "goal", "reward", "weights", "frozen_weights"}
        for spec in training_graph(open_run(tmp_path / "run")):
            client = probe.create_client(DescribeParameters, f"{spec.name}/describe_parameters")
            assert client.wait_for_service(30)
            names = list(spec.parameters.model_dump())
            reply = client.call_async(DescribeParameters.Request(names=names))
            probe.until(reply.done)
            assert [d.name for d in reply.result().descriptors if d.description] == names
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert not any(node.is_running() for node in nodes)
    assert open_run(tmp_path / "run").progress.updates >= 3


@pytest.mark.launch
def test_ros2_launch_starts_the_same_graph(launch_command, training, namespace, tmp_path):
    out = tmp_path / "run"
    with training(launch_command) as (process, nodes):
        expected = [spec.command[1:] for spec in training_graph(open_run(out), namespace)]
        assert sorted(node.cmdline()[1:] for node in nodes) == sorted(expected)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 0
    assert not any(node.is_running() for node in nodes)
    assert open_run(out).progress.updates >= 3


@pytest.mark.launch
def test_ros2_launch_fails_when_the_last_save_does(launch_command, training, tmp_path, capfd):
    out = tmp_path / "run"
    with training(launch_command) as (process, nodes):
        (out / "checkpoints").rename(out / "moved")
        (out / "checkpoints").touch()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 1
    assert "citynav trainer:" in capfd.readouterr().out
    assert not any(node.is_running() for node in nodes)


@pytest.mark.launch
def test_ros2_launch_trains_on_gridworld(tmp_path, request):
    command = ["ros2", "launch", request.config.rootpath / "launch" / "gridworld.launch.py"]
    subprocess.run([*command, f"out:={tmp_path}", "steps:=6400"], check=True, timeout=120)
    assert open_run(tmp_path).config.gridworld and open_run(tmp_path).progress.steps == 6400
