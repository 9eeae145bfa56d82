"""From what a GridWorld agent sees to features."""

import torch
from torch import Tensor, nn

from citynav.envs.grid.board import Board
from citynav.perception.encoders import Encoder, working_dtype


class GridEncoder(Encoder):
    """One layer over a one-hot code of each number, since a cell's 9 is not more than its 8."""

    def __init__(self, board: Board) -> None:
        super().__init__((board.surroundings_size,))
        self._values = board.surroundings_values
        self.linear = nn.Linear(board.surroundings_size * len(self._values), self.out_features)

    def forward(self, surroundings: Tensor) -> Tensor:
        """Features `[B, 256]` of whole numbers `[B, S]`."""
        values = torch.arange(self._values.start, self._values.stop, device=surroundings.device)
        one_hot = (surroundings[..., None] == values).flatten(1)
        return self.linear(one_hot.to(working_dtype(surroundings))).relu()
