"""Mending a graph of walks where they meet. Its nodes are rows of the positions `xy_m`."""

import math
from collections.abc import Iterable

import networkx as nx
import numpy as np
import shapely
from scipy.spatial import KDTree

_NEAR_HOPS, _FAR_HOPS = 3, 15

Places = list[list[float]]


def join_crossings(streets: nx.Graph, xy_m: np.ndarray) -> None:
    edges = np.array(streets.edges, np.int64).reshape(-1, 2)
    lines = np.asarray(shapely.linestrings(xy_m[edges]))
    for one, other in shapely.STRtree(lines).query(lines, "crosses").T:
        pairs = [(a, b) for a in edges[one].tolist() for b in edges[other].tolist()]
        a, b = min(pairs, key=lambda pair: math.dist(*xy_m[list(pair)]))
        if b not in around(streets, a, _NEAR_HOPS):
            streets.add_edge(a, b)


def join_ends(streets: nx.Graph, ends: Iterable[int], xy_m: np.ndarray, reach_m: float) -> None:
    """Link a walk that stops just short of another street, or of its own start, to it."""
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
    """Walks that only turned at one junction share no street by which they could be aligned."""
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
