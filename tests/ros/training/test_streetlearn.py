"""The world of a run that trains on cached features."""

import shutil

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.files import cache_folder
from citynav.learning.run import open_run
from citynav.ros.bringup.training import training_graph
from citynav.ros.interfaces import topics


def test_it_outlasts_the_cache_and_serves_nodes_that_start_later(
    probe, namespace, fork_node, default_run, town, tmp_path, monkeypatch
):
    monkeypatch.setenv("CITYNAV_CACHE", str(shutil.copytree(cache_folder(), tmp_path / "cache")))
    run = open_run(default_run)
    world, *_ = training_graph(run, namespace)
    shutil.rmtree(tmp_path / "cache")
    act, poses, features, views = probe.publisher_of(topics.ACTION, 9), {}, {}, {}
    turn = np.ones(run.config.world.agents, int)
    with probe.running([fork_node(world)]) as [process]:
        probe.listen(topics.POSE, 9, poses.__setitem__)
        act(0, turn)
        probe.until(lambda: 1 in poses or process.poll())
        probe.listen(topics.FEATURES, 9, features.__setitem__)
        probe.until(lambda: len(features) == 2 or process.poll())
        assert list(features) == [0, 1]  # so a policy may start last

        act(1, turn)  # a pose goes before its views, so only the next shows that a step is out
        probe.until(lambda: 2 in poses or process.poll())
        probe.listen(topics.OBSERVATION, 9, views.__setitem__)
        while not views:  # which begin once the world has discovered their listener
            act(step := max(poses), turn)
            probe.until(lambda: step + 1 in poses)
            assert step < 1000
        probe.until(lambda: min(views) in poses)
    shown = topics.read_poses(poses[min(views)])
    assert min(views) > 1
    np.testing.assert_allclose(views[min(views)], town.views(shown.node, shown.bearing_deg), atol=1)
