"""Generating an irregular town: bent streets, dead ends, and a river with few bridges."""

from itertools import combinations, pairwise

import networkx as nx
import numpy as np
from scipy.spatial import Delaunay, KDTree
from scipy.stats import qmc

from citynav.city.geodesy import LocalFrame, bearing_deg
from citynav.city.graph import StreetGraph, cut_around, undirected_edges
from citynav.city.render.scene import WATER_HALF_WIDTH_M

_ORIGIN = LocalFrame(45.0, -30.0)  # in the Atlantic, so that nobody takes it for a real place
_NODE_SPACING_M = 10.0
_JUNCTION_SPACING_M = 85.0
_AREA_PER_NODE_M2 = 1500.0  # about twice what a node takes, which leaves room to cut
_BRIDGE_SPACING_M = 400.0
_DROPPED_SHARE, _DEAD_END_SHARE = 0.1, 0.15


def generate_town(nodes: int, seed: int) -> tuple[StreetGraph, np.ndarray]:
    """A connected town of exactly `nodes` nodes, and its river as segments `[R, 4]`."""
    rng = np.random.default_rng(seed)
    side_m = np.sqrt(nodes * _AREA_PER_NODE_M2) + 3 * _JUNCTION_SPACING_M
    while True:
        river_xy_m = _river(side_m, rng)
        junctions = _junctions(side_m, river_xy_m, rng)
        plan, first_bridge = _street_plan(junctions, river_xy_m, rng)
        streets, middle = _lay_streets(plan, junctions, first_bridge, rng)
        town = cut_around(streets, middle, max_nodes=nodes)
        if len(town) == nodes:
            river_xy_m = town.frame.to_xy_m(*_ORIGIN.to_lat_lng(river_xy_m))
            return town, np.hstack([river_xy_m[:-1], river_xy_m[1:]])
        side_m *= 1.2


def _river(side_m: float, rng: np.random.Generator) -> np.ndarray:
    """The centre line `[P, 2]`, from west to east."""
    east_m = np.arange(-side_m, side_m, 20.0)
    north_m = rng.uniform(-0.4, 0.4) * east_m
    for wavelength_m, swing_m in ((900, 70), (370, 20)):
        north_m += swing_m * np.sin(2 * np.pi * (east_m / wavelength_m + rng.random()))
    return np.stack([east_m, north_m], axis=1)


def _junctions(side_m: float, river_xy_m: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sampler = qmc.PoissonDisk(2, radius=_JUNCTION_SPACING_M / side_m, seed=rng)
    points = (sampler.fill_space() - 0.5) * side_m
    return points[KDTree(river_xy_m).query(points)[0] > WATER_HALF_WIDTH_M + 20]


def _street_plan(
    junctions: np.ndarray, river_xy_m: np.ndarray, rng: np.random.Generator
) -> tuple[nx.Graph, tuple[int, int]]:
    """Streets between junctions, each with the `share` of it that is built; the middle bridge."""
    north_bank = junctions[:, 1] > np.interp(junctions[:, 0], *river_xy_m.T)
    tree = KDTree(junctions)
    plan, crossings = nx.Graph(), []
    triangles = Delaunay(junctions).simplices.tolist()
    for a, b in undirected_edges(p for t in triangles for p in combinations(t, 2)).tolist():
        middle, length_m = junctions[[a, b]].mean(axis=0), np.hypot(*junctions[a] - junctions[b])
        if north_bank[a] != north_bank[b]:
            crossings.append((length_m + 0.2 * np.hypot(*middle), a, b))
        # With no third junction near its middle, a street meets others at open angles.
        elif len(tree.query_ball_point(middle, 0.68 * length_m)) == 2:
            plan.add_edge(a, b, share=1.0, weight=rng.random())
    needed = nx.minimum_spanning_tree(plan)
    for a, b in list(plan.edges):
        luck = 1.0 if needed.has_edge(a, b) else rng.random()
        if luck < _DROPPED_SHARE:
            plan.remove_edge(a, b)
        elif luck < _DROPPED_SHARE + _DEAD_END_SHARE:
            plan.edges[a, b]["share"] = 0.55
    bridges: list[tuple[int, int]] = []
    for _, a, b in sorted(crossings):
        apart = all(np.hypot(*junctions[a] - junctions[c]) > _BRIDGE_SPACING_M for c, _ in bridges)
        if not bridges or (apart and np.hypot(*junctions[a] - junctions[b]) < 220):
            bridges.append((a, b))
    plan.add_edges_from(bridges, share=1.0)
    return plan, bridges[0]


def _lay_streets(
    plan: nx.Graph, junctions: np.ndarray, bridge: tuple[int, int], rng: np.random.Generator
) -> tuple[StreetGraph, int]:
    """Nodes along each street, bent a little, and the node at the middle of `bridge`."""
    points, middle = list(junctions), bridge[0]
    links: list[tuple[int, int]] = []
    for a, b, share in plan.edges(data="share"):
        along = junctions[b] - junctions[a]
        steps = round(np.hypot(*along) / _NODE_SPACING_M)
        t = np.arange(1, round(steps * share))[:, None] / steps
        bend = rng.uniform(-0.1, 0.1) * np.sin(np.pi * t)
        chain = [a, *range(len(points), len(points) + len(t)), *([b] if share == 1 else [])]
        points.extend(junctions[a] + t * along + bend * along[::-1] * [-1, 1])
        links.extend(pairwise(chain))
        if {a, b} == set(bridge):
            middle = chain[len(chain) // 2]
    xy_m, edges = np.array(points), undirected_edges(links)
    heading_deg = np.zeros(len(xy_m))
    heading_deg[edges] = bearing_deg(xy_m[edges[:, 1]] - xy_m[edges[:, 0]])[:, None]
    ids = np.array([f"n{index}" for index in range(len(xy_m))])
    return StreetGraph(ids, *_ORIGIN.to_lat_lng(xy_m), heading_deg, edges), middle
