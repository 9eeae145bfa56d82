"""What IMPALA learns from the agents' poses alone: shaped rewards and auxiliary losses."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from torch import Tensor, nn

from citynav.agents.network import HIDDEN, CityNav, GoalPathway, Outputs
from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.goals import NO_GOAL, GoalSettings, goal_nodes
from citynav.envs.world import BIN_DEG, FORWARD, HEADING_BINS
from citynav.learning.losses import binary_loss, label_loss
from citynav.learning.optimisers import trainable
from citynav.learning.rollouts import Rollout
from citynav.settings import Settings

_MOST_ESTIMATES = 2**25
# Until a route is found, an estimate is longer than any, and grows steeply with the straight line.
_UNKNOWN_MOVES, _UNKNOWN_DETOUR, _MOST_MOVES = 10_000, 8.0, 30_000
_MOST_PLACES = 512
_PLACE_RADII = 0.7  # the side of a square, in goal radii
_WAVES, _WAVE_RADII = 24, (20, 1)  # the longest and the shortest wavelength
_GOLDEN_ANGLE_RAD = 2.4
_HINDSIGHT_EVERY, _HINDSIGHT_GOALS = 2, 8  # steps, and goals at each


class ShapingSettings(Settings):
    distance: Literal["learned", "straight"] = "learned"
    """Distance to the goal: `learned` from the agents' moves, or the `straight` line."""
    progress_cost: float = Field(default=1.0, ge=0)
    """Cost of a step that gets no nearer. A step away costs double."""
    idle_cost: float = Field(default=0.5, ge=0)
    """Further cost of a step without a move, which discourages spinning."""


class AuxiliarySettings(Settings):
    place_cost: float = Field(default=1.0, ge=0)
    """Weight of predicting the agent's place, from the features and from the goal LSTM."""
    view_cost: float = Field(default=1.0, ge=0)
    """Weight of predicting heading, next move and blocked steps from the features."""
    direction_cost: float = Field(default=1.0, ge=0)
    """Weight of predicting the straight line to the goal, from the bottleneck."""
    progress_cost: float = Field(default=5.0, ge=0)
    """Weight of predicting whether the next move leads nearer; needs `shaping`."""
    hindsight_cost: float = Field(default=2.0, ge=0)
    """Multiplies `direction_cost` and `progress_cost` for hindsight goals."""


