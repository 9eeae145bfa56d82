"""The world and the courier as tensor code, which runs on any device and never waits for it."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from citynav.city.store import City
from citynav.envs.goals import goal_code, goal_nodes, start_nodes
from citynav.envs.planner import HopCounts
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import (
    BIN_DEG,
    FORWARD,
    FORWARD_CONE_DEG,
    TURN_BINS,
    WorldSettings,
    street_exits,
)
from citynav.machine import in_threads

MOST_NODES = 2**15  # the hops between every two nodes are kept, as int16
DRAWS = 3  # a start, a bearing and a goal


class CourierState(NamedTuple):
    """The state of B agents. Each field is `[B]`."""

    node: Tensor
    bearing_deg: Tensor
    first: Tensor
    steps_left: Tensor
    goal_node: Tensor
    worth: Tensor
    closest_m: Tensor
    reward: Tensor
    goal_reward: Tensor


class TensorCourier:
    """The courier task without coins. To avoid branches, every step draws new starts and goals."""

    def __init__(
        self, city: City, world: WorldSettings, task: TaskSettings, device: torch.device
    ) -> None:
        graph, tensor = city.graph, partial(torch.tensor, device=device)
        self._world, self._task = world, task
        # Each node's exits, padded to `[N, E]` with a bearing of NaN.
        exits = street_exits(graph, task.forward)
        rows = exits.start[:-1, None] + np.arange(max(np.diff(exits.start).max(), 1))
        rows = np.where(rows < exits.start[1:, None], rows, -1)
        self._exit_node = tensor(np.append(exits.node, 0)[rows])
        self._exit_deg = tensor(np.append(exits.bearing_deg, np.nan)[rows])
        self._starts = tensor(start_nodes(city, task))
        self._is_goal = tensor(goal_nodes(graph, task))
        self._turn_deg = tensor(TURN_BINS * BIN_DEG)
        self.xy_m = tensor(graph.xy_m)
        self.goal_codes = tensor(goal_code(city, task).of(np.arange(len(graph))))
        counts, hops = HopCounts(graph), np.empty((len(graph), len(graph)), np.int16)
        rows = in_threads(partial(counts.from_node, node) for node in range(len(graph)))
        for node, row in enumerate(rows):
            hops[node] = row
        self._hops = torch.from_numpy(hops).to(device)

    def reset(self, draws: Tensor, range_m: Tensor) -> CourierState:
        """Start all agents from uniform `draws`, float64 `[3, B]`. Goals lie within `range_m`."""
        agent = torch.arange(self._world.agents, device=draws.device)
        zero, length = torch.zeros_like(agent), self._world.episode_steps
        over = CourierState(
            zero, draws[0], zero > 0, zero, zero, zero.float(), draws[0], zero, zero
        )
        cut = agent * self._world.stagger_steps % (length + 1)
        return self.step(over, zero, draws, range_m)._replace(steps_left=length - cut)

    def step(
        self, old: CourierState, action: Tensor, draws: Tensor, range_m: Tensor
    ) -> CourierState:
        first = old.steps_left == 0
        ahead = self._ahead(old.node, old.bearing_deg)
        start = self._starts[(draws[0] * len(self._starts)).long()]
        node = torch.where(first, start, torch.where(action == FORWARD, ahead, old.node))
        turned_deg = (old.bearing_deg + self._turn_deg[action]) % 360

        radius_m, early_m = self._task.goal_radius_m, self._task.early_reward_radius_m
        distance_m = self._distance_m(node, old.goal_node)
        arrived = ~first & (distance_m <= radius_m)
        early = ~first & ~arrived & (distance_m < old.closest_m.clamp(max=early_m))
        goal_reward = old.worth * arrived
        early_reward = old.worth * (early_m - distance_m) / (early_m - radius_m)

        needy, goal = first | arrived, self._draw_goals(node, draws[2], range_m)
        return CourierState(
            node,
            torch.where(first, 360 * draws[1], turned_deg),
            first,
            torch.where(first, self._world.episode_steps, old.steps_left - 1),
            torch.where(needy, goal, old.goal_node),
            torch.where(needy, self._hops[node, goal].float(), old.worth),
            torch.where(needy, self._distance_m(node, goal), old.closest_m.minimum(distance_m)),
            torch.where(early, early_reward.float(), goal_reward),
            goal_reward,
        )

    def _ahead(self, node: Tensor, bearing_deg: Tensor) -> Tensor:
        """Where forward leads, `[B]`."""
        off_deg = self._exit_deg[node] - bearing_deg[:, None]
        off_deg = (off_deg - 360 * (off_deg / 360).round()).abs()
        in_cone = off_deg < FORWARD_CONE_DEG / 2
        rank = torch.zeros_like(off_deg) if self._task.forward == "nearest" else off_deg
        least, taken = rank.masked_fill(~in_cone, torch.inf).min(dim=1)
        end = self._exit_node[node].gather(1, taken[:, None])[:, 0]
        return torch.where(least.isfinite(), end, node)

    def _distance_m(self, node: Tensor, other: Tensor) -> Tensor:
        return (self.xy_m[node] - self.xy_m[other]).norm(dim=-1)

    def _draw_goals(self, node: Tensor, draw: Tensor, range_m: Tensor) -> Tensor:
        """Draw goals `[B]` uniformly among those that `Task.draw_goal` allows."""
        east_m, north_m = self.xy_m.float().T
        distance_m = torch.hypot(east_m[node, None] - east_m, north_m[node, None] - north_m)
        allowed = self._is_goal & (self._hops[node] > 0) & (distance_m > self._task.goal_radius_m)
        nearest_m = distance_m.masked_fill(~allowed, torch.inf).amin(dim=1, keepdim=True)
        allowed &= distance_m <= nearest_m.maximum(range_m)
        so_far = allowed.cumsum(dim=1, dtype=torch.int32)
        return torch.searchsorted(so_far, (draw[:, None] * so_far[:, -1:]).int() + 1)[:, 0]
