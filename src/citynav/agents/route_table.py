"""The route tables of older runs, which say which way to go from each stored view.

They were fitted to the oracle's routes. No present method trains one.
"""

import torch
from torch import Tensor, nn

from citynav.perception.retrieval import Retrieved

TURN_SECTORS = 32  # clockwise from straight ahead
_TURN_UNITS = 256  # of a full circle
_AXES_GAIN = 3.0


class GoalFeatures(nn.Module):
    """Expands a goal code into R features: its principal axes, random waves along them, and a 1.

    Every kind of code is scaled to the same length first, however many numbers it has.
    """

    mean: Tensor  # [K]
    axes: Tensor  # [K, A]
    waves: Tensor  # [A, W]
    phases: Tensor  # [W]

    def __init__(self, mean: Tensor, axes: Tensor, waves: Tensor, phases: Tensor) -> None:
        super().__init__()
        fits = (axes.shape, waves.shape) == ((*mean.shape, len(waves)), (len(waves), *phases.shape))
        floats = all(each.dtype == torch.float32 for each in (mean, axes, waves, phases))
        if not (fits and floats and mean.dim() == phases.dim() == 1 and len(phases)):
            raise ValueError("the parts of its goal features do not fit together")
        for name, tensor in {"mean": mean, "axes": axes, "waves": waves, "phases": phases}.items():
            self.register_buffer(name, tensor)

    @property
    def size(self) -> int:
        return sum(self.waves.shape) + 1

    def forward(self, goal: Tensor) -> Tensor:
        """The features `[..., R]` of goal codes `[..., K]`."""
        main = (goal - self.mean) @ self.axes
        waves = (main @ self.waves + self.phases).cos() * (2 / len(self.phases)) ** 0.5
        return torch.cat(
            [_AXES_GAIN * main, _AXES_GAIN * waves, torch.ones_like(main[..., :1])], -1
        )


class RouteTable(nn.Module):
    """Scores each directed edge of one city for a goal, by a dot product with the goal's features.

    The stored tensors call an edge a way. Each of the memory's M views lists the E edges that
    start where it was taken, and the turn that each needs. No positions are held.
    """

    view_ways: Tensor  # int32 [M, E], rows of `scores`; -1 pads
    view_turns: Tensor  # uint8 [M, E], clockwise in 256ths of a circle
    scores: Tensor  # [ways + 1, R]; the last row is the padding's

    def __init__(
        self, goal_features: GoalFeatures, view_ways: Tensor, view_turns: Tensor, scores: Tensor
    ) -> None:
        super().__init__()
        fits = view_ways.shape == view_turns.shape and scores.shape[1:] == (goal_features.size,)
        dtypes = view_ways.dtype, view_turns.dtype, scores.dtype
        fits &= view_ways.dim() == 2 and dtypes == (torch.int32, torch.uint8, torch.float32)
        if not (fits and len(scores) and -1 <= view_ways.min() <= view_ways.max() < len(scores)):
            raise ValueError("the parts of its route table do not fit together")
        self.goal_features = goal_features
        buffers = {"view_ways": view_ways, "view_turns": view_turns, "scores": scores}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.register_buffer("_sectors", _sector_shares(), persistent=False)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "RouteTable":
        """Build a route table from its `state_dict`."""
        own = {name: value for name, value in tensors.items() if "." not in name}
        rest = {name.partition(".")[2]: tensors[name] for name in tensors.keys() - own}
        return cls(GoalFeatures(**rest), **own)

    def forward(self, retrieved: Retrieved, goal: Tensor) -> Tensor:
        """The advice `[B, 32]`: the probability that the way to the goal lies in each sector."""
        ways, turns = self.view_ways[retrieved.rows].long(), self.view_turns[retrieved.rows].long()
        with torch.autocast(goal.device.type, enabled=False):
            rows = self.scores.index_select(0, ways.flatten() % len(self.scores))
            rows = rows.unflatten(0, ways.flatten(1).shape)
            logits = (self.goal_features(goal)[:, None] @ rows.mT)[:, 0]
        probability = logits.unflatten(1, ways.shape[1:]).softmax(-1)
        votes = (probability * retrieved.weights[..., None]).flatten(1)
        by_turn = votes.new_zeros(votes.shape[0], _TURN_UNITS)
        with torch.autocast(goal.device.type, enabled=False):
            return by_turn.scatter_add(1, turns.flatten(1), votes) @ self._sectors


def _sector_shares() -> Tensor:
    """`[256, 32]`: each turn is shared between the two sectors on either side of it."""
    turn = torch.arange(_TURN_UNITS)[:, None] * TURN_SECTORS / _TURN_UNITS
    apart, half = turn - torch.arange(TURN_SECTORS), TURN_SECTORS / 2
    return (1 - ((apart + half) % TURN_SECTORS - half).abs()).clamp(min=0)
