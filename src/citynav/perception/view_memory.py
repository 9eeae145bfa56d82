"""A memory layer: what was learned about the training views, found again by their looks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.perception.place_index import RECALL_SHARPNESS, RECALLED, PlaceIndex


class ViewMemory(nn.Module):
    """The descriptors of one city's training views, grouped by likeness, with a value for each.

    The values are codes that the survey has learned, or else the descriptors themselves. A
    perceptron that is given raw descriptors learns cues that hold for one day only, such as which
    walls the sun lights. Behind this, it meets only what it knows.
    """

    centroids: Tensor
    start: Tensor
    vectors: Tensor  # int8 [M, 128]
    codes: Tensor | None  # likewise

    def __init__(
        self, centroids: Tensor, start: Tensor, vectors: Tensor, codes: Tensor | None = None
    ) -> None:
        super().__init__()
        self._index = PlaceIndex.of(*(each.cpu().numpy() for each in (centroids, start, vectors)))
        if codes is not None and (codes.dtype, codes.shape) != (vectors.dtype, vectors.shape):
            raise ValueError("its codes do not fit its index")
        buffers = {"centroids": centroids, "start": start, "vectors": vectors, "codes": codes}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @property
    def values(self) -> Tensor:
        return self.vectors if self.codes is None else self.codes

    def forward(self, descriptors: Tensor) -> Tensor:
        """`PlaceIndex.recall` of `[B, 128]`. On a GPU, or exported, it compares with every view."""
        if descriptors.is_cpu and not torch.compiler.is_exporting():
            return torch.from_numpy(self._index.recall(descriptors.numpy(), self.values.numpy()))
        return self.exhaustively(descriptors)

    def exhaustively(self, descriptors: Tensor) -> Tensor:
        with torch.autocast(descriptors.device.type, enabled=False):
            known = functional.normalize(self.vectors.float())
            similarity, rows = (descriptors @ known.T).topk(RECALLED)
            values = functional.normalize(self.values[rows].float(), dim=-1)
            return ((RECALL_SHARPNESS * similarity).softmax(-1)[:, None] @ values)[:, 0]
