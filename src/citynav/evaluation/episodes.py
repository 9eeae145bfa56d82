"""Playing whole evaluation episodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from citynav.city.store import City
from citynav.envs.roaming import RoamingSettings
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.envs.tasks.courier import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet, ShownSimulation
from citynav.evaluation.policies import PolicyFactory

EPISODE_STEPS = 1000
AGENTS_AT_ONCE = 128


class Episodes(NamedTuple):
    """Each field is `[EPISODE_STEPS + 1, episodes]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    goal_node: np.ndarray
    goal_reward: np.ndarray


def evaluation_batches(episodes: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """The agents, the world's seed and the policy's seed of each batch of episodes."""
    for done in range(0, episodes, AGENTS_AT_ONCE):
        world_seed = stream_seed(seed, Stream.EVALUATION, done)
        yield (
            min(AGENTS_AT_ONCE, episodes - done),
            world_seed,
            stream_seed(world_seed, Stream.POLICY),
        )


def play(
    city: City,
    task: TaskSettings,
    make_policy: PolicyFactory,
    episodes: int,
    seed: int,
    roaming: RoamingSettings | None = None,
    pictures: PictureSet = TRAINING_PICTURES,
    within: np.ndarray | None = None,
) -> Episodes:
    """One seed gives every policy the same starts and goals, which no run trains on.

    They lie `within` some nodes, bool `[N]`, or else anywhere.
    """
    batches = []
    bar = tqdm(total=episodes * EPISODE_STEPS, unit=" steps", leave=False, disable=None)
    with bar:
        for agents, world_seed, policy_seed in evaluation_batches(episodes, seed):
            world = WorldSettings(agents=agents, episode_steps=EPISODE_STEPS)
            simulation = ShownSimulation(city, world, task, world_seed, roaming, pictures, within)
            choose = make_policy(agents, policy_seed)
            steps = [_snapshot(simulation)]
            for _ in range(EPISODE_STEPS):
                simulation.step(choose(simulation))
                steps.append(_snapshot(simulation))
                bar.update(agents)
            batches.append([np.stack(field) for field in zip(*steps, strict=True)])
    return Episodes(*(np.hstack(field) for field in zip(*batches, strict=True)))


def _snapshot(now: Simulation) -> tuple[np.ndarray, ...]:
    poses, task_step = now.poses, now.task_step
    return poses.node, poses.bearing_deg, task_step.goal_node, task_step.goal_reward
