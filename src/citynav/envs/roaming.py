"""Moving as a robot does: straight ahead and imprecisely, with no rails from node to node."""

from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from citynav.city.corridors import Corridors
from citynav.city.geodesy import direction
from citynav.city.store import City
from citynav.city.views.light import Light
from citynav.city.views.view_synthesis import ViewSynthesiser
from citynav.envs.streets import BIN_DEG, FORWARD, HEADING_BINS, TURN_BINS, Ways
from citynav.envs.world import (
    ANYWHERE,
    EVERYONE,
    Placements,
    Poses,
    StreetWorld,
    WorldSettings,
    check_actions,
)
from citynav.settings import Settings

STEP_M = 10.0
# As shares of the way from a centre line to the walls.
_REACH, _LANE, _SCATTER = 0.8, 1 / 3, 0.3
_WALL_SPREAD = 0.12
_PROBES = np.linspace(0, 1, 9)


class RoamingSettings(Settings):
    step_m: float = Field(default=STEP_M, ge=1, le=50)
    """How far forward goes. About the distance between nodes suits the teacher best."""
    street_width_m: float = Field(default=18.0, ge=2, le=60)
    """From wall to wall, for making views from between nodes. Agents keep to the middle."""
    slip: float = Field(default=0.08, ge=0, le=0.5)
    """Standard deviation of a move's length and of a turn's angle, as a share of it."""
    veer_deg: float = Field(default=2.0, ge=0, le=20)
    """Standard deviation of the turn that comes unasked with every action."""
    light: float = Field(default=1.0, ge=0, le=2)
    """How much exposure, colour and sky differ; training from cached features ignores it."""


class Terrain:
    """The ground that a roaming agent covers: the streets between `nodes`, at their full width."""

    def __init__(self, city: City, nodes: np.ndarray, settings: RoamingSettings) -> None:
        self.settings, self._xy_m = settings, city.graph.xy_m
        self._wall_m = settings.street_width_m / 2
        self.corridors = Corridors(city.graph, nodes)
        self._city = city

    def __getstate__(self) -> dict[str, Any]:
        """Without the synthesiser, which holds every panorama."""
        return {name: value for name, value in vars(self).items() if name != "_synthesiser"}

    @cached_property
    def _synthesiser(self) -> ViewSynthesiser:
        return ViewSynthesiser(self._city, self.corridors)

    def scatter(self, node: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Places `[B, 2]` in the streets around nodes `[B]`."""
        offset_m = rng.normal(0, _SCATTER * self._wall_m, (len(node), 2))
        return self.advance(self._xy_m[node], offset_m)

    def advance(self, xy_m: np.ndarray, offset_m: np.ndarray) -> np.ndarray:
        """Where moves `[B, 2]` end: short of the walls, if they would meet one."""
        path_m = xy_m[:, None] + _PROBES[:, None] * offset_m[:, None]
        free = self.corridors.footing(path_m[:, 1:]).aside_m <= _REACH * self._wall_m
        return path_m[np.arange(len(xy_m)), free.cumprod(axis=1).sum(axis=1)]

    def ways(self, xy_m: np.ndarray, bearing_deg: np.ndarray) -> Ways:
        """A step costs more the further from the centre line it ends, or cuts a corner."""
        turned_deg = bearing_deg[:, None] + np.arange(HEADING_BINS) * BIN_DEG
        step_m = self.settings.step_m * direction(turned_deg)
        halfway = self.corridors.footing(xy_m[:, None] + step_m / 2)
        end = self.corridors.footing(xy_m[:, None] + step_m)
        aside = np.maximum(end.aside_m, halfway.aside_m - _LANE * self._wall_m) / self._wall_m
        cost = np.where(aside <= _REACH, (aside / _LANE) ** 2, np.inf)
        return Ways(end.ends, cost[..., None] + np.stack([end.share, 1 - end.share], axis=-1))

    def light(self, count: int, rng: np.random.Generator) -> Light:
        return Light.draw(count, self.settings.light, rng)

    def walls_m(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The true walls are unknown, so each view takes them to stand somewhere else."""
        return self._wall_m * rng.uniform(1 - _WALL_SPREAD / 2, 1 + 2 * _WALL_SPREAD, count)

    def views(
        self, xy_m: np.ndarray, bearing_deg: np.ndarray, walls_m: np.ndarray, light: Light
    ) -> np.ndarray:
        return self._synthesiser.views(xy_m, bearing_deg, walls_m, light)


class RoamingWorld(StreetWorld):
    """A pose's node is only the nearest. Each episode has its own light."""

    _walls_m: np.ndarray

    def __init__(
        self,
        city: City,
        settings: WorldSettings,
        start_nodes: np.ndarray,
        seed: int,
        roaming: RoamingSettings,
        streets: np.ndarray | None = None,  # the nodes to roam between, if more than the starts
    ) -> None:
        self._terrain = Terrain(city, start_nodes if streets is None else streets, roaming)
        super().__init__(city.graph, settings, start_nodes, seed)

    def reset(self, seed: int) -> Poses:
        agents = self._settings.agents
        self._rng = np.random.default_rng(seed)
        self._xy_m, self._light = np.zeros((agents, 2)), Light.plain(agents)
        return super().reset(seed)

    def step(self, actions: np.ndarray) -> Poses:
        poses, roaming = self.poses, self._terrain.settings
        check_actions(actions, len(poses.node))
        stretch = self._rng.normal(1, roaming.slip, len(actions))
        step_m = roaming.step_m * stretch * (actions == FORWARD)
        offset_m = step_m[:, None] * direction(poses.bearing_deg)
        self._xy_m = self._terrain.advance(self._xy_m, offset_m)
        turn_deg = self._rng.normal(TURN_BINS[actions] * BIN_DEG * stretch, roaming.veer_deg)
        node = self._terrain.corridors.footing(self._xy_m).node.astype(np.int64)
        return self._arrive(node, poses.bearing_deg + turn_deg)

    def restart(self, which: np.ndarray, seed: int | None, placed: Placements) -> Poses:
        """From a generator of its own, so that the other agents slip as they would have."""
        rng, walls_m = self._rng, self._walls_m
        self._rng = rng.spawn(1)[0] if seed is None else np.random.default_rng(seed)
        poses = super().restart(which, seed, placed)
        self._rng, self._walls_m = rng, np.where(which, self._walls_m, walls_m)
        return poses

    def views(self, city: City, agents: slice = EVERYONE) -> np.ndarray:
        xy_m, bearing_deg = self._xy_m[agents], self.poses.bearing_deg[agents]
        light = Light(*(field[agents] for field in self._light))
        return self._terrain.views(xy_m, bearing_deg, self._walls_m[agents], light)

    def ways(self) -> Ways:
        return self._terrain.ways(self._xy_m, self.poses.bearing_deg)

    def _place(
        self,
        node: np.ndarray,
        bearing_deg: np.ndarray,
        first: np.ndarray,
        placed: Placements = ANYWHERE,
    ) -> Poses:
        poses = super()._place(node, bearing_deg, first, placed)
        if first.any():
            self._xy_m = self._xy_m.copy()
            self._xy_m[first] = self._terrain.scatter(poses.node[first], self._rng)
            drawn = self._terrain.light(int(first.sum()), self._rng)
            for field, new in zip(self._light, drawn, strict=True):
                field[first] = new
        self._walls_m = self._terrain.walls_m(len(node), self._rng)
        self.poses = poses._replace(xy_m=self._xy_m)
        return self.poses
