"""An unroll's pass through the encoder on the CPU, forward and back."""

from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from citynav.agents.devices import autocast
from citynav.agents.policies.feature_cache import ViewIndex, encode
from citynav.learning.optimisers import add_gradients, trainable

_CHUNK_VIEWS = 512  # few enough for their maps to stay in the processor's cache


class Encoding:
    """In chunks that `pool`'s threads share out. With `reuse`, each distinct view goes once.

    Take a loss of `features` `[T, B, 256]` backward, then call `backward` to reach the encoder.
    """

    def __init__(
        self, encoder: nn.Module, views: Sequence[np.ndarray], pool: Executor, reuse: bool
    ) -> None:
        self._encoder, self._parameters, self._pool = encoder, trainable(encoder), pool
        if reuse:
            numbers, new = zip(*map(ViewIndex().add, views), strict=True)
            distinct, self._numbers = list(chain(*new)), torch.tensor(numbers)
        else:
            distinct = list(chain(*views))
            self._numbers = torch.arange(len(distinct)).view(len(views), -1)
        chunks = [distinct[i : i + _CHUNK_VIEWS] for i in range(0, len(distinct), _CHUNK_VIEWS)]
        self._chunks = list(pool.map(self._forward, chunks))
        self.features = torch.cat(self._chunks).detach()[self._numbers].requires_grad_()

    def backward(self) -> None:
        assert self.features.grad is not None
        each = self.features.grad.flatten(0, 1).float()
        summed = each.new_zeros(sum(map(len, self._chunks)), each.shape[1])
        summed.index_add_(0, self._numbers.flatten(), each)
        parts = self._pool.map(self._backward, self._chunks, summed.split(_CHUNK_VIEWS))
        add_gradients(self._parameters, parts)

    def _forward(self, views: list[np.ndarray]) -> Tensor:
        with autocast(torch.device("cpu")):
            return encode(self._encoder, views)

    def _backward(self, features: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient.to(features.dtype)
        return torch.autograd.grad(features, self._parameters, gradient, allow_unused=True)
