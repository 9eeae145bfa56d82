"""A run's folder: its settings, its progress and its locks."""

import json
import math
import os
import socket
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from os import PathLike
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from citynav.agents.checkpoint import list_checkpoints, load_checkpoint
from citynav.agents.weights import CityRecord, Weights, city_records_of
from citynav.city.store import RUNS_CITY, City, is_city, open_city
from citynav.city.visits import Visit, open_visit, own_visits, visit_of
from citynav.compat import VERSION
from citynav.envs.goals import require_listed_landmarks
from citynav.errors import CitynavError
from citynav.files import check_format, reading_stored, replace_file, writing
from citynav.learning.config import RunConfig, config_layer, read_yaml
from citynav.migrations import migrated_checkpoint, migrated_config, migrated_minutes
from citynav.settings import validate
from citynav.user_classes import require_trusted

FORMAT_VERSION = 2
CONFIG_FILE = "config.yaml"
LOG_FOLDER, PLACES_FOLDER = "tensorboard", "places"
RECORDING = "recording.mcap"  # that `citynav teach` made
_MOVED_DEPTH = 3
LOCK_FILES = _TRAINER, _LAUNCHER = ".lock", ".launcher.lock"
_LAST_SAVE_S = 5.0  # for the trainer of a command that has just been killed


@dataclass
class Progress:
    """How far a run has come. The `survey` is the pretraining of the method `guided`."""

    steps: int = 0  # agent steps trained on
    updates: int = 0  # made from them
    seconds: float = 0.0  # of learning
    survey_views: int = 0
    survey_seconds: float = 0.0  # at which the survey ended
    feature_seconds: float = 0.0  # spent before learning began

    def world_steps(self, config: RunConfig) -> int:
        """All actors' and learners' steps in one city, which are what the curriculum counts."""
        return self.steps // config.worlds

    def of_survey(self, config: RunConfig) -> float:
        """The share of the pretraining that is done. Extending a run does not restart it."""
        if config.survey is None or self.steps:
            return 1.0
        share = config.survey.share
        if config.steps:
            return self.survey_views / (config.steps * share / (1 - share))
        return self.seconds / (share * 60 * (config.minutes or math.inf))

    def of_schedule(self, config: RunConfig) -> float:
        """The share of the learning rate's decay that is done, from 0 to 1."""
        if steps := config.learner.anneal_steps or config.steps:
            return min(self.steps / steps, 1.0)
        driving_s = 60 * (config.minutes or 0) - self.survey_seconds
        return min((self.seconds - self.survey_seconds) / driving_s, 1.0) if driving_s > 0 else 1.0

    def of_run(self, config: RunConfig) -> float:
        """The share of the run that is done, which may pass 1."""
        if config.minutes:
            return self.seconds / (60 * config.minutes)
        share = config.survey.share if config.survey else 0.0
        driven = (1 - share) * self.steps / (config.steps or 1)
        return share * min(self.of_survey(config), 1) + driven

    def finished(self, config: RunConfig) -> bool:
        """Whether the run is over. One in minutes needs an update, and a map only to be built."""
        if config.method == "mapped":
            return self.feature_seconds > 0
        if config.steps:
            return self.steps >= config.steps
        return self.steps > 0 and self.of_run(config) >= 1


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
        """The checkpoint. Raises if there is none."""
        if self.checkpoint is None:
            raise CitynavError(f"{self.folder} has no checkpoint yet")
        return self.checkpoint

    @property
    def city_records(self) -> list[CityRecord]:
        """The record of each goal pathway's city. Those that this run trains come last."""
        return city_records_of(self.weights)

    def summary(self, progress: Progress | None = None) -> str:
        """What another host must know to take part, as JSON."""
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
        """For each city, the fingerprints of the visits that it learns."""
        visits = map(self.open_visits, self.open_cities())
        return [sorted(visit.source.fingerprint for visit in own) for own in visits]

    def places_file(self, fingerprint: str) -> Path:
        """Where a mapped run keeps its map of that city's keyframes."""
        return self.folder / PLACES_FOLDER / f"{fingerprint}.safetensors"

    def open_city(self, folder: Path) -> City:
        if self.checkpoint and not folder.exists() and str(folder) in self.config.cities:
            raise CitynavError(f"{folder}: no such folder; give its new place with --city")
        return open_city(folder, self.config.view)

    def open_visits(self, city: City) -> list[Visit]:
        """The visits that a city learns: its own, unless held out, and the run's.

        With several cities, each takes only those of the run's visits that cover it.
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
    """Check that this host has the trainer's cities, and return their paths in its order."""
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
        migrated = migrated_config(values, config_layer("default"))
        try:
            config = validate(RunConfig, migrated)
        except CitynavError as error:
            raise CitynavError(f"{path}: {error}") from error
    require_trusted(config.user_classes, folder)
    if not list_checkpoints(folder):
        return Run(folder, config, None)
    stored = load_checkpoint(folder)
    checkpoint = Weights(*migrated_checkpoint(stored.tensors, stored.metadata, config.method))
    if config.minutes and values["format_version"] == 1:
        minutes = migrated_minutes(config.minutes, checkpoint.metadata)
        config = config.model_copy(update={"minutes": minutes})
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
        and checkpoint.is_mapped == (config.method == "mapped")
        and checkpoint.view.shape == config.view.shape
        and len(checkpoint.metadata["locales"]) >= config.worlds
    )


def _find_city(old: Path, fingerprint: str, run: Path) -> str:
    """The city's folder now: the run's own copy, the `old` one, or one that moved with the run."""
    if is_city(own := run.resolve() / RUNS_CITY) and own != old:
        with suppress(CitynavError):
            if fingerprint in open_city(own).fingerprints:
                return str(own)
    if not os.path.exists(old):  # noqa: PTH110, since pathlib raises for a name that is too long
        near = [run.resolve(), *run.resolve().parents[:_MOVED_DEPTH]]
        for home, depth in product(near, range(1, _MOVED_DEPTH + 1)):
            place = home.joinpath(*old.parts[-depth:])
            with suppress(CitynavError, OSError):
                if fingerprint in open_city(place).fingerprints:
                    return str(place)
    return str(old)


def locked(folder: Path) -> AbstractContextManager[None]:
    """The lock of the process that writes into the run."""
    return _held(folder / _TRAINER, _LAST_SAVE_S)


def claimed(folder: Path) -> AbstractContextManager[None]:
    """The lock that the launcher holds while the trainer runs, and across its restarts."""
    return _held(folder / _LAUNCHER, 0)


def file_lock(path: Path, wait_s: float = -1) -> FileLock:
    """A lock on `path`. Locking may truncate, so a link or a pipe of that name is removed first."""
    with writing(path), suppress(FileNotFoundError):
        found = path.lstat()
        if not stat.S_ISREG(found.st_mode) or (found.st_nlink > 1 and found.st_size):
            path.unlink()
    return FileLock(path, timeout=wait_s)


@contextmanager
def _held(path: Path, wait_s: float) -> Iterator[None]:
    try:
        with file_lock(path, wait_s):
            yield
    except Timeout as error:
        raise CitynavError(f"{path.parent} is being trained by another process") from error
