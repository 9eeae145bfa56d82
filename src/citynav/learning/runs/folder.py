"""A run's folder, as it is read."""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from os import PathLike
from pathlib import Path

import yaml

from citynav.agents.checkpoints.city_records import CityRecord, city_records_of
from citynav.agents.checkpoints.store import list_checkpoints, load_checkpoint
from citynav.agents.checkpoints.weights import Weights
from citynav.city.store import City, open_city
from citynav.city.visits import Visit, open_visit, own_visits, visit_of
from citynav.compat import VERSION
from citynav.envs.tasks.goal_codes import require_listed_landmarks
from citynav.errors import CitynavError
from citynav.files import check_format, reading_stored, replace_file
from citynav.learning.runs.config import RunConfig, read_yaml
from citynav.learning.runs.progress import Progress
from citynav.settings import validate
from citynav.user_classes import require_trusted

FORMAT_VERSION = 1
CONFIG_FILE = "config.yaml"
LOG_FOLDER = "tensorboard"
_MOVED_DEPTH = 3


@dataclass(frozen=True)
class Run:
    folder: Path
    config: RunConfig
    checkpoint: Weights | None  # the newest when the folder was opened

    @property
    def progress(self) -> Progress:
        return Progress(**self.checkpoint.metadata["progress"]) if self.checkpoint else Progress()

    @property
    def weights(self) -> Weights:
        """The checkpoint, for those who cannot do without one."""
        if self.checkpoint is None:
            raise CitynavError(f"{self.folder} has no checkpoint yet")
        return self.checkpoint

    @property
    def city_records(self) -> list[CityRecord]:
        """One for each goal pathway. Those that this run trains come last."""
        return city_records_of(self.weights)

    def summary(self, progress: Progress | None = None) -> str:
        """As JSON, what another host must know to take part."""
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "host": socket.gethostname(),
                "config": self.config.model_dump(mode="json"),
                "fingerprints": self._fingerprints,
                "visits": self.visit_fingerprints,
                "world_steps": (progress or self.progress).world_steps(self.config),
            }
        )

    @cached_property
    def _fingerprints(self) -> list[str]:
        return [city.fingerprint for city in self.open_cities()]

    @cached_property
    def visit_fingerprints(self) -> list[list[str]]:
        """Of the visits that each city learns."""
        visits = map(self.open_visits, self.open_cities())
        return [sorted(visit.source.fingerprint for visit in own) for own in visits]

    def open_city(self, folder: Path) -> City:
        if self.checkpoint and not folder.exists() and str(folder) in self.config.cities:
            raise CitynavError(f"{folder}: no such folder; give its new place with --city")
        return open_city(folder, self.config.view)

    def open_visits(self, city: City) -> list[Visit]:
        """Those that one of the run's cities learns: its own, unless held out, and the run's.

        Each of several cities takes those of the run's that cover it.
        """
        own = own_visits(city, self.config.hold_out)
        if self.config.worlds == 1:
            return own + [open_visit(city, folder) for folder in self.config.visits]
        sources = (open_city(folder, city.view) for folder in self.config.visits)
        visits = (visit_of(city, source) for source in sources)
        return own + [visit for visit in visits if visit.covered.any()]

    def open_cities(self) -> list[City]:
        """The cities that the run trains in."""
        cities = [self.open_city(Path(folder)) for folder in self.config.cities]
        known = self.city_records[-len(cities) :] if self.checkpoint and cities else []
        for city, record in zip(cities, known, strict=False):
            if record.fingerprint not in city.fingerprints:
                raise CitynavError(
                    f"{city.path} is not the city that {self.folder} learned ({record.name})"
                )
        return cities


def write_config(folder: Path, config: RunConfig) -> None:
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    replace_file(folder / CONFIG_FILE, f"# Written by citynav {VERSION}\n{text}".encode())


def check_same_cities(folders: Sequence[str], fingerprints: Sequence[str]) -> list[str]:
    """This host's copies of another's cities, as absolute paths in the other's order."""
    if len(folders) != len(fingerprints):
        raise CitynavError(
            f"the run has {len(fingerprints)} cities, and --city gives {len(folders)}"
        )
    found: dict[str, str] = {}
    for city in map(open_city, folders):
        known = city.fingerprints.intersection(fingerprints)
        if not known or known & found.keys():
            raise CitynavError(f"{city.path} is not a city of the run, or is given twice")
        found |= dict.fromkeys(known, str(city.path.resolve()))
    return [found[fingerprint] for fingerprint in fingerprints]


def open_run(folder: str | PathLike[str]) -> Run:
    folder = Path(folder)
    if not (folder / CONFIG_FILE).is_file():
        cause = f"it has no {CONFIG_FILE}" if folder.exists() else "no such folder"
        raise CitynavError(f"{folder} is not a run: {cause}")
    with reading_stored(folder / CONFIG_FILE) as path:
        values = read_yaml(path)
        check_format(path, values["format_version"], FORMAT_VERSION)
        require_listed_landmarks(values.get("task"))
        try:
            config = validate(RunConfig, values)
        except CitynavError as error:
            raise CitynavError(f"{path}: {error}") from error
    require_trusted(config.user_classes, folder)
    if not list_checkpoints(folder):
        return Run(folder, config, None)
    checkpoint = load_checkpoint(folder)
    if not _fits(config, checkpoint):
        raise CitynavError(f"{folder}: {CONFIG_FILE} does not fit the checkpoint")
    known = city_records_of(checkpoint)[-config.worlds :]
    if len(known) == len(config.cities):
        pairs = zip(config.cities, known, strict=True)
        cities = tuple(_find_city(Path(old), each.fingerprint, folder) for old, each in pairs)
        config = config.model_copy(update={"cities": cities})
    return Run(folder, config, checkpoint)


def _fits(config: RunConfig, checkpoint: Weights) -> bool:
    """Whether the checkpoint's agent can take what the worlds of these settings show it."""
    board, learned = config.gridworld, checkpoint.board
    if board and learned:
        return board.surroundings_size == learned.surroundings_size
    return (
        not (board or learned)
        and checkpoint.is_mapped == (config.agent == "mapped")
        and checkpoint.view.shape == config.view.shape
        and len(checkpoint.metadata["locales"]) >= config.worlds
    )


def _find_city(old: Path, fingerprint: str, run: Path) -> str:
    """A city that is gone may have moved along with the run, and so still lie near it."""
    if not os.path.exists(old):  # noqa: PTH110, since pathlib raises for a name that is too long
        near = [run.resolve(), *run.resolve().parents[:_MOVED_DEPTH]]
        for home, depth in product(near, range(1, _MOVED_DEPTH + 1)):
            place = home.joinpath(*old.parts[-depth:])
            with suppress(CitynavError, OSError):
                if fingerprint in open_city(place).fingerprints:
                    return str(place)
    return str(old)
