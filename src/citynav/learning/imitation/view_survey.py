"""The survey of single views, for an encoder that learns to tell places apart by itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.agents.devices import autocast, upload
from citynav.agents.networks.citynav import CityNav
from citynav.city.store import City
from citynav.envs.roaming import Terrain
from citynav.envs.streets import HEADING_BINS, heading_bin
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.drill import Questions
from citynav.learning.imitation.poses import PoseSampler, Standpoints
from citynav.learning.imitation.survey import Shard, Survey, SurveySettings
from citynav.learning.imitation.teacher import Teacher
from citynav.learning.imitation.walks import Walkers
from citynav.learning.impala.losses import label_loss, read_losses, total_loss
from citynav.learning.optimisers import adam, add_gradients, descend, trainable
from citynav.learning.threads import shards
from citynav.perception.training_views import TrainingViews

_COSTS = {"cell": 1.0, "heading": 1.0, "exits": 0.25, "drill": 3.0}
_WALKERS = 128  # in each city


class _Ground(NamedTuple):
    pathway: int
    city: City
    teacher: Teacher | None
    terrain: Terrain | None
    seen: TrainingViews | None
    sampler: PoseSampler
    cell: np.ndarray  # [N], numbered on from the earlier cities'


class ViewSurvey(Survey):
    """Trains the encoder to name the 100 m cell, the heading and the exits of single views.

    With `teachers`, one for each city, it also drills the goal pathways, and may end with walks.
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
        super().__init__(network, cities, settings, seed)
        self._parts = shards(self._batch_views, self._device)
        self._drawn: Sequence[Shard] = []  # the next update's, drawn while the threads work
        self._grounds, cells = [], 0
        each_city = zip_longest(cities, teachers, terrains, views)
        for pathway, (city, teacher, terrain, seen) in enumerate(each_city, -len(cities)):
            sampler, cell = (
                PoseSampler(city, task, terrain, seen.seen if seen else None),
                city.graph.cell,
            )
            self._grounds.append(
                _Ground(pathway, city, teacher, terrain, seen, sampler, cells + cell)
            )
            cells += int(cell.max()) + 1
        self._head_sizes = [cells, HEADING_BINS, HEADING_BINS]
        self.head = nn.Linear(network.encoder.out_features, sum(self._head_sizes)).to(self._device)
        heads = [head for teacher in teachers for head in teacher.heads]
        drilled = [network.pathways, *heads] if teachers else []
        self.optimiser = adam(trainable(network.encoder, self.head, *drilled))
        self._nodes = sum(len(city.graph) for city in cities)
        self._walkers = [
            Walkers(
                network,
                pathway,
                teacher,
                city,
                task,
                terrain.settings if terrain else None,
                seen.forked(),
                _WALKERS // self._parts,
                int(self._rng.integers(2**63)),
            )
            for pathway, city, teacher, terrain, seen, *_ in self._grounds
            for _ in range(self._parts)
            if settings.walks_after_views is not None and teacher and seen
        ]

    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        learning_rate = self._settings.learning_rate * _warm_then_cool(progress)
        enough = (self._settings.walks_after_views or 0) * self._nodes
        walks = bool(self._walkers) and (seen >= enough or progress >= 0.5)
        return self._step(partial(self._draw, walks), learning_rate, pool)

    def _step(
        self,
        draw: Callable[[], Sequence[Shard]],
        learning_rate: float,
        pool: Executor,
    ) -> tuple[int, dict[str, float]]:
        parameters = self.optimiser.param_groups[0]["params"]

        def learn(shard: Shard) -> tuple[dict[str, np.ndarray], tuple[Tensor | None, ...]]:
            with autocast(self._device):
                losses = shard.losses()
            gradients = torch.autograd.grad(
                total_loss(losses, shard.costs), parameters, allow_unused=True
            )
            return read_losses(losses), gradients

        shards = self._drawn or draw()
        learning = pool.map(learn, shards)
        self._drawn = draw()
        losses, gradients = zip(*learning, strict=True)
        add_gradients(parameters, gradients)
        descend(self.optimiser, learning_rate)
        for shard, loss in zip(shards, losses, strict=True):
            shard.note(loss)
        means = {name: float(np.mean([loss[name] for loss in losses])) for name in losses[0]}
        return sum(shard.views for shard in shards), means

    def _draw(self, walks: bool) -> list[Shard]:
        if walks:
            return [walkers.draw() for walkers in self._walkers]
        return [self._shard(ground) for ground in self._grounds for _ in range(self._parts)]

    def _shard(self, ground: _Ground) -> Shard:
        """Its views are cut by the thread that learns from them."""
        count, rng = self._batch_views // self._parts, self._rng
        node, bearing_deg, xy_m, ways = poses = ground.sampler.draw(count, rng)
        views = partial(ground.city.views, node, bearing_deg)
        if terrain := ground.terrain:
            looks = terrain.walls_m(count, rng), terrain.light(count, rng)
            views = partial(terrain.views, xy_m, bearing_deg, *looks)
        if seen := ground.seen:
            views = partial(seen.on_days, seen.draw_days(count), node, bearing_deg, xy_m, views)
        questions = ground.teacher.drill.ask(node, bearing_deg, ways) if ground.teacher else None
        losses = partial(self._losses, ground, poses, views, questions)
        return Shard(count, losses, _COSTS, partial(ground.sampler.note, node))

    def _losses(
        self,
        ground: _Ground,
        poses: Standpoints,
        views: Callable[[], np.ndarray],
        questions: Questions | None,
    ) -> dict[str, Tensor]:
        tensor = partial(upload, device=self._device)
        features = self._network.encode(tensor(views()), ground.pathway)
        cell, heading, exits = self.head(features).float().split(self._head_sizes, dim=1)
        is_exit = tensor(np.exp(-poses.ways.cost.min(axis=2))).float()
        exits_loss = functional.binary_cross_entropy_with_logits(exits, is_exit, reduction="none")
        losses = {
            "cell": label_loss(cell, tensor(ground.cell[poses.node])),
            "heading": label_loss(heading, tensor(heading_bin(poses.bearing_deg))),
            "exits": exits_loss.sum(dim=1),
        }
        if ground.teacher and questions:
            losses["drill"] = ground.teacher.mark(features, questions)
        return losses


def _warm_then_cool(progress: float) -> float:
    """The share of the peak learning rate."""
    return min(0.02 + 30 * progress, 1, 2 * (1 - progress))
