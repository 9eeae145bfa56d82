"""The random poses that a survey asks about."""

from typing import NamedTuple

import numpy as np

from citynav.city.store import City
from citynav.envs.roaming import Terrain
from citynav.envs.streets import FORWARD_CONE_DEG, Ways, street_exits, ways_on
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.task import TaskSettings
from citynav.perception.seen_poses import SeenPoses

_ALONG_STREET_SHARE = 0.5
_DIFFICULTY_RATE = 0.05
_OVERDRAWN = 8


class Standpoints(NamedTuple):
    """Each field leads with `[B]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    xy_m: np.ndarray  # [B, 2]; off the nodes, for agents that roam
    ways: Ways


class PoseSampler:
    """In one city, and most often at the nodes where the drill goes worst."""

    def __init__(
        self,
        city: City,
        task: TaskSettings,
        terrain: Terrain | None,
        seen: SeenPoses | None,
    ) -> None:
        self._xy_m, self._terrain, self._seen = city.graph.xy_m, terrain, seen
        self._exits, self._nodes = street_exits(city.graph, task.forward), start_nodes(city, task)
        self._difficulty = np.ones(len(city.graph))

    def draw(self, count: int, rng: np.random.Generator) -> Standpoints:
        node, bearing_deg = self._seen_poses(count, rng)
        xy_m = self._terrain.scatter(node, rng) if self._terrain else self._xy_m[node]
        if self._terrain:
            return Standpoints(node, bearing_deg, xy_m, self._terrain.ways(xy_m, bearing_deg))
        return Standpoints(node, bearing_deg, xy_m, ways_on(self._exits, node, bearing_deg))

    def note(self, node: np.ndarray, losses: dict[str, np.ndarray]) -> None:
        if "drill" in losses:
            self._difficulty[node] += _DIFFICULTY_RATE * (losses["drill"] - self._difficulty[node])

    def _poses(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        exits = self._exits
        chance = self._difficulty[self._nodes] + 0.3 * self._difficulty[self._nodes].mean() + 1e-3
        node = rng.choice(self._nodes, count, p=chance / chance.sum())
        street_deg = exits.bearing_deg[rng.integers(exits.start[node], exits.start[node + 1])]
        spread_deg = np.where(rng.random(count) < _ALONG_STREET_SHARE, FORWARD_CONE_DEG, 360)
        return node, (street_deg + spread_deg * (rng.random(count) - 0.5)) % 360

    def _seen_poses(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A single view that no camera saw has nothing to teach."""
        if not self._seen:
            return self._poses(count, rng)
        node, bearing_deg = self._poses(_OVERDRAWN * count, rng)
        is_seen = self._seen.has(node, bearing_deg).any(axis=0)
        kept = np.argsort(~is_seen, kind="stable")[:count]
        return node[kept], bearing_deg[kept]
