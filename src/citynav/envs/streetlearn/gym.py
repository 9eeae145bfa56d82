"""`citynav/StreetLearn-v0` and its observations."""

import multiprocessing
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple

import cv2
import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import Box
from gymnasium.vector import utils

from citynav.city.geodesy import wrap_deg
from citynav.city.projection import FIELD_OF_VIEW_DEG, VIEW_SIZE
from citynav.city.store import City, open_city
from citynav.envs.goals import Curriculum
from citynav.envs.gym import Arrays, check_render_mode, view_settings
from citynav.envs.streetlearn.games import CoinGame, CourierGame, GameStep, Oracle
from citynav.envs.streetlearn.instructions import (
    INSTRUCTION_GAMES,
    InstructionGame,
    InstructionSettings,
)
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import (
    ACTIONS,
    BIN_DEG,
    FORWARD,
    TURN_BINS,
    Exits,
    Poses,
    StreetWorld,
    WorldSettings,
    heading_bin,
    street_exits,
)
from citynav.errors import CitynavError
from citynav.settings import validate

_GAMES = ("coin_game", "exploration_game", "courier_game", *INSTRUCTION_GAMES)
_INSTRUCTION_OPTIONS = InstructionSettings.model_fields.keys() - TaskSettings.model_fields.keys()
_BINS, _NEIGHBOR_BINS = 32, 8
_STREET, _OBSERVER, _GOAL = (102, 102, 102), (128, 128, 255), (255, 0, 0)
_COIN, _PATH, _VISITED, _WAYPOINT = (255, 255, 0), (255, 0, 255), (255, 128, 128), (0, 179, 179)
_PANO_BYTES_BUT_ID = 64
_PLACE, _LABEL = Box(0, 1, (2,), np.float64), Box(0, _BINS**2 - 1, (), np.int32)
_FIXED: dict[str, Space] = {
    "graph_image": Box(0, 255, (3, VIEW_SIZE, VIEW_SIZE), np.uint8),
    "graph_image_hwc": Box(0, 255, (VIEW_SIZE, VIEW_SIZE, 3), np.uint8),
    "yaw": Box(-180, 180, (), np.float64),
    "pitch": Box(-90, 90, (), np.float64),
    "yaw_label": Box(0, 15, (), np.uint8),
    "latlng": _PLACE,
    "target_latlng": _PLACE,
    "latlng_label": _LABEL,
    "target_latlng_label": _LABEL,
    "neighbors": Box(0, 1, (_NEIGHBOR_BINS,), np.uint8),
    "prev_action": Box(-180, 180, (4,), np.float32),
    "prev_reward": Box(-1e9, 1e9, (), np.float32),
}


def spaces_of(city: City, thumbnails: int = 0, most_text_bytes: int = 0) -> dict[str, Space]:
    """The space of each observation. With `thumbnails`, those of an instruction game too."""
    view, pano = city.view, _ByteString(city.graph.ids.itemsize + _PANO_BYTES_BUT_ID)
    views = {
        "view_image": Box(0, 255, (3, view.size_px, view.size_px), np.uint8),
        "view_image_hwc": Box(0, 255, view.shape, np.uint8),
    }
    guidance = {
        "thumbnails": Box(0, 255, (thumbnails, *view.shape), np.uint8),
        "instructions": _ByteString(most_text_bytes),
        "ground_truth_direction": Box(-180, 180, (), np.float32),
    }
    panos = {"metadata": pano, "target_metadata": pano}
    return views | _FIXED | panos | (guidance if thumbnails else {})


class Moment(NamedTuple):
    """All that the observations of one step are made from."""

    node: int
    bearing_deg: float
    action: int  # that led here
    earlier_reward: float  # of the step before that
    game: GameStep


