"""Supervised pretraining on a city, before the agents drive. The settings call it the survey."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import Unpack

from citynav.agents.devices import autocast, shards, upload
from citynav.agents.network import HIDDEN, CityNav, Inputs
from citynav.city.store import City
from citynav.envs.goals import start_nodes
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.simulation import Simulation
from citynav.envs.streets import (
    ACTIONS,
    FORWARD_CONE_DEG,
    HEADING_BINS,
    heading_bin,
    street_exits,
    ways_on,
)
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import Poses, WorldSettings
from citynav.learning.imitation import Questions, Teacher
from citynav.learning.losses import label_loss, read_losses, total_loss
from citynav.learning.optimisers import adam, add_gradients, descend, trainable
from citynav.perception.encoders import PretrainedEncoder
from citynav.perception.features import SeenPoses, TrainingViews
from citynav.settings import Settings

_LARGE_CITY_NODES = 5000
_ALONG_STREET_SHARE = 0.5
_DIFFICULTY_RATE = 0.05
_OVERDRAWN = 8
_WALK_COSTS = {"walk_direction": 3.0, "walk_place": 3.0, "walk_heading": 1.0, "walk_drill": 1.0}
_UNROLL_STEPS = 16
_EPISODE_UNROLLS = 8
_STRAY_CHANCE = 0.2  # of a random action, since a learner's route is not the oracle's
_COSTS = {"cell": 1.0, "heading": 1.0, "exits": 0.25, "drill": 3.0}
_WALKERS = 128  # in each city


class SurveySettings(Settings):
    share: float = Field(default=0.6, gt=0, lt=1)
    """Part of the run that the survey takes: of its minutes, or of its views and steps."""
    walks_after_views: int | None = Field(default=None, ge=0)
    """Views for each node after which, or halfway at the latest, the teacher leads walks."""
    batch_views: int | None = Field(default=None, ge=2, le=65536)
    """Views in an update; null means 256, or 512 past 5,000 nodes."""
    learning_rate: float = Field(default=0.002, gt=0)
    """At its peak."""

    def batch_for(self, nodes: int) -> int:
        return self.batch_views or (512 if nodes > _LARGE_CITY_NODES else 256)


class Shard(NamedTuple):
    """One thread's part of an update."""

    views: int
    losses: Callable[[], dict[str, Tensor]]  # each [B]
    costs: dict[str, float]
    note: Callable[[dict[str, np.ndarray]], None] = lambda _: None  # is told how they came out


class Standpoints(NamedTuple):
    """Each field leads with `[B]`."""

    node: np.ndarray
    bearing_deg: np.ndarray
    is_exit: np.ndarray  # bool [B, 16]: whether forward moves after each turn clockwise


class PoseSampler:
    """In one city, and most often at the nodes where the drill goes worst."""

    def __init__(self, city: City, task: TaskSettings, seen: SeenPoses | None) -> None:
        self._seen = seen
        self._exits, self._nodes = street_exits(city.graph, task.forward), start_nodes(city, task)
        self._difficulty = np.ones(len(city.graph))

    def draw(self, count: int, rng: np.random.Generator) -> Standpoints:
        node, bearing_deg = self._seen_poses(count, rng)
        ends = ways_on(self._exits, node, bearing_deg)
        return Standpoints(node, bearing_deg, ends != node[:, None])

    def note(self, node: np.ndarray, losses: dict[str, np.ndarray]) -> None:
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


class _Walk(NamedTuple):
    """One unroll of B walkers. The arrays lead with `[T, B]`."""

    seen: np.ndarray
    inputs: Inputs
    node: np.ndarray
    bearing_deg: np.ndarray
    turn_regrets: np.ndarray
    questions: Questions  # about the last step


class Walkers:
    """In the city of the network's `pathway`. Shards' losses must be taken in their order."""

    def __init__(
        self,
        network: CityNav,
        pathway: int,
        teacher: Teacher,
        city: City,
        task: TaskSettings,
        views: TrainingViews,
        count: int,
        seed: int,
    ) -> None:
        self._encode, self._pathway = partial(_encode, network, pathway), network.pathway(pathway)
        self._teacher, self._views, self._rng = teacher, views, np.random.default_rng(seed)
        # With its last observation an episode is whole unrolls, so none starts inside one.
        steps = _EPISODE_UNROLLS * _UNROLL_STEPS - 1
        world = WorldSettings(agents=count, episode_steps=steps, stagger_steps=_UNROLL_STEPS)
        self._now = Simulation(city, world, task, seed)
        self._planner, self._action = Planner(city.graph, task, count), np.zeros(count, np.int64)
        self._state = torch.zeros(count, 2, HIDDEN, device=self._pathway.code_mean.device)

    def draw(self) -> Shard:
        poses, *columns = zip(*(self._step() for _ in range(_UNROLL_STEPS)), strict=True)
        seen, goal, last_action, last_reward, regrets = map(np.stack, columns)
        node, bearing_deg, first = map(np.stack, zip(*(each[:3] for each in poses), strict=True))
        told = (
            upload(each, self._state.device) for each in (goal, last_action, last_reward, first)
        )
        questions = self._teacher.drill.ask(node[-1], bearing_deg[-1])
        walk = _Walk(seen, Inputs(*told), node, bearing_deg, regrets, questions)
        return Shard(node.size, partial(self._losses, walk), _WALK_COSTS)

    def _losses(self, walk: _Walk) -> dict[str, Tensor]:
        """Each is `[B]`, a mean over the steps."""
        teacher, device = self._teacher, self._state.device
        seen = upload(walk.seen, device)
        features = self._encode(seen.flatten(0, 1)).unflatten(0, seen.shape[:2])
        hidden, state = self._pathway(features, walk.inputs, walk.inputs.past(), self._state)
        self._state = state.detach()
        message = self._pathway.bottleneck(hidden)
        losses = teacher.pathway_losses(hidden, message, walk.node, walk.turn_regrets)
        if head := self._pathway.heading:
            losses["heading"] = label_loss(
                head(hidden), upload(heading_bin(walk.bearing_deg), device)
            )
        losses = {name: loss.mean(dim=0) for name, loss in losses.items()}
        losses["drill"] = teacher.mark(features[-1], walk.questions)
        return {f"walk_{name}": loss for name, loss in losses.items()}

    def _step(self) -> tuple[Poses, Unpack[tuple[np.ndarray, ...]]]:
        now, last_action = self._now, self._action
        poses, told = now.poses, now.task_step
        seen = self._views.of_episodes(poses, now.views)
        regrets = self._planner.follow(poses.node, poses.bearing_deg, poses.first, told.goal_node)
        ties = self._rng.random((len(last_action), ACTIONS)) / 2
        strays = self._rng.random(len(last_action)) < _STRAY_CHANCE
        self._action = np.where(strays[:, None], ties, action_regrets(regrets) + ties).argmin(
            axis=1
        )
        now.step(self._action)
        return poses, seen, told.goal_code, last_action, told.reward, regrets


