"""The parts of a city that the page draws and that never change."""

from typing import Any

import numpy as np

from citynav.city.render.scene import WATER_HALF_WIDTH_M, Scene
from citynav.city.store import City


def rounded(xy_m: np.ndarray) -> list[Any]:
    """To a decimetre, which keeps the JSON short."""
    return np.round(np.asarray(xy_m, float), 1).tolist()


def chart(city: City) -> dict[str, Any]:
    """Streets, water and buildings are each a list of lines, and a line a list of places."""
    xy_m, scene = city.graph.xy_m, city.scene()
    return {
        "name": city.path.resolve().name,
        "credit": city.credit,
        "bounds_m": rounded(np.stack([xy_m.min(axis=0), xy_m.max(axis=0)])),
        "streets_m": rounded(xy_m[city.graph.edges]),
        "water_m": rounded(scene.water.reshape(-1, 2, 2)) if scene else [],
        "water_width_m": 2 * WATER_HALF_WIDTH_M,
        "buildings_m": _outlines_m(scene) if scene else [],
    }


def _outlines_m(scene: Scene) -> list[Any]:
    """A wall continues the outline of the one before, if it starts where that ends."""
    outlines_m: list[Any] = []
    last = None
    walls_m = rounded(scene.walls.reshape(-1, 2, 2))
    for building, (start_m, end_m) in zip(scene.wall_building.tolist(), walls_m, strict=True):
        if (building, start_m) != last:
            outlines_m.append([start_m])
        outlines_m[-1].append(end_m)
        last = building, end_m
    return outlines_m
