"""Making a city from a street graph, with its photographs or with rendered panoramas."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from citynav.city.checks import MAX_EXTENT_M, MAX_LINKS, MAX_NODES
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.city.landmarks import place_landmarks
from citynav.city.parallel import in_parallel
from citynav.city.render.buildings import invent_scene
from citynav.city.render.days import street_renderer, tunnel_renderer
from citynav.city.render.footprints import tunnel_scene
from citynav.city.render.scene import Scene
from citynav.city.store import City, Origin, write_city
from citynav.city.views.sizes import DEFAULT_BAND, Band, Picture
from citynav.errors import CitynavError

MAX_DEGREE = 100  # only of new cities, so that a stored one still opens
_CUT_ADVICE = "cut a region with --center or --bbox"


def build_invented_city(
    folder: Path,
    graph: StreetGraph,
    seed: int = 0,
    water: np.ndarray | None = None,
    day: int = 0,
    band: Band = DEFAULT_BAND,
) -> City:
    """Invent buildings around `graph`, render a panorama at every node and store it all."""
    check_size(graph)
    return build_rendered_city(folder, graph, invent_scene(graph, seed, water), Origin(), day, band)


def build_rendered_city(
    folder: Path,
    graph: StreetGraph,
    scene: Scene,
    origin: Origin,
    day: int = 0,
    band: Band = DEFAULT_BAND,
) -> City:
    check_day(day)
    above = street_renderer(scene, graph.xy_m[~graph.underground], day)
    below = tunnel_renderer(tunnel_scene(graph), day) if graph.underground.any() else above
    jobs = (
        partial((below if underground else above).panorama, xy_m, heading_deg, *band)
        for xy_m, heading_deg, underground in zip(
            graph.xy_m, graph.heading_deg, graph.underground, strict=True
        )
    )
    panoramas = in_parallel(jobs, len(graph), "rendering")
    return write_city(
        folder, graph, place_landmarks(graph), panoramas, band.shape, scene, origin, day
    )


def build_photo_city(
    folder: Path, graph: StreetGraph, pictures: Iterable[Picture], origin: Origin, band: Band
) -> City:
    """Each of the `pictures` is a node's."""
    jobs = (partial(picture, band) for picture in pictures)
    panoramas = in_parallel(jobs, len(graph), "converting")
    return write_city(folder, graph, place_landmarks(graph), panoramas, band.shape, None, origin)


def check_day(day: int) -> None:
    if day < 0:
        raise CitynavError(f"--day {day}: days are numbered from 0 up")


def check_node_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise CitynavError(
            f"{nodes:,} nodes are more than the {MAX_NODES:,} allowed: {_CUT_ADVICE}"
        )


def check_size(graph: StreetGraph) -> None:
    check_node_count(len(graph))
    extent_m = np.ptp(graph.xy_m, axis=0).max()
    if extent_m > MAX_EXTENT_M:
        stray = graph.ids[graph.distances_m(np.median(graph.xy_m, axis=0)).argmax()]
        raise CitynavError(
            f"the nodes span {extent_m / 1000:,.0f} km, more than the {MAX_EXTENT_M / 1000:.0f} km"
            f" allowed: check the position of node {stray}, or {_CUT_ADVICE}"
        )
    if len(graph.edges) > MAX_LINKS:
        raise CitynavError(
            f"{len(graph.edges):,} links are more than the {MAX_LINKS:,} allowed: {_CUT_ADVICE}"
        )
    if (degree := _shared_degree(graph)).max() > MAX_DEGREE:
        raise CitynavError(
            f"{degree.max():,} links leave the place of node {graph.ids[degree.argmax()]},"
            f" more than the {MAX_DEGREE} allowed"
        )


def _shared_degree(graph: StreetGraph) -> np.ndarray:
    """`[N]`. Nodes that are linked and stand at one place share their other links, and so count."""
    is_short = np.linalg.norm(np.subtract(*graph.xy_m[graph.edges.T]), axis=1) < SAME_PLACE_M
    short = coo_array((np.ones(is_short.sum()), graph.edges[is_short].T), shape=(len(graph),) * 2)
    places, place = connected_components(short, directed=False)
    ends = place[graph.edges]
    return np.bincount(ends[ends[:, 0] != ends[:, 1]].ravel(), minlength=places)[place]
