"""What the renderer draws: walls, streets and water, in a graph's local frame."""

from dataclasses import dataclass, field

import numpy as np

ROAD_HALF_WIDTH_M = 4.0
PAVEMENT_EDGE_M = 9.0
BRIDGE_HALF_WIDTH_M = 5.5
WATER_HALF_WIDTH_M = 28.0
PASSAGE_HEIGHT_M = 5.0
PAVEMENT_RGB, GRASS_RGB = (0.60, 0.58, 0.55), (0.30, 0.45, 0.22)

# Columns of Scene.facades.
HEIGHT_M, STOREY_M, BAY_M, WINDOW_SHARE = 0, 1, 2, 3
WALL_RGB, GLASS_RGB, SHOP_RGB = 4, 7, 10
RAISED = 13  # 1 for the part of a building above a passage, which begins at PASSAGE_HEIGHT_M
FACADE_COLUMNS = 14


@dataclass(frozen=True, eq=False)
class Scene:
    """The walls, streets and water to draw. A segment is east, north, east, north in metres."""

    walls: np.ndarray  # [W, 4] segments, running anticlockwise around their building
    wall_building: np.ndarray  # [W] row of `facades`
    facades: np.ndarray  # [buildings, FACADE_COLUMNS], colours in 0..1
    streets: np.ndarray  # [S, 4] centre lines
    junctions: np.ndarray  # [J, 2]
    water: np.ndarray  # [R, 4] centre lines
    verge_rgb: np.ndarray = field(default_factory=lambda: np.array(GRASS_RGB))  # past the pavement
    skyline_m: np.ndarray = field(default_factory=lambda: np.array(0.0))  # how far towers are seen


def points_along(segments: np.ndarray, spacing_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Points `[P, 2]` at most `spacing_m` apart on segments `[S, 4]`, and their segments `[P]`."""
    start, along = segments[:, :2], segments[:, 2:] - segments[:, :2]
    counts = np.ceil(np.linalg.norm(along, axis=1) / spacing_m).astype(np.int64)
    segment = np.repeat(np.arange(len(segments)), counts)
    rank = np.arange(len(segment)) - (np.cumsum(counts) - counts)[segment]
    share = (rank + 0.5) / counts[segment]
    return start[segment] + along[segment] * share[:, None], segment
