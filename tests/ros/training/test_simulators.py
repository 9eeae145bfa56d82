"""The world's cached features and the courier's curriculum, on real processes."""

import shutil
from functools import partial

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.files import cache_folder
from citynav.learning.preparation import prepare_run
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


def test_the_trainer_tells_its_steps_and_the_courier_counts_them(
    probe, namespace, town, tmp_path, paced, fork_node
):
    near = "curriculum={start_range_m: 120, phase1_steps: 1000000000}"
    settings = [near, "world={agents: 8, episode_steps: 4}", "learner.unroll_steps=5"]
    run = prepare_run(tmp_path, "unguided", settings, cities=[str(town.path)], minutes=10)
    progress, starts, goals, trips_m = {}, {}, {}, []

    def hear(heard, step, rows):
        heard[step] = rows
        if step in starts and step in goals:
            offsets_m = goals[step][:, :2] - starts[step][:, :2]
            trips_m.extend(np.linalg.norm(offsets_m[starts[step][:, 4] > 0], axis=1))

    probe.listen(topics.PROGRESS, 20, lambda update, steps: progress.update({update: steps[0]}))
    probe.listen(topics.POSE, 20, partial(hear, starts))
    probe.listen(topics.DESTINATION, 20, partial(hear, goals))
    with probe.running([*map(fork_node, paced(training_graph(run, namespace)))]):
        probe.until(lambda: len(progress) > 5 and len(trips_m) > 30)
        assert all(steps == 40 * update for update, steps in progress.items())
        assert max(trips_m) <= 120.001
        # Again and again, since the courier keeps only the newest message.
        probe.every(0.1, partial(probe.publisher_of(topics.PROGRESS, 1), 0, np.array([10**10])))
        probe.until(lambda: max(trips_m) > 200)
