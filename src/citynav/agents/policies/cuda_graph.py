"""Launching a step's many small kernels as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARM_UP_CALLS = 3


class CudaGraph:
    """`function` for tensors shaped like `examples`. It must not branch on their values.

    It sees changes that are made in place to the weights that it reads.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]
    ) -> None:
        self._inputs = [example.clone() for example in examples]
        # Libraries choose kernels and allocate workspaces at first use, which cannot be captured.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                function(*self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        """Others would be cast or broadcast without a word: as uint8, -4 is 252."""
        pairs = zip(self._inputs, inputs, strict=True)
        return all((old.dtype, old.shape) == (new.dtype, new.shape) for old, new in pairs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for captured, given in zip(self._inputs, inputs, strict=True):
            captured.copy_(given)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
