"""Several learners that train one model, started by torchrun."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from citynav.errors import CitynavError


class LearnerLeftError(CitynavError):
    """The model is still as it was after the last update."""


class Team:
    """This process's place among the learners. Alone, every exchange leaves things as they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0)) if self.size > 1 else 0

    @contextmanager
    def meeting(self, purpose: str) -> Iterator[None]:
        """Exchanges happen within one. Every learner must come, for the same `purpose`."""
        if self.size == 1:
            yield
            return
        try:
            store, _, _ = next(distributed.rendezvous("env://"))
        except ValueError as error:
            raise CitynavError(f"WORLD_SIZE is set, but not by torchrun: {error}") from error
        # torchrun's store outlives each meeting, and each attempt.
        prefix = f"citynav/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        with _exchanging():
            distributed.init_process_group(
                "nccl" if self._device.type == "cuda" else "gloo",
                store=distributed.PrefixStore(prefix, store),
                rank=self.rank,
                world_size=self.size,
            )
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def follow_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the first learner's."""
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().to(self._device).contiguous()
            with _exchanging():
                distributed.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def bytes_of_first(self, data: bytes) -> bytes:
        length = torch.tensor([len(data)])
        self.follow_first([length])
        buffer = np.zeros(int(length), np.uint8)
        buffer[: len(data)] = np.frombuffer(data, np.uint8)[: len(buffer)]
        self.follow_first([torch.from_numpy(buffer)] if len(buffer) else [])
        return buffer.tobytes()

    def total(self, *numbers: float) -> list[float]:
        """Each summed over the learners."""
        summed = torch.tensor(numbers, dtype=torch.float64)
        self._sum([summed])
        return summed.tolist()

    def pool_gradients(self, optimiser: torch.optim.Optimizer) -> None:
        """Have each step apply the sum of all learners' gradients.

        Losses add up over a batch, so that is one learner's step on all their batches together.
        """
        parameters = optimiser.param_groups[0]["params"]
        optimiser.register_step_pre_hook(
            lambda *_: self._sum([each.grad for each in parameters if each.grad is not None])
        )

    def _sum(self, tensors: list[Tensor]) -> None:
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]).to(self._device)
        with _exchanging():
            distributed.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LearnerLeftError("another learner has stopped, or cannot be reached") from error
