"""Inventing buildings along streets that come without any.

Sizes and colours are drawn independently for each building from one distribution, so a view says
where it was taken only to someone who has seen those buildings.
"""

import cv2
import numpy as np
from scipy.spatial import KDTree

from citynav.city.graph import StreetGraph
from citynav.city.render import scene
from citynav.city.render.scene import Scene, points_along

_LOT_SPACING_M = 13.0
_BUILT_SHARE = 0.7
_STREET_CLEARANCE_M = 6.5
# Along the street and away from it, anticlockwise for a lot on the street's left.
_CORNERS = np.array([[-0.5, 0.0], [0.5, 0.0], [0.5, 1.0], [-0.5, 1.0]])


def invent_scene(
    graph: StreetGraph, seed: int, water: np.ndarray | None = None, lined: np.ndarray | None = None
) -> Scene:
    """Line the graph's streets with buildings, clear of every street and of `water` `[R, 4]`.

    With `lined`, bool `[N]`, only the streets between those nodes get any.
    """
    rng = np.random.default_rng(seed)
    edges = graph.edges[~graph.underground[graph.edges].all(axis=1)]
    streets = graph.xy_m[edges].reshape(-1, 4)
    fronted = streets if lined is None else streets[lined[edges].all(axis=1)]
    water = np.empty((0, 4)) if water is None else water
    corners = _footprints(fronted, streets, water, rng)
    return Scene(
        walls=np.concatenate([corners, np.roll(corners, -1, axis=1)], axis=2).reshape(-1, 4),
        wall_building=np.repeat(np.arange(len(corners)), 4),
        facades=invent_facades(len(corners), rng),
        streets=streets,
        junctions=graph.xy_m[(graph.degree > 2) & ~graph.underground],
        water=water,
    )


def _footprints(
    fronted: np.ndarray, streets: np.ndarray, water: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Corners `[buildings, 4, 2]` of rectangles facing the streets. Neighbours may overlap."""
    both_ways = np.concatenate([fronted, fronted[:, [2, 3, 0, 1]]])
    anchors, street = points_along(both_ways, _LOT_SPACING_M)
    built = rng.random(len(anchors)) < _BUILT_SHARE
    anchors, street = anchors[built], street[built]
    along = both_ways[street, 2:] - both_ways[street, :2]
    along /= np.linalg.norm(along, axis=1, keepdims=True)
    axes = np.stack([along, along[:, ::-1] * [-1, 1]], axis=1)
    fronts = anchors + axes[:, 1] * rng.uniform(8.0, 10.0, (len(anchors), 1))
    sizes_m = rng.uniform([13, 10], [26, 18], (len(anchors), 2))

    obstacles = [
        (KDTree(points_along(streets, 2.0)[0]), _STREET_CLEARANCE_M),
        (KDTree(points_along(water, 2.0)[0]), scene.WATER_HALF_WIDTH_M + 3),
    ]
    probes = np.mgrid[-0.5:0.5:5j, 0:1:4j].reshape(2, -1).T
    footprints = []
    # A lot that does not fit, as at a street corner, is tried again smaller.
    for scale in (1.0, 0.6, 0.35):
        basis = axes * (sizes_m * scale)[:, :, None]
        points = fronts[:, None] + probes @ basis
        fits = np.ones(len(fronts), bool)
        for tree, clearance_m in obstacles:
            fits &= np.isinf(tree.query(points, distance_upper_bound=clearance_m)[0]).all(axis=1)
        footprints.append((fronts[:, None] + _CORNERS @ basis)[fits])
        fronts, axes, sizes_m = fronts[~fits], axes[~fits], sizes_m[~fits]
    return np.concatenate(footprints)


def invent_facades(count: int, rng: np.random.Generator, tower_share: float = 0.02) -> np.ndarray:
    """Rows of `Scene.facades`."""

    def colours(saturation: tuple[float, float], value: tuple[float, float]) -> np.ndarray:
        low, high = zip((0, 360), saturation, value, strict=True)
        # One spare row, since OpenCV refuses an empty image.
        hsv = rng.uniform(low, high, (1, count + 1, 3)).astype(np.float32)
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, :count]

    facades = np.zeros((count, scene.FACADE_COLUMNS))
    storeys = np.where(
        rng.random(count) < tower_share, rng.integers(12, 28, count), rng.integers(2, 7, count)
    )
    facades[:, scene.STOREY_M] = rng.uniform(3.0, 3.8, count)
    facades[:, scene.HEIGHT_M] = storeys * facades[:, scene.STOREY_M] + 0.8
    facades[:, scene.BAY_M] = rng.uniform(2.2, 4.2, count)
    facades[:, scene.WINDOW_SHARE] = rng.uniform(0.3, 0.7, count)
    facades[:, scene.WALL_RGB : scene.WALL_RGB + 3] = colours((0.1, 0.7), (0.45, 0.95))
    facades[:, scene.GLASS_RGB : scene.GLASS_RGB + 3] = colours((0.05, 0.4), (0.12, 0.4))
    facades[:, scene.SHOP_RGB : scene.SHOP_RGB + 3] = colours((0.2, 0.9), (0.3, 0.95))
    return facades
