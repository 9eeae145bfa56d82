"""Scenes from the outlines of real buildings, and of tunnels."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from citynav.city.graph import StreetGraph
from citynav.city.render import scene
from citynav.city.render.buildings import invent_facades, invent_scene
from citynav.city.render.scene import Scene

SKYLINE_M = 1000.0
_UNMAPPED_M = 150.0
_PASSAGE_HALF_WIDTH_M = 2.0
_TUNNEL_HALF_WIDTH_M = 5.0
_DETAIL_M = 0.2


class Building(NamedTuple):
    outline: shapely.Geometry  # in the graph's frame, with holes for courtyards
    height_m: float | None
    rgb: tuple[float, ...] | None  # in 0..1
    is_part: bool = False  # of a building that has several heights


def mapped_scene(graph: StreetGraph, buildings: Sequence[Building]) -> Scene:
    """The buildings, with passages where streets cross them. Bare streets get invented ones."""
    looks = invent_facades(len(buildings), np.random.default_rng(0), tower_share=0.0)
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
    """What is seen underground: lit concrete tubes, open at their portals."""
    inside = graph.underground[graph.edges].any(axis=1)
    approaching = np.isin(graph.edges, graph.edges[inside]).any(axis=1)
    tubes = shapely.buffer(shapely.linestrings(graph.xy_m[graph.edges[inside]]), 7.0, quad_segs=2)
    rock = shapely.get_parts(shapely.union_all(tubes))
    looks = invent_facades(len(rock), np.random.default_rng(0))
    looks[:, [scene.HEIGHT_M, scene.STOREY_M, scene.BAY_M, scene.WINDOW_SHARE]] = 30, 5, 6, 0.1
    looks[:, scene.WALL_RGB : scene.SHOP_RGB + 3] = 0.5, 0.5, 0.5, 1, 0.9, 0.6, 0.5, 0.5, 0.5
    streets = graph.xy_m[graph.edges[approaching]].reshape(-1, 4)
    walls, wall_building, facades = _carved(rock, looks, streets, _TUNNEL_HALF_WIDTH_M)
    nothing = np.empty((0, 4))
    paved = np.array(scene.PAVEMENT_RGB)
    return Scene(walls, wall_building, facades, streets, nothing[:, :2], nothing, paved)


def _outlines_beside_parts(buildings: Sequence[Building], looks: np.ndarray) -> np.ndarray:
    """Each building less its parts, which take on its `looks` but for their own heights."""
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
