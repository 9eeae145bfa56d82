"""Animations: a courier's view beside the map, or GridWorld's board."""

import io
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from PIL import Image

from citynav.city.store import City
from citynav.envs.goals import NO_GOAL
from citynav.envs.grid import Board
from citynav.envs.simulation import GridSimulation, cell_xy_m
from citynav.envs.world import WorldSettings
from citynav.evaluation.episodes import Episodes
from citynav.evaluation.policies import PolicyFactory
from citynav.evaluation.sketches import CitySketch, draw_board

_FRAME_MS, _GRID_FRAME_MS = 80, 300
_ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    "GIF": {},
    # With no key frames, the map is stored once.
    "WEBP": {"quality": 50, "method": 2, "kmax": 0},
}

Format = Literal["GIF", "WEBP"]


def animate(
    city: City,
    goal_radius_m: float,
    episodes: Episodes,
    steps: int = 300,
    film: Sequence[np.ndarray] = (),
    file_format: Format = "GIF",
) -> bytes:
    """The start of the first episode, with the views of `film` or else the city's."""
    node, bearing_deg, goal_node, goal_reward = (field[: steps + 1, 0] for field in episodes)
    sketch, trip_start, frames = CitySketch(city, goal_radius_m), 0, []
    route_m, goal_m = city.graph.xy_m[node], city.graph.xy_m[goal_node]
    goal_m[goal_node == NO_GOAL] = np.nan
    for t, view in enumerate(film[: len(node)] or city.views(node, bearing_deg)):
        if goal_reward[t]:
            sketch.keep(route_m[trip_start : t + 1])
            trip_start = t
        caption = f"step {t}   deliveries {np.count_nonzero(goal_reward[: t + 1])}"
        trip_m = route_m[trip_start : t + 1]
        frames.append(sketch.draw(view, trip_m, bearing_deg[t], goal_m[t], caption))
    return _encode(frames, _FRAME_MS, file_format)


def animate_grid(
    board: Board,
    episode_steps: int,
    make_policy: PolicyFactory,
    seed: int,
    steps: int = 80,
    file_format: Format = "GIF",
) -> bytes:
    """One episode after another."""
    now = GridSimulation(board, WorldSettings(episode_steps=episode_steps), seed)
    choose, xy_m, frames = make_policy(1, seed), cell_xy_m(board), []
    for _ in range(steps):
        agent_m, goal_m = xy_m[now.poses.node[0]], xy_m[now.task_step.goal_node[0]]
        frames.append(draw_board(board, agent_m, goal_m, now.obstacles()))
        now.step(choose(now))
    return _encode(frames, _GRID_FRAME_MS, file_format)


def _encode(frames: list[np.ndarray], frame_ms: int, file_format: Format) -> bytes:
    pictures = [Image.fromarray(frame) for frame in frames]
    if file_format == "GIF":  # the default would spend the route's colours on a night's grain
        pictures = [each.quantize(method=Image.Quantize.FASTOCTREE) for each in pictures]
    file, (first, *rest) = io.BytesIO(), pictures
    options = _ENCODER_OPTIONS[file_format] | {"duration": frame_ms, "loop": 0}
    first.save(file, file_format, save_all=True, append_images=rest, **options)
    return file.getvalue()
