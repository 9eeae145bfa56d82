"""A run for each of several learners. Only the first one's is kept."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from citynav.agents.checkpoints.store import save_checkpoint
from citynav.agents.checkpoints.weights import Weights
from citynav.agents.devices import pick_device
from citynav.envs.seeding import Stream, stream_seed
from citynav.learning.distributed import ProcessGroup
from citynav.learning.runs.config import Layer, RunConfig
from citynav.learning.runs.folder import Run, check_same_cities, open_run, write_config
from citynav.learning.runs.preparation import check_cities
from citynav.settings import validate


@contextmanager
def learners_run(prepare: Callable[[], Run], cities: tuple[str, ...]) -> Iterator[Run]:
    """The first learner calls `prepare`. Each other gets a scratch copy with a seed of its own.

    `cities`, if given, are where this host keeps them.
    """
    learners = ProcessGroup(torch.device("cpu"))
    if learners.size == 1:
        yield prepare()
        return
    with tempfile.TemporaryDirectory(prefix="citynav-learner-") as scratch:
        with learners.joined("run"):
            run = prepare() if learners.rank == 0 else None
            told = json.loads(learners.broadcast_bytes(run.summary().encode() if run else b""))
            saved = learners.broadcast_bytes(
                run.checkpoint.to_bytes() if run and run.checkpoint else b""
            )
            run = run or _copy(Path(scratch), told, saved, learners.rank, cities)
            learners.total(0)  # so that nobody starts unless all can
        yield run


def _copy(folder: Path, told: Layer, saved: bytes, rank: int, cities: tuple[str, ...]) -> Run:
    own = {
        "seed": stream_seed(told["config"]["seed"], Stream.LEARNERS, rank),
        "cities": check_same_cities(cities or told["config"]["cities"], told["fingerprints"]),
    }
    write_config(folder, validate(RunConfig, told["config"] | own))
    if saved:
        save_checkpoint(folder, Weights.from_bytes(saved))
    run = open_run(folder)
    check_cities(run, run.open_cities())
    pick_device(run.config.device)
    return run
