"""The rules of motion: the five actions, and where forward leads."""

import math
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np
from numba import njit

from citynav.city.geodesy import bearing_deg
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.settings import Settings

FORWARD = 0
TURN_BINS = np.array([0, -1, -3, 1, 3])  # forward, left, far left, right, far right
ACTIONS = len(TURN_BINS)
HEADING_BINS = 16
BIN_DEG = 360 / HEADING_BINS
FORWARD_CONE_DEG = 60.0  # forward takes a link within this, whatever the camera's field is
_REACH_HOPS, _REACH_ALTITUDE_M = 3, 2.0

ForwardRule = Literal["central", "nearest"]


class MotionSettings(Settings):
    forward: ForwardRule = "central"
    """Forward takes the most central link, as in the paper, or StreetLearn's nearest node."""


class Exits(NamedTuple):
    """The directed edges from node n are rows `start[n]` to `start[n + 1]`, nearest first."""

    start: np.ndarray
    node: np.ndarray
    bearing_deg: np.ndarray
    takes_nearest: bool


def street_exits(graph: StreetGraph, forward: ForwardRule = "central") -> Exits:
    """Where each node leads: along its links, or under the `nearest` rule up to three of them.

    A link shorter than `SAME_PLACE_M` has no meaningful direction. The nodes that it joins
    share their other links instead, so an agent passes through them as through one.
    """
    streets, xy_m = graph.to_networkx(), graph.xy_m
    length_m = np.linalg.norm(xy_m[graph.edges[:, 0]] - xy_m[graph.edges[:, 1]], axis=1)
    places = nx.connected_components(nx.Graph(graph.edges[length_m < SAME_PLACE_M].tolist()))
    shared = {node: nx.node_boundary(streets, place) for place in places for node in place}
    linked = [list(shared.get(node, streets[node])) for node in streets]
    if forward == "nearest":
        linked = [_within_reach(graph, linked, node) for node in streets]
    pairs = [(node, to) for node in streets for to in linked[node]]
    start, end = np.array(pairs, np.int64).reshape(-1, 2).T
    offset_m = xy_m[end] - xy_m[start]
    order = np.lexsort((np.linalg.norm(offset_m, axis=1), start))
    rows = np.searchsorted(start, np.arange(len(graph) + 1))
    return Exits(rows, end[order], bearing_deg(offset_m[order]), forward == "nearest")


def _within_reach(graph: StreetGraph, linked: list[list[int]], node: int) -> list[int]:
    """The nodes within three hops. Past the first hop, they must be at about the same altitude."""
    altitude_m, xy_m = graph.altitude_m, graph.xy_m
    reached = fringe = set(linked[node])
    for _ in range(_REACH_HOPS - 1):
        fringe = {
            to
            for via in fringe
            for to in linked[via]
            if altitude_m is None or abs(altitude_m[to] - altitude_m[node]) < _REACH_ALTITUDE_M
        }
        reached = reached | fringe
    return [to for to in sorted(reached) if math.dist(xy_m[to], xy_m[node]) >= SAME_PLACE_M]


def heading_bin(bearing_deg: np.ndarray) -> np.ndarray:
    """Which of the 16 sectors, counted clockwise from north, holds each bearing."""
    return (bearing_deg // BIN_DEG).astype(np.int64) % HEADING_BINS


@njit(cache=True, forceinline=True)
def ahead(exits: Exits, node: int, bearing_deg: float) -> int:
    """The node that forward leads to, which is `node` itself if no exit lies within the cone."""
    best, best_deg = node, FORWARD_CONE_DEG / 2
    for row in range(exits.start[node], exits.start[node + 1]):
        off_deg = exits.bearing_deg[row] - bearing_deg
        off_deg = abs(off_deg - 360 * np.rint(off_deg / 360))
        if off_deg < best_deg:
            if exits.takes_nearest:
                return exits.node[row]
            best, best_deg = exits.node[row], off_deg
    return best


@njit(cache=True)
def ahead_of_each(exits: Exits, nodes: np.ndarray, bearings_deg: np.ndarray) -> np.ndarray:
    """`ahead` for `nodes` `[B]` and `bearings_deg` `[B]`."""
    return np.array([ahead(exits, nodes[i], bearings_deg[i]) for i in range(len(nodes))])


def ways_on(exits: Exits, nodes: np.ndarray, bearings_deg: np.ndarray) -> np.ndarray:
    """Where forward leads from `nodes` `[B]` after turning 0 to 15 bins clockwise, `[B, 16]`."""
    turned_deg = bearings_deg[:, None] + np.arange(HEADING_BINS) * BIN_DEG
    ends = ahead_of_each(exits, nodes.repeat(HEADING_BINS), turned_deg.ravel())
    return ends.reshape(-1, HEADING_BINS)
