"""Turning another day's descriptor back into one of the days that the agent trained on."""

import torch
from torch import Tensor, nn

from citynav.perception.place_index import RECALL_SHARPNESS, RECALLED, PlaceIndex


class ViewMemory(nn.Module):
    """The descriptors of one city's training views, grouped by likeness. It is frozen.

    It holds no position, bearing or link. A perceptron that is given raw descriptors learns cues
    that hold for one day only, such as which walls the sun lights. Behind this, those cues hold.
    """

    centroids: Tensor
    start: Tensor
    vectors: Tensor  # int8 [M, 128]

    def __init__(self, centroids: Tensor, start: Tensor, vectors: Tensor) -> None:
        super().__init__()
        self._index = PlaceIndex.of(*(each.cpu().numpy() for each in (centroids, start, vectors)))
        for name, tensor in {"centroids": centroids, "start": start, "vectors": vectors}.items():
            self.register_buffer(name, tensor)

    def forward(self, descriptors: Tensor) -> Tensor:
        """`PlaceIndex.recall` of `[B, 128]`. On a GPU, or exported, it compares with every view."""
        if descriptors.is_cpu and not torch.compiler.is_exporting():
            return torch.from_numpy(self._index.recall(descriptors.numpy()))
        return self.exhaustively(descriptors)

    def exhaustively(self, descriptors: Tensor) -> Tensor:
        with torch.autocast(descriptors.device.type, enabled=False):
            known = nn.functional.normalize(self.vectors.float())
            similarity, rows = (descriptors @ known.T).topk(RECALLED)
            return ((RECALL_SHARPNESS * similarity).softmax(-1)[:, None] @ known[rows])[:, 0]
