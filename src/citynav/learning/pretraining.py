"""Supervised pretraining on a city, before the agents drive. The settings call it `survey`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.devices import autocast, shards, upload
from citynav.agents.network import HIDDEN, CityNav, Inputs
from citynav.envs.goals import start_nodes
from citynav.envs.planner import Planner, action_costs
from citynav.envs.simulation import Simulation
from citynav.envs.world import (
    ACTIONS,
    FORWARD_CONE_DEG,
    HEADING_BINS,
    WorldSettings,
    heading_bin,
    street_exits,
    ways_on,
)
from citynav.learning.imitation import Expert
from citynav.learning.losses import binary_loss, label_loss, read_losses, total_loss
from citynav.learning.optimisers import adam, add_gradients, descend, trainable
from citynav.perception.encoders import PretrainedEncoder
from citynav.perception.features import TrainingViews
from citynav.settings import Settings

_COSTS = {"cell": 1.0, "heading": 1.0, "exits": 0.25, "drill": 3.0}
_COSTS |= {"walk_direction": 3.0, "walk_place": 3.0, "walk_heading": 1.0, "walk_drill": 1.0}
_LARGE_CITY_NODES = 5000
_ALONG_STREET_SHARE = 0.5
_DIFFICULTY_RATE = 0.05
_OVERDRAWN = 8  # poses drawn for each that is kept, where a camera saw only some
_WALKERS = 128  # in each city
_UNROLL_STEPS, _EPISODE_UNROLLS = 16, 8
_RANDOM_ACTION_SHARE = 0.2  # since a learner's route is not the oracle's

Encode = Callable[[Tensor], Tensor]
"""Maps one city's descriptors `[B, 128]` to features `[B, 256]`."""


class SurveySettings(Settings):
    share: float = Field(default=0.6, gt=0, lt=1)
    """Pretraining's share of the run's minutes, or of its views and steps."""
    walks_after_views: int | None = Field(default=None, ge=0)
    """Views per node before walks begin, halfway at the latest; null means no walks."""
    batch_views: int | None = Field(default=None, ge=2, le=65536)
    """Views in an update; null means 256, or 512 past 5,000 nodes."""
    learning_rate: float = Field(default=0.002, gt=0)
    """The peak learning rate."""


class _Shard(NamedTuple):
    """One thread's part of an update."""

    views: int
    losses: Callable[[], dict[str, Tensor]]  # each [B]
    on_losses: Callable[[dict[str, np.ndarray]], None] = lambda _: None


