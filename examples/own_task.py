"""Train on a task of your own: one goal an episode, with a reward for each metre gained.

Usage: python examples/own_task.py [CITY [STEPS]]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import citynav


class PointGoal(citynav.Task):
    """A task steps a whole batch of agents, so every array leads with `[B]`."""

    ends_episodes = True

    def reset(self) -> None:
        self.goal = np.zeros(self.agents, int)
        self.distance_m = np.zeros(self.agents)

    def step(self, poses: citynav.Poses) -> citynav.TaskStep:
        for agent in np.flatnonzero(poses.first):
            self.goal[agent] = self.draw_goal(agent, poses.node[agent])
        distance_m = np.linalg.norm(poses.xy_m - self.city.graph.xy_m[self.goal], axis=1)
        gained_m = np.where(poses.first, 0, self.distance_m - distance_m)
        self.distance_m = distance_m
        arrived = distance_m <= self.settings.goal_radius_m
        return self.outcome(
            gained_m / 100 + arrived, self.goal, goal_reward=arrived, terminal=arrived
        )


def main(scratch: Path, city: str = "", steps: str = "60000") -> None:
    town = citynav.open_city(city) if city else citynav.generate_city(scratch / "town", nodes=200)
    task = {"task.kind": "own_task:PointGoal", "task.goal_radius_m": 50}
    settings = task | {"network.encoder": "paper", "world.agents": 32}
    run = citynav.train(scratch / "run", town, steps=int(steps), settings=settings)

    print(citynav.evaluate("heuristic", town, episodes=4, settings=task))
    print(citynav.evaluate(run, episodes=4, change="mixed", trust=["own_task:PointGoal"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
