"""The landmarks that goals are described by: placed automatically, or read from a table."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.city.tables import LATITUDE, LONGITUDE, read_table

SPACING_M = 150.0
MIN_LANDMARKS = 8
MAX_PLACED = 644  # as many as the paper has
MAX_PLACE_LINES = 100_000


def place_landmarks(graph: StreetGraph) -> np.ndarray:
    """Latitude and longitude `[K, 2]` of nodes spread by farthest-point sampling."""
    nodes: list[int] = []
    for node, gap_m in islice(_farthest_first(graph.xy_m), MAX_PLACED):
        if len(nodes) >= MIN_LANDMARKS and gap_m <= SPACING_M:
            break
        nodes.append(node)
    return np.stack([graph.lat_deg[nodes], graph.lng_deg[nodes]], axis=1)


def spread(xy_m: np.ndarray, count: int) -> np.ndarray:
    """`count` of the points `[N, 2]`, or all that differ if those are fewer, evenly spread."""
    return xy_m[[row for row, _ in islice(_farthest_first(xy_m), count)]]


def read_landmarks(path: Path) -> list[tuple[float, float]]:
    """Rows of latitude and longitude. Under a header, other columns may stand beside them."""
    with suppress(RuntimeError, ValueError):  # there is no such user, and so no such file
        path = path.expanduser()
    rows = read_table(path, (LATITUDE, LONGITUDE), MAX_PLACE_LINES)
    return [(lat_deg, lng_deg) for _, (lat_deg, lng_deg) in rows]


def _farthest_first(xy_m: np.ndarray) -> Iterator[tuple[int, float]]:
    """Rows from the middle one on, each with its distance from the nearest before it."""
    row = int(np.linalg.norm(xy_m, axis=1).argmin())
    gap_m = np.full(len(xy_m), np.inf)
    while gap_m[row] > 0:
        yield row, gap_m[row]
        gap_m = np.minimum(gap_m, np.linalg.norm(xy_m - xy_m[row], axis=1))
        row = int(gap_m.argmax())
