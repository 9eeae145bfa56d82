"""From stops to a street graph, in which the passes of one street share their nodes."""

import math
from typing import NamedTuple

import networkx as nx
import numpy as np

from citynav.city.graph import StreetGraph, undirected_edges
from citynav.importers.assembly.junctions import (
    Places,
    around,
    join_corners,
    join_crossings,
    join_ends,
    open_small_loops,
    prune_spurs,
)
from citynav.importers.assembly.stops import Stops
from citynav.importers.assembly.walks import frame_of

# Shares of the usual distance between nodes.
_SAME_PLACE, _LOOSE_END, _LEAST_LOOP = 0.75, 1.5, 5.5
_MOST_USUAL_M = 10.0
_LOOP_PER_ERROR, _SPUR_PER_ERROR, _CORNER_PER_ERROR = 8.0, 1.5, 1.3


class Streets(NamedTuple):
    graph: StreetGraph  # its headings are all 0
    founder: np.ndarray  # [nodes], the stop that each node is named after
    node: np.ndarray  # [stops]


def link_stops(stops: Stops, xy_m: np.ndarray, error_m: float) -> Streets:
    """With the stops at `xy_m` `[S, 2]`, to which they were moved if `error_m` is not 0."""
    places, shots = xy_m.tolist(), stops.shots
    streets, founder = _merged(stops, places, _SAME_PLACE * stops.usual_m)
    streets.add_edges_from((a, b) for a, b in founder[stops.links].tolist() if a != b)
    join_crossings(streets, xy_m)
    ends = [int(founder[walk[end]]) for walk in stops.walks for end in (0, -1)]
    join_ends(streets, ends, xy_m, _LOOSE_END * stops.usual_m)
    least_m = _LEAST_LOOP * min(stops.usual_m, _MOST_USUAL_M) + _LOOP_PER_ERROR * error_m
    opened = open_small_loops(streets, places, least_m)
    if error_m:
        prune_spurs(streets, opened, founder, xy_m, _SPUR_PER_ERROR * error_m)
        # Where several recordings were aligned, little error is left for a gap to be blamed on.
        visits = len(np.unique(founder + 1j * shots.recording[stops.row])) / len(streets)
        gap_m = 1.2 * stops.usual_m + _CORNER_PER_ERROR * error_m / visits**3
        # Not so where a walk turned back: passes are aligned across their street, not along it.
        end_gap_m = 1.2 * stops.usual_m + _CORNER_PER_ERROR * error_m
        join_corners(streets, xy_m, gap_m, end_gap_m)
    kept = np.array(sorted(streets, key=stops.row.__getitem__))
    number, rows = np.empty(len(stops), int), stops.row[kept]
    number[kept] = np.arange(len(kept))
    node, lat_deg, lng_deg = number[founder], shots.lat_deg[rows], shots.lng_deg[rows]
    if error_m:
        mean_m = np.stack([np.bincount(node, axis) / np.bincount(node) for axis in xy_m.T], axis=1)
        lat_deg, lng_deg = frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(mean_m)
    edges = undirected_edges(number[np.array(streets.edges, int).reshape(-1, 2)].tolist())
    ids = np.array(shots.id[rows].tolist())
    return Streets(StreetGraph(ids, lat_deg, lng_deg, np.zeros(len(ids)), edges), kept, node)


def _merged(stops: Stops, places: Places, radius_m: float) -> tuple[nx.Graph, np.ndarray]:
    """The walks as one graph, and each stop's node. A stop where a node stands is that node."""
    streets, founder, side_m = nx.Graph(), [], max(2 * radius_m, 1e-3)
    standing: dict[tuple[int, int], list[int]] = {}
    for walk in stops.walks:
        last = -1
        for stop in walk.tolist():
            east, north = (math.floor(axis / side_m - 0.5) for axis in places[stop])
            near = [
                (math.dist(places[node], places[stop]), node)
                for cell in (
                    (east, north),
                    (east + 1, north),
                    (east, north + 1),
                    (east + 1, north + 1),
                )
                for node in standing.get(cell, ())
                if node != stop - 1 or last < 0
            ]
            distance_m, node = min(near, default=(math.inf, stop))
            if distance_m > radius_m:
                streets.add_node(node := stop)
                east, north = (math.floor(axis / side_m) for axis in places[stop])
                standing.setdefault((east, north), []).append(stop)
            if last >= 0 and (node == stop or node not in around(streets, last, 2)):
                streets.add_edge(last, node)
            founder.append(last := node)
    return streets, np.array(founder)
