"""Making a city from a street graph, with its photographs or with rendered panoramas."""

from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from citynav.city import arguments
from citynav.city.graph import SAME_PLACE_M, StreetGraph
from citynav.city.integrity import MAX_EXTENT_M, MAX_LINKS, MAX_NODES
from citynav.city.places import place_landmarks
from citynav.city.render.buildings import invent_scene, tunnel_scene
from citynav.city.render.days import street_renderer, tunnel_renderer
from citynav.city.render.scene import Scene
from citynav.city.store import City, Origin, write_city
from citynav.city.town import generate_town
from citynav.city.view_sizes import DEFAULT_BAND, Band, Picture
from citynav.errors import CitynavError
from citynav.files import require_unused
from citynav.machine import in_parallel

_MAX_DEGREE = 100  # only of new cities, so that a stored one still opens
_CUT_ADVICE = "cut a region with --center or --bbox"


def generate_city(
    out: str | PathLike[str],
    *,
    nodes: int = 1000,
    seed: int = 0,
    day: int = 0,
    view_size_px: int | None = None,
    view_field_deg: float | None = None,
    view_size: int | None = None,
    view_field: float | None = None,
) -> City:
    """Invent an irregular town with a river, as `citynav city generate` does, and open it.

    Args:
        out: The city's folder, which must be new or empty. It appears only once it is whole.
        nodes: How many panoramas, about 10 m apart: from 100 to 100,000.
        seed: Decides the streets and the buildings.
        day: Render the same streets on another day: 1 is sunny, 2 overcast, 3 dusk, 4 night, 5
            sunny again, and so on.
        view_size_px: Store panoramas fine enough for views of this side, from 32 to 224. The
            default is 84. A run still chooses its own view, with the setting `view.size_px`.
        view_field_deg: The field of those views, from 20 to 120. The default is 60, and every
            city holds views of up to 67.5.
        view_size: Another name for `view_size_px`.
        view_field: Another name for `view_field_deg`.

    Raises:
        CitynavError: In one line, if a value is wrong or `out` is in use.
    """
    folder = arguments.path("out", out)
    nodes = arguments.whole_number("nodes", nodes, 100, 100_000)
    seed = arguments.whole_number("seed", seed, 0, 2**63 - 1)
    day = arguments.whole_number("day", day, 0)
    band = arguments.band(view_size_px, view_field_deg, view_size, view_field)
    require_unused(folder)
    graph, river = generate_town(nodes, seed)
    return build_invented_city(folder, graph, seed, river, day, band)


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
    """Render a panorama of `scene` at every node and store the city."""
    if day < 0:
        raise CitynavError(f"--day {day}: days are numbered from 0 up")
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
    """Store a city from `pictures`, one for each node."""
    jobs = (partial(picture, band) for picture in pictures)
    panoramas = in_parallel(jobs, len(graph), "converting")
    return write_city(folder, graph, place_landmarks(graph), panoramas, band.shape, None, origin)


def check_node_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise CitynavError(
            f"{nodes:,} nodes are more than the {MAX_NODES:,} allowed: {_CUT_ADVICE}"
        )


def check_size(graph: StreetGraph) -> None:
    """Refuse a graph that is past a city's limits, before any picture is made."""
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
    if (degree := _shared_degree(graph)).max() > _MAX_DEGREE:
        raise CitynavError(
            f"{degree.max():,} links leave the place of node {graph.ids[degree.argmax()]},"
            f" more than the {_MAX_DEGREE} allowed"
        )


def _shared_degree(graph: StreetGraph) -> np.ndarray:
    """Count the links `[N]` of each node, with those of linked nodes at the same place."""
    is_short = np.linalg.norm(np.subtract(*graph.xy_m[graph.edges.T]), axis=1) < SAME_PLACE_M
    short = coo_array((np.ones(is_short.sum()), graph.edges[is_short].T), shape=(len(graph),) * 2)
    places, place = connected_components(short, directed=False)
    ends = place[graph.edges]
    return np.bincount(ends[ends[:, 0] != ends[:, 1]].ravel(), minlength=places)[place]
