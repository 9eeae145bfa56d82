"""Linking shots by their positions alone, where their order is unknown."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.spatial import KDTree

from citynav.city.graph import SAME_PLACE_M
from citynav.importers.assembly.walks import break_m

_NEIGHBOURS = 10
_AHEAD_COS = 0.7


class Chains(NamedTuple):
    """All by rows of the positions given."""

    chains: list[list[int]]  # the shots that are kept, along each street
    links: list[tuple[int, int]]  # between chains
    owner: np.ndarray  # [N], the kept shot that stands for each


def chained(xy_m: np.ndarray, spacing_m: float) -> Chains:
    """The shortest links that join the shots, and those that carry a street on from its end."""
    tree, covered, kept = KDTree(xy_m), np.zeros(len(xy_m), bool), []
    for row in np.lexsort(xy_m.T).tolist():
        if not covered[row]:
            kept.append(row)
            covered[tree.query_ball_point(xy_m[row], max(0.75 * spacing_m, SAME_PLACE_M))] = True
    rows, tree = np.array(kept), KDTree(xy_m[kept])
    distance_m, near = (each[:, 1:] for each in tree.query(xy_m[kept], _NEIGHBOURS + 1))
    limit_m = break_m(float(np.median(distance_m[:, 0])))
    nearby = nx.empty_graph(kept)
    a, b = np.nonzero(distance_m <= limit_m)
    nearby.add_weighted_edges_from(
        zip(rows[a].tolist(), rows[near[a, b]].tolist(), distance_m[a, b].tolist(), strict=True)
    )
    forest, links = nx.minimum_spanning_tree(nearby), []
    for end in [row for row in kept if forest.degree(row) == 1]:
        [before] = forest[end]
        onward_m = xy_m[end] - xy_m[before]
        ahead = [
            (link["weight"], other)
            for other, link in nearby[end].items()
            if (xy_m[other] - xy_m[end]) @ onward_m
            > _AHEAD_COS * link["weight"] * np.hypot(*onward_m)
        ]
        links += [(end, min(ahead)[1])] if ahead else []
    for row in kept:
        for other in list(forest[row])[2:]:
            forest.remove_edge(row, other)
            links.append((row, other))
    chains = [
        list(nx.dfs_preorder_nodes(forest, min(row for row in piece if forest.degree(row) < 2)))
        for piece in nx.connected_components(forest)
    ]
    return Chains(chains, links, rows[tree.query(xy_m)[1]])
