"""Animations: a courier's view beside the map, or GridWorld's board."""

import io

import cv2
import numpy as np
from PIL import Image

from citynav.city.projection import FIELD_OF_VIEW_DEG
from citynav.city.scene import WATER_HALF_WIDTH_M
from citynav.city.store import City
from citynav.envs.grid.batch import MOVES, GridBatch
from citynav.envs.grid.board import Board
from citynav.envs.grid.simulation import GridSimulation
from citynav.envs.world import WorldSettings
from citynav.evaluation.drivers import DriverFactory
from citynav.evaluation.episodes import Episodes

_SIDE_PX, _MARGIN_PX = 336, 22
_FRAME_MS, _GRID_FRAME_MS = 80, 300
_PAPER, _INK, _STREET, _WATER = (247, 245, 240), (40, 40, 40), (165, 165, 165), (170, 205, 235)
_GOAL, _ROUTE, _OLD_ROUTE, _CONE = (220, 50, 47), (20, 90, 200), (135, 170, 225), (250, 180, 40)


class _Map:
    def __init__(self, city: City) -> None:
        xy_m = city.graph.xy_m
        self.px_per_m = (_SIDE_PX - 2 * _MARGIN_PX) / np.ptp(xy_m, axis=0).max()
        self.node_px = self._pixels(xy_m)
        self.image = np.full((_SIDE_PX, _SIDE_PX, 3), _PAPER, np.uint8)
        if (scene := city.scene()) is not None:
            water = self._pixels(scene.water.reshape(-1, 2, 2))
            _lines(self.image, water, _WATER, max(1, round(2 * WATER_HALF_WIDTH_M * self.px_per_m)))
        _lines(self.image, self.node_px[city.graph.edges], _STREET, 1)
        credit, corner = city.credit.replace("©", "(c)"), (8, _SIDE_PX - 6)
        cv2.putText(
            self.image, credit, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.35, _INK, 1, cv2.LINE_AA
        )

    def _pixels(self, xy_m: np.ndarray) -> np.ndarray:
        return np.rint(xy_m * [self.px_per_m, -self.px_per_m] + _SIDE_PX / 2).astype(np.int32)


def animate(city: City, goal_radius_m: float, episodes: Episodes, steps: int = 300) -> bytes:
    """A GIF of the start of the first episode."""
    node, bearing_deg, goal_node, goal_reward = (field[: steps + 1, 0] for field in episodes)
    streets, trip_start, frames = _Map(city), 0, []
    route = streets.node_px[node]
    for t, view in enumerate(city.views(node, bearing_deg)):
        if goal_reward[t]:
            _lines(streets.image, route[None, trip_start : t + 1], _OLD_ROUTE, 2)
            trip_start = t
        chart = streets.image.copy()
        goal, here = streets.node_px[goal_node[t]].tolist(), route[t].tolist()
        cv2.circle(chart, goal, round(goal_radius_m * streets.px_per_m), _GOAL, 1, cv2.LINE_AA)
        cv2.circle(chart, goal, 4, _GOAL, -1, cv2.LINE_AA)
        _lines(chart, route[None, trip_start : t + 1], _ROUTE, 2)
        half_deg = FIELD_OF_VIEW_DEG / 2
        cv2.ellipse(chart, here, (18, 18), bearing_deg[t] - 90, -half_deg, half_deg, _CONE, -1)
        cv2.circle(chart, here, 4, _ROUTE, -1, cv2.LINE_AA)
        caption = f"step {t}   deliveries {np.count_nonzero(goal_reward[: t + 1])}"
        cv2.putText(chart, caption, (8, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.45, _INK, 1, cv2.LINE_AA)
        large = cv2.resize(view, (_SIDE_PX, _SIDE_PX), interpolation=cv2.INTER_NEAREST)
        frames.append(np.hstack([large, chart]))
    return _gif(frames, _FRAME_MS)


def animate_grid(
    board: Board, episode_steps: int, make_driver: DriverFactory, seed: int, steps: int = 80
) -> bytes:
    """A GIF of one episode after another: a blue agent, a red goal and dark obstacles."""
    now = GridSimulation(board, WorldSettings(episode_steps=episode_steps), seed)
    drive, frames = make_driver(1, seed), []
    for _ in range(steps):
        frames.append(_draw_board(now.batch))
        now.step(drive(now))
    return _gif(frames, _GRID_FRAME_MS)


def _draw_board(batch: GridBatch) -> np.ndarray:
    board = batch.board
    side = max(4, _SIDE_PX // max(board.width, board.height))
    image = np.full((board.height * side + 1, board.width * side + 1, 3), _PAPER, np.uint8)
    image[::side], image[:, ::side] = _STREET, _STREET

    def at(xy: np.ndarray, offset: np.ndarray | float = 0.0) -> list[int]:
        return np.rint((xy + 0.5 + offset) * side).astype(int).tolist()

    cv2.circle(image, at(batch.goal_xy[0]), side * 2 // 5, _GOAL, -1, cv2.LINE_AA)
    for xy, move in zip(batch.obstacle_xy[0], MOVES[batch.obstacle_dir[0]], strict=True):
        cv2.rectangle(image, at(xy, -0.4), at(xy, 0.4), _INK, -1)
        cv2.arrowedLine(image, at(xy, -0.25 * move), at(xy, 0.25 * move), _PAPER, 2, tipLength=0.4)
    cv2.circle(image, at(batch.agent_xy[0]), side * 3 // 10, _ROUTE, -1, cv2.LINE_AA)
    return image


def _gif(frames: list[np.ndarray], frame_ms: int) -> bytes:
    gif, (first, *rest) = io.BytesIO(), map(Image.fromarray, frames)
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=frame_ms, loop=0)
    return gif.getvalue()


def _lines(image: np.ndarray, lines: np.ndarray, colour: tuple[int, ...], width_px: int) -> None:
    cv2.polylines(image, list(lines), False, colour, width_px, cv2.LINE_AA)
