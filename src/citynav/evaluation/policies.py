"""Whoever chooses the actions in an evaluation: a trained agent, or a baseline."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from citynav.agents.actor import Actor
from citynav.agents.agent import trained_policy
from citynav.agents.baselines import Heuristic, Oracle, best_actions
from citynav.agents.network import Outputs
from citynav.agents.weights import Weights
from citynav.city.store import City
from citynav.envs.simulation import AnySimulation, GridSimulation
from citynav.envs.streets import ACTIONS
from citynav.envs.tasks import TaskSettings
from citynav.perception.extraction import at_most_threads

_AGENTS_A_THREAD = 24  # for fewer, threads mostly spin while they wait for each other

BatchPolicy = Callable[[Any], np.ndarray]
"""Chooses the actions `[B]` for a simulation's present step."""
PolicyFactory = Callable[[int, int], BatchPolicy]
"""Makes a policy for a number of agents, with a seed."""


def oracle(city: City, task: TaskSettings) -> PolicyFactory:
    def make(agents: int, _seed: int) -> BatchPolicy:
        policy = Oracle(city.graph, task, agents)
        return lambda now: policy.act(now.poses, now.task_step.goal_node)

    return make


def heuristic(city: City) -> PolicyFactory:
    def make(_agents: int, seed: int) -> BatchPolicy:
        policy = Heuristic(city.graph, seed)
        return lambda now: policy.act(now.poses)

    return make


def grid_oracle(episode_steps: int) -> PolicyFactory:
    """Plays each board's first episode."""

    def make(agents: int, _seed: int) -> BatchPolicy:
        tables: list[np.ndarray] = []

        def choose(now: GridSimulation) -> np.ndarray:
            if not tables:
                tables.extend(best_actions(now.batch.board, now.batch.goal_xy, episode_steps))
            x, y = now.batch.agent_xy.T
            return tables.pop(0)[np.arange(agents), x, y]

        return choose

    return make


def at_random(agents: int, seed: int) -> BatchPolicy:
    rng = np.random.default_rng(seed)
    return lambda _now: rng.integers(ACTIONS, size=agents)


def trained(
    weights: Weights,
    device: torch.device,
    pathway: int = -1,
    watch: Callable[[Outputs], object] | None = None,
) -> PolicyFactory:
    """`watch` is shown the network's outputs at every step."""

    def make(agents: int, seed: int) -> BatchPolicy:
        policy = trained_policy(weights, device, seed, pathway)

        def choose(now: AnySimulation) -> np.ndarray:
            goal, reward = now.task_step.goal_code, now.task_step.reward
            with at_most_threads(1 + agents // _AGENTS_A_THREAD):
                actions = policy.choose(now.views(), goal, reward, now.poses.first)
            if watch and isinstance(policy, Actor):
                watch(policy.outputs)
            return actions

        return choose

    return make
