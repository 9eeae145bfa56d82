"""The rules of motion: the five actions, and where forward leads."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from numba import njit

from citynav.city.geodesy import bearing_deg
from citynav.city.graph import StreetGraph
from citynav.city.projection import FIELD_OF_VIEW_DEG

FORWARD = 0
TURN_BINS = np.array([0, -1, -3, 1, 3])  # forward, left, far left, right, far right
ACTIONS = len(TURN_BINS)
HEADING_BINS = 16
BIN_DEG = 360 / HEADING_BINS
SAME_PLACE_M = 0.5


class Exits(NamedTuple):
    """Node n's ways out are rows `start[n]` to `start[n + 1]`, nearest first."""

    start: np.ndarray
    node: np.ndarray
    bearing_deg: np.ndarray


def street_exits(graph: StreetGraph) -> Exits:
    """The graph's links as seen from each node.

    A link shorter than `SAME_PLACE_M` has no meaningful direction. The nodes that it joins
    share their other links instead, so an agent passes through them as through one.
    """
    streets, xy_m = graph.to_networkx(), graph.xy_m
    length_m = np.linalg.norm(xy_m[graph.edges[:, 0]] - xy_m[graph.edges[:, 1]], axis=1)
    places = nx.connected_components(nx.Graph(graph.edges[length_m < SAME_PLACE_M].tolist()))
    shared = {node: nx.node_boundary(streets, place) for place in places for node in place}
    pairs = [(node, to) for node in streets for to in shared.get(node, streets[node])]
    start, end = np.array(pairs, np.int64).reshape(-1, 2).T
    offset_m = xy_m[end] - xy_m[start]
    order = np.lexsort((np.linalg.norm(offset_m, axis=1), start))
    return Exits(
        np.searchsorted(start, np.arange(len(graph) + 1)), end[order], bearing_deg(offset_m[order])
    )


def heading_bin(bearing_deg: np.ndarray) -> np.ndarray:
    """Which of the 16 sectors, counted clockwise from north, holds each bearing."""
    return (bearing_deg // BIN_DEG).astype(np.int64) % HEADING_BINS


@njit(cache=True, forceinline=True)
def ahead(exits: Exits, node: int, bearing_deg: float) -> int:
    """Where forward leads: along the most central exit in view, or else nowhere."""
    best, best_deg = node, FIELD_OF_VIEW_DEG / 2
    for row in range(exits.start[node], exits.start[node + 1]):
        off_deg = exits.bearing_deg[row] - bearing_deg
        off_deg = abs(off_deg - 360 * np.rint(off_deg / 360))
        if off_deg < best_deg:
            best, best_deg = exits.node[row], off_deg
    return best


@njit(cache=True)
def ahead_of_each(exits: Exits, nodes: np.ndarray, bearings_deg: np.ndarray) -> np.ndarray:
    """`ahead` for `nodes` `[B]` and `bearings_deg` `[B]`."""
    return np.array([ahead(exits, nodes[i], bearings_deg[i]) for i in range(len(nodes))])


def ways_on(exits: Exits, nodes: np.ndarray, bearings_deg: np.ndarray) -> np.ndarray:
    """Where forward would lead after turning clockwise by each of the 16 bins, `[B, 16]`."""
    turned_deg = bearings_deg[:, None] + np.arange(HEADING_BINS) * BIN_DEG
    ends = ahead_of_each(exits, nodes.repeat(HEADING_BINS), turned_deg.ravel())
    return ends.reshape(-1, HEADING_BINS)
