"""Goals: where they may lie, the curriculum of their distances, and their codes."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_validator
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.special import softmax

from citynav.city.graph import StreetGraph
from citynav.city.integrity import MAX_LANDMARKS
from citynav.city.places import read_landmarks, spread
from citynav.city.store import City
from citynav.envs.world import MotionSettings
from citynav.errors import CitynavError
from citynav.settings import Settings

NO_GOAL = -1
SQUARE_DEG = {"fine": 0.0025, "medium": 0.005, "coarse": 0.01}
_BIN_M = 100.0
_MAX_LANDMARK_DISTANCE_M = 10_000.0

Place = tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]


class GoalSettings(Settings):
    goal_radius_m: float = Field(default=100.0, ge=1)
    """An agent this near its goal has arrived."""
    held_out: Literal["none", "fine", "medium", "coarse"] = "none"
    """Holds out every fourth square of side 0.0025 (fine), 0.005 or 0.01 degrees."""
    goals: Literal["training", "held_out", "all"] = "training"
    """Whether goals lie outside the held-out squares, inside them, or anywhere."""


class StartSettings(GoalSettings, MotionSettings):
    """What the world must know of the task: how agents move, and where there are goals."""


def squares(graph: StreetGraph, grid: str) -> np.ndarray:
    """The square of each node, `[N, 2]`, as its latitude and longitude in whole squares."""
    return (np.stack([graph.lat_deg, graph.lng_deg], axis=1) // SQUARE_DEG[grid]).astype(np.int64)


def held_out_nodes(graph: StreetGraph, grid: str) -> np.ndarray:
    """Bool `[N]`: one corner of every 2x2 block of squares, chosen to hold about a quarter."""
    corner = squares(graph, grid) % 2 @ (2, 1)
    share = np.bincount(corner, minlength=4) / len(graph)
    return corner == np.where(share > 0, abs(share - 0.25), np.inf).argmin()


def goal_nodes(graph: StreetGraph, settings: GoalSettings) -> np.ndarray:
    """Bool `[N]`: the nodes at which a goal may lie."""
    if settings.held_out == "none" and settings.goals == "held_out":
        raise CitynavError("no goals are held out: that takes task.held_out=fine, medium or coarse")
    if settings.held_out == "none" or settings.goals == "all":
        return np.ones(len(graph), bool)
    return held_out_nodes(graph, settings.held_out) == (settings.goals == "held_out")


def piece_spans_m(graph: StreetGraph, goals: np.ndarray) -> np.ndarray:
    """How far each connected piece's `goals`, bool `[N]`, reach east to west or north to south."""
    span_m = np.zeros(graph.piece.max() + 1)
    if goals.any():
        piece, pieces = graph.piece[goals], np.unique(graph.piece[goals])
        for axis in graph.xy_m[goals].T:
            extent_m = ndimage.maximum(axis, piece, pieces) - ndimage.minimum(axis, piece, pieces)
            span_m[pieces] = np.maximum(span_m[pieces], extent_m)
    return span_m


def start_nodes(city: City, settings: GoalSettings, within: np.ndarray | None = None) -> np.ndarray:
    """The nodes of connected pieces that are wide enough always to offer a goal beyond the radius.

    `within`, bool `[N]`, limits both the starts and the goals.
    """
    graph, radius_m = city.graph, settings.goal_radius_m
    allowed = np.ones(len(graph), bool) if within is None else within
    goals = goal_nodes(graph, settings) & allowed
    span_m = piece_spans_m(graph, goals)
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
        """How far the range has grown: from 0 in phase 1 to 1 at the end of phase 2."""
        if steps >= self.phase1_steps + self.phase2_steps:
            return 1.0
        return max(steps - self.phase1_steps, 0) / max(self.phase2_steps, 1)


