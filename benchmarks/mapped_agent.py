"""What a step of the mapped agent costs, and how soon it finds itself when carried elsewhere.

python benchmarks/mapped_agent.py RUN... [--visit CITY]
"""

import argparse
import time

import numpy as np
import torch

from citynav.agents.mapped import MappedPolicy
from citynav.city.visits import open_visit
from citynav.envs.simulation import Simulation
from citynav.envs.world import WorldSettings
from citynav.learning.run import open_run

AGENTS, CARRIES, STEPS_BETWEEN, FOUND_M = 8, 8, 100, 15.0


def measure(folder: str, visit_folder: str | None) -> str:
    run = open_run(folder)
    [city] = run.open_cities()
    visit = open_visit(city, visit_folder) if visit_folder else None
    now = Simulation(city, WorldSettings(agents=AGENTS), run.config.task, 0, visit=visit)
    policy = MappedPolicy(run.weights, torch.device("cpu"), 0)
    descriptor, xy_m = run.weights.build_descriptor(), city.graph.xy_m
    policy.warm_up()
    seeing_s, steering_s, found = 0.0, 0.0, []
    for carry in range(CARRIES + 1):
        now.reset(carry)  # the agents are not told
        for _ in range(STEPS_BETWEEN):
            views, start_s = torch.from_numpy(now.views()), time.perf_counter()
            described, seen_s = descriptor(views).numpy(), time.perf_counter()
            actions = policy.steer(described, now.task_step.goal_code, np.zeros(AGENTS, bool))
            steering_s += time.perf_counter() - seen_s
            seeing_s += seen_s - start_s
            error_m = xy_m[policy.localiser.belief.node[:, 0]] - xy_m[now.poses.node]
            found.append(np.linalg.norm(error_m, axis=1) <= FOUND_M)
            now.step(actions)
    after_carries = np.reshape(found, (CARRIES + 1, STEPS_BETWEEN, AGENTS))[1:]
    steps = np.where(after_carries.any(axis=1), after_carries.argmax(axis=1) + 1, np.inf)
    to_ms = 1000 / np.size(found)
    return (
        f"{len(city.graph):,} nodes: {seeing_s * to_ms:.2f} ms to describe a view,"
        f" {steering_s * to_ms:.2f} ms to localise and plan; found again after a median of"
        f" {np.median(steps):g} views, and at most {steps.max():g}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--visit")
    given = parser.parse_args()
    torch.set_num_threads(1)
    for each in given.runs:
        print(measure(each, given.visit))