class RewardShaping(nn.Module):
    """Charges for each step that brings an agent no nearer to its goal, in one city.

    `moves` `[N, G]` estimates the moves from each place to each of G goals. Every move that an
    agent makes is a temporal-difference update of all G at once, whichever goal it was after
    (Kaelbling, 1993). In a large city, nearby goals share one estimate. No acting agent has it.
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
        moves = moves.clamp_(max=_MOST_MOVES).short().masked_fill_(arrived, 0)
        self.register_buffer("moves", moves)

    def learn(self, rollout: Rollout) -> None:
        """Update `moves` from the last step to the first, so that each update feeds the next."""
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


class AuxiliaryLosses(nn.Module):
    """Losses like the paper's heading loss, for one city. No acting agent uses their heads.

    Cities share the `direction` head, so that their pathways send the policy similar messages. For
    each of 16 sectors it predicts if the goal lies there, and if a move there leads nearer.
    """

    xy_m: Tensor  # [N, 2]
    place: Tensor  # [N], the square that each node lies in
    waves: Tensor  # [N, 48], sinusoids of its position, by which nearby places are alike

    def __init__(
        self,
        network: CityNav,
        direction: nn.Module,
        city: City,
        task: GoalSettings,
        settings: AuxiliarySettings,
    ) -> None:
        super().__init__()
        graph, radius_m = city.graph, task.goal_radius_m
        place = place_cells(graph, _PLACE_RADII * radius_m)
        labels = {"xy_m": graph.xy_m, "place": place, "waves": _waves(graph.xy_m / radius_m)}
        for name, values in labels.items():
            self.register_buffer(name, torch.tensor(values))
        self._place_sizes = [int(place.max()) + 1, 2 * _WAVES]
        self._view_sizes = [sum(self._place_sizes), HEADING_BINS, HEADING_BINS, 1]
        self.direction, self._radius_m = direction, radius_m
        self._has_hindsight = settings.hindsight_cost > 0
        self.heads = nn.ModuleDict({"state": nn.Linear(HIDDEN, sum(self._place_sizes))})
        if trainable(network.encoder):
            self.heads["view"] = nn.Linear(network.encoder.out_features, sum(self._view_sizes))
        self.costs = {
            "place": settings.place_cost / 2,
            "view_place": settings.place_cost,
            **dict.fromkeys(["view_heading", "view_move", "view_blocked"], settings.view_cost),
            "direction": settings.direction_cost,
            "progress": settings.progress_cost,
            "hindsight_direction": settings.hindsight_cost * settings.direction_cost,
            "hindsight_progress": settings.hindsight_cost * settings.progress_cost,
        }

    def forward(
        self,
        rollout: Rollout,
        outputs: Outputs,
        pathway: GoalPathway,
        shaping: RewardShaping | None,
    ) -> dict[str, Tensor]:
        """The loss terms, each `[T, B]`. The hindsight terms have fewer rows."""
        node, facing_deg = rollout.node[:-1], rollout.bearing_deg[:-1]
        step, will_move = _next_move(rollout)
        move = _sectors(_bearing_deg(rollout.xy_m.diff(dim=0)).gather(0, step) - facing_deg)

        def goal_losses(rows: slice, goal: Tensor, message: Tensor) -> dict[str, Tensor]:
            """The losses for goals `[S, B, G]` at those rows, from the message about each."""
            offset_m = self.xy_m[goal] - rollout.xy_m[:-1][rows, :, None]
            counts = (goal != NO_GOAL) & (offset_m.norm(dim=-1) > self._radius_m)
            direction = _sectors(_bearing_deg(offset_m) - facing_deg[rows, :, None])
            straight, leads_nearer = self.direction(message).chunk(2, dim=-1)
            terms = {"direction": _cross_entropy(straight, direction)}
            if shaping:
                logit = (leads_nearer * move[rows, :, None]).sum(dim=-1)
                nearer = (shaping.progress(rollout, step[rows], goal) + 1) / 2
                terms["progress"] = binary_loss(logit, nearer) * will_move[rows, :, None]
            return {name: (term * counts).mean(dim=-1) for name, term in terms.items()}

        own = rollout.goal_node[:-1, :, None], outputs.message[:-1, :, None]
        losses = goal_losses(slice(None), *own)
        losses["place"] = self._place_loss(self.heads["state"](outputs.goal_hidden[:-1]), node)
        if self._has_hindsight:
            rows = slice(None, len(node), _HINDSIGHT_EVERY)
            terms = goal_losses(rows, *self._relabelled(rollout, outputs, pathway, rows))
            losses |= {f"hindsight_{name}": term for name, term in terms.items()}
        if "view" in self.heads:
            guesses = self.heads["view"](outputs.features[:-1]).split(self._view_sizes, dim=-1)
            place, heading, next_move, moves = guesses
            tried = (rollout.action[:-1] == FORWARD) & ~rollout.first[1:]
            losses |= {
                "view_place": self._place_loss(place, node),
                "view_heading": _cross_entropy(heading, _sectors(facing_deg)),
                "view_move": _cross_entropy(next_move, move) * will_move,
                "view_blocked": binary_loss(moves[..., 0], rollout.moved) * tried,
            }
        return losses

    def _relabelled(
        self, rollout: Rollout, outputs: Outputs, pathway: GoalPathway, rows: slice
    ) -> tuple[Tensor, Tensor]:
        """Goals `[S, B, G]` of the rollout's agents, and the message for each from one view.

        Near ones are favoured, since it is the last streets of a trip that differ between goals.
        """
        goal, code = rollout.goal_node[-1], rollout.goal_code[-1]
        distance_m = (rollout.xy_m[rows, :, None] - self.xy_m[goal]).norm(dim=-1)
        by_distance = distance_m.masked_fill(distance_m <= self._radius_m, torch.inf).argsort()
        rank = torch.linspace(0, 1, _HINDSIGHT_GOALS, device=goal.device) ** 2 * 0.75 * len(goal)
        asked = by_distance[..., rank.long()]
        hidden = pathway.first_step(outputs.features[rows].flatten(0, 1), code, asked.flatten(0, 1))
        return goal[asked], pathway.bottleneck(hidden).unflatten(0, asked.shape[:2])

    def _place_loss(self, guess: Tensor, node: Tensor) -> Tensor:
        logits, waves = guess.float().split(self._place_sizes, dim=-1)
        error = (waves - self.waves[node]).square().mean(dim=-1)
        return label_loss(logits, self.place[node]) + 4 * error


def place_cells(graph: StreetGraph, side_m: float) -> np.ndarray:
    """The square that each node lies in, `[N]`. In a large city the squares are larger."""
    while (place := graph.cells(side_m)).max() >= _MOST_PLACES:
        side_m *= 1.2
    return place


def _thinned(xy_m: np.ndarray, most: int) -> np.ndarray:
    """Keep at `most` so many of the places: one from each square of a fine enough grid."""
    kept, side_m = xy_m, 10.0
    while len(kept) > most:
        kept, side_m = xy_m[np.unique(xy_m // side_m, axis=0, return_index=True)[1]], 1.1 * side_m
    return kept


def _waves(xy_radii: np.ndarray) -> np.ndarray:
    angle_rad = _GOLDEN_ANGLE_RAD * np.arange(_WAVES)
    across = xy_radii @ np.stack([np.cos(angle_rad), np.sin(angle_rad)])
    phase_rad = 2 * np.pi * across / np.geomspace(*_WAVE_RADII, _WAVES)
    return np.hstack([np.cos(phase_rad), np.sin(phase_rad)]).astype(np.float32)


def _next_move(rollout: Rollout) -> tuple[Tensor, Tensor]:
    """For each step, the next one that moves, and whether the trip has any. Both are `[T, B]`."""
    moved = rollout.moved
    steps = torch.arange(len(moved), device=moved.device)[:, None]
    ends = torch.where(moved | rollout.first[1:], steps, len(moved) - 1)
    step = ends.flip(0).cummin(dim=0).values.flip(0)
    return step, moved.gather(0, step)


def _bearing_deg(offset_m: Tensor) -> Tensor:
    return torch.atan2(offset_m[..., 0], offset_m[..., 1]).rad2deg()


def _sectors(angle_deg: Tensor) -> Tensor:
    """Soft labels `[..., 16]`, which share each angle between the two sectors beside it."""
    centres, half = torch.arange(HEADING_BINS, device=angle_deg.device), HEADING_BINS / 2
    apart = (angle_deg.float()[..., None] / BIN_DEG - centres + half) % HEADING_BINS - half
    return (1 - apart.abs()).clamp(min=0)


def _cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return -(logits.float().log_softmax(-1) * probabilities).sum(dim=-1)
