"""The survey: learning a city from single views before the agent moves. Not in the paper."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from citynav.agents.devices import autocast, upload
from citynav.agents.networks.citynav import CityNav
from citynav.city.store import City
from citynav.envs.roaming import Terrain
from citynav.envs.streets import FORWARD_CONE_DEG, HEADING_BINS, heading_bin, street_exits, ways_on
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.drill import Questions
from citynav.learning.imitation.teacher import Teacher
from citynav.learning.imitation.walks import Walk, Walkers
from citynav.learning.impala.losses import label_loss, read_losses, total_loss
from citynav.learning.optimisers import adam, add_gradients, descend, trainable
from citynav.learning.threads import THREADS
from citynav.perception.training_views import TrainingViews
from citynav.settings import Settings

_LARGE_CITY_NODES = 5000
_ALONG_STREET_SHARE = 0.5
_DIFFICULTY_RATE = 0.05
_OVERDRAWN = 8
_COSTS = {"cell": 1.0, "heading": 1.0, "exits": 0.25, "drill": 3.0}
_WALK_COSTS = {"direction": 3.0, "place": 3.0, "heading": 1.0, "drill": 1.0}
_WALKERS = 64  # for each thread


class SurveySettings(Settings):
    share: float = Field(default=0.6, gt=0, lt=1)
    """Part of the run that the survey takes: of its minutes, or of its views and steps."""
    walks_after_views: int | None = Field(default=None, ge=0)
    """Views for each node after which, or halfway at the latest, the teacher leads walks."""
    batch_views: int | None = Field(default=None, ge=THREADS, le=65536)
    """Random views of each city in one update; null means 256, or 512 past 5,000 nodes."""
    learning_rate: float = Field(default=0.002, gt=0)
    """Adam's, at its peak."""


