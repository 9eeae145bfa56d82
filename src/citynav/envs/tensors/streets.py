"""The rules of motion, for tensors of poses."""

import numpy as np
import torch
from torch import Tensor

from citynav.envs.streets import FORWARD_CONE_DEG, Exits


class TensorStreets:
    """Each node's exits, padded to the same number E."""

    def __init__(self, exits: Exits, device: torch.device) -> None:
        rows = padded_rows(exits)
        self._takes_nearest = exits.takes_nearest
        self.rows = torch.tensor(rows, device=device)
        self._end = torch.tensor(np.append(exits.node, 0)[rows], device=device)
        self._bearing_deg = torch.tensor(np.append(exits.bearing_deg, np.nan)[rows], device=device)

    def taken(self, node: Tensor, bearing_deg: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the E exits of `node` `[...]` forward takes at each `bearing_deg` `[..., H]`.

        The second is false where it takes none. Both are `[..., H]`.
        """
        off_deg = self._bearing_deg[node][..., None, :] - bearing_deg[..., None]
        off_deg = (off_deg - 360 * (off_deg / 360).round()).abs()
        in_cone = off_deg < FORWARD_CONE_DEG / 2
        rank = torch.zeros_like(off_deg) if self._takes_nearest else off_deg
        least, way = rank.masked_fill(~in_cone, torch.inf).min(dim=-1)
        return way, least.isfinite()

    def ahead(self, node: Tensor, bearing_deg: Tensor) -> Tensor:
        """Where forward leads, `[B]`."""
        way, is_open = self.taken(node, bearing_deg[:, None])
        return torch.where(is_open, self._end[node].gather(1, way), node[:, None])[:, 0]


def padded_rows(exits: Exits) -> np.ndarray:
    """`[N, E]`: each node's rows among the exits, and then -1."""
    rows = exits.start[:-1, None] + np.arange(max(np.diff(exits.start).max(), 1))
    return np.where(rows < exits.start[1:, None], rows, -1)
