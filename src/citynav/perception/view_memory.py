"""A memory layer: what was learned about the training views, found again by their looks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.perception.place_index import FEW_LISTS, RECALL_SHARPNESS, RECALLED, PlaceIndex


class Recalled(NamedTuple):
    """The training views that B new ones look most like."""

    rows: Tensor  # [B, 16], of the memory
    weights: Tensor  # [B, 16], which add up to 1


class ViewMemory(nn.Module):
    """The descriptors of one city's training views, grouped by likeness, with a value for each.

    The values are `codes` of what the views show, or else the descriptors themselves. A
    perceptron that is given raw descriptors learns cues that hold for one day only, such as which
    walls the sun lights. Behind this, it meets only what it knows.
    """

    centroids: Tensor
    start: Tensor
    vectors: Tensor  # int8 [M, 128]
    codes: Tensor | None  # int8 [M, at most 128]

    def __init__(
        self, centroids: Tensor, start: Tensor, vectors: Tensor, codes: Tensor | None = None
    ) -> None:
        super().__init__()
        self._index = PlaceIndex.of(*(each.cpu().numpy() for each in (centroids, start, vectors)))
        if not len(vectors):
            raise ValueError("its memory is empty")
        if codes is not None and (
            vectors[:, : codes.shape[-1]].shape != codes.shape or codes.dtype != torch.int8
        ):
            raise ValueError("its codes do not fit its index")
        buffers = {"centroids": centroids, "start": start, "vectors": vectors, "codes": codes}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @property
    def values(self) -> Tensor:
        return self.vectors if self.codes is None else self.codes

    def forward(self, descriptors: Tensor) -> Tensor:
        """A blend `[B, 128]` of the values of the views most like `descriptors` `[B, 128]`."""
        return self.blend(self.find(descriptors))

    def find(self, descriptors: Tensor, lists: int = FEW_LISTS) -> Recalled:
        """In so many of the index's `lists`. On a GPU, or exported, it compares with every view."""
        if descriptors.is_cpu and not torch.compiler.is_compiling():
            found = self._index.nearest(descriptors.numpy(), lists)
            rows, similarity = map(torch.from_numpy, found)
            return Recalled(rows, (RECALL_SHARPNESS * similarity).softmax(-1))
        return self.find_exhaustively(descriptors)

    def find_exhaustively(self, descriptors: Tensor) -> Recalled:
        with torch.autocast(descriptors.device.type, enabled=False):
            known = functional.normalize(self.vectors.float())
            similarity, rows = (descriptors @ known.T).topk(RECALLED)
            return Recalled(rows, (RECALL_SHARPNESS * similarity).softmax(-1))

    def blend(self, recalled: Recalled) -> Tensor:
        """The values count as unit vectors. The more they differ, the shorter the blend is."""
        with torch.autocast(recalled.rows.device.type, enabled=False):
            values = self.values[recalled.rows].float()
            weights = recalled.weights / values.norm(dim=-1).clamp(min=1e-9)
            blend = (weights[:, None] @ values)[:, 0]
        return functional.pad(blend, (0, self.vectors.shape[1] - blend.shape[1]))
