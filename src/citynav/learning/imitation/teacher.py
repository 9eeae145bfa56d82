"""The teacher: losses made from the oracle's advice. Not in the paper."""

from collections import defaultdict

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.devices import upload
from citynav.agents.networks.citynav import HIDDEN, GoalPathway, Outputs
from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.roaming import Terrain
from citynav.envs.streets import Ways
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.drill import Drill, Questions
from citynav.learning.impala.losses import label_loss, teacher_loss
from citynav.learning.impala.rollouts import Rollout
from citynav.settings import Settings

_MAX_PLACES = 512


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
    ) -> None:
        self._terrain = terrain
        self._pathway, self._device = pathway, pathway.code_mean.device
        self._planners: dict[str, Planner] = defaultdict(lambda: Planner(city.graph, task, agents))
        self._tolerance = settings.tolerance
        self.drill = Drill(city, task, settings.drill_goals, seed)
        self.head = head
        self.costs = {
            "teacher": settings.action_cost,
            "direction": settings.direction_cost,
            "drill": settings.drill_cost,
            "place": settings.place_cost,
        }
        self._place = _places(city.graph, task.goal_radius_m / 2)
        self.place_head = None
        if settings.place_cost:
            self.place_head = nn.Linear(HIDDEN, self._place.max() + 1).to(self._device)

    @property
    def heads(self) -> list[nn.Module]:
        return [self.head, self.place_head] if self.place_head else [self.head]

    def forget(self, group: str) -> None:
        """Free the plans of a group of actors that has left."""
        self._planners.pop(group, None)

    def losses(self, rollout: Rollout, outputs: Outputs, features: Tensor) -> dict[str, Tensor]:
        """For the rollout's T actions, given the `outputs` and `features` of its T + 1 steps."""
        planner, count = self._planners[rollout.group], len(rollout.node) - 1
        told = rollout.node, rollout.bearing_deg, rollout.first, rollout.goal_node, rollout.xy_m
        node, bearing_deg, first, goal_node, xy_m = (each[:count].numpy() for each in told)
        regrets = np.stack(
            [
                planner.follow(
                    node[t],
                    bearing_deg[t],
                    first[t],
                    goal_node[t],
                    self.ways(xy_m[t], bearing_deg[t]),
                )
                for t in range(count)
            ]
        )
        # The drill keeps alive what the survey taught about goals that nobody is now heading for.
        rows = [count // 2, count - 1]
        drilled_deg = bearing_deg[rows].ravel()
        ways = self.ways(xy_m[rows].reshape(-1, 2), drilled_deg)
        questions = self.drill.ask(node[rows].ravel(), drilled_deg, ways)
        return {
            "teacher": self.mark_actions(outputs.logits[:count], regrets),
            **self.pathway_losses(
                outputs.goal_hidden[:count], outputs.message[:count], node, regrets
            ),
            "drill": self.mark(features[rows].flatten(0, 1), questions),
        }

    def pathway_losses(
        self, hidden: Tensor, message: Tensor, node: np.ndarray, turn_regrets: np.ndarray
    ) -> dict[str, Tensor]:
        """Each `[T, B]`, from the goal LSTM's output and its message at each step."""
        losses = {"direction": self._loss(self.head(message), turn_regrets)}
        if self.place_head:
            place = upload(self._place[node], self._device)
            losses["place"] = label_loss(self.place_head(hidden), place)
        return losses

    def mark(self, features: Tensor, questions: Questions) -> Tensor:
        """The loss `[B]` of answering the drill from single views' `features` `[B, 256]`."""
        return self.mark_directions(self.answer(features, questions), questions.turn_regrets)

    def answer(self, features: Tensor, questions: Questions) -> Tensor:
        """The goal pathway's messages `[B, G, 64]`."""
        goals, asked = (upload(each, self._device) for each in questions[:2])
        return self._pathway.bottleneck(self._pathway.first_glance(features, goals, asked))

    def mark_directions(self, message: Tensor, turn_regrets: np.ndarray) -> Tensor:
        """`[B]`, a mean over the G goals."""
        return self._loss(self.head(message), turn_regrets).mean(dim=1)

    def mark_actions(self, logits: Tensor, turn_regrets: np.ndarray) -> Tensor:
        return self._loss(logits, action_regrets(turn_regrets))

    def ways(self, xy_m: np.ndarray, bearing_deg: np.ndarray) -> Ways | None:
        """Those of agents that roam, from their places `[B, 2]` and bearings `[B]`."""
        return self._terrain.ways(xy_m, bearing_deg) if self._terrain else None

    def _loss(self, logits: Tensor, regrets: np.ndarray) -> Tensor:
        return teacher_loss(logits, upload(regrets, self._device), self._tolerance)


def _places(graph: StreetGraph, side_m: float) -> np.ndarray:
    """The square that each node lies in, `[N]`. In a large city the squares are larger."""
    while (place := graph.cells(side_m)).max() >= _MAX_PLACES:
        side_m *= 1.2
    return place