class Pretraining:
    """Trains the perceptron and the goal pathways on single views, and then perhaps on walks.

    `experts` and `views` have one for each city, in the order of the network's last pathways.
    """

    def __init__(
        self,
        network: CityNav,
        experts: Sequence[Expert],
        views: Sequence[TrainingViews],
        settings: SurveySettings,
        seed: int,
    ) -> None:
        self._settings, self._device = settings, network.policy.weight.device
        graphs, rng = [each.city.graph for each in experts], np.random.default_rng(seed)
        self._nodes, is_large = sum(map(len, graphs)), max(map(len, graphs)) > _LARGE_CITY_NODES
        batch_views = settings.batch_views or (512 if is_large else 256)
        parts = shards(batch_views, self._device)
        first_cell = np.cumsum([0, *(int(graph.cell.max()) + 1 for graph in graphs)]).tolist()
        self.head = nn.Linear(network.encoder.out_features, first_cell[-1] + 2 * HEADING_BINS)
        self.head.to(self._device)
        self.optimiser = adam(trainable(network.encoder, self.head, network.pathways, *experts))
        self._single_views: list[Callable[[], _Shard]] = []
        self._walks: list[Callable[[], _Shard]] = []
        for city, (expert, seen) in enumerate(zip(experts, views, strict=True)):
            encode = partial(_encode, network, city - len(experts))
            single = _SingleViews(encode, expert, seen, self.head, first_cell[city])
            self._single_views += [partial(single.draw, batch_views // parts, rng)] * parts
            for _ in range(0 if settings.walks_after_views is None else parts):
                count, seed = _WALKERS // parts, int(rng.integers(2**63))
                self._walks.append(_Walks(encode, expert, seen.forked(), count, seed).draw)
        self._drawn: list[_Shard] = []  # the next update's, drawn while the threads work

    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        """One gradient step at `progress`, from 0 to 1, with so many views `seen` before.

        Returns the number of its own views, and the mean of each loss term.
        """
        enough = (self._settings.walks_after_views or 0) * self._nodes
        walking = self._walks and (seen >= enough or progress >= 0.5)
        sources = self._walks if walking else self._single_views
        parameters = self.optimiser.param_groups[0]["params"]

        def learn(shard: _Shard) -> tuple[dict[str, np.ndarray], tuple[Tensor | None, ...]]:
            with autocast(self._device):
                losses = shard.losses()
            total = total_loss(losses, _COSTS)
            gradients = torch.autograd.grad(total, parameters, allow_unused=True)
            return read_losses(losses), gradients

        batch = self._drawn or [draw() for draw in sources]
        learning = pool.map(learn, batch)
        self._drawn = [draw() for draw in sources]
        losses, gradients = zip(*learning, strict=True)
        add_gradients(parameters, gradients)
        warm_then_cool = min(0.02 + 30 * progress, 1, 2 * (1 - progress))
        descend(self.optimiser, self._settings.learning_rate * warm_then_cool)
        for shard, loss in zip(batch, losses, strict=True):
            shard.on_losses(loss)
        means = {name: float(np.mean([loss[name] for loss in losses])) for name in losses[0]}
        return sum(shard.views for shard in batch), means


class _SingleViews:
    """Random poses in one city, most often at the nodes where goal relabelling goes worst.

    `head` predicts a view's 100 m cell, its heading, and after which turns forward would move.
    The city's cells are numbered on from `first_cell`.
    """

    def __init__(
        self, encode: Encode, expert: Expert, views: TrainingViews, head: nn.Linear, first_cell: int
    ) -> None:
        self._encode, self._expert, self._views, self._head = encode, expert, views, head
        city, task = expert.city, expert.task
        self._exits, self._nodes = street_exits(city.graph, task.forward), start_nodes(city, task)
        self._cell, self._difficulty = first_cell + city.graph.cell, np.ones(len(city.graph))

    def draw(self, count: int, rng: np.random.Generator) -> _Shard:
        node, bearing_deg = self._poses(count, rng)
        is_exit = ways_on(self._exits, node, bearing_deg) != node[:, None]
        questions, day = (
            self._expert.relabelling.ask(node, bearing_deg),
            self._views.draw_days(count),
        )

        def losses() -> dict[str, Tensor]:
            assert self._views.noisy
            tensor = partial(upload, device=self._head.weight.device)
            features = self._encode(tensor(self._views.noisy.at(day, node, bearing_deg)))
            sizes = [self._head.out_features - 2 * HEADING_BINS, HEADING_BINS, HEADING_BINS]
            cell, heading, exits = self._head(features).float().split(sizes, dim=1)
            exits_loss = binary_loss(exits, tensor(is_exit))
            return {
                "cell": label_loss(cell, tensor(self._cell[node])),
                "heading": label_loss(heading, tensor(heading_bin(bearing_deg))),
                "exits": exits_loss.sum(dim=1),
                "drill": self._expert.relabelled_loss(features, questions),
            }

        def on_losses(found: dict[str, np.ndarray]) -> None:
            self._difficulty[node] += _DIFFICULTY_RATE * (found["drill"] - self._difficulty[node])

        return _Shard(count, losses, on_losses)

    def _poses(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and bearings `[count]`. Poses that no camera saw are left out where possible."""
        exits, seen, difficulty = self._exits, self._views.seen, self._difficulty[self._nodes]
        drawn = _OVERDRAWN * count if seen else count
        weight = difficulty + 0.3 * difficulty.mean() + 1e-3
        node = rng.choice(self._nodes, drawn, p=weight / weight.sum())
        street_deg = exits.bearing_deg[rng.integers(exits.start[node], exits.start[node + 1])]
        spread_deg = np.where(rng.random(drawn) < _ALONG_STREET_SHARE, FORWARD_CONE_DEG, 360)
        bearing_deg = (street_deg + spread_deg * (rng.random(drawn) - 0.5)) % 360
        if not seen:
            return node, bearing_deg
        kept = np.argsort(~seen.has(node, bearing_deg).any(axis=0), kind="stable")[:count]
        return node[kept], bearing_deg[kept]


class _Walks:
    """Agents that the oracle leads through one city, which teach the goal LSTM to combine views.

    The LSTM's state is carried on, so the shards' losses must be taken in their order.
    """

    def __init__(
        self, encode: Encode, expert: Expert, views: TrainingViews, count: int, seed: int
    ) -> None:
        self._encode, self._expert, self._views = encode, expert, views
        self._rng, city, task = np.random.default_rng(seed), expert.city, expert.task
        # With its last observation an episode is whole unrolls, so none starts inside one.
        steps = _EPISODE_UNROLLS * _UNROLL_STEPS - 1
        world = WorldSettings(agents=count, episode_steps=steps, stagger_steps=_UNROLL_STEPS)
        self._now = Simulation(city, world, task, seed)
        self._planner, self._action = Planner(city.graph, task, count), np.zeros(count, np.int64)
        self._state = torch.zeros(count, 2, HIDDEN, device=expert.pathway.code_mean.device)

    def draw(self) -> _Shard:
        """Draw the next unroll. Its losses are means over the steps."""
        columns = zip(*(self._step() for _ in range(_UNROLL_STEPS)), strict=True)
        seen, node, bearing_deg, costs_to_go, *input_columns = map(np.stack, columns)
        expert, pathway = self._expert, self._expert.pathway
        tensor = partial(upload, device=self._state.device)
        inputs = Inputs(*map(tensor, input_columns))
        questions = expert.relabelling.ask(node[-1], bearing_deg[-1])

        def losses() -> dict[str, Tensor]:
            features = self._encode(tensor(seen).flatten(0, 1)).unflatten(0, node.shape)
            hidden, state = pathway(features, inputs, inputs.past(), self._state)
            self._state, message = state.detach(), pathway.bottleneck(hidden)
            terms = expert.pathway_losses(hidden, message, tensor(node), tensor(costs_to_go))
            if head := pathway.heading:
                terms["heading"] = label_loss(head(hidden), tensor(heading_bin(bearing_deg)))
            means = {f"walk_{name}": term.mean(dim=0) for name, term in terms.items()}
            return means | {"walk_drill": expert.relabelled_loss(features[-1], questions)}

        return _Shard(node.size, losses)

    def _step(self) -> tuple[np.ndarray, ...]:
        """Take a step. Returns the descriptors, poses and costs to go before it, and the inputs."""
        now, last_action = self._now, self._action
        poses, task = now.poses, now.task_step
        seen = self._views.of_episodes(poses, now.views)
        costs_to_go = self._planner.follow(
            poses.node, poses.bearing_deg, poses.first, task.goal_node
        )
        ties = self._rng.random((len(last_action), ACTIONS)) / 2
        is_random = self._rng.random((len(last_action), 1)) < _RANDOM_ACTION_SHARE
        self._action = np.where(is_random, ties, action_costs(costs_to_go) + ties).argmin(axis=1)
        now.step(self._action)
        inputs = task.goal_code, last_action, task.reward, poses.first
        return seen, poses.node, poses.bearing_deg, costs_to_go, *inputs


def _encode(network: CityNav, pathway: int, descriptors: Tensor) -> Tensor:
    encoder = cast(PretrainedEncoder, network.encoder)
    return encoder(encoder.retrieve(descriptors, pathway)[0])
