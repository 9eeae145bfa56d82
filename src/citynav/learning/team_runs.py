"""A run for each of a team's learners. Only the first one's is kept."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from citynav.agents.checkpoints import save_checkpoint
from citynav.agents.weights import Weights
from citynav.envs.seeding import Stream, stream_seed
from citynav.learning.config import RunConfig
from citynav.learning.run import Run, check_same_cities, open_run, write_config
from citynav.learning.team import Team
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
    with team.meeting("run"):
        run = prepare() if team.rank == 0 else None
        told = json.loads(team.bytes_of_first(run.summary().encode() if run else b""))
        saved = team.bytes_of_first(run.checkpoint.to_bytes() if run and run.checkpoint else b"")
    if run:
        yield run
        return
    seed = stream_seed(told["config"]["seed"], Stream.TEAM, team.rank)
    folders = check_same_cities(cities or told["config"]["cities"], told["fingerprints"])
    with tempfile.TemporaryDirectory(prefix="citynav-learner-") as scratch:
        config = validate(RunConfig, told["config"] | {"seed": seed, "cities": folders})
        write_config(Path(scratch), config)
        if saved:
            save_checkpoint(Path(scratch), Weights.from_bytes(saved))
        yield open_run(scratch)
