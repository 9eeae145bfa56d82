"""Further groups of actors: on the trainer's host, and remote ones that join it."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy

from citynav.errors import CitynavError
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.perception.features import CityFeatures
from citynav.ros.bringup import training as graphs
from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.remote_actors import RemoteActorOptions, remote_actor_graph
from citynav.ros.bringup.training import training_graph
from citynav.ros.interfaces import topics
from citynav.ros.node import latched


@pytest.mark.parametrize(
    ("cores", "room", "length", "groups"),
    [
        (2, 100, {"minutes": 1}, 1),
        (16, 100, {"minutes": 1}, 4),
        (256, 100, {"minutes": 1}, 8),
        (16, 9, {"minutes": 1}, 2),
        (16, 100, {"steps": 1000}, 1),
    ],
)
def test_groups_follow_the_cores_and_the_shared_memory(
    town, small, tmp_path, monkeypatch, cores, room, length, groups
):
    monkeypatch.setattr(graphs, "cores", lambda: cores)
    monkeypatch.setattr(graphs, "room_for_nodes", lambda: room)
    settings = [*small, "actor_groups=null"]
    run = prepare_run(tmp_path, None, settings, cities=[str(town.path)], **length)
    policies = [node for node in graphs.training_graph(run) if node.name == "policy"]
    assert len({node.group for node in policies}) == len(policies) == groups
    assert len({node.parameters.seed for node in policies}) == groups


def test_the_trainer_learns_from_a_second_group(
    probe, namespace, town, tmp_path, paced, fork_node, pretrained
):
    settings = [*pretrained, "actor_groups=2"]
    run = prepare_run(tmp_path, None, settings, cities=[str(town.path)], minutes=10)
    served = probe.collect(topics.WEIGHTS.kind, f"{namespace}/group_2/weights")
    with probe.running([*map(fork_node, paced(graphs.training_graph(run, namespace)))]):
        probe.until(lambda: len(served) > 3)  # each answers an unroll that was learned
        health = probe.diagnosis("trainer", "training")
    assert health["guests"] == health["restarts"] == "0"


@pytest.mark.system
@pytest.mark.parametrize(
    "launcher", ["command", pytest.param("ros2_launch", marks=pytest.mark.launch)]
)
def test_remote_actors_join_and_leave_and_a_bad_one_is_dismissed(
    probe, namespace, tmp_path, request, launcher, paced
):
    run = prepare_run(tmp_path, "gridworld", ["world.agents=4"], minutes=10)
    join = [sys.executable, "-m", "citynav.cli", "actors", "127.0.0.1", "--namespace", namespace]
    join.append("--wait-s=15")
    if launcher == "ros2_launch":
        join = ["ros2", "launch", request.config.rootpath / "launch" / "actors.launch.py"]
        join += ["trainer:=127.0.0.1", f"namespace:={namespace}", "wait_s:=15"]
    home = paced(training_graph(run, namespace, accept_actors=True))
    with probe.running([*map(start_node, home)]) as processes:
        probe.diagnosis("trainer", "")
        processes.append(subprocess.Popen(join))
        *_, trainer, remote = processes

        def diagnosis():
            return probe.diagnosis("trainer", "training")

        probe.until(lambda: diagnosis()["guests"] == "1")
        bad = rclpy.create_node("policy", namespace=f"{namespace}/actors_bad")
        probe.until(lambda: diagnosis()["guests"] == "2")
        rows = {topics.POSE: 6, topics.GOAL: 2, topics.REWARD: 4, topics.DESTINATION: 3}
        messages = {topic: np.zeros((4, columns)) for topic, columns in rows.items()}
        messages[topics.OBSERVATION] = np.zeros((4, 9), np.int16)
        messages[topics.ACTION] = np.zeros(4)
        messages[topics.DECISION] = np.frombuffer(b"not safetensors", np.uint8)
        for topic, values in messages.items():
            bad.create_publisher(topic.kind, topic.name, latched(1)).publish(
                topic.message(0, values)
            )
        probe.until(lambda: diagnosis()["guests"] == "1")
        bad.destroy_node()

        [weights] = [
            name.removeprefix(f"{namespace}/")
            for name, _ in probe.get_topic_names_and_types()
            if re.fullmatch(f"{namespace}/actors_[0-9a-f]{{8}}/weights", name)
        ]
        served = probe.collect(topics.WEIGHTS.kind, weights, latched(1))
        probe.until(lambda: len(served) > 3)
        trainer.send_signal(signal.SIGINT)
        assert trainer.wait(60) == remote.wait(60) == 0
    progress = open_run(tmp_path).progress
    assert progress.steps > progress.updates * run.config.batch_steps


@pytest.mark.system
def test_a_remote_group_trains_on_the_trainers_visits_and_features(
    probe,
    namespace,
    fork_node,
    lane,
    make_visit,
    pretrained,
    brief_extraction,
    tmp_path,
    monkeypatch,
):
    visit, other = make_visit(lane, "visit"), make_visit(lane, "other", paint=lambda rgb: rgb // 2)
    settings = [*pretrained, "task.goal_radius_m=10"]
    arguments = {"cities": [str(lane.path)], "visits": [str(visit)], "minutes": 10}
    run = prepare_run(tmp_path / "run", None, settings, **arguments)
    home, *_, trainer = training_graph(run, namespace, accept_actors=True)

    def join(**arguments):
        options = RemoteActorOptions(trainer="127.0.0.1", namespace=namespace, **arguments)
        return remote_actor_graph(options, "none")

    with probe.running([fork_node(trainer)]):
        monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "another host's cache"))
        world, _, policy = join(visit=[str(shutil.copytree(visit, tmp_path / "copy"))])
        with pytest.raises(CitynavError, match=f"lacks the run's visits.*{visit}"):
            join(visit=[str(other)])
    ours, theirs = (Path(each.parameters.features) for each in (world, home))
    assert ours.resolve() != theirs.resolve() and ours.read_bytes() == theirs.read_bytes()
    assert len(CityFeatures.read(ours).table) == 2 and policy.parameters.features


def test_a_remote_group_that_sees_pixels_is_shown_the_runs_visits(
    lane, make_visit, small, tmp_path, monkeypatch
):
    arguments = {"cities": [str(lane.path)], "visits": [str(visit := make_visit(lane, "visit"))]}
    run = prepare_run(tmp_path / "run", None, [*small, "task.goal_radius_m=10"], **arguments)
    announcement = "/trainer", json.loads(run.summary())
    monkeypatch.setattr("citynav.ros.bringup.remote_actors._announcement", lambda *_: announcement)
    options = RemoteActorOptions(trainer="127.0.0.1")
    assert remote_actor_graph(options, "none")[0].parameters.visits == (str(visit),)
    shutil.rmtree(visit)
    with pytest.raises(CitynavError, match="give --visit"):
        remote_actor_graph(options, "none")


def test_a_remote_group_without_a_trainer_says_what_it_needs(namespace):
    with pytest.raises(CitynavError, match=r"no trainer on 127.0.0.1 .* --accept-actors"):
        remote_actor_graph(
            RemoteActorOptions(trainer="127.0.0.1", namespace=namespace, wait_s=0.2), "none"
        )
