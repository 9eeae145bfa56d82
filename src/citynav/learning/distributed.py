"""Several learners that train one model, started by torchrun."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from citynav.agents.checkpoint import save_checkpoint
from citynav.agents.devices import pick_device
from citynav.agents.weights import Weights
from citynav.envs.seeding import Stream, stream_seed
from citynav.errors import CitynavError
from citynav.learning.config import Layer, RunConfig
from citynav.learning.preparation import check_cities
from citynav.learning.run import Run, check_same_cities, open_run, write_config
from citynav.settings import validate


class LearnerLeftError(CitynavError):
    """Another learner stopped. The model is still as it was after the last update."""


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


class ProcessGroup:
    """This process's place among the learners. With one learner, every exchange does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nccl: Any = None  # the NCCL group, if there is one
        self.size = world_size()
        self.rank = int(os.environ.get("RANK", 0)) if self.size > 1 else 0

    @contextmanager
    def joined(self, purpose: str) -> Iterator[None]:
        """The context for exchanges. Every learner must enter it, with the same `purpose`."""
        if self.size == 1:
            yield
            return
        try:
            store, _, _ = next(distributed.rendezvous("env://"))
        except ValueError as error:
            raise CitynavError(f"WORLD_SIZE is set, but not by torchrun: {error}") from error
        # torchrun's store outlives each process group, and each attempt.
        prefix = f"citynav/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = distributed.PrefixStore(prefix, store)
        with _exchanging():
            distributed.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.size
            )
        try:
            self._parted = False
            # NCCL needs a GPU each, and does not notice a lost peer: it only takes gradients.
            local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            has_gpu = self._device.type == "cuda" and local <= torch.cuda.device_count()
            if self.total(has_gpu) == [self.size]:
                self._nccl = distributed.new_group(backend="nccl")
            yield
            if not self._parted:
                with suppress(LearnerLeftError):
                    self.total(1)  # the others count leavers before each step
        finally:
            self._nccl = None
            distributed.destroy_process_group()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the first learner's."""
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().cpu().contiguous()
            with _exchanging():
                distributed.broadcast(dense.view(-1).view(torch.uint8), 0)  # gloo has no int16
            tensor.detach().copy_(dense)

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Send the first learner's `data` to all. `broadcast_object_list` would unpickle it."""
        length = torch.tensor([len(data)])
        self.broadcast([length])
        buffer = torch.frombuffer(bytearray(data).ljust(int(length) + 1), dtype=torch.uint8)
        self.broadcast([buffer])
        return buffer[:-1].numpy().tobytes()

    def total(self, *numbers: float) -> list[float]:
        """Each number, summed over the learners."""
        summed = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            with _exchanging():
                distributed.all_reduce(summed)
        return summed.tolist()

    def sum_gradients(self, optimiser: torch.optim.Optimizer) -> None:
        """Have each step apply the sum of all learners' gradients.

        Losses add up over a batch, so that is one learner's step on all their batches together.
        """
        if self.size > 1:
            parameters = optimiser.param_groups[0]["params"]
            optimiser.register_step_pre_hook(lambda *_: self._all_reduce_gradients(parameters))

    def _all_reduce_gradients(self, parameters: list[Tensor]) -> None:
        if self.total(0) != [0]:
            self._parted = True
            raise LearnerLeftError("another learner has stopped")
        gradients = [each.grad for each in parameters if each.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat = flat if self._nccl else flat.cpu()
        with _exchanging():
            distributed.all_reduce(flat, group=self._nccl)
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LearnerLeftError("another learner has stopped, or cannot be reached") from error


@contextmanager
def learners_run(prepare: Callable[[], Run], cities: tuple[str, ...]) -> Iterator[Run]:
    """Give each learner its run: the first calls `prepare`, and the others get reseeded copies.

    `cities`, if given, are where this host keeps them.
    """
    learners = ProcessGroup(torch.device("cpu"))
    if learners.size == 1:
        yield prepare()
        return
    with tempfile.TemporaryDirectory(prefix="citynav-learner-") as scratch:
        with learners.joined("run"):
            run = prepare() if learners.rank == 0 else None
            summary = json.loads(learners.broadcast_bytes(run.summary().encode() if run else b""))
            saved = learners.broadcast_bytes(
                run.checkpoint.to_bytes() if run and run.checkpoint else b""
            )
            run = run or _copy(Path(scratch), summary, saved, learners.rank, cities)
            learners.total(0)  # so that nobody starts unless all can
        yield run


def _copy(folder: Path, summary: Layer, saved: bytes, rank: int, cities: tuple[str, ...]) -> Run:
    own = {
        "seed": stream_seed(summary["config"]["seed"], Stream.LEARNERS, rank),
        "cities": check_same_cities(cities or summary["config"]["cities"], summary["fingerprints"]),
    }
    write_config(folder, validate(RunConfig, summary["config"] | own))
    if saved:
        save_checkpoint(folder, Weights.from_bytes(saved))
    run = open_run(folder)
    check_cities(run, run.open_cities())
    pick_device(run.config.device)
    return run
