"""Groups of actors that join a running trainer."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy

from citynav.errors import CitynavError
from citynav.learning.runs.folder import open_run
from citynav.learning.runs.preparation import prepare_run
from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.remote_actors import RemoteActorOptions, remote_actor_graph
from citynav.ros.bringup.training_graph import training_graph
from citynav.ros.components.base_node import latched
from citynav.ros.interfaces import topics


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


def test_a_remote_group_without_a_trainer_says_what_it_needs(namespace):
    with pytest.raises(CitynavError, match=r"no trainer on 127.0.0.1 .* --accept-actors"):
        remote_actor_graph(
            RemoteActorOptions(trainer="127.0.0.1", namespace=namespace, wait_s=0.2), "none"
        )