class _SurveyedCity(NamedTuple):
    pathway: int
    teacher: Teacher
    views: TrainingViews
    sampler: PoseSampler
    cell: np.ndarray  # [N], numbered on from the earlier cities'


class Survey:
    """Trains the perceptron to name the 100 m cell, the heading and the exits of single views.

    It also drills the goal pathways, and may end with walks. `teachers` and `views` have one for
    each city.
    """

    def __init__(
        self,
        network: CityNav,
        teachers: Sequence[Teacher],
        cities: Sequence[City],
        task: TaskSettings,
        settings: SurveySettings,
        seed: int,
        views: Sequence[TrainingViews],
    ) -> None:
        self._network, self._device = network, network.policy.weight.device
        self._settings, self._rng = settings, np.random.default_rng(seed)
        self._batch_views = settings.batch_for(max(len(city.graph) for city in cities))
        self._parts = shards(self._batch_views, self._device)
        self._drawn: Sequence[Shard] = []  # the next update's, drawn while the threads work
        self._cities: list[_SurveyedCity] = []
        self._walkers: list[Walkers] = []
        cells, each_city = 0, zip(cities, teachers, views, strict=True)
        for pathway, (city, teacher, seen) in enumerate(each_city, -len(cities)):
            sampler, cell = PoseSampler(city, task, seen.seen), city.graph.cell
            self._cities.append(_SurveyedCity(pathway, teacher, seen, sampler, cells + cell))
            cells += int(cell.max()) + 1
            for _ in range(0 if settings.walks_after_views is None else self._parts):
                count, seed = _WALKERS // self._parts, int(self._rng.integers(2**63))
                walkers = Walkers(network, pathway, teacher, city, task, seen.forked(), count, seed)
                self._walkers.append(walkers)
        self._head_sizes = [cells, HEADING_BINS, HEADING_BINS]
        self.head = nn.Linear(network.encoder.out_features, sum(self._head_sizes)).to(self._device)
        heads = [head for teacher in teachers for head in teacher.heads]
        self.optimiser = adam(trainable(network.encoder, self.head, network.pathways, *heads))
        self._nodes = sum(len(city.graph) for city in cities)

    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        """One step at `progress`, from 0 to 1, with so many views `seen` before.

        Returns the number of its own views, and each loss term for one.
        """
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
        return [self._shard(city) for city in self._cities for _ in range(self._parts)]

    def _shard(self, city: _SurveyedCity) -> Shard:
        count = self._batch_views // self._parts
        node, bearing_deg, _ = poses = city.sampler.draw(count, self._rng)
        questions = city.teacher.drill.ask(node, bearing_deg)
        losses = partial(self._losses, city, poses, city.views.draw_days(count), questions)
        return Shard(count, losses, _COSTS, partial(city.sampler.note, node))

    def _losses(
        self, city: _SurveyedCity, poses: Standpoints, day: np.ndarray, questions: Questions
    ) -> dict[str, Tensor]:
        assert city.views.noisy
        tensor = partial(upload, device=self._device)
        descriptors = city.views.noisy.at(day, poses.node, poses.bearing_deg)
        features = _encode(self._network, city.pathway, tensor(descriptors))
        cell, heading, exits = self.head(features).float().split(self._head_sizes, dim=1)
        is_exit = tensor(poses.is_exit).float()
        exits_loss = functional.binary_cross_entropy_with_logits(exits, is_exit, reduction="none")
        return {
            "cell": label_loss(cell, tensor(city.cell[poses.node])),
            "heading": label_loss(heading, tensor(heading_bin(poses.bearing_deg))),
            "exits": exits_loss.sum(dim=1),
            "drill": city.teacher.mark(features, questions),
        }


def _encode(network: CityNav, pathway: int, descriptors: Tensor) -> Tensor:
    """Features `[B, 256]` of `descriptors` `[B, 128]` from that pathway's city."""
    encoder = cast(PretrainedEncoder, network.encoder)
    return encoder(encoder.recall(descriptors, pathway)[0])


def _warm_then_cool(progress: float) -> float:
    """The share of the peak learning rate."""
    return min(0.02 + 30 * progress, 1, 2 * (1 - progress))
