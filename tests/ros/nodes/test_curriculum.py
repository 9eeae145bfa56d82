"""The curriculum among several groups of actors, on real processes."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.learning.runs.preparation import prepare_run
from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.training_graph import training_graph
from citynav.ros.interfaces import topics


def test_the_trainer_tells_its_steps_and_the_courier_counts_them(probe, namespace, town, tmp_path):
    near = "curriculum={start_range_m: 120, phase1_steps: 1000000000}"
    settings = [near, "world={agents: 8, episode_steps: 4}", "learner.unroll_steps=5"]
    run = prepare_run(tmp_path, "unguided", settings, cities=[str(town.path)], minutes=10)
    told, starts, goals = {}, {}, {}
    probe.listen(topics.PROGRESS, 20, lambda update, steps: told.update({update: steps[0]}))
    probe.listen(topics.POSE, 20, lambda step, rows: starts.update({step: rows}))
    probe.listen(topics.DESTINATION, 20, lambda step, rows: goals.update({step: rows}))

    def furthest_m():
        steps = starts.keys() & goals.keys()
        gaps = [(goals[at][:, :2] - starts[at][:, :2])[starts[at][:, 4] > 0] for at in steps]
        return np.linalg.norm(np.concatenate(gaps), axis=1).max()

    with probe.running([*map(start_node, training_graph(run, namespace))]):
        probe.until(lambda: len(told) > 5 and len(goals) > 25)
        assert all(steps == 40 * update for update, steps in told.items())
        assert furthest_m() <= 120.001
        probe.publisher_of(topics.PROGRESS, 1)(0, np.array([10**9]))
        probe.until(lambda: furthest_m() > 200)
