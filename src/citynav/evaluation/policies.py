"""Whoever chooses the actions in an evaluation: a trained agent, or a baseline."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from citynav.agents.checkpoints.weights import Weights
from citynav.agents.networks.citynav import Outputs
from citynav.agents.policies.baselines import Heuristic, Oracle
from citynav.agents.policies.grid_oracle import best_actions
from citynav.agents.policies.learned import Actor
from citynav.agents.policies.trained import trained_policy
from citynav.city.store import City
from citynav.envs.grid.simulation import GridSimulation
from citynav.envs.simulation import AnySimulation
from citynav.envs.streets import ACTIONS
from citynav.envs.tasks.courier import TaskSettings

Driver = Callable[[Any], np.ndarray]
"""Chooses the actions `[B]` for a simulation's present step."""
DriverFactory = Callable[[int, int], Driver]
"""Makes a driver for a number of agents, with a seed."""


def oracle(city: City, task: TaskSettings) -> DriverFactory:
    def make(agents: int, _seed: int) -> Driver:
        driver = Oracle(city.graph, task, agents)
        return lambda now: driver.act(now.poses, now.deliveries.goal_node)

    return make


def heuristic(city: City) -> DriverFactory:
    def make(_agents: int, seed: int) -> Driver:
        driver = Heuristic(city.graph, seed)
        return lambda now: driver.act(now.poses)

    return make


def grid_oracle(episode_steps: int) -> DriverFactory:
    """Plays each board's first episode."""

    def make(agents: int, _seed: int) -> Driver:
        tables: list[np.ndarray] = []

        def drive(now: GridSimulation) -> np.ndarray:
            if not tables:
                tables.extend(best_actions(now.batch.board, now.batch.goal_xy, episode_steps))
            return tables.pop(0)[np.arange(agents), *now.batch.agent_xy.T]

        return drive

    return make


def at_random(agents: int, seed: int) -> Driver:
    rng = np.random.default_rng(seed)
    return lambda _now: rng.integers(ACTIONS, size=agents)


def trained(
    weights: Weights,
    device: torch.device,
    blank_views: bool = False,
    pathway: int = -1,
    watch: Callable[[Outputs], object] | None = None,
) -> DriverFactory:
    """`watch` is shown the network's outputs at every step."""

    def make(_agents: int, seed: int) -> Driver:
        policy = trained_policy(weights, device, seed, pathway)

        def drive(now: AnySimulation) -> np.ndarray:
            views = np.zeros_like(now.views()) if blank_views else now.views()
            goal, reward = now.deliveries.goal_code, now.deliveries.reward
            actions = policy.choose(views, goal, reward, now.poses.first)
            if watch and isinstance(policy, Actor):
                watch(policy.outputs)
            return actions

        return drive

    return make
