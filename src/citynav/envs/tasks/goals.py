"""Which nodes may be goals, where agents may start, and the curriculum of goals' distances."""

import math
from typing import Literal

import numpy as np
from pydantic import Field
from scipy import ndimage

from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.errors import CitynavError
from citynav.settings import Settings

SQUARE_DEG = {"fine": 0.0025, "medium": 0.005, "coarse": 0.01}


class GoalSettings(Settings):
    goal_radius_m: float = Field(default=100.0, ge=1)
    """An agent this near its goal has arrived."""
    held_out: Literal["none", "fine", "medium", "coarse"] = "none"
    """The grid of which a quarter of the squares is held out: 0.0025, 0.005 or 0.01 degrees."""
    goals: Literal["training", "held_out", "all"] = "training"
    """Whether goals lie outside the held-out squares, inside them, or anywhere."""


def squares(graph: StreetGraph, grid: str) -> np.ndarray:
    """Each node's square, `[N, 2]`: its latitude and longitude in whole sides."""
    return (np.stack([graph.lat_deg, graph.lng_deg], axis=1) // SQUARE_DEG[grid]).astype(np.int64)


def held_out_nodes(graph: StreetGraph, grid: str) -> np.ndarray:
    """Bool `[N]`: one square of each block of four, the one that holds most nearly a quarter."""
    corner = squares(graph, grid) % 2 @ (2, 1)
    share = np.bincount(corner, minlength=4) / len(graph)
    return corner == np.where(share > 0, abs(share - 0.25), np.inf).argmin()


def goal_nodes(graph: StreetGraph, settings: GoalSettings) -> np.ndarray:
    """Bool `[N]`."""
    if settings.held_out == "none" and settings.goals == "held_out":
        raise CitynavError("no goals are held out: that takes task.held_out=fine, medium or coarse")
    if settings.held_out == "none" or settings.goals == "all":
        return np.ones(len(graph), bool)
    return held_out_nodes(graph, settings.held_out) == (settings.goals == "held_out")


def start_nodes(city: City, settings: GoalSettings, within: np.ndarray | None = None) -> np.ndarray:
    """The nodes of pieces so wide that, from anywhere in them, some goal is still to be reached.

    `within`, bool `[N]`, limits both the starts and the goals.
    """
    graph, radius_m = city.graph, settings.goal_radius_m
    allowed = np.ones(len(graph), bool) if within is None else within
    goals = goal_nodes(graph, settings) & allowed
    span_m = np.zeros(graph.piece.max() + 1)
    if goals.any():
        piece, pieces = graph.piece[goals], np.unique(graph.piece[goals])
        for axis in graph.xy_m[goals].T:
            extent_m = ndimage.maximum(axis, piece, pieces) - ndimage.minimum(axis, piece, pieces)
            span_m[pieces] = np.maximum(span_m[pieces], extent_m)
    if span_m.max() <= 2 * radius_m:
        part = (
            "streets" if goals.all() else f"{settings.goals} goals on the {settings.held_out} grid"
        )
        raise CitynavError(
            f"{city.path} is too small: its {part} span {span_m.max():.0f} m, and must span twice"
            f" task.goal_radius_m ({radius_m:g} m); lower that, or use a larger city"
        )
    return np.flatnonzero(allowed & (span_m[graph.piece] > 2 * radius_m))


class Curriculum(Settings):
    start_range_m: float = Field(default=500.0, gt=0)
    """How far away a goal may be in phase 1."""
    phase1_steps: int = Field(default=0, ge=0)
    """Agent steps for which goals stay within the start range."""
    phase2_steps: int = Field(default=0, ge=0)
    """Agent steps over which the range then grows linearly to the whole city."""

    def goal_range_m(self, steps: int, city_span_m: float) -> float:
        if steps >= self.phase1_steps + self.phase2_steps:
            return math.inf
        extra_m = max(city_span_m - self.start_range_m, 0)
        return self.start_range_m + self.share_grown(steps) * extra_m

    def share_grown(self, steps: int) -> float:
        """From 0 in phase 1 to 1 at the end of phase 2."""
        if steps >= self.phase1_steps + self.phase2_steps:
            return 1.0
        return max(steps - self.phase1_steps, 0) / max(self.phase2_steps, 1)
