"""Imitation of the oracle (DAgger), with goal relabelling.

The settings call the expert `teacher`, and goal relabelling `drill`. Costs to go are relative: they
count the actions that a choice wastes, compared with the best choice.
"""

from collections import defaultdict
from functools import cached_property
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

_PLANS = 256  # goals in the pool for relabelling
_PLANNED_NODES = 4096  # on average for each batch of questions, so a larger city costs no more


class TeacherSettings(Settings):
    action_cost: float = Field(default=1.0, ge=0)
    """Weight of imitating the oracle's best actions."""
    direction_cost: float = Field(default=0.3, ge=0)
    """Weight of predicting the best direction to leave the node, from the bottleneck."""
    drill_cost: float = Field(default=5.0, ge=0)
    """Weight of predicting the best direction for other goals too (goal relabelling)."""
    place_cost: float = Field(default=0.0, ge=0)
    """Weight of predicting the agent's place from the goal LSTM."""
    drill_goals: int = Field(default=8, ge=1, le=64)
    """Other goals paired with each view in goal relabelling."""
    tolerance: float = Field(default=0.5, gt=0)
    """A choice that wastes this many actions counts as 1/e of a best one."""
    temperature: float = Field(default=1.0, ge=0.1, le=10)
    """Divides the logits in the imitation loss. Above 1 the agent acts more decisively."""


class Questions(NamedTuple):
    """G other goals for each of a batch of poses, with the oracle's answers."""

    goal_code: np.ndarray  # [P, K], of the pool
    asked: np.ndarray  # [..., G], rows of the pool
    turn_costs: np.ndarray  # [..., G, 16]


class Labels(NamedTuple):
    """The expert's labels for a rollout of T actions and B agents."""

    turn_costs: Tensor  # [T, B, 16]
    questions: Questions | None  # about two of its rows, so they lead with [2, B]

    def of(self, agents: slice) -> "Labels":
        if questions := self.questions:
            codes, asked, answers = questions
            questions = Questions(codes, asked[:, agents], answers[:, agents])
        return Labels(self.turn_costs[:, agents], questions)


class GoalRelabelling:
    """Pairs poses with other goals. The pool is small and changing, as each goal needs a plan."""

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
        """Draw G goals for each of B poses, with the oracle's answers."""
        if self._rng.random() < _PLANNED_NODES / len(self._xy_radii):
            self._replace(int(self._rng.integers(_PLANS)))
        goal_xy = self._xy_radii[self._planner.goal_node].T.copy()
        draws = self._rng.random((len(node), self._goals_per_view))
        slots = _favour_near(self._xy_radii[node], goal_xy, draws)
        costs_to_go = self._planner.turn_costs(slots, node, bearing_deg)
        return Questions(self._codes.copy(), slots, costs_to_go)

    def _replace(self, slot: int) -> None:
        goal = self._rng.choice(self._nodes, 1)
        self._codes[slot] = self._code.of(goal)
        self._planner.plan(slot, goal.item(), self._rng.uniform(0, 360))


@njit(cache=True, nogil=True, error_model="numpy")
def _favour_near(pose_xy: np.ndarray, goal_xy: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Goals `[B, G]` for uniform `draws`. `pose_xy` `[B, 2]` and `goal_xy` `[2, P]` are in radii.

    Most goals are far, yet it is the last streets of a trip that differ between goals, so a
    goal's probability falls as its distance to the power 1.5.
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


class Expert(nn.Module):
    """Labels one city's steps with the oracle's choices, and gives the losses of imitating them.

    `head` predicts a direction from the bottleneck. Cities share it, so that their pathways send
    the policy the same kind of message. No acting agent uses it, or the `place_head`.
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
        super().__init__()
        self.pathway, self.head, self.city, self.task = pathway, head, city, task
        self._settings, self._seed, self._device = settings, seed, pathway.code_mean.device
        # One for each group of actors.
        self.planners: dict[str, Planner] = defaultdict(lambda: Planner(city.graph, task, agents))
        self.costs = {
            "teacher": settings.action_cost,
            "direction": settings.direction_cost,
            "drill": settings.drill_cost,
            "place": settings.place_cost,
        }
        place = place_cells(city.graph, task.goal_radius_m / 2)
        self._place, self._waste = upload(place, self._device), upload(WASTE, self._device)
        self.place_head = None
        if settings.place_cost:
            self.place_head = nn.Linear(HIDDEN, place.max() + 1).to(self._device)

    @cached_property
    def relabelling(self) -> GoalRelabelling:
        return GoalRelabelling(self.city, self.task, self._settings.drill_goals, self._seed)

    def labels(self, rollout: Rollout) -> Labels:
        """Label a rollout, without the network. A group's rollouts must come in their order."""
        columns = rollout.node, rollout.bearing_deg, rollout.first, rollout.goal_node
        node, bearing_deg, *_ = arrays = [each[:-1].numpy(force=True) for each in columns]
        follow = self.planners[rollout.group].follow
        steps = zip(*arrays, strict=True)
        costs_to_go = upload(np.stack([follow(*step) for step in steps]), self._device)
        if not self._settings.drill_cost:
            return Labels(costs_to_go, None)
        # Relabelling preserves what pretraining taught about goals that nobody now has.
        rows = _relabelled_rows(len(costs_to_go))
        codes, *rest = self.relabelling.ask(node[rows].ravel(), bearing_deg[rows].ravel())
        asked, answers = (each.reshape(len(rows), -1, *each.shape[1:]) for each in rest)
        return Labels(costs_to_go, Questions(codes, asked, answers))

    def losses(self, rollout: Rollout, labels: Labels, outputs: Outputs) -> dict[str, Tensor]:
        """The losses of the rollout's T actions, from the `outputs` of its T + 1 steps."""
        costs_to_go, logits = labels.turn_costs, outputs.logits[:-1] / self._settings.temperature
        losses = {
            "teacher": self._loss(logits, (costs_to_go[..., None, :] + self._waste).amin(dim=-1))
        }
        hidden, message = outputs.goal_hidden[:-1], outputs.message[:-1]
        losses |= self.pathway_losses(hidden, message, rollout.node[:-1], costs_to_go)
        if labels.questions:
            codes, *rest = labels.questions
            asked, answers = (each.reshape(-1, *each.shape[2:]) for each in rest)
            features = outputs.features[_relabelled_rows(len(costs_to_go))].flatten(0, 1)
            losses["drill"] = self.relabelled_loss(features, Questions(codes, asked, answers))
        return losses

    def pathway_losses(
        self, hidden: Tensor, message: Tensor, node: Tensor, turn_costs: Tensor
    ) -> dict[str, Tensor]:
        """The losses `[T, B]` on the goal LSTM's output and on the bottleneck's."""
        losses = {"direction": self._loss(self.head(message), turn_costs)}
        if self.place_head:
            losses["place"] = label_loss(self.place_head(hidden), self._place[node])
        return losses

    def relabelled_loss(self, features: Tensor, questions: Questions) -> Tensor:
        """The loss `[B]` of answering the questions from single views' `features` `[B, 256]`."""
        goals, asked, answers = (upload(each, self._device) for each in questions)
        message = self.pathway.bottleneck(self.pathway.first_step(features, goals, asked))
        return self._loss(self.head(message), answers).mean(dim=1)

    def _loss(self, logits: Tensor, costs_to_go: Tensor) -> Tensor:
        return teacher_loss(logits, costs_to_go, self._settings.tolerance)


def _relabelled_rows(actions: int) -> list[int]:
    return [actions // 2, actions - 1]
