"""Playing whole evaluation episodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from citynav.agents.actor import Actor
from citynav.agents.baselines import Heuristic, Oracle
from citynav.agents.weights import Weights
from citynav.city.store import City
from citynav.envs.courier import TaskSettings
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.envs.world import WorldSettings

EPISODE_STEPS = 1000
_AGENTS_AT_ONCE = 128

Driver = Callable[[Simulation], np.ndarray]
"""Chooses the actions `[B]` for a simulation's present step."""
DriverFactory = Callable[[int, int], Driver]
"""Makes a driver for a number of agents, with a seed."""


class Episodes(NamedTuple):
    """Each field is `[EPISODE_STEPS + 1, episodes]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    goal_node: np.ndarray
    goal_reward: np.ndarray


def oracle(city: City, task: TaskSettings) -> DriverFactory:
    def make(agents: int, _seed: int) -> Driver:
        driver = Oracle(city.graph, task.goal_radius_m, agents)
        return lambda now: driver.act(now.poses, now.deliveries.goal_node)

    return make


def heuristic(city: City) -> DriverFactory:
    def make(_agents: int, seed: int) -> Driver:
        driver = Heuristic(city.graph, seed)
        return lambda now: driver.act(now.poses)

    return make


def trained(weights: Weights, device: torch.device, blank_views: bool = False) -> DriverFactory:
    def make(_agents: int, seed: int) -> Driver:
        actor = Actor(weights, device, seed, training=False)

        def drive(now: Simulation) -> np.ndarray:
            views = np.zeros_like(now.views()) if blank_views else now.views()
            goal, reward = now.deliveries.goal_code, now.deliveries.reward
            return actor.act(views, goal, reward, now.poses.first).action.numpy()

        return drive

    return make


def play(
    city: City, task: TaskSettings, make_driver: DriverFactory, episodes: int, seed: int
) -> Episodes:
    """One seed gives every driver the same starts and goals, which no run trains on."""
    batches = []
    bar = tqdm(total=episodes * EPISODE_STEPS, unit=" steps", leave=False, disable=None)
    with bar:
        for done in range(0, episodes, _AGENTS_AT_ONCE):
            agents = min(_AGENTS_AT_ONCE, episodes - done)
            batch_seed = stream_seed(seed, Stream.EVALUATION, done)
            world = WorldSettings(agents=agents, episode_steps=EPISODE_STEPS)
            simulation = Simulation(city, world, task, batch_seed)
            drive = make_driver(agents, stream_seed(batch_seed, Stream.POLICY))
            steps = [_snapshot(simulation)]
            for _ in range(EPISODE_STEPS):
                simulation.step(drive(simulation))
                steps.append(_snapshot(simulation))
                bar.update(agents)
            batches.append([np.stack(field) for field in zip(*steps, strict=True)])
    return Episodes(*(np.hstack(field) for field in zip(*batches, strict=True)))


def _snapshot(now: Simulation) -> tuple[np.ndarray, ...]:
    poses, deliveries = now.poses, now.deliveries
    return poses.node, poses.bearing_deg, deliveries.goal_node, deliveries.goal_reward
