"""A node's descriptors at all 32 bearings, from the backbone's work at only some of them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from citynav.perception.descriptor import Descriptor
from citynav.perception.features import BEARINGS

_RIDGE = 1e-3


class BearingInterpolation:
    """For views at every `gap`th bearing. Those on either side of a bearing show between them what
    it does, in other cells. Least squares finds which cells make up each of its regions.

    It is fitted to `panoramas`: each a node's views `[32, H, W, 3]`, clockwise from north.
    """

    @torch.no_grad()
    def __init__(self, descriptor: Descriptor, gap: int, panoramas: Iterable[Tensor]) -> None:
        self._descriptor, self.gap = descriptor, gap
        pairs, wanted = [], []
        for cells in map(descriptor.cells, panoramas):
            pooled = cells @ descriptor.pooling
            pairs.append(torch.cat([cells, cells.roll(-gap, 0)], -1))
            wanted.append(torch.cat([pooled.roll(-turn, 0) for turn in range(gap)], -1))
        given, target = torch.cat(pairs), torch.cat(wanted)
        mean = given.mean(dim=0)
        spread = given.sub_(mean).flatten(0, 1)
        normal = spread.T @ spread
        normal.diagonal().add_(_RIDGE)
        self._mixing = torch.linalg.solve(normal, spread.T @ target.flatten(0, 1))
        self._offset = target.mean(dim=0) - mean @ self._mixing

    def __call__(self, views: Tensor) -> Tensor:
        """Descriptors `[nodes * 32, 128]` of `views` `[nodes * 32 / gap, H, W, 3]`."""
        cells = torch.cat([self._descriptor.cells(part) for part in views.split(BEARINGS)])
        cells = cells.unflatten(0, (-1, BEARINGS // self.gap))
        pooled = torch.cat([cells, cells.roll(-1, 1)], -1) @ self._mixing + self._offset
        by_turn = pooled.unflatten(-1, (self.gap, -1)).movedim(-2, 2)
        return self._descriptor.project(by_turn.flatten(0, 2).flatten(1))
