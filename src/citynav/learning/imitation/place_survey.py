"""The survey of a network with a route table: routes are learned on places, and not on views."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property, partial
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from citynav.agents.devices import upload
from citynav.agents.networks.citynav import CityNav
from citynav.agents.networks.route_table import RouteTable
from citynav.city.parallel import in_threads
from citynav.city.store import City
from citynav.envs.planner import Planner
from citynav.envs.streets import street_exits, taken_exits
from citynav.envs.tasks.goals import goal_nodes, start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.survey import Survey, SurveySettings
from citynav.learning.impala.losses import read_losses
from citynav.learning.optimisers import adam, descend

TOLERANCE_ACTIONS = 2.0  # a way that wastes this many counts as 1/e of a best one
_MOST_GOALS, _MOST_REGRETS = 2048, 2**28
_GOALS_AT_ONCE, _CPU_NODES_AT_ONCE = 64, 512
_NEARNESS_POWER = 1.5  # it is the last streets of a trip that differ between goals
_MOST_LOGIT = 40.0
_RATE_GAIN = 50.0  # over `survey.learning_rate`, which suits a deep network
_GOALS_A_VIEW = 4  # so that a share of a run's steps is about that share of its time


class PlaceSurvey(Survey):
    """Fits each city's route table. The choice at each place is a logistic regression by itself.

    An update asks every place about the same `batch_views` goals.
    """

    def __init__(
        self,
        network: CityNav,
        cities: Sequence[City],
        task: TaskSettings,
        settings: SurveySettings,
        seed: int,
    ) -> None:
        super().__init__(network, cities, settings, seed)
        tables = [cast(RouteTable, each) for each in network.route_tables][-len(cities) :]
        self._fits = [
            _Fit(table, city, task, rng)
            for table, city, rng in zip(tables, cities, self._rng.spawn(len(cities)), strict=True)
        ]
        self.head = nn.ParameterList(fit.weights for fit in self._fits)
        self.optimiser = adam(self.head)

    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        losses = [fit.take_gradient(self._batch_views, pool) for fit in self._fits]
        means = read_losses({"routes": torch.stack(losses).mean()})
        peak_rate = _RATE_GAIN * self._settings.learning_rate
        descend(self.optimiser, peak_rate * min(1, 2 * (1 - progress)))
        views = -(-self._batch_views // _GOALS_A_VIEW) * len(self._fits)
        return views, {name: float(means[name]) for name in means}

    def finish(self) -> None:
        for fit in self._fits:
            fit.store()


class _Fit:
    """Of one city's table. Its X ways are sorted by the node that they leave.

    A way's `weights` apply to the goal's features less those of a goal at its own node. That
    is the same function as the table's, and learns near goals far sooner.
    """

    def __init__(
        self, table: RouteTable, city: City, task: TaskSettings, rng: np.random.Generator
    ) -> None:
        self._table, self._city, self._task, self._rng = table, city, task, rng
        self._device, self._exits = (
            table.scores.device,
            taken_exits(street_exits(city.graph, task.forward)),
        )
        self.weights = nn.Parameter(torch.zeros_like(table.scores[:-1]))
        self._leaving = upload(
            np.arange(len(city.graph)).repeat(np.diff(self._exits.start)), self._device
        )
        self._xy_radii = upload((city.graph.xy_m / task.goal_radius_m).astype("f"), self._device)

    def take_gradient(self, count: int, pool: Executor) -> Tensor:
        """Of the loss for `count` random goals, which it returns for one goal and place."""
        goals, regrets = self._answers
        rows = upload(self._rng.integers(len(goals), size=count), self._device)
        nodes = len(self._xy_radii)
        self.weights.grad = torch.empty_like(self.weights)
        on_cpu = self._device.type == "cpu"
        starts = range(0, nodes, _CPU_NODES_AT_ONCE if on_cpu else nodes)
        learn = partial(self._learn, self._features, goals[rows], regrets[rows])
        sums = list((pool.map if on_cpu else map)(learn, pairwise([*starts, nodes])))
        loss, weight = torch.stack(sums).sum(dim=0)
        return loss / weight.clamp(min=1e-9)

    @torch.no_grad()
    def store(self) -> None:
        own = self._features[self._leaving, :-1]
        self._table.scores[:-1] = self.weights
        self._table.scores[:-1, -1] -= (self.weights[:, :-1] * own).sum(dim=1)

    @torch.no_grad()
    def _learn(
        self, features: Tensor, goals: Tensor, regrets: Tensor, span: tuple[int, int]
    ) -> Tensor:
        """Write the gradient of a `span` of nodes. Returns their loss and its weight."""
        nodes, ways = slice(*span), slice(*self._exits.start[list(span)].tolist())
        weights, leaving = self.weights[ways], self._leaving[ways] - nodes.start
        asked, own = features[goals], features[nodes][leaving]
        own[:, -1] = 0

        def shares(each: Tensor) -> Tensor:
            """`[X, G]`, adding up to 1 over the ways of a node."""
            total = each.new_zeros(nodes.stop - nodes.start, len(goals)).index_add_(
                0, leaving, each
            )
            return each.div_(total.index_select(0, leaving))

        logits = torch.addmm(-(weights * own).sum(dim=1, keepdim=True), weights, asked.T)
        chance = shares(logits.clamp_(-_MOST_LOGIT, _MOST_LOGIT).exp_())
        wanted = regrets[:, ways].T.to(torch.float32, memory_format=torch.contiguous_format)
        wanted = shares(wanted.clamp_(max=40).div_(-TOLERANCE_ACTIONS).exp_())
        radii = torch.cdist(self._xy_radii[nodes], self._xy_radii[goals])
        nearness = torch.where(radii > 1, radii.rsqrt() ** (2 * _NEARNESS_POWER), 0)
        error = chance.sub_(wanted).mul_(nearness.index_select(0, leaving))
        assert self.weights.grad is not None
        self.weights.grad[ways] = error @ asked - error.sum(dim=1, keepdim=True) * own
        return torch.stack([error.abs_().sum() / 2, nearness.sum()])

    @cached_property
    def _features(self) -> Tensor:
        """`[N, R]`, of a goal at each node."""
        code, nodes = TaskRunner(self._city, self._task).goal_code, np.arange(len(self._xy_radii))
        parts = np.array_split(nodes, -(-len(nodes) // _MOST_GOALS))
        return torch.cat(
            [self._table.goal_features(upload(code.of(part), self._device)) for part in parts]
        )

    @cached_property
    def _answers(self) -> tuple[Tensor, Tensor]:
        """G goals, and the actions that each way wastes on the route to each, uint8 `[G, X]`."""
        nodes = start_nodes(self._city, self._task)
        nodes = nodes[goal_nodes(self._city.graph, self._task)[nodes]]
        goals = self._rng.permutation(nodes)[: min(_MOST_GOALS, _MOST_REGRETS // len(self.weights))]
        planner, bearing_deg = (
            Planner(self._city.graph, self._task, 0),
            self._rng.uniform(0, 360, len(goals)),
        )
        jobs = (
            partial(
                planner.exit_regrets,
                self._exits,
                goals[i : i + _GOALS_AT_ONCE],
                bearing_deg[i : i + _GOALS_AT_ONCE],
            )
            for i in range(0, len(goals), _GOALS_AT_ONCE)
        )
        regrets = np.concatenate(list(in_threads(jobs)))
        return upload(goals, self._device), upload(regrets, self._device)
