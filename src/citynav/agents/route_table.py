"""The route tables that stored runs hold: which way to go from each remembered view.

They were fitted to the oracle's routes. No present method trains one.
"""

import torch
from torch import Tensor, nn

from citynav.perception.retrieval import Recalled

TURN_SECTORS = 32  # clockwise from straight ahead
TURN_UNITS = 256  # of a full circle
_AXES_GAIN = 3.0


class GoalFeatures(nn.Module):
    """R numbers for a goal code: its main axes, random waves along them, and a 1.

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
        """`[..., R]` of codes `[..., K]`."""
        main = (goal - self.mean) @ self.axes
        waves = (main @ self.waves + self.phases).cos() * (2 / len(self.phases)) ** 0.5
        return torch.cat(
            [_AXES_GAIN * main, _AXES_GAIN * waves, torch.ones_like(main[..., :1])], -1
        )


class RouteTable(nn.Module):
    """For one city. Each way out of a place scores a goal by a dot product with its features.

    It holds no positions, and not where a way leads. Each of the memory's M views lists the ways
    that start where it was taken, and the turn that each needs.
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
        """Of its `state_dict`."""
        own = {name: value for name, value in tensors.items() if "." not in name}
        rest = {name.partition(".")[2]: tensors[name] for name in tensors.keys() - own}
        return cls(GoalFeatures(**rest), **own)

    def way_logits(self, ways: Tensor, goal: Tensor) -> Tensor:
        """`[B, W]`, for rows `ways` `[B, W]` and goal codes `[B, K]`."""
        with torch.autocast(goal.device.type, enabled=False):
            rows = self.scores.index_select(0, ways.flatten() % len(self.scores))
            features = self.goal_features(goal)[:, None]
            return (features @ rows.unflatten(0, ways.shape).mT)[:, 0]

    def forward(self, recalled: Recalled, goal: Tensor) -> Tensor:
        """The advice `[B, 32]`: the chance that the way to the goal lies in each sector."""
        ways, turns = self.view_ways[recalled.rows].long(), self.view_turns[recalled.rows].long()
        logits = self.way_logits(ways.flatten(1), goal).unflatten(1, ways.shape[1:])
        votes = (logits.softmax(-1) * recalled.weights[..., None]).flatten(1)
        by_turn = votes.new_zeros(votes.shape[0], TURN_UNITS).scatter_add(
            1, turns.flatten(1), votes
        )
        with torch.autocast(goal.device.type, enabled=False):
            return by_turn @ self._sectors


def _sector_shares() -> Tensor:
    """`[256, 32]`: each turn is shared between the two sectors on either side of it."""
    apart = torch.arange(TURN_UNITS)[:, None] * TURN_SECTORS / TURN_UNITS - torch.arange(
        TURN_SECTORS
    )
    half = TURN_SECTORS / 2
    return (1 - ((apart + half) % TURN_SECTORS - half).abs()).clamp(min=0)
