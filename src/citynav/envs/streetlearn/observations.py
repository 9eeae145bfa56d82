"""The observations. Each is a method of its own name, with its space in `spaces_of`."""

import multiprocessing
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import utils

from citynav.city.geodesy import wrap_deg
from citynav.city.store import City, open_city
from citynav.city.views.projection import VIEW_SIZE, ViewSettings
from citynav.envs.streetlearn.games import Guidance, Marks
from citynav.envs.streets import BIN_DEG, FORWARD, TURN_BINS, Exits, heading_bin, street_exits
from citynav.errors import CitynavError
from citynav.importers.protos import Pano

_BINS, _NEIGHBOR_BINS = 32, 8
_STREET, _OBSERVER, _GOAL = (102, 102, 102), (128, 128, 255), (255, 0, 0)
_COIN, _PATH, _VISITED, _WAYPOINT = (255, 255, 0), (255, 0, 255), (255, 128, 128), (0, 179, 179)
_PANO_BYTES_BUT_ID = 64


def _box(low: float, high: float, shape: tuple[int, ...], dtype: type) -> Space:
    return spaces.Box(low, high, shape, dtype)


_CHW = _box(0, 255, (3, VIEW_SIZE, VIEW_SIZE), np.uint8)
_HWC = _box(0, 255, (VIEW_SIZE, VIEW_SIZE, 3), np.uint8)
_PLACE, _LABEL = _box(0, 1, (2,), np.float64), _box(0, _BINS**2 - 1, (), np.int32)
_FIXED: dict[str, Space] = {
    "graph_image": _CHW,
    "graph_image_hwc": _HWC,
    "yaw": _box(-180, 180, (), np.float64),
    "pitch": _box(-90, 90, (), np.float64),
    "yaw_label": _box(0, 15, (), np.uint8),
    "latlng": _PLACE,
    "target_latlng": _PLACE,
    "latlng_label": _LABEL,
    "target_latlng_label": _LABEL,
    "neighbors": _box(0, 1, (_NEIGHBOR_BINS,), np.uint8),
    "prev_action": _box(-180, 180, (4,), np.float32),
    "prev_reward": _box(-1e9, 1e9, (), np.float32),
}


def spaces_of(city: City, thumbnails: int = 0, most_text_bytes: int = 0) -> dict[str, Space]:
    """With `thumbnails`, those of an instruction game too."""
    view, pano = city.view, ByteString(city.graph.ids.itemsize + _PANO_BYTES_BUT_ID)
    views = {
        "view_image": _box(0, 255, (3, view.size_px, view.size_px), np.uint8),
        "view_image_hwc": _box(0, 255, view.shape, np.uint8),
    }
    guidance = {
        "thumbnails": _box(0, 255, (thumbnails, *view.shape), np.uint8),
        "instructions": ByteString(most_text_bytes),
        "ground_truth_direction": _box(-180, 180, (), np.float32),
    }
    panos = {"metadata": pano, "target_metadata": pano}
    return views | _FIXED | panos | (guidance if thumbnails else {})


class Moment(NamedTuple):
    node: int
    bearing_deg: float
    goal_node: int | None
    action: int  # that led here
    earlier_reward: float  # of the step before that
    marks: Marks = Marks()
    guidance: Guidance = Guidance()


