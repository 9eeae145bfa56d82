"""Playing whole evaluation episodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from citynav.city.store import City
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet, ShownSimulation
from citynav.evaluation.policies import PolicyFactory
from citynav.evaluation.user_policies import turns
from citynav.progress import progress_bar

EPISODE_STEPS = 1000
AGENTS_AT_ONCE = 128
FILMED_STEPS = 300


class Episodes(NamedTuple):
    """Each field is `[EPISODE_STEPS + 1, episodes]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    goal_node: np.ndarray
    goal_reward: np.ndarray

    @property
    def total_reward(self) -> np.ndarray:
        """The goal reward of each episode, `[episodes]`."""
        return self.goal_reward.sum(axis=0, dtype=np.float64)


def evaluation_batches(episodes: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """The agents, the world's seed and the policy's seed of each batch of episodes."""
    for done in range(0, episodes, AGENTS_AT_ONCE):
        world_seed = stream_seed(seed, Stream.EVALUATION, done)
        yield (
            min(AGENTS_AT_ONCE, episodes - done),
            world_seed,
            stream_seed(world_seed, Stream.POLICY),
        )


def playing_bar(total: int, unit: str) -> tqdm:
    return progress_bar(desc="playing", total=total, unit=unit, leave=False)


def play(
    city: City,
    task: TaskSettings,
    make_policy: PolicyFactory,
    episodes: int,
    seed: int,
    pictures: PictureSet = TRAINING_PICTURES,
    within: np.ndarray | None = None,
    film: list[np.ndarray] | None = None,
    most_steps: int | None = None,
) -> Episodes:
    """One seed gives every policy the same starts and goals, which no run trains on.

    They lie `within` some nodes, bool `[N]`, or else anywhere. `film` is filled with the views
    that open the first episode. `most_steps` cuts the episodes short.
    """
    batches: list[list[np.ndarray]] = []
    length = min(most_steps or EPISODE_STEPS, EPISODE_STEPS)
    with playing_bar(episodes * length, " steps") as bar:
        for agents, world_seed, policy_seed in evaluation_batches(episodes, seed):
            world = WorldSettings(agents=agents, episode_steps=length)
            now = ShownSimulation(city, world, task, world_seed, pictures, within)
            for make, shown in turns(make_policy, agents):
                now.reset(world_seed)
                choose, steps = make(agents, policy_seed), [_snapshot(now, shown)]
                for step in range(length):
                    if film is not None and not batches and step <= FILMED_STEPS:
                        film.append(now.views(shown)[0].copy())
                    now.step(choose(now))
                    steps.append(_snapshot(now, shown))
                    bar.update(len(steps[-1][0]))
                batches.append([np.stack(field) for field in zip(*steps, strict=True)])
    return Episodes(*(np.hstack(field) for field in zip(*batches, strict=True)))


def _snapshot(now: Simulation, agents: slice) -> list[np.ndarray]:
    poses, told = now.poses, now.task_step
    return [
        each[agents] for each in (poses.node, poses.bearing_deg, told.goal_node, told.goal_reward)
    ]
