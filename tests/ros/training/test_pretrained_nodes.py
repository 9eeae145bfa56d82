"""Cached features, frozen weights and the mapped agent, on real processes."""

import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.agents.weights import Weights
from citynav.learning.preparation import prepare_run
from citynav.ros.bringup.training import training_graph
from citynav.ros.interfaces import topics


@pytest.fixture
def run(town, pretrained, tmp_path):
    settings = pretrained
    return prepare_run(tmp_path, None, settings, cities=[str(town.path)], minutes=10)


def test_training_runs_on_features_and_sends_frozen_tensors_once(
    probe, namespace, run, paced, fork_node
):
    heard = {topic: [] for topic in (topics.WEIGHTS, topics.FROZEN_WEIGHTS, topics.FEATURES)}
    for topic, values in heard.items():
        probe.listen(topic, 1, lambda _, each, values=values: values.append(each))
    with probe.running([*map(fork_node, paced(training_graph(run, namespace)))]):
        probe.until(lambda: len(heard[topics.WEIGHTS]) > 3)
        inputs = {"features", "goal", "reward"}
        assert probe.subscriptions_of("policy")() == inputs | {"weights", "frozen_weights"}
        assert not {"observation", "features"} & probe.subscriptions_of("trainer")()
        views = []
        probe.listen(topics.OBSERVATION, 1, lambda step, each: views.append((step, each.shape)))
        probe.until(lambda: views and views[-1][0] > 0 and all(heard.values()))
    [frozen], update = heard[topics.FROZEN_WEIGHTS], heard[topics.WEIGHTS][-1]
    frozen, update = (Weights.from_bytes(each.tobytes()) for each in (frozen, update))
    assert not update.frozen_part() and update.joined(frozen).build_network().encoder.memories
    assert heard[topics.FEATURES][-1].shape == (8, 128) and views[-1][1] == (8, 84, 84, 3)


@pytest.mark.system
def test_a_remote_group_is_sent_the_frozen_encoder(probe, namespace, run, paced, fork_node):
    remote = [sys.executable, "-m", "citynav.cli", "actors", "127.0.0.1", "--namespace", namespace]
    nodes = paced(training_graph(run, namespace, accept_actors=True))
    with probe.running([*map(fork_node, nodes)]) as processes:
        probe.diagnosis("trainer", "training")
        processes.append(subprocess.Popen(remote))
        probe.until(lambda: probe.diagnosis("trainer", "training")["guests"] == "1")
        [name] = [
            n
            for n, _ in probe.get_topic_names_and_types()
            if n.endswith("/weights") and n.startswith(f"{namespace}/actors_")
        ]
        served = probe.collect(topics.WEIGHTS.kind, name)
        probe.until(lambda: len(served) > 3)


def test_each_citys_policy_hears_the_frozen_tensors(
    probe, namespace, lane, make_visit, pretrained, brief_features, tmp_path, paced, fork_node
):
    settings = [*pretrained, "task.goal_radius_m=10"]
    cities = [str(lane.path), str(make_visit(lane, "other"))]
    run = prepare_run(tmp_path / "run", None, settings, cities=cities, minutes=10)
    updates = []
    probe.listen(topics.WEIGHTS, 1, lambda update, _: updates.append(update))
    with probe.running([*map(fork_node, paced(training_graph(run, namespace)))]):
        probe.until(lambda: updates and updates[-1] > 1)


def test_the_mapped_agent_drives_in_the_policy_node(
    probe, namespace, mapped_run, command, fork_node, monkeypatch
):
    nodes, rewards = [], []
    monkeypatch.setattr(
        "citynav.ros.bringup.processes.hand_over", lambda planned, _: nodes.extend(planned)
    )
    command(f"drive {mapped_run} --namespace {namespace} --display none --pace 200")
    probe.listen(topics.REWARD, 128, lambda _, rows: rewards.append(rows[0, 1]))
    with probe.running([*map(fork_node, nodes)]):
        probe.until(lambda: len(rewards) >= 250)
    assert np.count_nonzero(rewards[:250]) >= 3