class CodeSettings(Settings):
    goal_code: Literal["landmarks", "scalars", "binned", "none"] = "landmarks"
    """How the goal is described to the agent."""
    landmarks: tuple[Place, ...] = ()
    """Latitudes and longitudes, as pairs or a CSV file; if empty, the city's own."""
    landmark_density: float = Field(default=1.0, gt=0, le=MAX_LANDMARKS)
    """Multiplies the number of landmarks; listed ones can only be thinned."""
    landmark_alpha_per_m: float = Field(default=0.002, ge=1e-5, le=1)
    """How fast a landmark's share of the goal code falls with distance."""

    @field_validator("landmarks", mode="before")
    @classmethod
    def _read(cls, landmarks: Any) -> Any:
        """Replace a file's name by its places, so that a run does not depend on the file."""
        places = read_landmarks(Path(landmarks)) if isinstance(landmarks, str | Path) else landmarks
        if isinstance(places, list | tuple) and len(places) > MAX_LANDMARKS:
            raise ValueError(
                f"{len(places):,} landmarks are more than the {MAX_LANDMARKS:,} allowed"
            )
        return () if places is None else places


def require_listed_landmarks(task: object) -> None:
    """Refuse a stored task whose landmarks name a file, since validating it would open that."""
    if isinstance(task, dict) and isinstance(task.get("landmarks"), str):
        raise ValueError("its task.landmarks name a file, and stored ones must be a list")


class GoalCode(NamedTuple):
    size: int
    of: Callable[[np.ndarray], np.ndarray]  # nodes [B] to their codes, float32 [B, size]


def goal_code(city: City, settings: CodeSettings) -> GoalCode:
    """Build the goal code that the settings name. The values of every kind lie between 0 and 1."""
    xy_m = city.graph.xy_m
    north_east_m = (xy_m - xy_m.min(axis=0))[:, ::-1]
    if settings.goal_code == "scalars":
        scalars = (north_east_m / north_east_m.max(axis=0).clip(min=1)).astype(np.float32)
        return GoalCode(2, partial(np.take, scalars, axis=0))
    if settings.goal_code == "binned":
        bins = (north_east_m // _BIN_M).astype(np.int64)
        bins[:, 1] += bins[:, 0].max() + 1
        one_hot = np.eye(bins.max() + 1, dtype=np.float32)
        return GoalCode(len(one_hot), partial(_two_hot, one_hot, bins))
    if settings.goal_code == "none":
        return GoalCode(1, partial(np.take, np.zeros((len(xy_m), 1), np.float32), axis=0))
    landmark_xy_m = landmarks_xy_m(city, settings)
    shares = partial(_landmark_shares, xy_m, landmark_xy_m, settings.landmark_alpha_per_m)
    return GoalCode(len(landmark_xy_m), shares)


def _two_hot(one_hot: np.ndarray, bins: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return one_hot[bins[nodes]].sum(axis=1)


def _landmark_shares(
    xy_m: np.ndarray, landmark_xy_m: np.ndarray, alpha_per_m: float, nodes: np.ndarray
) -> np.ndarray:
    return softmax(-alpha_per_m * cdist(xy_m[nodes], landmark_xy_m), axis=1).astype(np.float32)


def landmarks_xy_m(city: City, settings: CodeSettings) -> np.ndarray:
    """East and north, `[K, 2]`, of the landmarks in use."""
    graph, density = city.graph, settings.landmark_density
    xy_m = graph.frame.to_xy_m(*np.array(settings.landmarks or city.landmarks).T)
    nearest_m = np.linalg.norm(xy_m, axis=1).min() - np.linalg.norm(graph.xy_m, axis=1).max()
    if nearest_m > _MAX_LANDMARK_DISTANCE_M:
        raise CitynavError(
            f"task.landmarks: the nearest is {nearest_m / 1000:,.0f} km from {city.path};"
            " latitude comes before longitude"
        )
    if density > 1 and settings.landmarks:
        raise CitynavError(
            "task.landmark_density is above 1, but task.landmarks can only be thinned"
        )
    count = round(len(xy_m) * density)
    if not 2 <= count <= MAX_LANDMARKS:
        raise CitynavError(
            f"task.landmark_density {density:g} of {len(xy_m)} landmarks gives {count},"
            f" and a goal code needs 2 to {MAX_LANDMARKS:,}"
        )
    return xy_m if density == 1 else spread(xy_m if density < 1 else graph.xy_m, count)
