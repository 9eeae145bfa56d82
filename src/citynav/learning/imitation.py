"""Imitation of the oracle (DAgger), with goal relabelling. The settings call it the teacher."""

from collections import defaultdict
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numba import njit
from pydantic import Field
from torch import Tensor, nn

from citynav.agents.devices import upload
from citynav.agents.network import HIDDEN, GoalPathway, Outputs
from citynav.city.store import City
from citynav.envs.goals import goal_nodes, start_nodes
from citynav.envs.planner import WASTE, Planner
from citynav.envs.tasks import TaskRunner, TaskSettings
from citynav.learning.auxiliary import place_cells
from citynav.learning.losses import label_loss, teacher_loss
from citynav.learning.rollouts import Rollout
from citynav.settings import Settings

_PLANS = 256
_PLANNED_NODES = 4096  # for each set of questions, so that a larger city costs no more


class Questions(NamedTuple):
    goal_code: np.ndarray  # [P, K], of the pool
    asked: np.ndarray  # [B, G], rows of the pool
    turn_regrets: np.ndarray  # [B, G, 16]


class Drill:
    """Asks about a bounded, changing pool of goals, since each needs a plan of the whole city."""

    def __init__(self, city: City, task: TaskSettings, goals_per_view: int, seed: int) -> None:
        self._xy_radii = city.graph.xy_m / task.goal_radius_m
        self._goals_per_view = goals_per_view
        self._rng = np.random.default_rng(seed)
        nodes = start_nodes(city, task)
        self._nodes = nodes[goal_nodes(city.graph, task)[nodes]]
        self._code = TaskRunner(city, task).goal_code
        self._planner = Planner(city.graph, task, _PLANS)
        self._codes = np.empty((_PLANS, self._code.size), np.float32)
        for slot in range(_PLANS):
            self._replace(slot)

    def ask(self, node: np.ndarray, bearing_deg: np.ndarray) -> Questions:
        """About G goals for each of B poses."""
        if self._rng.random() < _PLANNED_NODES / len(self._xy_radii):
            self._replace(int(self._rng.integers(_PLANS)))
        goal_xy = self._xy_radii[self._planner.goal_node].T.copy()
        draws = self._rng.random((len(node), self._goals_per_view))
        slots = _favour_near(self._xy_radii[node], goal_xy, draws)
        regrets = self._planner.turn_regrets(slots, node, bearing_deg)
        return Questions(self._codes.copy(), slots, regrets)

    def _replace(self, slot: int) -> None:
        goal = self._rng.choice(self._nodes, 1)
        self._codes[slot] = self._code.of(goal)
        self._planner.plan(slot, goal.item(), self._rng.uniform(0, 360))


@njit(cache=True, nogil=True, error_model="numpy")
def _favour_near(pose_xy: np.ndarray, goal_xy: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Goals `[B, G]` for uniform `draws`. `pose_xy` `[B, 2]` and `goal_xy` `[2, P]` are in radii.

    Most goals are far, yet it is the last streets of a trip that differ between goals, so a
    goal's chance falls as its distance to the power 1.5.
    """
    slots, summed = np.empty(draws.shape, np.int64), np.empty(goal_xy.shape[1])
    for i in range(len(draws)):
        total = 0.0
        for goal in range(len(summed)):
            east, north = goal_xy[0, goal] - pose_xy[i, 0], goal_xy[1, goal] - pose_xy[i, 1]
            radii = np.sqrt(east**2 + north**2)
            total += 1 / (radii * np.sqrt(radii)) if radii > 1 else 1e-9
            summed[goal] = total
        for j in range(draws.shape[1]):
            slots[i, j] = np.searchsorted(summed, draws[i, j] * total)
    return slots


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
    ) -> None:
        self._pathway, self._device = pathway, pathway.code_mean.device
        self._planners: dict[str, Planner] = defaultdict(lambda: Planner(city.graph, task, agents))
        self._tolerance, self._waste = settings.tolerance, upload(WASTE, self._device)
        self._temperature = settings.temperature
        self._new_drill = partial(Drill, city, task, settings.drill_goals, seed)
        self.head = head
        self.costs = {
            "teacher": settings.action_cost,
            "direction": settings.direction_cost,
            "drill": settings.drill_cost,
            "place": settings.place_cost,
        }
        place = place_cells(city.graph, task.goal_radius_m / 2)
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
        regrets = upload(self._turn_regrets(rollout), self._device)
        if not self.costs["drill"]:
            return Labels(regrets, None)
        # The drill keeps alive what the survey taught about goals that nobody is now heading for.
        rows, told = _drilled_rows(len(regrets)), (rollout.node, rollout.bearing_deg)
        node, bearing_deg = (each[rows].flatten(0, 1).numpy(force=True) for each in told)
        codes, *rest = self.drill.ask(node, bearing_deg)
        asked, answers = (each.reshape(len(rows), -1, *each.shape[1:]) for each in rest)
        return Labels(regrets, Questions(codes, asked, answers))

    def forget(self, group: str) -> None:
        """Free what it holds for a group of actors that has left."""
        self._planners.pop(group, None)

    def losses(self, rollout: Rollout, labels: Labels, outputs: Outputs) -> dict[str, Tensor]:
        """For the rollout's T actions, given the `outputs` of its T + 1 steps."""
        regrets = labels.turn_regrets
        action_regrets = (regrets[..., None, :] + self._waste).amin(dim=-1)
        losses = {"teacher": self._loss(outputs.logits[:-1] / self._temperature, action_regrets)}
        told = outputs.goal_hidden[:-1], outputs.message[:-1], rollout.node[:-1], regrets
        losses |= self.pathway_losses(*told)
        if labels.questions:
            codes, *rest = labels.questions
            asked, answers = (each.reshape(-1, *each.shape[2:]) for each in rest)
            drilled = outputs.features[_drilled_rows(len(regrets))].flatten(0, 1)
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

    def _turn_regrets(self, rollout: Rollout) -> np.ndarray:
        """`[T, B, 16]`, as `Planner.turn_regrets` means them, for the rollout's T actions."""
        planner = self._planners[rollout.group]
        columns = rollout.node, rollout.bearing_deg, rollout.first, rollout.goal_node
        steps = zip(*(each[:-1].numpy(force=True) for each in columns), strict=True)
        return np.stack([planner.follow(*step) for step in steps])

    def _loss(self, logits: Tensor, regrets: Array) -> Tensor:
        return teacher_loss(logits, upload(regrets, self._device), self._tolerance)


def _drilled_rows(actions: int) -> list[int]:
    return [actions // 2, actions - 1]