class Observer:
    """Has a method for each observation, under StreetLearn's name for it."""

    def __init__(self, city: City, thumbnails: int = 0) -> None:
        self._city, self._graph, self._thumbnails = city, city.graph, thumbnails
        north_east_m = city.graph.xy_m[:, ::-1]
        span_m = np.maximum(np.ptp(north_east_m, axis=0), 1e-9)
        self._scaled = (north_east_m - north_east_m.min(axis=0)) / span_m

    def view_image_hwc(self, now: Moment) -> np.ndarray:
        return self._city.views(np.array([now.node]), np.array([now.bearing_deg]))[0]

    def view_image(self, now: Moment) -> np.ndarray:
        return self.view_image_hwc(now).transpose(2, 0, 1).copy()

    def graph_image_hwc(self, now: Moment) -> np.ndarray:
        streets, node_px = self._map
        image, half_deg = streets.copy(), self._city.view.field_of_view_deg / 2
        game = now.game
        for nodes, colour in (game.coins, _COIN), (game.path, _PATH), (game.visited, _VISITED):
            column, row = node_px[nodes].T
            image[row, column] = colour
        for centre in node_px[game.waypoints].tolist():
            cv2.circle(image, centre, 1, _WAYPOINT, -1)
        if game.goal_node is not None:
            cv2.circle(image, node_px[game.goal_node].tolist(), 2, _GOAL, -1)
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
        goal = now.game.goal_node
        return np.zeros(2) if goal is None else self._scaled[goal].copy()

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
        goal = now.game.goal_node
        return np.zeros(0, np.uint8) if goal is None else self._pano(goal)

    def prev_action(self, now: Moment) -> np.ndarray:
        return np.array([now.action == FORWARD, TURN_BINS[now.action] * BIN_DEG, 0, 0], np.float32)

    def prev_reward(self, now: Moment) -> np.ndarray:
        return np.array(now.earlier_reward, np.float32)

    def thumbnails(self, now: Moment) -> np.ndarray:
        images = np.zeros((self._thumbnails, *self._city.view.shape), np.uint8)
        nodes, bearing_deg, *_ = map(np.array, zip(*now.game.route, strict=True))
        images[: len(nodes)] = self._city.views(nodes, bearing_deg)
        return images

    def instructions(self, now: Moment) -> np.ndarray:
        text = "|".join(waypoint.text for waypoint in now.game.route[:-1])
        return np.frombuffer(text.encode(), np.uint8).copy()

    def ground_truth_direction(self, now: Moment) -> np.ndarray:
        return np.array(now.game.turn_deg, np.float32)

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
        from citynav.importers.leveldb import Pano  # a robot is installed without protobuf

        graph = self._graph
        pano = Pano(
            id=str(graph.ids[node]),
            coords={"lat": graph.lat_deg[node], "lng": graph.lng_deg[node]},
            alt=None if graph.altitude_m is None else graph.altitude_m[node],
            heading_deg=graph.heading_deg[node],
        )
        return np.frombuffer(pano.SerializeToString(), np.uint8).copy()


