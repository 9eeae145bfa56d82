"""Auxiliary losses in the manner of the paper's heading loss, labelled by the agents' poses."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from citynav.agents.network import HIDDEN, CityNav, GoalPathway, Outputs
from citynav.city.graph import StreetGraph
from citynav.city.store import City
from citynav.envs.goals import NO_GOAL, GoalSettings
from citynav.envs.streets import BIN_DEG, FORWARD, HEADING_BINS
from citynav.learning.losses import label_loss
from citynav.learning.optimisers import trainable
from citynav.learning.rollouts import Rollout
from citynav.learning.shaping import RewardShaping
from citynav.settings import Settings

_MOST_PLACES = 512
_PLACE_RADII = 0.7  # the side of a square, in goal radii
_WAVES, _WAVE_RADII = 24, (20, 1)  # the longest and the shortest wavelength
_GOLDEN_ANGLE_RAD = 2.4
_HINDSIGHT_EVERY, _HINDSIGHT_GOALS = 2, 8  # steps, and goals at each


class AuxiliarySettings(Settings):
    place_cost: float = Field(default=1.0, ge=0)
    """Weight of naming the agent's place, from the features and from the goal LSTM."""
    view_cost: float = Field(default=1.0, ge=0)
    """Weight of telling from the features the heading, the next move and whether forward moves."""
    direction_cost: float = Field(default=1.0, ge=0)
    """Weight of naming the straight line to the goal, from the goal pathway's message."""
    progress_cost: float = Field(default=5.0, ge=0)
    """Weight of telling from that message whether the next move leads nearer; needs `shaping`."""
    hindsight_cost: float = Field(default=2.0, ge=0)
    """Multiplies those two, for single views and other goals of the batch."""


class AuxiliaryLosses(nn.Module):
    """For one city. No acting agent uses its heads.

    Cities share the `direction` head, so that their pathways send the policy like messages. For
    each of 16 sectors it says whether the goal lies there, and whether a move there leads nearer.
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
        """Each `[T, B]`, or with fewer rows."""
        node, facing_deg = rollout.node[:-1], rollout.bearing_deg[:-1]
        step, will_move = _next_move(rollout)
        move = _sectors(_bearing_deg(rollout.xy_m.diff(dim=0)).gather(0, step) - facing_deg)

        def goal_losses(rows: slice, goal: Tensor, message: Tensor) -> dict[str, Tensor]:
            """For goals `[S, B, G]` at those rows, and the pathway's message about each."""
            offset_m = self.xy_m[goal] - rollout.xy_m[:-1][rows, :, None]
            counts = (goal != NO_GOAL) & (offset_m.norm(dim=-1) > self._radius_m)
            direction = _sectors(_bearing_deg(offset_m) - facing_deg[rows, :, None])
            straight, leads_nearer = self.direction(message).chunk(2, dim=-1)
            terms = {"direction": _cross_entropy(straight, direction)}
            if shaping:
                logit = (leads_nearer * move[rows, :, None]).sum(dim=-1)
                nearer = (shaping.progress(rollout, step[rows], goal) + 1) / 2
                terms["progress"] = _binary_cross_entropy(logit, nearer) * will_move[rows, :, None]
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
                "view_blocked": _binary_cross_entropy(moves[..., 0], rollout.moved) * tried,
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
        hidden = pathway.first_glance(
            outputs.features[rows].flatten(0, 1), code, asked.flatten(0, 1)
        )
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


def _waves(xy_radii: np.ndarray) -> np.ndarray:
    angle_rad = _GOLDEN_ANGLE_RAD * np.arange(_WAVES)
    across = xy_radii @ np.stack([np.cos(angle_rad), np.sin(angle_rad)])
    phase_rad = 2 * np.pi * across / np.geomspace(*_WAVE_RADII, _WAVES)
    return np.hstack([np.cos(phase_rad), np.sin(phase_rad)]).astype(np.float32)


def _next_move(rollout: Rollout) -> tuple[Tensor, Tensor]:
    """The first step from each on that moves, and whether the trip has one here. Both `[T, B]`."""
    moved = rollout.moved
    steps = torch.arange(len(moved), device=moved.device)[:, None]
    ends = torch.where(moved | rollout.first[1:], steps, len(moved) - 1)
    step = ends.flip(0).cummin(dim=0).values.flip(0)
    return step, moved.gather(0, step)


def _bearing_deg(offset_m: Tensor) -> Tensor:
    return torch.atan2(offset_m[..., 0], offset_m[..., 1]).rad2deg()


def _sectors(angle_deg: Tensor) -> Tensor:
    """`[..., 16]`: each angle, shared between the two sectors on either side of it."""
    centres, half = torch.arange(HEADING_BINS, device=angle_deg.device), HEADING_BINS / 2
    apart = (angle_deg.float()[..., None] / BIN_DEG - centres + half) % HEADING_BINS - half
    return (1 - apart.abs()).clamp(min=0)


def _cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return -(logits.float().log_softmax(-1) * probabilities).sum(dim=-1)


def _binary_cross_entropy(logit: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        logit.float(), target.float(), reduction="none"
    )
