"""A scene's buildings: from real outlines, or invented along streets that have none."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from scipy.spatial import KDTree

from citynav.city.graph import StreetGraph
from citynav.city.render import scene
from citynav.city.render.scene import Scene, points_along

_LOT_SPACING_M = 13.0
_BUILT_SHARE = 0.7
_STREET_CLEARANCE_M = 6.5
# Along the street and away from it, anticlockwise for a lot on the street's left.
_CORNERS = np.array([[-0.5, 0.0], [0.5, 0.0], [0.5, 1.0], [-0.5, 1.0]])

SKYLINE_M = 1000.0
_UNMAPPED_M = 150.0
_PASSAGE_HALF_WIDTH_M = 2.0
_TUNNEL_HALF_WIDTH_M = 5.0
_DETAIL_M = 0.2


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
        facades=_invent_facades(len(corners), rng),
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


def _invent_facades(count: int, rng: np.random.Generator, tower_share: float = 0.02) -> np.ndarray:
    """Draw rows of `Scene.facades`, independently, so that looks say nothing about position."""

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


class Building(NamedTuple):
    outline: shapely.Geometry  # in the graph's frame, with holes for courtyards
    height_m: float | None
    rgb: tuple[float, ...] | None  # in 0..1
    is_part: bool = False  # of a building that has several heights


def mapped_scene(graph: StreetGraph, buildings: Sequence[Building]) -> Scene:
    """Make a scene of real buildings, with passages for streets. Bare streets get invented ones."""
    looks = _invent_facades(len(buildings), np.random.default_rng(0), tower_share=0.0)
    for look, building in zip(looks, buildings, strict=True):
        look[scene.HEIGHT_M] = building.height_m or look[scene.HEIGHT_M]
        if building.rgb:
            look[scene.WALL_RGB : scene.WALL_RGB + 3] = building.rgb
    outlines = _outlines_beside_parts(buildings, looks)

    near = shapely.STRtree(outlines).query_nearest(shapely.points(graph.xy_m), _UNMAPPED_M)[0]
    bare = ~np.isin(np.arange(len(graph)), near) & ~graph.underground
    if bare.any():
        logging.getLogger(__name__).warning(
            f"{bare.sum():,} of {len(graph):,} nodes have no mapped building within"
            f" {_UNMAPPED_M:.0f} m: their streets get invented ones"
        )
    invented = invent_scene(graph, seed=0, lined=bare)
    walls, wall_building, facades = _carved(
        outlines, looks, invented.streets, _PASSAGE_HALF_WIDTH_M
    )
    return replace(
        invented,
        walls=np.concatenate([walls, invented.walls]),
        wall_building=np.concatenate([wall_building, invented.wall_building + len(facades)]),
        facades=np.concatenate([facades, invented.facades]),
        verge_rgb=np.array(scene.PAVEMENT_RGB),
        skyline_m=np.array(SKYLINE_M),
    )


def tunnel_scene(graph: StreetGraph) -> Scene:
    """Make the scene that is seen underground: lit concrete tubes, open at their portals."""
    inside = graph.underground[graph.edges].any(axis=1)
    approaching = np.isin(graph.edges, graph.edges[inside]).any(axis=1)
    tubes = shapely.buffer(shapely.linestrings(graph.xy_m[graph.edges[inside]]), 7.0, quad_segs=2)
    rock = shapely.get_parts(shapely.union_all(tubes))
    looks = _invent_facades(len(rock), np.random.default_rng(0))
    looks[:, [scene.HEIGHT_M, scene.STOREY_M, scene.BAY_M, scene.WINDOW_SHARE]] = 30, 5, 6, 0.1
    looks[:, scene.WALL_RGB : scene.SHOP_RGB + 3] = 0.5, 0.5, 0.5, 1, 0.9, 0.6, 0.5, 0.5, 0.5
    streets = graph.xy_m[graph.edges[approaching]].reshape(-1, 4)
    walls, wall_building, facades = _carved(rock, looks, streets, _TUNNEL_HALF_WIDTH_M)
    nothing = np.empty((0, 4))
    paved = np.array(scene.PAVEMENT_RGB)
    return Scene(walls, wall_building, facades, streets, nothing[:, :2], nothing, paved)


def _outlines_beside_parts(buildings: Sequence[Building], looks: np.ndarray) -> np.ndarray:
    """Cut each building's parts out of it. They take on its `looks`, but not its height."""
    outlines = np.array([building.outline for building in buildings], object)
    is_part = np.array([building.is_part for building in buildings], bool)
    parts = np.flatnonzero(is_part)
    tree = shapely.STRtree(shapely.point_on_surface(outlines[parts]))
    for whole in np.flatnonzero(~is_part):
        own = parts[tree.query(outlines[whole], "contains")]
        if not len(own):
            continue
        heights_m = [buildings[part].height_m or looks[whole, scene.HEIGHT_M] for part in own]
        looks[own] = looks[whole]
        looks[own, scene.HEIGHT_M] = heights_m
        rest = outlines[whole].difference(shapely.union_all(outlines[own]))
        # The height of a building mapped in parts is that of its tip.
        if rest.area < outlines[whole].area / 2:
            looks[whole, scene.HEIGHT_M] = min(looks[whole, scene.HEIGHT_M], *heights_m)
        outlines[whole] = rest
    return outlines


def _carved(
    outlines: np.ndarray, looks: np.ndarray, streets: np.ndarray, half_width_m: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A scene's `walls`, `wall_building` and `facades`, with a way through for every street."""
    ways = shapely.buffer(shapely.linestrings(streets.reshape(-1, 2, 2)), half_width_m, quad_segs=2)
    tree, lower, facades, roofed = shapely.STRtree(ways), outlines.copy(), looks.copy(), []
    for row, outline in enumerate(outlines):
        if len(crossing := tree.query(outline, "intersects")):
            lower[row] = outline.difference(shapely.union_all(ways[crossing]))
            if looks[row, scene.HEIGHT_M] > scene.PASSAGE_HEIGHT_M:
                facades[row, scene.HEIGHT_M] = scene.PASSAGE_HEIGHT_M
                roofed.append(row)
    facades = np.concatenate([facades, looks[roofed]])
    facades[len(looks) :, scene.RAISED] = 1
    shapes = shapely.simplify(np.concatenate([lower, outlines[roofed]]), _DETAIL_M)
    polygons, building = shapely.get_parts(shapely.orient_polygons(shapes), return_index=True)
    rings, polygon = shapely.get_rings(polygons, return_index=True)
    corners, ring = shapely.get_coordinates(rings, return_index=True)
    wall = (ring[:-1] == ring[1:]) & (corners[:-1] != corners[1:]).any(axis=1)
    return np.hstack([corners[:-1], corners[1:]])[wall], building[polygon[ring[:-1][wall]]], facades
