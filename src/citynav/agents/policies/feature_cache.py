"""Encoding a view once, however often an agent that turns on the spot sees it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128_intdigest

_SIZE_STEP = 16


class ViewIndex:
    """Numbers views by their contents, in the order in which they first come."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, views: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
        """The number of each of `views` `[B, ...]`, and those of them that are new."""
        numbers, new = [], []
        for view in np.ascontiguousarray(views):
            count = len(self._numbers)
            numbers.append(self._numbers.setdefault(xxh3_128_intdigest(view.data), count))
            if numbers[-1] == count:
                new.append(view)
        return numbers, new


def encode(encoder: nn.Module, views: Sequence[np.ndarray]) -> Tensor:
    """Features `[N, 256]`. The batch is padded, since each new size has its kernels compiled."""
    padded = np.stack([*views, *[views[0]] * (-len(views) % _SIZE_STEP)])
    return encoder(torch.from_numpy(padded))[: len(views)]


class FeatureCache:
    """Stands for an encoder on the CPU, for as long as its weights stay as they are."""

    def __init__(self, encoder: nn.Module, capacity: int = 2**15) -> None:
        self._encoder, self._capacity = encoder, capacity
        self._index = ViewIndex()
        self._features: Tensor | None = None

    def clear(self) -> None:
        self._index = ViewIndex()

    def __call__(self, views: np.ndarray) -> Tensor:
        """Features `[B, 256]` of `views` `[B, ...]`."""
        if len(self._index) + len(views) > self._capacity:
            self.clear()
        numbers, new = self._index.add(views)
        if new:
            features = encode(self._encoder, new)
            if self._features is None:
                self._features = features.new_empty(self._capacity, features.shape[1])
            self._features[len(self._index) - len(new) : len(self._index)] = features
        assert self._features is not None
        return self._features.index_select(0, torch.tensor(numbers))
