"""The curriculum among several groups of actors, on real processes."""

from functools import partial

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.learning.preparation import prepare_run
from citynav.ros.bringup.training import training_graph
from citynav.ros.interfaces import topics


def test_the_trainer_tells_its_steps_and_the_courier_counts_them(
    probe, namespace, town, tmp_path, paced, fork_node
):
    near = "curriculum={start_range_m: 120, phase1_steps: 1000000000}"
    settings = [near, "world={agents: 8, episode_steps: 4}", "learner.unroll_steps=5"]
    run = prepare_run(tmp_path, "unguided", settings, cities=[str(town.path)], minutes=10)
    told, starts, goals, trips_m = {}, {}, {}, []

    def hear(heard, step, rows):
        heard[step] = rows
        if step in starts and step in goals:
            offsets_m = goals[step][:, :2] - starts[step][:, :2]
            trips_m.extend(np.linalg.norm(offsets_m[starts[step][:, 4] > 0], axis=1))

    probe.listen(topics.PROGRESS, 20, lambda update, steps: told.update({update: steps[0]}))
    probe.listen(topics.POSE, 20, partial(hear, starts))
    probe.listen(topics.DESTINATION, 20, partial(hear, goals))
    with probe.running([*map(fork_node, paced(training_graph(run, namespace)))]):
        probe.until(lambda: len(told) > 5 and len(trips_m) > 30)
        assert all(steps == 40 * update for update, steps in told.items())
        assert max(trips_m) <= 120.001
        # Again and again, since the courier keeps only the newest message.
        probe.every(0.1, partial(probe.publisher_of(topics.PROGRESS, 1), 0, np.array([10**10])))
        probe.until(lambda: max(trips_m) > 200)
