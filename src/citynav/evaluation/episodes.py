"""Playing evaluation episodes in a city or on a board, and the measures of them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.goals import NO_GOAL
from citynav.envs.grid import Board
from citynav.envs.planner import Planner
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import AnySimulation, GridSimulation, Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import EVERYONE, WorldSettings
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet, ShownSimulation
from citynav.evaluation.policies import BatchPolicy, PolicyFactory, turns
from citynav.progress import progress_bar

EPISODE_STEPS = 1000
AGENTS_AT_ONCE = 128
FILMED_STEPS = 300

Measures = dict[str, float | None]
"""Measures by name. One is None if nothing happened that defines it."""


class Episodes(NamedTuple):
    """Episodes in a city. Each field is `[EPISODE_STEPS + 1, episodes]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    goal_node: np.ndarray
    goal_reward: np.ndarray

    @property
    def total_reward(self) -> np.ndarray:
        """The goal reward of each episode, `[episodes]`."""
        return self.goal_reward.sum(axis=0, dtype=np.float64)


class Trip(NamedTuple):
    """One agent's T steps towards one goal."""

    node: np.ndarray  # [T + 1]
    reward: np.ndarray  # [T]
    goal_node: int
    arrived: bool
    value: np.ndarray = np.zeros(0)  # [T], the agent's estimates, if they were recorded


class BoardEpisodes(NamedTuple):
    """Episodes on a board, of one trip each. Each field is `[episodes]`."""

    reward: np.ndarray
    arrived: np.ndarray
    steps: np.ndarray
    distance: np.ndarray  # moves from the start to the goal on an empty board
    half_trip_steps: np.ndarray  # zero if the agent never came halfway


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
    """Play episodes whose starts and goals depend on `seed` alone, and are not those of training.

    `within`, bool `[N]`, limits starts and goals to some nodes. `film` is filled with the views
    that open the first episode. `most_steps` cuts the episodes short.
    """
    batches: list[list[np.ndarray]] = []
    length = min(most_steps or EPISODE_STEPS, EPISODE_STEPS)
    with progress_bar(desc="playing", total=episodes * length, unit=" steps", leave=False) as bar:
        for world, world_seed, policy_seed in _batches(episodes, length, seed):
            now = ShownSimulation(city, world, task, world_seed, pictures, within)
            for make, shown in turns(make_policy, world.agents):
                now.reset(world_seed)
                choose, steps = make(world.agents, policy_seed), [_snapshot(now, shown)]
                for step in range(length):
                    if film is not None and not batches and step <= FILMED_STEPS:
                        film.append(now.views(shown)[0].copy())
                    now.step(choose(now))
                    steps.append(_snapshot(now, shown))
                    bar.update(len(steps[-1][0]))
                batches.append([np.stack(field) for field in zip(*steps, strict=True)])
    return Episodes(*(np.hstack(field) for field in zip(*batches, strict=True)))


def play_board(
    board: Board, episode_steps: int, make_policy: PolicyFactory, episodes: int, seed: int
) -> BoardEpisodes:
    rows = []
    with progress_bar(desc="playing", total=episodes, unit=" episodes", leave=False) as bar:
        for world, world_seed, policy_seed in _batches(episodes, episode_steps, seed):
            for make, shown in turns(make_policy, world.agents):
                now = GridSimulation(board, world, world_seed)
                trips = first_trips(now, make(world.agents, policy_seed), shown, bar)
                rows += [_board_episode(trip, board.width) for trip in trips]
    return BoardEpisodes(*np.array(rows, float).T.copy())


def first_trips(
    now: AnySimulation, choose: BatchPolicy, shown: slice = EVERYONE, bar: tqdm | None = None
) -> list[Trip]:
    """Step `now` until each agent in `shown` has reached its first goal or run out of time."""
    goal_node, nodes, rewards = now.task_step.goal_node, [now.poses.node], []
    agents = len(goal_node)
    going, arrived, steps = np.ones(agents, bool), np.zeros(agents, bool), np.zeros(agents, int)
    while going[shown].any():
        now.step(choose(now))
        nodes.append(now.poses.node)
        rewards.append(now.task_step.reward)
        steps += going
        arrived |= going & ((now.task_step.goal_reward > 0) | now.task_step.terminal)
        ended = going & (arrived | now.poses.last)
        going &= ~ended
        if bar is not None:
            bar.update(int(ended[shown].sum()))
    node, reward = np.stack(nodes, axis=1), np.stack(rewards, axis=1)
    return [
        Trip(node[i, : steps[i] + 1], reward[i, : steps[i]], goal_node[i], arrived[i])
        for i in range(agents)[shown]
    ]


def _batches(episodes: int, steps: int, seed: int) -> Iterator[tuple[WorldSettings, int, int]]:
    """The world, the world's seed and the policy's seed of each batch of episodes."""
    for done in range(0, episodes, AGENTS_AT_ONCE):
        world = WorldSettings(agents=min(AGENTS_AT_ONCE, episodes - done), episode_steps=steps)
        world_seed = stream_seed(seed, Stream.EVALUATION, done)
        yield world, world_seed, stream_seed(world_seed, Stream.POLICY)


def _snapshot(now: Simulation, agents: slice) -> list[np.ndarray]:
    poses, task_step = now.poses, now.task_step
    fields = poses.node, poses.bearing_deg, task_step.goal_node, task_step.goal_reward
    return [field[agents] for field in fields]


def _board_episode(trip: Trip, width: int) -> tuple[float, ...]:
    """One episode's values of the fields of `BoardEpisodes`."""
    (y, x), (goal_y, goal_x) = np.divmod(trip.node, width), divmod(trip.goal_node, width)
    moves_left = abs(x - goal_x) + abs(y - goal_y)
    halfway = moves_left[1:] <= moves_left[0] / 2
    half_trip_steps = int(halfway.argmax()) + 1 if halfway.any() else 0
    return trip.reward.sum(dtype=float), trip.arrived, len(halfway), moves_left[0], half_trip_steps


def measure(
    graph: StreetGraph, task: TaskSettings, episodes: Episodes, oracle: Episodes
) -> Measures:
    """The measures of episodes in a city, against the oracle's from the same seed."""
    reward, best = (float(each.total_reward.mean()) for each in (episodes, oracle))
    oracle_reward = best if (oracle.goal_node != NO_GOAL).any() else None
    measures = {
        "goal_reward": reward,
        "oracle_goal_reward": oracle_reward,
        "oracle_ratio": reward / oracle_reward if oracle_reward else None,
    }
    if task.kind != "courier":  # a user's rewards need not mean arrivals
        return measures | dict.fromkeys(["fail_rate", "half_trip_steps", "spl"])
    return measures | _trip_measures(graph, task, episodes)


def _trip_measures(graph: StreetGraph, task: TaskSettings, episodes: Episodes) -> Measures:
    """Measure the trips begun in each episode's first half, since its end cuts later ones short."""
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
            halfway = distance_m <= max(distance_m[0] / 2, task.goal_radius_m)
            if halfway.any():
                half_trip_steps.append(halfway.argmax())
    return {
        "fail_rate": float(np.mean(failed)),
        "half_trip_steps": float(np.mean(half_trip_steps)) if half_trip_steps else None,
        "spl": float(np.mean(efficiency)),
    }


def spread(by_episode: Mapping[str, Any]) -> dict[str, Any]:
    """The standard deviation, the standard error and the lists of rewards, each `[episodes]`.

    The oracle's rewards may be None. The ratio's standard error is the delta method's. It pairs
    each episode with the oracle's, so starts and goals that are lucky for both add nothing to it.
    """
    reward, best = by_episode["goal_reward"], by_episode["oracle_goal_reward"]
    deviation = error = None
    if len(reward) > 1:
        deviation = float(reward.std(ddof=1))
        if best is not None and best.mean():
            residual = reward - best * reward.mean() / best.mean()
            error = float(residual.std(ddof=1) / len(reward) ** 0.5 / abs(best.mean()))
    listed = {name: each.tolist() for name, each in by_episode.items() if each is not None}
    return {"goal_reward_std": deviation, "oracle_ratio_stderr": error, "by_episode": listed}


def summarise(several: Sequence[Measures], name: str) -> str:
    """One measure's mean as text, with its standard deviation if there are several values."""
    values = [value for measures in several if (value := measures[name]) is not None]
    if not values:
        return "-"
    digits = 0 if abs(fmean(values)) >= 10 else 2
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{deviation}"
