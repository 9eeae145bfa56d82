"""The teacher: losses made from the oracle's advice. Not in the paper."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.devices import upload
from citynav.agents.networks.citynav import HIDDEN, GoalPathway, Outputs
from citynav.agents.networks.route_table import RouteTable
from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.planner import WASTE
from citynav.envs.roaming import Terrain
from citynav.envs.streets import Ways
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.advisers import Adviser, PlanningAdviser, TableAdviser
from citynav.learning.imitation.drill import Drill, Questions
from citynav.learning.impala.losses import label_loss, teacher_loss
from citynav.learning.impala.rollouts import Rollout
from citynav.settings import Settings

_MAX_PLACES = 512

Array = np.ndarray | Tensor


class TeacherSettings(Settings):
    action_cost: float = Field(default=1.0, ge=0)
    """Weight of giving probability to the oracle's best actions."""
    direction_cost: float = Field(default=0.3, ge=0)
    """Weight of naming the best way to leave the node, from the goal pathway's message."""
    drill_cost: float = Field(default=5.0, ge=0)
    """Weight of naming it for other goals too, from two of an unroll's steps."""
    place_cost: float = Field(default=0.0, ge=0)
    """Weight of naming the agent's place from the goal LSTM, which teaches it to add up views."""
    drill_goals: int = Field(default=8, ge=1, le=64)
    """Goals that the drill asks about at each view, here and in the survey."""
    tolerance: float = Field(default=0.5, gt=0)
    """A choice that wastes this many actions counts as 1/e of a best one."""
    temperature: float = Field(default=1.0, ge=0.1, le=10)
    """The policy's logits are taught as divided by this, so above 1 it acts more decidedly."""


class Labels(NamedTuple):
    """What the teacher knows of a rollout of T actions and B agents."""

    turn_regrets: Tensor  # [T, B, 16]
    questions: Questions | None  # the drill's, about two of its rows: they lead with [2, B]

    def of(self, agents: slice) -> "Labels":
        if self.questions is None:
            return Labels(self.turn_regrets[:, agents], None)
        codes, asked, answers = self.questions
        return Labels(
            self.turn_regrets[:, agents], Questions(codes, asked[:, agents], answers[:, agents])
        )


class Teacher:
    """For one city. `head` reads a direction from the pathway's message; no acting agent uses it.

    Cities share the head, so that their pathways come to speak one language to the policy.
    """

    def __init__(
        self,
        pathway: GoalPathway,
        head: nn.Module,
        city: City,
        task: TaskSettings,
        agents: int,
        settings: TeacherSettings,
        seed: int,
        terrain: Terrain | None = None,
        table: RouteTable | None = None,
    ) -> None:
        self._terrain = terrain
        self._pathway, self._device = pathway, pathway.code_mean.device
        # A table knows the ways between nodes to a courier's goals, and nothing else.
        self.adviser: Adviser = (
            TableAdviser(table, city.graph, task)
            if table and not terrain and task.kind == "courier"
            else PlanningAdviser(city.graph, task, agents, terrain)
        )
        self._tolerance, self._waste = settings.tolerance, upload(WASTE, self._device)
        self._temperature = settings.temperature
        self._is_drilled = table is None  # a table forgets nothing
        self._new_drill = partial(Drill, city, task, settings.drill_goals, seed)
        self.head = head
        self.costs = {
            "teacher": settings.action_cost,
            "direction": settings.direction_cost,
            "drill": settings.drill_cost,
            "place": settings.place_cost,
        }
        place = _places(city.graph, task.goal_radius_m / 2)
        self._place = upload(place, self._device)
        self.place_head = None
        if settings.place_cost:
            self.place_head = nn.Linear(HIDDEN, place.max() + 1).to(self._device)

    @property
    def heads(self) -> list[nn.Module]:
        return [self.head, self.place_head] if self.place_head else [self.head]

    @cached_property
    def drill(self) -> Drill:
        return self._new_drill()

    def labels(self, rollout: Rollout) -> Labels:
        """They do not depend on the network. Rollouts of one group must come in their order."""
        regrets = upload(self.adviser.turn_regrets(rollout), self._device)
        if not self._is_drilled:
            return Labels(regrets, None)
        # The drill keeps alive what the survey taught about goals that nobody is now heading for.
        rows, told = _drilled_rows(len(regrets)), (rollout.node, rollout.bearing_deg, rollout.xy_m)
        node, bearing_deg, xy_m = (each[rows].flatten(0, 1).numpy(force=True) for each in told)
        codes, *rest = self.drill.ask(node, bearing_deg, self.ways(xy_m, bearing_deg))
        asked, answers = (each.reshape(len(rows), -1, *each.shape[1:]) for each in rest)
        return Labels(regrets, Questions(codes, asked, answers))

    def losses(
        self, rollout: Rollout, labels: Labels, outputs: Outputs, features: Tensor
    ) -> dict[str, Tensor]:
        """For the rollout's T actions, given the `outputs` and `features` of its T + 1 steps."""
        regrets = labels.turn_regrets
        action_regrets = (regrets[..., None, :] + self._waste).amin(dim=-1)
        losses = {"teacher": self._loss(outputs.logits[:-1] / self._temperature, action_regrets)}
        told = outputs.goal_hidden[:-1], outputs.message[:-1], rollout.node[:-1], regrets
        losses |= self.pathway_losses(*told)
        if labels.questions:
            codes, *rest = labels.questions
            asked, answers = (each.reshape(-1, *each.shape[2:]) for each in rest)
            drilled = features[_drilled_rows(len(regrets))].flatten(0, 1)
            losses["drill"] = self.mark(drilled, Questions(codes, asked, answers))
        return losses

    def pathway_losses(
        self, hidden: Tensor, message: Tensor, node: Array, turn_regrets: Array
    ) -> dict[str, Tensor]:
        """Each `[T, B]`, from the goal LSTM's output and its message at each step."""
        losses = {"direction": self._loss(self.head(message), turn_regrets)}
        if self.place_head:
            place = self._place[upload(node, self._device)]
            losses["place"] = label_loss(self.place_head(hidden), place)
        return losses

    def mark(self, features: Tensor, questions: Questions) -> Tensor:
        """The loss `[B]` of answering the drill from single views' `features` `[B, 256]`."""
        goals, asked = (upload(each, self._device) for each in questions[:2])
        message = self._pathway.bottleneck(self._pathway.first_glance(features, goals, asked))
        return self._loss(self.head(message), questions.turn_regrets).mean(dim=1)

    def ways(self, xy_m: np.ndarray, bearing_deg: np.ndarray) -> Ways | None:
        """Those of agents that roam, from their places `[B, 2]` and bearings `[B]`."""
        return self._terrain.ways(xy_m, bearing_deg) if self._terrain else None

    def _loss(self, logits: Tensor, regrets: Array) -> Tensor:
        return teacher_loss(logits, upload(regrets, self._device), self._tolerance)


def _drilled_rows(actions: int) -> list[int]:
    return [actions // 2, actions - 1]


def _places(graph: StreetGraph, side_m: float) -> np.ndarray:
    """The square that each node lies in, `[N]`. In a large city the squares are larger."""
    while (place := graph.cells(side_m)).max() >= _MAX_PLACES:
        side_m *= 1.2
    return place
