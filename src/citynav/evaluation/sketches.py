"""Quick drawings of a running world, for live displays and for animations."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image

from citynav.city.projection import PAPER_VIEW
from citynav.city.render.scene import WATER_HALF_WIDTH_M
from citynav.city.store import City
from citynav.envs.goals import NO_GOAL
from citynav.envs.grid import Board
from citynav.envs.simulation import GridSimulation, cell_xy_m
from citynav.envs.world import Poses, WorldSettings

_SIDE_PX, _MARGIN_PX = 336, 22
_PAPER, INK, STREET, _WATER = (247, 245, 240), (40, 40, 40), (165, 165, 165), (170, 205, 235)
GOAL, ROUTE, _OLD_ROUTE, CONE = (220, 50, 47), (20, 90, 200), (135, 170, 225), (250, 180, 40)
_ROUTE_STEPS, _GRID_FRAMES = 1000, 80
_FRAME_MS, _GRID_FRAME_MS = 80, 300
_ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    "GIF": {},
    # With no key frames, the map is stored once.
    "WEBP": {"quality": 50, "method": 2, "kmax": 0},
}

Colour = tuple[int, int, int]
Format = Literal["GIF", "WEBP"]


class CitySketch:
    """Draws a view beside the map. Positions are metres east and north, and NaN is left out."""

    def __init__(self, city: City, goal_radius_m: float) -> None:
        xy_m = city.graph.xy_m
        self._px_per_m = (_SIDE_PX - 2 * _MARGIN_PX) / np.ptp(xy_m, axis=0).max()
        self._radius_px = round(goal_radius_m * self._px_per_m)
        self._field_deg = city.view.field_of_view_deg
        self._map = np.full((_SIDE_PX, _SIDE_PX, 3), _PAPER, np.uint8)
        if (scene := city.scene()) is not None:
            width_px = max(1, round(2 * WATER_HALF_WIDTH_M * self._px_per_m))
            self._lines(self._map, scene.water.reshape(-1, 2, 2), _WATER, width_px)
        self._lines(self._map, xy_m[city.graph.edges], STREET, 1)
        _write(self._map, city.credit.replace("©", "(c)"), (8, _SIDE_PX - 6), 0.35)

    def keep(self, route_m: np.ndarray) -> None:
        """Leave a route `[T, 2]` on the map, faintly."""
        self._lines(self._map, route_m[None], _OLD_ROUTE, 2)

    def draw(
        self,
        view: np.ndarray,
        route_m: np.ndarray,
        bearing_deg: float,
        goal_m: np.ndarray,
        caption: str,
    ) -> np.ndarray:
        """RGB uint8 `[336, 672, 3]`. The agent stands at the end of its route `[T, 2]`."""
        chart = self._map.copy()
        if np.isfinite(goal_m).all():
            goal = self._pixels(goal_m).tolist()
            cv2.circle(chart, goal, self._radius_px, GOAL, 1, cv2.LINE_AA)
            cv2.circle(chart, goal, 4, GOAL, -1, cv2.LINE_AA)
        if len(route_m):
            self._lines(chart, route_m[None], ROUTE, 2)
            here, half_deg = self._pixels(route_m[-1]).tolist(), self._field_deg / 2
            if np.isfinite(bearing_deg):
                cv2.ellipse(chart, here, (18, 18), bearing_deg - 90, -half_deg, half_deg, CONE, -1)
            cv2.circle(chart, here, 4, ROUTE, -1, cv2.LINE_AA)
        _write(chart, caption, (8, 16), 0.45)
        large = cv2.resize(view, (_SIDE_PX, _SIDE_PX), interpolation=cv2.INTER_NEAREST)
        return np.hstack([large, chart])

    def _pixels(self, xy_m: np.ndarray) -> np.ndarray:
        pixels = xy_m * [self._px_per_m, -self._px_per_m] + _SIDE_PX / 2
        return np.rint(pixels.clip(-30_000, 30_000)).astype(np.int32)

    def _lines(self, image: np.ndarray, lines_m: np.ndarray, colour: Colour, width_px: int) -> None:
        cv2.polylines(image, list(self._pixels(lines_m)), False, colour, width_px, cv2.LINE_AA)


def draw_board(
    board: Board, agent_m: np.ndarray, goal_m: np.ndarray, obstacles: np.ndarray
) -> np.ndarray:
    """Draw a blue agent, a red goal and dark obstacles `[O, 3]`: east, north and yaw."""
    side = max(4, _SIDE_PX // max(board.width, board.height))
    image = np.full((board.height * side + 1, board.width * side + 1, 3), _PAPER, np.uint8)
    image[::side], image[:, ::side] = STREET, STREET

    def at(xy_m: np.ndarray) -> list[int]:
        return np.rint((xy_m * (1, -1) + 0.5) * side).astype(int).tolist()

    cv2.circle(image, at(goal_m), side * 2 // 5, GOAL, -1, cv2.LINE_AA)
    for xy_m, yaw_rad in zip(obstacles[:, :2], obstacles[:, 2], strict=True):
        arrow_m = 0.25 * np.array([np.cos(yaw_rad), np.sin(yaw_rad)])
        cv2.rectangle(image, at(xy_m - 0.4), at(xy_m + 0.4), INK, -1)
        cv2.arrowedLine(image, at(xy_m - arrow_m), at(xy_m + arrow_m), _PAPER, 2, tipLength=0.4)
    cv2.circle(image, at(agent_m), side * 3 // 10, ROUTE, -1, cv2.LINE_AA)
    return image


def draw_panorama(city: City, node: int, bearing_deg: float) -> np.ndarray:
    """A node's panorama, centred on the bearing, with a frame around the view if that is known."""
    panorama = city.panoramas[node]
    height, width, _ = panorama.shape
    turn_deg = np.nan_to_num(bearing_deg) - city.graph.heading_deg[node]
    image = np.roll(panorama, -round(turn_deg * width / 360), axis=1).copy()
    if np.isfinite(bearing_deg):
        half = round(city.view.field_of_view_deg / 720 * width)
        top, bottom = max(height // 2 - half, 0), min(height // 2 + half, height - 1)
        cv2.rectangle(image, (width // 2 - half, top), (width // 2 + half, bottom), CONE, 1)
    return image


def _write(image: np.ndarray, text: str, corner: tuple[int, int], size: float) -> None:
    cv2.putText(image, text, corner, cv2.FONT_HERSHEY_SIMPLEX, size, INK, 1, cv2.LINE_AA)


def animate(
    city: City,
    goal_radius_m: float,
    episodes: Sequence[np.ndarray],
    steps: int,
    film: Sequence[np.ndarray] = (),
    file_format: Format = "GIF",
) -> bytes:
    """Animate the start of the first episode, with the views of `film` or else the city's."""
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
    make_policy: Callable,
    seed: int,
    file_format: Format = "GIF",
) -> bytes:
    """Animate a `PolicyFactory`'s play on one board, over as many episodes as fit."""
    now = GridSimulation(board, WorldSettings(episode_steps=episode_steps), seed)
    choose, xy_m, frames = make_policy(1, seed), cell_xy_m(board), []
    for _ in range(_GRID_FRAMES):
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


class Watch:
    """The latest state of a running world, collected from its topics for a display.

    The route, the goal and the view are the first agent's. What is unknown is NaN.
    """

    def __init__(self) -> None:
        nobody = np.zeros(0)
        self.step, self.poses = 0, Poses(nobody, nobody, nobody, nobody, np.zeros((0, 2)))
        self.goal_m = np.full(2, math.nan)
        self.view, self.obstacles = np.zeros(PAPER_VIEW.shape, np.uint8), np.zeros((0, 3))
        self._route_m: dict[int, np.ndarray] = {}
        self._values: dict[int, float] = {}

    def place(self, step: int, poses: Poses) -> None:
        if poses.first[0] or step < self.step:
            self._route_m.clear()
        self.step, self.poses = step, poses
        if np.isfinite(here_m := self.places_m[0]).all():
            _remember(self._route_m, step, here_m)

    def aim(self, step: int, destinations: np.ndarray) -> None:
        """Set the goal. A new one, or none, starts a new route."""
        if not np.array_equal(destinations[0, :2], self.goal_m):
            kept = min(step, self.step)
            self._route_m = {at: xy_m for at, xy_m in self._route_m.items() if at >= kept}
        self.goal_m = destinations[0, :2]

    def appraise(self, step: int, values: np.ndarray) -> None:
        _remember(self._values, step, float(values[0]))

    def block(self, _step: int, obstacles: np.ndarray) -> None:
        self.obstacles = obstacles

    @property
    def places_m(self) -> np.ndarray:
        """Every agent's position, `[B, 2]`."""
        return self.poses.xy_m

    @property
    def route_m(self) -> np.ndarray:
        """The positions since the goal was given, `[T, 2]`."""
        return np.reshape([*self._route_m.values()], (-1, 2))

    @property
    def values(self) -> np.ndarray:
        """The agent's value estimate at each point of the route, `[T]`."""
        return np.array([self._values.get(step, math.nan) for step in self._route_m])


def _remember(by_step: dict, step: int, value: object) -> None:
    by_step[step] = value
    if len(by_step) > _ROUTE_STEPS:
        del by_step[next(iter(by_step))]