class Observer:
    def __init__(self, city: City, thumbnails: int = 0) -> None:
        self._city, self._graph, self._thumbnails = city, city.graph, thumbnails
        self._folder = city.path.resolve()
        north_east_m = city.graph.xy_m[:, ::-1]
        span_m = np.maximum(np.ptp(north_east_m, axis=0), 1e-9)
        self._scaled = (north_east_m - north_east_m.min(axis=0)) / span_m

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy maps the panoramas again, which may be gigabytes."""
        return _reopened, (self._folder, self._city.fingerprint, self._city.view, self._thumbnails)

    def view_image_hwc(self, now: Moment) -> np.ndarray:
        return self._city.views(np.array([now.node]), np.array([now.bearing_deg]))[0]

    def view_image(self, now: Moment) -> np.ndarray:
        return self.view_image_hwc(now).transpose(2, 0, 1).copy()

    def graph_image_hwc(self, now: Moment) -> np.ndarray:
        streets, node_px = self._map
        image, half_deg = streets.copy(), self._city.view.field_of_view_deg / 2
        marks = now.marks
        for nodes, colour in (marks.coins, _COIN), (marks.path, _PATH), (marks.visited, _VISITED):
            column, row = node_px[nodes].T
            image[row, column] = colour
        for centre in node_px[marks.waypoints].tolist():
            cv2.circle(image, centre, 1, _WAYPOINT, -1)
        if now.goal_node is not None:
            cv2.circle(image, node_px[now.goal_node].tolist(), 2, _GOAL, -1)
        here, cone = node_px[now.node].tolist(), image.copy()
        cv2.ellipse(cone, here, (8, 8), now.bearing_deg - 90, -half_deg, half_deg, _OBSERVER, -1)
        return cv2.addWeighted(image, 0.5, cone, 0.5, 0)

    def graph_image(self, now: Moment) -> np.ndarray:
        return self.graph_image_hwc(now).transpose(2, 0, 1).copy()

    def yaw(self, now: Moment) -> np.ndarray:
        return np.array(wrap_deg(now.bearing_deg))

    def pitch(self, _now: Moment) -> np.ndarray:
        return np.array(0.0)

    def yaw_label(self, now: Moment) -> np.ndarray:
        return np.array(heading_bin(np.array(now.bearing_deg)), np.uint8)

    def latlng(self, now: Moment) -> np.ndarray:
        return self._scaled[now.node].copy()

    def target_latlng(self, now: Moment) -> np.ndarray:
        return np.zeros(2) if now.goal_node is None else self._scaled[now.goal_node].copy()

    def latlng_label(self, now: Moment) -> np.ndarray:
        return _label(self.latlng(now))

    def target_latlng_label(self, now: Moment) -> np.ndarray:
        return _label(self.target_latlng(now))

    def neighbors(self, now: Moment) -> np.ndarray:
        exits, bin_deg = self._candidates, 360 / _NEIGHBOR_BINS
        turn_deg = exits.bearing_deg[exits.start[now.node] : exits.start[now.node + 1]]
        bins = (turn_deg - now.bearing_deg + bin_deg / 2) // bin_deg % _NEIGHBOR_BINS
        return np.isin(np.arange(_NEIGHBOR_BINS), bins).astype(np.uint8)

    def metadata(self, now: Moment) -> np.ndarray:
        return self._pano(now.node)

    def target_metadata(self, now: Moment) -> np.ndarray:
        return np.zeros(0, np.uint8) if now.goal_node is None else self._pano(now.goal_node)

    def prev_action(self, now: Moment) -> np.ndarray:
        return np.array([now.action == FORWARD, TURN_BINS[now.action] * BIN_DEG, 0, 0], np.float32)

    def prev_reward(self, now: Moment) -> np.ndarray:
        return np.array(now.earlier_reward, np.float32)

    def thumbnails(self, now: Moment) -> np.ndarray:
        images = np.zeros((self._thumbnails, *self._city.view.shape), np.uint8)
        nodes, bearing_deg = map(np.array, zip(*now.guidance.thumbnails, strict=True))
        images[: len(nodes)] = self._city.views(nodes, bearing_deg)
        return images

    def instructions(self, now: Moment) -> np.ndarray:
        return np.frombuffer("|".join(now.guidance.texts).encode(), np.uint8).copy()

    def ground_truth_direction(self, now: Moment) -> np.ndarray:
        return np.array(now.guidance.turn_deg, np.float32)

    @cached_property
    def _candidates(self) -> Exits:
        return street_exits(self._graph, "nearest")

    @cached_property
    def _map(self) -> tuple[np.ndarray, np.ndarray]:
        """The whole city with north up, and each node's pixel."""
        xy_m = self._graph.xy_m
        px_per_m = (VIEW_SIZE - 6) / max(np.ptp(xy_m, axis=0).max(), 1)
        node_px = np.rint(xy_m * [px_per_m, -px_per_m] + VIEW_SIZE / 2).astype(np.int32)
        image = np.zeros((VIEW_SIZE, VIEW_SIZE, 3), np.uint8)
        cv2.polylines(image, list(node_px[self._graph.edges]), False, _STREET)
        return image, node_px

    def _pano(self, node: int) -> np.ndarray:
        graph = self._graph
        pano = Pano(
            id=str(graph.ids[node]),
            coords={"lat": graph.lat_deg[node], "lng": graph.lng_deg[node]},
            alt=None if graph.altitude_m is None else graph.altitude_m[node],
            heading_deg=graph.heading_deg[node],
        )
        return np.frombuffer(pano.SerializeToString(), np.uint8).copy()


def _reopened(folder: Path, fingerprint: str, view: ViewSettings, thumbnails: int) -> Observer:
    city = open_city(folder, view)
    if city.fingerprint != fingerprint:
        raise CitynavError(f"{folder} is no longer the city that this environment was made in")
    return Observer(city, thumbnails)


def _label(scaled: np.ndarray) -> np.ndarray:
    return np.array(np.minimum(scaled * _BINS // 1, _BINS - 1) @ (_BINS, 1), np.int32)


class ByteString(spaces.Sequence):
    """Uint8 `[L]`. A process has room to share up to `most_bytes` of them."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__(spaces.Box(0, 255, (), np.uint8), stack=True)
        self.record = np.dtype([("length", np.int64), ("bytes", np.uint8, (most_bytes,))])

    def contains(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim == 1


class _SharedBatch(Sequence):
    """Gymnasium reads the memory once, and returns a deep copy of the result at each step."""

    def __init__(self, records: np.ndarray) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return self._records["bytes"][index, : self._records["length"][index]]

    def __deepcopy__(self, _memo: object) -> tuple[np.ndarray, ...]:
        return tuple(each.copy() for each in self)


@utils.create_shared_memory.register(ByteString)
def _create(space: ByteString, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.RawArray("B", n * space.record.itemsize)


@utils.read_from_shared_memory.register(ByteString)
def _read(space: ByteString, shared_memory: Any, n: int = 1) -> Any:
    return _SharedBatch(np.frombuffer(shared_memory, space.record, n))


@utils.write_to_shared_memory.register(ByteString)
def _write(space: ByteString, index: int, value: np.ndarray, shared_memory: Any) -> None:
    records = np.frombuffer(shared_memory, space.record)
    records["length"][index], records["bytes"][index, : len(value)] = len(value), value
