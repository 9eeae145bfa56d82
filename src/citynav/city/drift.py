"""The smooth error of position between two imports of the same streets.

It is non-rigid ICP. A street tells the error across itself, and the streets that it meets tell the
error along it. The fit starts rigid and loosens, so that no street goes alone to a parallel one.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from citynav.city.graph import SAME_PLACE_M, StreetGraph

MAX_DRIFT_M = 23.0  # of most of an import; parts of it may lie further off
_NEGLIGIBLE_M = 2.0
_STEP_M = 3.0  # between the shifts that are tried, and the points that stand for a street
_TURN_M = 9.0  # half of how far apart two streets count for crossing at right angles
_TUNNEL_M = 1000.0
_SAMPLES = 400
_SHIFT_COST = 0.1  # of the largest shift, where a street that meets none costs 1
# Each round's reach, and the length of street over which the error is taken to stay alike.
_ROUNDS_M = [
    (24, 300),
    (24, 150),
    (20, 80),
    (16, 50),
    (14, 30),
    (12, 20),
    (9, 15),
    (9, 10),
    (7, 10),
]
_RIVAL_M = 6.0
_ANCHOR = 1e-5  # holds still what no street constrains


class _Streets(NamedTuple):
    """P points on a graph's links."""

    node: np.ndarray  # [P], the nearer end
    points_m: np.ndarray  # [P, 5]: east and north, the link's axis, and whether it is a tunnel
    across: np.ndarray  # [P, 2], unit vectors

    @classmethod
    def of(cls, graph: StreetGraph, xy_m: np.ndarray) -> "_Streets":
        offset_m = xy_m[graph.edges[:, 1]] - xy_m[graph.edges[:, 0]]
        length_m = np.linalg.norm(offset_m, axis=1)
        counts = np.ceil(length_m / _STEP_M).clip(max=64).astype(int) * (length_m >= SAME_PLACE_M)
        link = np.arange(len(counts)).repeat(counts)
        share = (np.arange(len(link)) - (counts.cumsum() - counts)[link] + 0.5) / counts[link]
        node = graph.edges[link, (share > 0.5).astype(int)]
        angle = np.arctan2(offset_m[link, 1], offset_m[link, 0])
        points_m = np.column_stack(
            [
                xy_m[graph.edges[link, 0]] + share[:, None] * offset_m[link],
                _TURN_M * np.cos(2 * angle),
                _TURN_M * np.sin(2 * angle),
                _TUNNEL_M * graph.underground[node],
            ]
        )
        return cls(node, points_m, np.column_stack([-np.sin(angle), np.cos(angle)]))


def drift_m(graph: StreetGraph, source: StreetGraph) -> np.ndarray | None:
    """East and north `[M, 2]`: what to add to `source`'s nodes to lay them on `graph`'s streets.

    None if they lie there already, or are of other streets.
    """
    xy_m = graph.frame.to_xy_m(source.lat_deg, source.lng_deg)
    apart_m = KDTree(graph.xy_m).query(xy_m)[0]
    near = apart_m < 2 * MAX_DRIFT_M
    if not near.any() or (apart_m < SAME_PLACE_M).sum() > min(near.sum(), len(graph)) / 2:
        return None
    fixed, moving = _Streets.of(graph, graph.xy_m), _Streets.of(source, xy_m)
    if not len(fixed.node) or not near[moving.node].any():
        return None
    tree = KDTree(fixed.points_m)
    start_m = _best_shift_m(tree, moving.points_m[near[moving.node]])
    shift_m, bending = np.tile(start_m, (len(source), 1)), _bending(source)
    for reach_m, stiff_m in _ROUNDS_M:
        points_m = moving.points_m + np.pad(shift_m[moving.node], ((0, 0), (0, 3)))
        gap_m, found = tree.query(points_m)
        # A street that another of the source's fits much better is not this one's.
        rival_m = KDTree(points_m).query(fixed.points_m[found])[0]
        weight = (1 - (gap_m / reach_m) ** 2).clip(0) ** 2 * (gap_m < rival_m + _RIVAL_M)
        if not weight.any():
            return None
        across = fixed.across[found]
        wanted_m = (across * (fixed.points_m[found] - moving.points_m)[:, :2]).sum(axis=1)
        cells = np.arange(len(found)).repeat(2), (2 * moving.node[:, None] + (0, 1)).ravel()
        rows = sparse.csr_array((across.ravel(), cells), shape=(len(found), shift_m.size))
        weighted = rows.T @ sparse.diags(weight * _STEP_M)
        system = weighted @ rows + stiff_m**2 * bending + _ANCHOR * sparse.identity(shift_m.size)
        known = weighted @ wanted_m + _ANCHOR * np.tile(start_m, len(source))
        shift_m = spsolve(system.tocsc(), known).reshape(-1, 2)
    size_m = np.linalg.norm(shift_m[moving.node[weight > 0]], axis=1)
    return shift_m if size_m.max() > _NEGLIGIBLE_M and np.median(size_m) <= MAX_DRIFT_M else None


def _best_shift_m(fixed: KDTree, points_m: np.ndarray) -> np.ndarray:
    """The one shift `[2]` that lays most of the points on streets; of equals, the smallest."""
    sample_m = points_m[:: len(points_m) // _SAMPLES + 1]
    steps = int(MAX_DRIFT_M / _STEP_M)
    shifts_m = _STEP_M * (np.indices((2 * steps + 1,) * 2).reshape(2, -1).T - steps)
    shifts_m = shifts_m[np.linalg.norm(shifts_m, axis=1) <= MAX_DRIFT_M]
    moved_m = sample_m + np.pad(shifts_m, ((0, 0), (0, 3)))[:, None]
    reach_m = MAX_DRIFT_M / 2
    misfit = (fixed.query(moved_m, distance_upper_bound=reach_m)[0] / reach_m).clip(max=1)
    size = np.linalg.norm(shifts_m, axis=1) / MAX_DRIFT_M
    return shifts_m[(misfit.mean(axis=1) + _SHIFT_COST * size).argmin()]


def _bending(graph: StreetGraph) -> sparse.csr_array:
    """The Laplacian `[2 N, 2 N]` that sums a shift's squared gradient along the streets."""
    start, end = graph.edges.T
    length_m = np.linalg.norm(graph.xy_m[end] - graph.xy_m[start], axis=1).clip(min=SAME_PLACE_M)
    links = sparse.coo_array((1 / length_m, (start, end)), shape=(len(graph),) * 2)
    links = links + links.T
    return sparse.csr_array(sparse.kron(sparse.diags(links.sum(axis=1)) - links, np.eye(2)))
