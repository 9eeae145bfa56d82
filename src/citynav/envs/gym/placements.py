"""The starts, bearings and goals that `reset(options=...)` asks for."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from citynav.city.store import City
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.tasks.waypoints import Streets
from citynav.envs.world import ANYWHERE, Placements
from citynav.errors import CitynavError

_PLACE = "a node's id or a latitude and a longitude"


def read_placements(
    city: City,
    task: TaskSettings,
    options: Mapping[str, Any],
    which: np.ndarray,
    rng: np.random.Generator,
) -> Placements:
    """For the agents marked in `which` `[B]`. Each option is one for all, or one for each.

    An agent that is given only its goal gets a random start from which that can be reached.
    """
    start, goal, bearing_deg = (options.get(name) for name in ("start", "goal", "bearing_deg"))
    if start is None and goal is None and bearing_deg is None:
        return ANYWHERE
    graph, nodes = city.graph, start_nodes(city, task)
    starts = {} if start is None else _nodes("start", start, which, city, nodes)
    goals = {} if goal is None else _nodes("goal", goal, which, city, nodes)
    for agent, node in goals.items():
        joined = graph.piece == graph.piece[node]
        far = graph.distances_m(graph.xy_m[node]) > task.goal_radius_m
        if agent not in starts:
            starts[agent] = int(rng.choice(np.flatnonzero(joined & far)))
        if not joined[starts[agent]]:
            raise CitynavError("no street leads from the start to the goal")
        if not far[starts[agent]]:
            raise CitynavError(
                f"the start is within {task.goal_radius_m:g} m of the goal: it has arrived"
            )
    if bearing_deg is None:
        return Placements(starts, {}, goals)
    bearings = _each("bearing_deg", bearing_deg, which, (), "a finite number") % 360
    return Placements(starts, dict(enumerate(bearings.tolist())), goals)


def _nodes(
    name: str, given: Any, which: np.ndarray, city: City, nodes: np.ndarray
) -> dict[int, int]:
    ids, agents = city.graph.ids, np.flatnonzero(which).tolist()
    names = [given] * len(which) if isinstance(given, str) else given
    if isinstance(names, Collection) and [isinstance(n, str) for n in names] == [True] * len(which):
        names = list(names)
        rows = {ids[node]: int(node) for node in nodes}
        if unknown := [names[agent] for agent in agents if names[agent] not in rows]:
            raise CitynavError(
                f"{name}: {city.path} has no node {unknown[0]} that an agent can use"
            )
        return {agent: rows[names[agent]] for agent in agents}
    places, streets = _each(name, given, which, (2,), _PLACE), Streets(city, nodes)
    try:
        return {agent: streets.node_at(*places[agent]) for agent in agents}
    except CitynavError as error:
        raise CitynavError(f"{name}: {error}") from error


def _each(
    name: str, given: Any, which: np.ndarray, shape: tuple[int, ...], what: str
) -> np.ndarray:
    """Finite numbers `[B, *shape]`."""
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.shape not in (shape, which.shape + shape) or not np.isfinite(values).all():
        raise CitynavError(f"{name} is {given!r}: give {what}, or that for each agent")
    return np.broadcast_to(values, which.shape + shape)
