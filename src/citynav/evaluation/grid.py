"""Scoring an agent on GridWorld, one trip an episode."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from citynav.agents.baselines import solvable
from citynav.envs.grid import Board
from citynav.envs.simulation import GridSimulation
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.evaluation.episodes import AGENTS_AT_ONCE, Measures, evaluation_batches, playing_bar
from citynav.evaluation.policies import BatchPolicy, PolicyFactory, grid_oracle, turns

MAX_EPISODE_STEPS = 100_000


class _Trips(NamedTuple):
    """Each field is `[episodes]`."""

    reward: np.ndarray
    arrived: np.ndarray
    steps: np.ndarray
    distance: np.ndarray  # moves from the start to the goal on an empty board
    half_trip_steps: np.ndarray  # zero if it never came half way


def measure_grid(
    board: Board, episode_steps: int, make_policy: PolicyFactory, episodes: int, seed: int
) -> Measures:
    """The city's measures, `return` and `steps`. The oracle's are None if it has no solution."""
    return score_grid(board, episode_steps, make_policy, episodes, seed)[0]


def score_grid(
    board: Board, episode_steps: int, make_policy: PolicyFactory, episodes: int, seed: int
) -> tuple[Measures, dict[str, np.ndarray | None]]:
    """The measures, and the rewards `[episodes]` whose means are among them."""
    if episode_steps > MAX_EPISODE_STEPS:
        raise CitynavError(
            f"world.episode_steps is {episode_steps:,}: at most {MAX_EPISODE_STEPS:,} can be scored"
        )
    trips = _play(board, episode_steps, make_policy, episodes, seed)
    best = None
    if solvable(board, min(episodes, AGENTS_AT_ONCE), episode_steps):
        best = _play(board, episode_steps, grid_oracle(episode_steps), episodes, seed)
    rewards = {
        "return": trips.reward,
        "oracle_return": best.reward if best else None,
        "goal_reward": trips.arrived * board.rewards.goal,
        "oracle_goal_reward": best.arrived * board.rewards.goal if best else None,
    }
    means = {name: None if each is None else float(each.mean()) for name, each in rewards.items()}
    earned, most = means["goal_reward"] or 0.0, means["oracle_goal_reward"]
    half_trips = trips.half_trip_steps[trips.half_trip_steps > 0]
    measures = means | {
        "oracle_ratio": earned / most if most else None,
        "steps": float(trips.steps.mean()),
        "fail_rate": float(1 - trips.arrived.mean()),
        "half_trip_steps": float(half_trips.mean()) if len(half_trips) else None,
        "spl": float((trips.arrived * trips.distance / trips.steps).mean()),
    }
    return measures, rewards


def _play(
    board: Board, episode_steps: int, make_policy: PolicyFactory, episodes: int, seed: int
) -> _Trips:
    batches = []
    with playing_bar(episodes, " episodes") as bar:
        for agents, world_seed, policy_seed in evaluation_batches(episodes, seed):
            world = WorldSettings(agents=agents, episode_steps=episode_steps)
            for make, shown in turns(make_policy, agents):
                now = GridSimulation(board, world, world_seed)
                batches.append(_first_trips(now, make(agents, policy_seed), shown, bar))
    return _Trips(*np.hstack(batches))


def _first_trips(now: GridSimulation, choose: BatchPolicy, shown: slice, bar: tqdm) -> np.ndarray:
    def moves_left() -> np.ndarray:
        return np.abs(now.batch.goal_xy - now.batch.agent_xy).sum(axis=1)

    distance = moves_left()
    reward, arrived, steps, half_trip_steps = np.zeros((4, len(distance)))
    going = np.ones(len(distance), bool)
    while going[shown].any():
        now.step(choose(now))
        steps += going
        reward += going * now.task_step.reward
        arrived += going & now.task_step.terminal
        half_way = going & (half_trip_steps == 0) & (moves_left() <= distance / 2)
        half_trip_steps[half_way] = steps[half_way]
        bar.update(int((going & now.poses.last)[shown].sum()))
        going &= ~now.poses.last
    return np.stack([reward, arrived, steps, distance, half_trip_steps])[:, shown]
