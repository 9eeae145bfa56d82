"""The score, and the other measures of a set of episodes."""

from itertools import pairwise

import numpy as np

from citynav.agents.planner import Planner
from citynav.city.graph import StreetGraph
from citynav.evaluation.episodes import Episodes


def measure(
    graph: StreetGraph, goal_radius_m: float, episodes: Episodes, oracle: Episodes
) -> dict[str, float | None]:
    """A measure is None where nothing happened that defines it.

    An episode's end cuts its last trip short whoever drives, so only the goals given in its
    first half count towards `fail_rate`, `half_trip_steps` and `spl`.
    """
    planner = Planner(graph, goal_radius_m, slots=1)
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
            half_way = distance_m <= max(distance_m[0] / 2, goal_radius_m)
            if half_way.any():
                half_trip_steps.append(half_way.argmax())
    reward, oracle_reward = (float(e.goal_reward.sum(axis=0).mean()) for e in (episodes, oracle))
    return {
        "goal_reward": reward,
        "oracle_goal_reward": oracle_reward,
        "oracle_ratio": reward / oracle_reward if oracle_reward else None,
        "fail_rate": float(np.mean(failed)),
        "half_trip_steps": float(np.mean(half_trip_steps)) if half_trip_steps else None,
        "spl": float(np.mean(efficiency)),
    }
