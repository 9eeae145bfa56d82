"""From shots in the order that they were taken to a street graph."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

import networkx as nx
import numpy as np
import shapely
from scipy.spatial import KDTree

from citynav.city.geodesy import LocalFrame, bearing_deg
from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.sources.recording import Shot

_PAUSE_S, _DROPOUT_S = 900.0, 10.0
_LEAST_BREAK_M, _MOST_BREAK_M = 30.0, 200.0
_JITTER_M, _TRAVEL_M = 2.0, 5.0
# Shares of the usual distance between nodes.
_SAME_PLACE, _LOOSE_END = 0.75, 1.5
_NEAR_HOPS = 3


def glitches(shots: Sequence[Shot]) -> list[int]:
    """The rows of shots that the receiver threw far from the two on either side."""
    xy_m, found = _places_m(shots), []
    walks = _walks(shots, xy_m)
    for before, walk, after in zip(walks, walks[1:], walks[2:], strict=False):
        a, b, c = before[-1], walk[0], after[0]
        detour_m = min(math.dist(xy_m[a], xy_m[b]), math.dist(xy_m[b], xy_m[c]))
        thrown = detour_m > max(_LEAST_BREAK_M, 2 * math.dist(xy_m[a], xy_m[c]))
        if len(walk) == 1 and thrown and shots[a].track == shots[c].track:
            found.append(int(b))
    return found


def directionless(shots: Sequence[Shot]) -> list[int]:
    """The rows of shots with no heading, on walks too short to give one."""
    xy_m = _places_m(shots)
    return [
        row
        for walk in _walks(shots, xy_m)
        if np.linalg.norm(xy_m[walk] - xy_m[walk[0]], axis=1).max() < 2 * _JITTER_M
        for row in walk.tolist()
        if math.isnan(shots[row].heading_deg)
    ]


def link_shots(shots: Sequence[Shot], spacing_m: float) -> StreetGraph:
    """The shots that are kept, in the order given. A `directionless` one keeps its NaN."""
    lat_deg, lng_deg, heading_deg = np.array([shot[3:6] for shot in shots]).T
    xy_m, thinned = _places_m(shots), []
    for walk in _walks(shots, xy_m):
        path_m = xy_m[walk]
        kept = np.array(_thinned(path_m, spacing_m))
        thinned.append(walk[kept])
        for step in kept[np.isnan(heading_deg[walk[kept]])]:
            heading_deg[walk[step]] = _travel_deg(path_m, step)
    steps_m = np.concatenate([_steps_m(xy_m[kept]) for kept in thinned])
    usual_m = float(np.median(steps_m)) if len(steps_m) else spacing_m
    streets, ends = _merged(thinned, xy_m, _SAME_PLACE * usual_m)
    _join_crossings(streets, xy_m)
    _join_ends(streets, ends, xy_m, _LOOSE_END * usual_m)
    ids = np.array([shot.name for shot in shots])
    edges = undirected_edges(streets.edges)
    return StreetGraph(ids, lat_deg, lng_deg, heading_deg % 360, edges).subgraph(streets)


def _places_m(shots: Sequence[Shot]) -> np.ndarray:
    lat_deg, lng_deg = np.array([(shot.lat_deg, shot.lng_deg) for shot in shots]).T
    return LocalFrame(np.median(lat_deg), lng_deg[len(shots) // 2]).to_xy_m(lat_deg, lng_deg)


def _walks(shots: Sequence[Shot], xy_m: np.ndarray) -> list[np.ndarray]:
    """The rows of each stretch that one camera took with no long pause and no jump."""
    walks = []
    in_order = sorted(range(len(shots)), key=lambda row: (shots[row].track, shots[row].time_s))
    for _, taken in groupby(in_order, lambda row: shots[row].track):
        rows = np.array(list(taken))
        steps_m, steps_s = _steps_m(xy_m[rows]), np.diff([shots[row].time_s for row in rows])
        moving = steps_m >= _JITTER_M
        usual_m = np.median(steps_m[moving]) if moving.any() else 0.0
        # A few seconds without shots are crossed at about the speed before or after them.
        speeds = np.pad(steps_m / np.where(steps_s > 0, steps_s, np.inf), 1)
        crossed_m = 1.5 * np.maximum(speeds[:-2], speeds[2:]) * steps_s
        usual_s = np.median(steps_s) if len(steps_s) else 0.0
        dropout = (steps_s <= _DROPOUT_S) & (steps_s > 1.5 * usual_s)
        limit_m = np.clip(
            np.maximum(3 * usual_m, dropout * crossed_m), _LEAST_BREAK_M, _MOST_BREAK_M
        )
        walks += np.split(rows, np.flatnonzero((steps_m > limit_m) | (steps_s > _PAUSE_S)) + 1)
    return walks


def _thinned(path_m: np.ndarray, spacing_m: float) -> list[int]:
    """Each shot that comes nearer than the next to being `spacing_m` from the last one kept."""
    kept, points = [0], path_m.tolist()
    for shot in range(1, len(points)):
        here_m = math.dist(points[kept[-1]], points[shot])
        is_last = shot == len(points) - 1
        next_m = math.inf if is_last else math.dist(points[kept[-1]], points[shot + 1])
        if here_m >= spacing_m / 2 and (here_m >= spacing_m or here_m + next_m >= 2 * spacing_m):
            kept.append(shot)
    return kept


def _travel_deg(path_m: np.ndarray, shot: int) -> float:
    def away_m(others_m: np.ndarray, least_m: float) -> np.ndarray:
        """The offset of the first of them that is that far away, or zero."""
        offsets_m = (other_m - path_m[shot] for other_m in others_m)
        return next((each for each in offsets_m if math.hypot(*each) >= least_m), np.zeros(2))

    for least_m in (_TRAVEL_M, _JITTER_M):
        behind_m, ahead_m = away_m(path_m[shot::-1], least_m), away_m(path_m[shot:], least_m)
        if behind_m.any() or ahead_m.any():
            break
    turns_back = behind_m @ ahead_m > 0.5 * math.hypot(*behind_m) * math.hypot(*ahead_m)
    offset_m = -behind_m if turns_back else ahead_m - behind_m
    return float(bearing_deg(offset_m)) if offset_m.any() else math.nan


def _merged(
    walks: Sequence[np.ndarray], xy_m: np.ndarray, radius_m: float
) -> tuple[nx.Graph, list[int]]:
    """The walks as one graph, and their ends. A shot where a node already stands is that node."""
    rows = np.concatenate(walks)
    tree, streets, ends = KDTree(xy_m[rows]), nx.Graph(), []
    for walk in walks:
        nodes: list[int] = []
        for before, shot in zip([-1, *walk[:-1].tolist()], walk.tolist(), strict=True):
            near = rows[tree.query_ball_point(xy_m[shot], radius_m)].tolist()
            standing = [node for node in near if node in streets and node != before]
            node = _nearest(standing, xy_m, shot) if standing else shot
            streets.add_node(node)
            if nodes and node not in _around(streets, nodes[-1], 2):
                streets.add_edge(nodes[-1], node)
            nodes.append(node)
        ends += [nodes[0], nodes[-1]]
    return streets, ends


def _join_crossings(streets: nx.Graph, xy_m: np.ndarray) -> None:
    edges = np.array(streets.edges, np.int64).reshape(-1, 2)
    lines = np.asarray(shapely.linestrings(xy_m[edges]))
    for one, other in shapely.STRtree(lines).query(lines, "crosses").T:
        pairs = [(a, b) for a in edges[one].tolist() for b in edges[other].tolist()]
        a, b = min(pairs, key=lambda pair: math.dist(*xy_m[list(pair)]))
        if b not in _around(streets, a, _NEAR_HOPS):
            streets.add_edge(a, b)


def _join_ends(streets: nx.Graph, ends: Iterable[int], xy_m: np.ndarray, reach_m: float) -> None:
    """Link a walk that stops just short of another street, or of its own start, to it."""
    nodes = np.array(streets)
    tree = KDTree(xy_m[nodes])
    for end in ends:
        near = set(nodes[tree.query_ball_point(xy_m[end], reach_m)].tolist())
        others = sorted(near - _around(streets, end, _NEAR_HOPS))
        if others and streets.degree(end) < 2:
            streets.add_edge(end, _nearest(others, xy_m, end))


def _around(streets: nx.Graph, node: int, hops: int) -> set[int]:
    return set(nx.single_source_shortest_path_length(streets, node, hops))


def _nearest(rows: list[int], xy_m: np.ndarray, to: int) -> int:
    return min(rows, key=lambda row: math.dist(xy_m[row], xy_m[to]))


def _steps_m(path_m: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.diff(path_m, axis=0), axis=1)
