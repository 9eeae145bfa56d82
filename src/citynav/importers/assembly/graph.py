"""From keyframes to a street graph, in which the passes of one street share their nodes."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import networkx as nx
import numpy as np
import shapely
from scipy.spatial import KDTree

from citynav.city.graph import StreetGraph, undirected_edges
from citynav.importers.assembly.keyframes import Keyframes
from citynav.importers.assembly.loop_closures import Alignment
from citynav.importers.assembly.sequences import frame_of

# Shares of the usual distance between nodes.
_SAME_PLACE, _LOOSE_END, _LEAST_LOOP = 0.75, 1.5, 5.5
_MOST_USUAL_M = 10.0
_LOOP_PER_ERROR, _SPUR_PER_ERROR, _CORNER_PER_ERROR = 8.0, 1.5, 1.3
_NEAR_HOPS, _FAR_HOPS = 3, 15

Places = list[list[float]]


class Streets(NamedTuple):
    graph: StreetGraph  # its headings are all 0
    founder: np.ndarray  # [nodes], the keyframe that each node is named after
    node: np.ndarray  # [keyframes]


def link_keyframes(keyframes: Keyframes, alignment: Alignment) -> Streets:
    xy_m, error_m, _ = alignment
    places, shots = xy_m.tolist(), keyframes.shots
    streets, founder = _merged(keyframes, places, _SAME_PLACE * keyframes.usual_m)
    streets.add_edges_from((a, b) for a, b in founder[keyframes.links].tolist() if a != b)
    join_crossings(streets, xy_m)
    ends = [int(founder[sequence[end]]) for sequence in keyframes.sequences for end in (0, -1)]
    join_ends(streets, ends, xy_m, _LOOSE_END * keyframes.usual_m)
    least_m = _LEAST_LOOP * min(keyframes.usual_m, _MOST_USUAL_M) + _LOOP_PER_ERROR * error_m
    opened = open_small_loops(streets, places, least_m)
    if error_m:
        prune_spurs(streets, opened, founder, xy_m, _SPUR_PER_ERROR * error_m)
        # Where several recordings were aligned, little error is left for a gap to be blamed on.
        visits = len(np.unique(founder + 1j * shots.recording[keyframes.row])) / len(streets)
        gap_m = 1.2 * keyframes.usual_m + _CORNER_PER_ERROR * error_m / visits**3
        # Not so where a sequence turned back: passes are aligned across their street, not along it.
        end_gap_m = 1.2 * keyframes.usual_m + _CORNER_PER_ERROR * error_m
        join_corners(streets, xy_m, gap_m, end_gap_m)
    kept = np.array(sorted(streets, key=keyframes.row.__getitem__))
    number, rows = np.empty(len(keyframes), int), keyframes.row[kept]
    number[kept] = np.arange(len(kept))
    node, lat_deg, lng_deg = number[founder], shots.lat_deg[rows], shots.lng_deg[rows]
    if error_m:
        mean_m = np.stack([np.bincount(node, axis) / np.bincount(node) for axis in xy_m.T], axis=1)
        lat_deg, lng_deg = frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(mean_m)
    edges = undirected_edges(number[np.array(streets.edges, int).reshape(-1, 2)].tolist())
    ids = np.array(shots.id[rows].tolist())
    return Streets(StreetGraph(ids, lat_deg, lng_deg, np.zeros(len(ids)), edges), kept, node)


def _merged(keyframes: Keyframes, places: Places, radius_m: float) -> tuple[nx.Graph, np.ndarray]:
    """The sequences as one graph, and each keyframe's node: an earlier one, if it is near."""
    streets, founder, side_m = nx.Graph(), [], max(2 * radius_m, 1e-3)
    standing: dict[tuple[int, int], list[int]] = {}
    for sequence in keyframes.sequences:
        last = -1
        for keyframe in sequence.tolist():
            east, north = (math.floor(axis / side_m - 0.5) for axis in places[keyframe])
            near = [
                (math.dist(places[node], places[keyframe]), node)
                for cell in product((east, east + 1), (north, north + 1))
                for node in standing.get(cell, ())
                if node != keyframe - 1 or last < 0
            ]
            distance_m, node = min(near, default=(math.inf, keyframe))
            if distance_m > radius_m:
                streets.add_node(node := keyframe)
                east, north = (math.floor(axis / side_m) for axis in places[keyframe])
                standing.setdefault((east, north), []).append(keyframe)
            if last >= 0 and (node == keyframe or node not in around(streets, last, 2)):
                streets.add_edge(last, node)
            founder.append(last := node)
    return streets, np.array(founder)


