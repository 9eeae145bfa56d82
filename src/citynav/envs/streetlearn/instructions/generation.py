"""Drawing routes for any city."""

import numpy as np

from citynav.city.store import City
from citynav.envs.streetlearn.instructions.directions import describe
from citynav.envs.streetlearn.instructions.route import Route
from citynav.envs.streetlearn.paths import Paths
from citynav.errors import CitynavError

MAX_ROUTES, MAX_INSTRUCTIONS = 100_000, 100
_SHORTEST_M, _LONGEST_M = 100.0, 1000.0
_MOST_LINKS = 300  # so that a route fits an episode where nodes stand close together
_TRIES = 1000


def generate_routes(city: City, count: int, seed: int, max_instructions: int) -> list[Route]:
    """Shortest paths between random nodes. A larger `count` only adds routes at the end."""
    paths, rng = Paths(city.graph), np.random.default_rng(seed)
    starts = np.flatnonzero(city.graph.degree)
    routes = []
    for _ in range(count):
        tries = rng.choice(starts, _TRIES).tolist() if len(starts) else []
        drawn = (_draw(paths, start, rng, max_instructions) for start in tries)
        if (route := next(filter(None, drawn), None)) is None:
            raise CitynavError(f"{city.path} is too small for routes: none takes two links")
        routes.append(route)
    return routes


def _draw(
    paths: Paths, start: int, rng: np.random.Generator, max_instructions: int
) -> Route | None:
    """None if the agent would start where its goal already counts."""
    distance_m, back = paths.towards(start, _LONGEST_M)
    reached = np.flatnonzero(np.isfinite(distance_m))
    least_m = min(_SHORTEST_M, distance_m[reached].max())
    nodes = [int(rng.choice(reached[distance_m[reached] >= least_m]))]
    while nodes[-1] != start:
        nodes.append(int(back[nodes[-1]]))
    if len(nodes) < 3:
        return None
    route = describe(paths, nodes[::-1][: _MOST_LINKS + 1], max_instructions)
    return None if start in paths.neighbours(route[-1].node) else route
