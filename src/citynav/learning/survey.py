"""The survey: learning a city from single views before the agent moves. Not in the paper."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from citynav.agents.devices import fast_maths
from citynav.agents.network import FEATURES, CityNav
from citynav.agents.planner import Planner
from citynav.city.projection import FIELD_OF_VIEW_DEG
from citynav.city.store import City
from citynav.envs.courier import TaskSettings, start_nodes
from citynav.envs.goal_codes import LandmarkCode
from citynav.envs.streets import HEADING_BINS, heading_bin, ways_on
from citynav.learning.losses import label_loss
from citynav.learning.optimisers import adam, descend
from citynav.learning.teacher import Teacher
from citynav.settings import Settings

_CELL_M = 100.0
_PLANS = 256
_JUNCTION_WEIGHT = 3.0
_ALONG_STREET_SHARE = 0.5
_COSTS = {"cell": 1.0, "heading": 1.0, "exits": 0.25, "drill": 2.0}


class SurveySettings(Settings):
    share: float = Field(default=0.5, gt=0, lt=1)
    """Part of the run that the survey takes: of its minutes, or of its views and steps."""
    batch_views: int = Field(default=128, ge=1, le=65536)
    """Random views in one update."""
    drill_goals: int = Field(default=8, ge=0, le=_PLANS)
    """Goals for which the teacher asks the way at each view."""
    learning_rate: float = Field(default=0.002, gt=0)
    """Adam's, at its peak."""


class Survey:
    """Trains the encoder to name each view's 100 m cell, heading and exits.

    With a teacher it also drills the goal pathway: which way from this view to that goal?
    """

    def __init__(
        self,
        network: CityNav,
        teacher: Teacher | None,
        city: City,
        task: TaskSettings,
        settings: SurveySettings,
        device: torch.device,
        seed: int,
    ) -> None:
        self._network, self._city, self._settings, self._device = network, city, settings, device
        self._teacher = teacher if settings.drill_goals else None
        self._rng = np.random.default_rng(seed)
        self._code = LandmarkCode(city, task.landmark_alpha_per_m)
        self._planner = Planner(city.graph, task.goal_radius_m, _PLANS)
        self._nodes = start_nodes(city, task.goal_radius_m)
        # Junctions are few, and they are where the choices are made.
        weight = np.where(np.diff(self._planner.exits.start)[self._nodes] > 2, _JUNCTION_WEIGHT, 1)
        self._node_chance = weight / weight.sum()
        cells, cell = np.unique(city.graph.xy_m // _CELL_M, axis=0, return_inverse=True)
        self._cell = cell.ravel()
        self._head_sizes = [len(cells), HEADING_BINS, HEADING_BINS]
        self.head = nn.Linear(FEATURES, sum(self._head_sizes)).to(device)
        trained = nn.ModuleList([network.encoder, network.pathway, self.head])
        self.optimiser = adam([*trained.parameters(), *(teacher.parameters() if teacher else [])])

    def update(self, progress: float) -> dict[str, float]:
        """One step at `progress`, from 0 to 1. Returns each loss term for one view."""
        with fast_maths(self._device):
            losses = self._losses(*self._poses())
        total = torch.stack([_COSTS[name] * loss for name, loss in losses.items()]).sum()
        warm_then_cool = min(0.02 + 30 * progress, 1, 2 * (1 - progress))
        descend(self.optimiser, total, self._settings.learning_rate * warm_then_cool)
        return {name: loss.item() / self._settings.batch_views for name, loss in losses.items()}

    def _poses(self) -> tuple[np.ndarray, np.ndarray]:
        rng, exits, count = self._rng, self._planner.exits, self._settings.batch_views
        node = rng.choice(self._nodes, count, p=self._node_chance)
        street_deg = exits.bearing_deg[rng.integers(exits.start[node], exits.start[node + 1])]
        spread_deg = np.where(rng.random(count) < _ALONG_STREET_SHARE, FIELD_OF_VIEW_DEG, 360)
        return node, (street_deg + spread_deg * (rng.random(count) - 0.5)) % 360

    def _losses(self, node: np.ndarray, bearing_deg: np.ndarray) -> dict[str, Tensor]:
        features = self._network.encoder(self._tensor(self._city.views(node, bearing_deg)))
        cell, heading, exits = self.head(features).float().split(self._head_sizes, dim=1)
        is_exit = self._tensor(ways_on(self._planner.exits, node, bearing_deg) != node[:, None])
        losses = {
            "cell": label_loss(cell, self._tensor(self._cell[node])),
            "heading": label_loss(heading, self._tensor(heading_bin(bearing_deg))),
            "exits": functional.binary_cross_entropy_with_logits(
                exits, is_exit.float(), reduction="sum"
            ),
        }
        if self._teacher:
            pathway, slots = self._network.pathway, self._drill_slots()
            goals = self._tensor(self._code(self._planner.goal_node[slots]))
            message = pathway.bottleneck(pathway.first_glance(features, goals))
            regrets = self._planner.turn_regrets(np.tile(slots, (len(node), 1)), node, bearing_deg)
            losses["drill"] = self._teacher.direction_loss(message, regrets) / len(slots)
        return losses

    def _drill_slots(self) -> np.ndarray:
        """Some of the plans. One is replaced each time, so that every goal has its turn."""
        rng, planner = self._rng, self._planner
        slots = rng.choice(_PLANS, self._settings.drill_goals, replace=False)
        for slot in sorted({slots[0], *slots[planner.goal_node[slots] < 0]}):
            planner.plan(slot, rng.choice(self._nodes), rng.uniform(0, 360))
        return slots

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)