def _label(scaled: np.ndarray) -> np.ndarray:
    return np.array(np.minimum(scaled * _BINS // 1, _BINS - 1) @ (_BINS, 1), np.int32)


class _ByteString(spaces.Sequence):
    """The space of uint8 `[L]`. Up to `most_bytes` fit an async environment's shared memory."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__(Box(0, 255, (), np.uint8), stack=True)
        self.record = np.dtype([("length", np.int64), ("bytes", np.uint8, (most_bytes,))])

    def contains(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim == 1


class _SharedBatch(Sequence):
    """A batch in shared memory. Gymnasium reads it once, and deep-copies the result each step."""

    def __init__(self, records: np.ndarray) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return self._records["bytes"][index, : self._records["length"][index]]

    def __deepcopy__(self, _memo: object) -> tuple[np.ndarray, ...]:
        return tuple(each.copy() for each in self)


@utils.create_shared_memory.register(_ByteString)
def _create(space: _ByteString, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.RawArray("B", n * space.record.itemsize)


@utils.read_from_shared_memory.register(_ByteString)
def _read(space: _ByteString, shared_memory: Any, n: int = 1) -> Any:
    return _SharedBatch(np.frombuffer(shared_memory, space.record, n))


@utils.write_to_shared_memory.register(_ByteString)
def _write(space: _ByteString, index: int, value: np.ndarray, shared_memory: Any) -> None:
    records = np.frombuffer(shared_memory, space.record)
    records["length"][index], records["bytes"][index, : len(value)] = len(value), value


class StreetLearnEnv(gymnasium.Env):
    """One agent. `task` takes the fields of `TaskSettings`, with StreetLearn's defaults.

    In an instruction game it takes those of `InstructionSettings`.
    """

    metadata: dict[str, Any] = {"render_fps": 10, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        city: str | PathLike[str],
        game: str = "coin_game",
        observations: Sequence[str] = ("view_image", "graph_image"),
        episode_steps: int = 1000,
        curriculum: Mapping[str, float] | None = None,
        render_mode: str | None = None,
        *,
        view_size_px: int = VIEW_SIZE,
        view_field_of_view_deg: float = FIELD_OF_VIEW_DEG,
        **task: Any,
    ) -> None:
        if game not in _GAMES:
            raise CitynavError(f"game {game!r} is unknown: use {', '.join(_GAMES)}")
        self.render_mode = check_render_mode(render_mode, self.metadata)
        world = validate(WorldSettings, {"episode_steps": episode_steps})
        view = view_settings(view_size_px, view_field_of_view_deg)
        self._rules = rules = _rules(game, task, bool(curriculum))
        if isinstance(observations, str) or not observations:
            raise CitynavError(f"observations is {observations!r}: give a list of names")
        self._names = list(observations)
        if "ground_truth_direction" in self._names:
            rules = rules.model_copy(update={"calculate_ground_truth": True})
        opened, phases = open_city(city, view), validate(Curriculum, curriculum or {})
        self._game = _game(opened, game, rules, phases, world.episode_steps)
        thumbnails = rules.max_instructions + 1 if isinstance(rules, InstructionSettings) else 0
        text_bytes = self._game.most_text_bytes if isinstance(self._game, InstructionGame) else 0
        known = spaces_of(opened, thumbnails, text_bytes)
        if set(observations) - set(known):
            raise CitynavError(
                f"observations is {observations!r}: for {game}, list some of {', '.join(known)}"
            )
        self.action_space = spaces.Discrete(ACTIONS)
        self.observation_space = spaces.Dict({name: deepcopy(known[name]) for name in self._names})
        self._world = StreetWorld(opened.graph, world, self._game.start_nodes, 0, rules.forward)
        self._observer, self._graph = Observer(opened, thumbnails), opened.graph
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        if options is not None and options != {}:
            raise CitynavError(f"options is {options!r}: reset takes none in this environment")
        super().reset(seed=seed)
        world_seed, game_seed = self.np_random.integers(2**63, size=2).tolist()
        self._world.poses = self._game.start(game_seed, self._world.reset(world_seed))
        self._running = True
        return self._play(self._world.poses, FORWARD, 0.0), self._now.game.info

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        self._require_episode()
        poses = self._world.step(np.array([action]))
        observation, game = self._play(poses, action, self._now.game.reward), self._now.game
        truncated = (bool(poses.last[0]) or game.out_of_time) and not game.over
        self._running = not (game.over or truncated)
        return observation, game.reward, game.over, truncated, game.info

    def oracle_action(self) -> int:
        """The first of the fewest actions to the goal, the nearest coin or the next waypoint."""
        self._require_episode()
        return self._oracle.action(self._game.aims(), self._now.node, self._now.bearing_deg)

    def render(self) -> Any:
        return self._observer.view_image_hwc(self._now) if self.render_mode else None

    def _play(self, poses: Poses, action: int, earlier_reward: float) -> Arrays:
        game, node = self._game.step(poses), int(poses.node[0])
        game.info["current_pano_id"] = str(self._graph.ids[node])
        self._now = Moment(node, float(poses.bearing_deg[0]), action, earlier_reward, game)
        return {name: getattr(self._observer, name)(self._now) for name in self._names}

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self._graph, self._rules)

    def _require_episode(self) -> None:
        if not self._running:
            raise gymnasium.error.ResetNeeded("no episode is running: call reset()")


def _rules(game: str, task: dict[str, Any], has_curriculum: bool) -> TaskSettings:
    if "kind" in task:
        raise CitynavError("kind is for citynav/Courier-v0: here the task is the game")
    if game in INSTRUCTION_GAMES:
        rules = validate(InstructionSettings, {"forward": "nearest"} | task)
        if has_curriculum and not (rules.instruction_curriculum_type or rules.curriculum_frame_cap):
            raise CitynavError(
                f"a curriculum for {game} needs instruction_curriculum_type or curriculum_frame_cap"
            )
        return rules
    if has_curriculum and game != "courier_game":
        raise CitynavError(f"{game} has no goals for a curriculum")
    if misplaced := task.keys() & _INSTRUCTION_OPTIONS:
        raise CitynavError(f"{min(misplaced)} is for the instruction games, and not {game}")
    return validate(TaskSettings, {"forward": "nearest", "coin_share": 0.5} | task)


def _game(city: City, name: str, rules: TaskSettings, phases: Curriculum, steps: int) -> CoinGame:
    if isinstance(rules, InstructionSettings):
        return InstructionGame(city, name, rules, phases, steps)
    if name == "courier_game":
        return CourierGame(city, rules, phases)
    return CoinGame(city, rules, exploring=name == "exploration_game")
