"""Shaped rewards: a cost for each step that brings an agent no nearer to its goal."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from torch import Tensor, nn

from citynav.city.store import City
from citynav.envs.goals import NO_GOAL, GoalSettings, goal_nodes
from citynav.learning.rollouts import Rollout
from citynav.settings import Settings

_MOST_ESTIMATES = 2**25
# Until a way is found, an estimate is longer than any, and grows steeply with the straight line.
_UNKNOWN_MOVES, _UNKNOWN_DETOUR, _MOST_MOVES = 10_000, 8.0, 30_000


class ShapingSettings(Settings):
    distance: Literal["learned", "straight"] = "learned"
    """To the goal: the fewest moves in which the agents have got there, or the straight line."""
    progress_cost: float = Field(default=1.0, ge=0)
    """Of a step that leaves the distance as it is. One move nearer is free, and further twice."""
    idle_cost: float = Field(default=0.5, ge=0)
    """Of a step without a move, so that an agent in doubt tries a street and does not spin."""


class RewardShaping(nn.Module):
    """For one city. It is told positions alone, and no acting agent has it.

    `moves` `[N, G]` estimates the moves from each place to each of G goals. Every move that an
    agent makes is a temporal-difference update of all G at once, whichever goal it was after
    (Kaelbling, 1993). In a large city, nearby goals share one estimate.
    """

    xy_m: Tensor  # [N, 2]
    column: Tensor  # [N], of `moves`, for a goal at each node
    blind_m: Tensor  # [N]: this near a goal, its column may say that it has been reached
    moves: Tensor  # int16

    def __init__(self, city: City, task: GoalSettings, settings: ShapingSettings) -> None:
        super().__init__()
        self._settings, self._radius_m, xy_m = settings, task.goal_radius_m, city.graph.xy_m
        places = np.unique(xy_m, axis=0)
        self._spacing_m = float(np.median(KDTree(places).query(places, k=2)[0][:, 1]))
        self.register_buffer("xy_m", torch.tensor(xy_m), persistent=False)
        if settings.distance == "straight":
            return
        goals_m = _thinned(xy_m[goal_nodes(city.graph, task)], _MOST_ESTIMATES // len(xy_m))
        off_m, column = map(torch.tensor, KDTree(goals_m).query(xy_m))
        self.register_buffer("column", column, persistent=False)
        self.register_buffer("blind_m", task.goal_radius_m + off_m, persistent=False)
        straight_m = torch.from_numpy(cdist(xy_m, goals_m))
        arrived = straight_m <= task.goal_radius_m
        moves = straight_m.mul_(_UNKNOWN_DETOUR / self._spacing_m).add_(_UNKNOWN_MOVES)
        self.register_buffer(
            "moves", moves.clamp_(max=_MOST_MOVES).short().masked_fill_(arrived, 0)
        )

    def learn(self, rollout: Rollout) -> None:
        """From its moves, the last first, so that what it finds reaches back along each path."""
        if self._settings.distance == "straight":
            return
        start = rollout.node[:-1]
        end = torch.where(rollout.first[1:], start, rollout.node[1:])
        for here, there in zip(start.flip(0), end.flip(0), strict=True):
            through = self.moves.index_select(0, there).add_(1)
            self.moves.scatter_reduce_(0, here[:, None].expand_as(through), through, "amin")

    def progress(self, rollout: Rollout, step: Tensor, goal: Tensor) -> Tensor:
        """`[S, B, G]`: by how many moves, from -1 to 1, some actions brought their agents nearer.

        `step` `[S, B]` are the actions' rows, and `goal` `[S, B, G]` are nodes.
        """
        agent = torch.arange(step.shape[1], device=step.device)
        ends = (step, agent), (step + 1, agent)
        before_m, after_m = (
            (rollout.xy_m[i][:, :, None] - self.xy_m[goal]).norm(dim=-1) for i in ends
        )
        nearer = (before_m - after_m) / self._spacing_m
        if self._settings.distance == "learned":
            before, after = (
                self.moves[rollout.node[i][..., None], self.column[goal]] for i in ends
            )
            nearer = torch.where(before_m > self.blind_m[goal], before - after, nearer)
        return nearer.clamp(-1, 1).float()

    def shaped(self, rollout: Rollout, discount: float) -> tuple[Tensor, Tensor]:
        """Rewards to add to the task's, which are never positive, and discounts. Both `[T, B]`.

        The return stops on arrival, or the next goal's costs would count against reaching this one.
        """
        settings, goal = self._settings, rollout.goal_node[:-1]
        step = torch.arange(len(goal), device=goal.device)[:, None].expand_as(goal)
        progress = self.progress(rollout, step, goal[..., None])[..., 0]
        cost = settings.progress_cost * (1 - progress) + settings.idle_cost * ~rollout.moved
        is_near = (rollout.xy_m[1:] - self.xy_m[goal]).norm(dim=-1) <= self._radius_m
        arrived, has_goal = is_near | (rollout.goal_reward[1:] > 0), goal != NO_GOAL
        # Failing must be no way to escape the costs: it is charged as standing still for ever.
        for_ever = (settings.progress_cost + settings.idle_cost) / max(1 - discount, 0.01)
        cost += for_ever * (rollout.terminal[1:] & ~arrived)
        delivered = has_goal & arrived & (rollout.goal_node[1:] != goal)
        return -cost * has_goal, discount * ~delivered


def _thinned(xy_m: np.ndarray, most: int) -> np.ndarray:
    """One place from each square of a grid that leaves at `most` so many."""
    kept, side_m = xy_m, 10.0
    while len(kept) > most:
        kept, side_m = xy_m[np.unique(xy_m // side_m, axis=0, return_index=True)[1]], 1.1 * side_m
    return kept
