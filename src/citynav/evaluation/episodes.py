"""Playing whole evaluation episodes, and measuring them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.goals import NO_GOAL
from citynav.envs.planner import Planner
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet, ShownSimulation
from citynav.evaluation.policies import PolicyFactory, turns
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


Measures = dict[str, float | None]


def measure(
    graph: StreetGraph, task: TaskSettings, episodes: Episodes, oracle: Episodes
) -> Measures:
    """A measure is None where nothing happened that defines it.

    An episode's end cuts its last trip short whoever drives, so only the goals given in its
    first half count towards `fail_rate`, `half_trip_steps` and `spl`.
    """
    reward, best = (float(each.total_reward.mean()) for each in (episodes, oracle))
    oracle_reward = best if (oracle.goal_node != NO_GOAL).any() else None
    measures = {
        "goal_reward": reward,
        "oracle_goal_reward": oracle_reward,
        "oracle_ratio": reward / oracle_reward if oracle_reward else None,
    }
    if task.kind != "courier":  # whose rewards need not mean arrivals
        return measures | dict.fromkeys(["fail_rate", "half_trip_steps", "spl"])
    return measures | _trip_measures(graph, task, episodes)


def _trip_measures(graph: StreetGraph, task: TaskSettings, episodes: Episodes) -> Measures:
    planner = Planner(graph, task, slots=1)
    failed, efficiency, half_trip_steps = [], [], []
    for node, bearing_deg, goal_node, goal_reward in zip(*(f.T for f in episodes), strict=True):
        last = len(node) - 1
        for start, end in pairwise([0, *np.flatnonzero(goal_reward), last]):
            if start > last / 2:
                break
            goal, arrived = goal_node[start], goal_reward[end] > 0
            failed.append(not arrived)
            planner.plan(0, goal, bearing_deg[start])
            fewest = planner.actions_left(0, node[start], bearing_deg[start])
            efficiency.append(fewest / (end - start) if arrived else 0.0)
            distance_m = graph.distances_m(graph.xy_m[goal])[node[start : end + 1]]
            half_way = distance_m <= max(distance_m[0] / 2, task.goal_radius_m)
            if half_way.any():
                half_trip_steps.append(half_way.argmax())
    return {
        "fail_rate": float(np.mean(failed)),
        "half_trip_steps": float(np.mean(half_trip_steps)) if half_trip_steps else None,
        "spl": float(np.mean(efficiency)),
    }


def mean_measures(several: Sequence[Measures]) -> Measures:
    return {name: fmean(v) if (v := _defined(several, name)) else None for name in several[0]}


def summarise(several: Sequence[Measures], name: str) -> str:
    """One measure's mean, and its standard deviation where it has one."""
    values = _defined(several, name)
    if not values:
        return "-"
    digits = 0 if abs(fmean(values)) >= 10 else 2
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{spread}"


def _defined(several: Sequence[Measures], name: str) -> list[float]:
    return [value for measures in several if (value := measures[name]) is not None]


def spread(by_episode: Mapping[str, np.ndarray | None]) -> dict[str, Any]:
    """How far the episodes differ, and each one's own rewards, from arrays `[episodes]`.

    The ratio's standard error is the delta method's. It pairs each episode with the oracle's, so
    starts and goals that are lucky for both add nothing to it.
    """
    reward, best = by_episode["goal_reward"], by_episode["oracle_goal_reward"]
    assert reward is not None
    deviation = error = None
    if len(reward) > 1:
        deviation = float(reward.std(ddof=1))
        if best is not None and best.mean():
            residual = reward - best * reward.mean() / best.mean()
            error = float(residual.std(ddof=1) / len(reward) ** 0.5 / abs(best.mean()))
    listed = {name: each.tolist() for name, each in by_episode.items() if each is not None}
    return {"goal_reward_std": deviation, "oracle_ratio_stderr": error, "by_episode": listed}
