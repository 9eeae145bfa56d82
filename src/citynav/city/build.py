"""Making a city from a street graph that has no pictures."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from citynav.city.buildings import invent_scene
from citynav.city.graph import StreetGraph
from citynav.city.landmarks import place_landmarks
from citynav.city.render import PANORAMA_HEIGHT, PANORAMA_WIDTH, Renderer
from citynav.city.store import City, write_city
from citynav.errors import CitynavError
from citynav.machine import cores

MAX_NODES = 500_000
MAX_EXTENT_M = 100_000.0
_PANORAMAS_IN_FLIGHT = 128


def build_rendered_city(
    folder: Path, graph: StreetGraph, seed: int = 0, water: np.ndarray | None = None
) -> City:
    """Invent buildings around `graph`, render a panorama at every node and store it all."""
    _check_size(graph)
    scene = invent_scene(graph, seed, water)
    panoramas = _render_nodes(Renderer(scene), graph)
    shape = (PANORAMA_HEIGHT, PANORAMA_WIDTH, 3)
    return write_city(folder, graph, place_landmarks(graph), panoramas, shape, scene)


def _check_size(graph: StreetGraph) -> None:
    advice = "cut a region with --center or --bbox"
    if len(graph) > MAX_NODES:
        raise CitynavError(
            f"{len(graph):,} nodes are more than the {MAX_NODES:,} allowed: {advice}"
        )
    extent_m = np.ptp(graph.xy_m, axis=0).max()
    if extent_m > MAX_EXTENT_M:
        stray = graph.ids[graph.distances_m(np.median(graph.xy_m, axis=0)).argmax()]
        raise CitynavError(
            f"the nodes span {extent_m / 1000:,.0f} km, more than the {MAX_EXTENT_M / 1000:.0f} km"
            f" allowed: check the position of node {stray}, or {advice}"
        )


def _render_nodes(renderer: Renderer, graph: StreetGraph) -> Iterator[np.ndarray]:
    with (
        ThreadPoolExecutor(cores()) as pool,
        tqdm(total=len(graph), desc="rendering", unit=" panoramas", disable=None) as bar,
    ):
        for start in range(0, len(graph), _PANORAMAS_IN_FLIGHT):
            chunk = slice(start, start + _PANORAMAS_IN_FLIGHT)
            for panorama in pool.map(
                renderer.panorama, graph.xy_m[chunk], graph.heading_deg[chunk]
            ):
                bar.update()
                yield panorama