class _Ground:
    """One city's views, drawn most often at the nodes where the drill goes worst."""

    def __init__(
        self,
        city: City,
        task: TaskSettings,
        teacher: Teacher | None,
        terrain: Terrain | None,
        seen: TrainingViews | None,
        first_cell: int,
    ) -> None:
        self._city, self.teacher, self._terrain = city, teacher, terrain
        self._seen = seen
        self._exits = street_exits(city.graph, task.forward)
        self.cell = first_cell + city.graph.cell
        self._nodes = start_nodes(city, task)
        self._difficulty = np.ones(len(city.graph))

    def _poses(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        exits = self._exits
        chance = self._difficulty[self._nodes] + 0.3 * self._difficulty[self._nodes].mean() + 1e-3
        node = rng.choice(self._nodes, count, p=chance / chance.sum())
        street_deg = exits.bearing_deg[rng.integers(exits.start[node], exits.start[node + 1])]
        spread_deg = np.where(rng.random(count) < _ALONG_STREET_SHARE, FORWARD_CONE_DEG, 360)
        return node, (street_deg + spread_deg * (rng.random(count) - 0.5)) % 360

    def _seen_poses(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A single view that no camera saw has nothing to teach."""
        if not (self._seen and self._seen.seen):
            return self._poses(count, rng)
        node, bearing_deg = self._poses(_OVERDRAWN * count, rng)
        is_seen = self._seen.seen.has(node, bearing_deg).any(axis=0)
        kept = np.argsort(~is_seen, kind="stable")[:count]
        return node[kept], bearing_deg[kept]

    def draw(self, count: int, rng: np.random.Generator) -> "_Shard":
        node, bearing_deg = self._seen_poses(count, rng)
        exits, xy_m = self._exits, None
        if terrain := self._terrain:
            xy_m = terrain.scatter(node, rng)
            looks = terrain.walls_m(count, rng), terrain.light(count, rng)
            views = partial(terrain.views, xy_m, bearing_deg, *looks)
            ways = terrain.ways(xy_m, bearing_deg)
        else:
            views = partial(self._city.views, node, bearing_deg)
            ways = ways_on(exits, node, bearing_deg)
        if seen := self._seen:
            views = partial(seen.on_days, seen.draw_days(count), node, bearing_deg, xy_m, views)
        questions = self.teacher.drill.ask(node, bearing_deg, ways) if self.teacher else None
        return _Shard(self, node, bearing_deg, views, np.exp(-ways.cost.min(axis=2)), questions)

    def note(self, node: np.ndarray, drill_loss: np.ndarray) -> None:
        self._difficulty[node] += _DIFFICULTY_RATE * (drill_loss - self._difficulty[node])


class _Shard(NamedTuple):
    ground: _Ground
    node: np.ndarray
    bearing_deg: np.ndarray
    views: Callable[[], np.ndarray]  # cut by the thread that learns from them
    is_exit: np.ndarray  # [B, 16], from 0 to 1
    questions: Questions | None


class Survey:
    """Trains the encoder to name the 100 m cell, the heading and the exits of single views.

    With `teachers`, one for each city, it also drills the goal pathways, and ends with walks.
    """

    def __init__(
        self,
        network: CityNav,
        teachers: Sequence[Teacher],
        cities: Sequence[City],
        task: TaskSettings,
        settings: SurveySettings,
        seed: int,
        terrains: Sequence[Terrain] = (),
        views: Sequence[TrainingViews] = (),
    ) -> None:
        self._encoder = network.encoder
        self._settings, self._device = settings, network.policy.weight.device
        self._rng = np.random.default_rng(seed)
        large = max(len(city.graph) for city in cities) > _LARGE_CITY_NODES
        self._batch_views = settings.batch_views or (512 if large else 256)
        self._nodes = sum(len(city.graph) for city in cities)
        self._grounds, cells = [], 0
        each_city = list(zip_longest(cities, teachers, terrains, views))
        for city, teacher, terrain, seen in each_city:
            self._grounds.append(_Ground(city, task, teacher, terrain, seen, cells))
            cells += int(city.graph.cell.max()) + 1
        self._head_sizes = [cells, HEADING_BINS, HEADING_BINS]
        self.head = nn.Linear(network.encoder.out_features, sum(self._head_sizes)).to(self._device)
        heads = [head for teacher in teachers for head in teacher.heads]
        drilled = [network.pathways, *heads] if teachers else []
        self._parameters = trainable(network.encoder, self.head, *drilled)
        self.optimiser = adam(self._parameters)
        self._drawn: Sequence[_Shard | Walk] = []  # the next update's, drawn while the threads work
        self._parts = THREADS if self._device.type == "cpu" else 1
        self._walkers = [
            Walkers(
                network,
                pathway,
                teacher,
                city,
                task,
                terrain.settings if terrain else None,
                seen.forked(),
                _WALKERS * THREADS // self._parts,
                int(self._rng.integers(2**63)),
            )
            for pathway, (city, teacher, terrain, seen) in enumerate(each_city, -len(cities))
            for _ in range(self._parts)
            if settings.walks_after_views is not None and teacher and seen
        ]

    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        """One step at `progress`, from 0 to 1, with so many views `seen` before.

        Returns the number of its own views, and each loss term for one.
        """
        enough = (self._settings.walks_after_views or 0) * self._nodes
        walks = bool(self._walkers) and (seen >= enough or progress >= 0.5)
        shards = self._drawn or self._draw(walks)
        learning = pool.map(self._learn, shards)
        self._drawn = self._draw(walks)
        losses, gradients = zip(*learning, strict=True)
        add_gradients(self._parameters, gradients)
        warm_then_cool = min(0.02 + 30 * progress, 1, 2 * (1 - progress))
        descend(self.optimiser, self._settings.learning_rate * warm_then_cool)

        for shard, loss in zip(shards, losses, strict=True):
            if "drill" in loss and isinstance(shard, _Shard):
                shard.ground.note(shard.node, loss["drill"])
        means = {name: float(np.mean([loss[name] for loss in losses])) for name in losses[0]}
        if isinstance(shards[0], Walk):
            views = sum(shard.node.size for shard in shards)
            return views, {f"walk_{name}": mean for name, mean in means.items()}
        return self._batch_views * len(self._grounds), means

    def _draw(self, walks: bool) -> Sequence[_Shard | Walk]:
        if walks:
            return [walkers.draw() for walkers in self._walkers]
        count, parts = self._batch_views // self._parts, range(self._parts)
        return [ground.draw(count, self._rng) for ground in self._grounds for _ in parts]

    def _learn(
        self, shard: _Shard | Walk
    ) -> tuple[dict[str, np.ndarray], tuple[Tensor | None, ...]]:
        with autocast(self._device):
            losses = shard.walkers.losses(shard) if isinstance(shard, Walk) else self._losses(shard)
        total = total_loss(losses, _WALK_COSTS if isinstance(shard, Walk) else _COSTS)
        gradients = torch.autograd.grad(total, self._parameters, allow_unused=True)
        return read_losses(losses), gradients

    def _losses(self, shard: _Shard) -> dict[str, Tensor]:
        """Each is `[B]`."""
        ground, node, bearing_deg, views, _, questions = shard
        features = self._encoder(self._tensor(views()))
        cell, heading, exits = self.head(features).float().split(self._head_sizes, dim=1)
        is_exit = self._tensor(shard.is_exit).float()
        exits_loss = functional.binary_cross_entropy_with_logits(exits, is_exit, reduction="none")
        losses = {
            "cell": label_loss(cell, self._tensor(ground.cell[node])),
            "heading": label_loss(heading, self._tensor(heading_bin(bearing_deg))),
            "exits": exits_loss.sum(dim=1),
        }
        if ground.teacher and questions:
            losses["drill"] = ground.teacher.mark(features, questions)
        return losses

    def _tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)
