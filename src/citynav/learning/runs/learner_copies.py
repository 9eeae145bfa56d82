"""A run for each of a team's learners. Only the first one's is kept."""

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
from citynav.learning.distributed import Team
from citynav.learning.runs.config import Layer, RunConfig
from citynav.learning.runs.folder import Run, check_same_cities, open_run, write_config
from citynav.learning.runs.preparation import check_cities
from citynav.settings import validate


@contextmanager
def learners_run(prepare: Callable[[], Run], cities: tuple[str, ...]) -> Iterator[Run]:
    """The first learner calls `prepare`. Each other gets a scratch copy with a seed of its own.

    `cities`, if given, are where this host keeps them.
    """
    team = Team(torch.device("cpu"))
    if team.size == 1:
        yield prepare()
        return
    with tempfile.TemporaryDirectory(prefix="citynav-learner-") as scratch:
        with team.meeting("run"):
            run = prepare() if team.rank == 0 else None
            told = json.loads(team.bytes_of_first(run.summary().encode() if run else b""))
            saved = team.bytes_of_first(
                run.checkpoint.to_bytes() if run and run.checkpoint else b""
            )
            run = run or _copy(Path(scratch), told, saved, team.rank, cities)
            team.total(0)  # so that nobody starts unless all can
        yield run


def _copy(folder: Path, told: Layer, saved: bytes, rank: int, cities: tuple[str, ...]) -> Run:
    own = {
        "seed": stream_seed(told["config"]["seed"], Stream.TEAM, rank),
        "cities": check_same_cities(cities or told["config"]["cities"], told["fingerprints"]),
    }
    write_config(folder, validate(RunConfig, told["config"] | own))
    if saved:
        save_checkpoint(folder, Weights.from_bytes(saved))
    run = open_run(folder)
    check_cities(run, run.open_cities())
    pick_device(run.config.device)
    return run
