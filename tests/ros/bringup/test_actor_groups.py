"""Further groups of actors on the trainer's own host."""

import pytest

pytest.importorskip("rclpy")

from citynav.learning.preparation import prepare_run
from citynav.ros.bringup import training as graphs
from citynav.ros.interfaces import topics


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
