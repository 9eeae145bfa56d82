"""Where the teacher's labels come from: the regret of each turn, at each step of an unroll."""

from collections import defaultdict
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from citynav.agents.devices import upload
from citynav.agents.networks.route_table import RouteTable
from citynav.city.graph import StreetGraph
from citynav.envs.planner import TURNS_TO, Planner
from citynav.envs.roaming import Terrain
from citynav.envs.streets import BIN_DEG, HEADING_BINS, street_exits, taken_exits
from citynav.envs.tasks.task import NO_GOAL, TaskSettings
from citynav.envs.tensors.streets import TensorStreets
from citynav.learning.imitation.place_survey import TOLERANCE_ACTIONS
from citynav.learning.impala.rollouts import Rollout


class Adviser(Protocol):
    def turn_regrets(self, rollout: Rollout) -> Tensor:
        """`[T, B, 16]`, as `Planner.turn_regrets` means them, for the rollout's T actions."""

    def forget(self, group: str) -> None:
        """Free what it holds for a group of actors that has left."""


class PlanningAdviser:
    """The oracle, which searches the whole city for each new goal."""

    def __init__(
        self, graph: StreetGraph, task: TaskSettings, agents: int, terrain: Terrain | None
    ) -> None:
        self._planners: dict[str, Planner] = defaultdict(lambda: Planner(graph, task, agents))
        self._terrain = terrain

    def turn_regrets(self, rollout: Rollout) -> Tensor:
        planner, regrets = self._planners[rollout.group], []
        told = rollout.node, rollout.bearing_deg, rollout.first, rollout.goal_node, rollout.xy_m
        for node, bearing_deg, first, goal_node, xy_m in zip(
            *(each[:-1].numpy(force=True) for each in told), strict=True
        ):
            ways = self._terrain.ways(xy_m, bearing_deg) if self._terrain else None
            regrets.append(planner.follow(node, bearing_deg, first, goal_node, ways))
        return torch.from_numpy(np.stack(regrets))

    def forget(self, group: str) -> None:
        self._planners.pop(group, None)


class TableAdviser:
    """The route table, read at the agent's true pose. It searches nothing."""

    def __init__(self, table: RouteTable, graph: StreetGraph, task: TaskSettings) -> None:
        self._table, self._device = table, table.scores.device
        self._streets = TensorStreets(taken_exits(street_exits(graph, task.forward)), self._device)
        self._turns_deg = upload(np.arange(HEADING_BINS) * BIN_DEG, self._device)
        self._turns_to = upload(TURNS_TO, self._device)

    def turn_regrets(self, rollout: Rollout) -> Tensor:
        told = rollout.node, rollout.bearing_deg, rollout.goal_code, rollout.goal_node
        node, bearing_deg, goal, goal_node = (
            upload(t[:-1].flatten(0, 1), self._device) for t in told
        )
        logits = self._table.way_logits(self._streets.rows[node], goal)
        way, is_open = self._streets.taken(node, bearing_deg[:, None] + self._turns_deg)
        actions = self._turns_to - TOLERANCE_ACTIONS * logits.gather(1, way)
        actions = actions.masked_fill(~is_open, torch.inf)
        has_route = is_open.any(dim=1, keepdim=True) & (goal_node != NO_GOAL)[:, None]
        regrets = torch.where(has_route, actions - actions.amin(dim=1, keepdim=True), 0)
        return regrets.unflatten(0, rollout.node[:-1].shape)

    def forget(self, group: str) -> None:
        """It holds nothing for any."""