def join_crossings(streets: nx.Graph, xy_m: np.ndarray) -> None:
    edges = np.array(streets.edges, np.int64).reshape(-1, 2)
    lines = np.asarray(shapely.linestrings(xy_m[edges]))
    for one, other in shapely.STRtree(lines).query(lines, "crosses").T:
        pairs = [(a, b) for a in edges[one].tolist() for b in edges[other].tolist()]
        a, b = min(pairs, key=lambda pair: math.dist(*xy_m[list(pair)]))
        if b not in around(streets, a, _NEAR_HOPS):
            streets.add_edge(a, b)


def join_ends(streets: nx.Graph, ends: Iterable[int], xy_m: np.ndarray, reach_m: float) -> None:
    """Link a sequence that ends just short of another street, or of its own start, to it."""
    nodes = np.array(streets)
    tree = KDTree(xy_m[nodes])
    for end in ends:
        near = set(nodes[tree.query_ball_point(xy_m[end], reach_m)].tolist())
        others = sorted(near - around(streets, end, _NEAR_HOPS))
        if len(streets[end]) == 1:
            # The end of a street that runs alongside is no continuation of this one.
            onward_m = xy_m[end] - xy_m[next(iter(streets[end]))]
            others = [o for o in others if not _is_alongside(streets, xy_m, end, o, onward_m)]
        if others and streets.degree(end) < 2:
            streets.add_edge(end, min(others, key=lambda node: math.dist(xy_m[node], xy_m[end])))


def join_corners(streets: nx.Graph, xy_m: np.ndarray, reach_m: float, end_reach_m: float) -> None:
    """Sequences that only turned at one junction share no street by which they could be aligned."""
    nodes, gaps = np.array(streets), []
    tree = KDTree(xy_m[nodes])
    for node in nodes.tolist():
        if not (second := list(around(streets, node, 2) - around(streets, node, 1))):
            continue
        inwards_m = xy_m[second] - xy_m[node]
        outward = -(inwards_m / (np.hypot(*inwards_m.T)[:, None] + 1e-9)).mean(axis=0)
        if (sharpness := np.hypot(*outward)) > 0.25:
            within_m = end_reach_m if streets.degree(node) == 1 else reach_m
            for other in nodes[tree.query_ball_point(xy_m[node], within_m)].tolist():
                gap_m = xy_m[other] - xy_m[node]
                if gap_m @ outward > 0.5 * sharpness * np.hypot(*gap_m):
                    gaps.append((np.hypot(*gap_m), node, other))
    for _, node, other in sorted(gaps):
        if other not in nx.single_source_shortest_path_length(streets, node, _FAR_HOPS):
            streets.add_edge(node, other)


def _is_alongside(
    streets: nx.Graph, xy_m: np.ndarray, end: int, other: int, onward_m: np.ndarray
) -> bool:
    def cos(to: int, start: int) -> float:
        offset_m = xy_m[to] - xy_m[start]
        return offset_m @ onward_m / (np.hypot(*offset_m) * np.hypot(*onward_m) + 1e-9)

    aside = math.dist(xy_m[other], xy_m[end]) > 1.25 * np.hypot(*onward_m) and cos(other, end) < 0.5
    return bool(aside) and any(cos(node, other) < -0.9 for node in streets[other])


def open_small_loops(streets: nx.Graph, places: Places, least_m: float) -> list[int]:
    """Passes that cut a corner differently leave loops round no block. Gives the loosened nodes."""

    def length_m(a: int, b: int, _: object = None) -> float:
        return math.dist(places[a], places[b])

    forks = [node for node, degree in streets.degree if degree > 2]
    loosened = []
    for a, b in sorted(streets.edges(forks), key=lambda link: -length_m(*link)):
        streets.remove_edge(a, b)
        if b in nx.single_source_dijkstra_path_length(
            streets, a, least_m - length_m(a, b), length_m
        ):
            loosened += [a, b]
        else:
            streets.add_edge(a, b)
    return loosened


def prune_spurs(
    streets: nx.Graph, ends: list[int], founder: np.ndarray, xy_m: np.ndarray, reach_m: float
) -> None:
    """What an opened loop leaves lying beside a street becomes that street's nodes."""
    for end in ends:
        while end in streets and streets.degree(end) == 1:
            [before] = streets[end]
            spur = [end, before]
            while streets.degree(spur[-1]) == 2 and len(spur) < 4 * _NEAR_HOPS:
                spur += [node for node in streets[spur[-1]] if node != spur[-2]]
            others = sorted(around(streets, spur[-1], len(spur) + 1) - set(spur[:-1]))
            distance_m = np.hypot(*(xy_m[others] - xy_m[end]).T)
            if streets.degree(spur[-1]) < 3 or distance_m.min() > reach_m:
                break
            founder[founder == end] = others[distance_m.argmin()]
            streets.remove_node(end)
            end = before


def around(streets: nx.Graph, node: int, hops: int) -> set[int]:
    found = {node}
    for _ in range(hops):
        found = found.union(*(streets.neighbors(each) for each in found))
    return found
