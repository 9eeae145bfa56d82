"""The score, and the other measures of a set of episodes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.envs.goals import NO_GOAL
from citynav.envs.planner import Planner
from citynav.envs.tasks import TaskSettings
from citynav.evaluation.episodes import Episodes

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
