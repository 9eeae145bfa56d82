"""A run's folder: starting one, resuming one, and reading one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from citynav.agents.checkpoints import list_checkpoints, load_checkpoint
from citynav.agents.devices import pick_device
from citynav.agents.weights import Weights
from citynav.city.store import City, open_city
from citynav.envs.courier import start_nodes
from citynav.errors import CitynavError
from citynav.files import check_format, reading, replace_file, require_unused
from citynav.learning.config import (
    Layer,
    RunConfig,
    assignments_layer,
    config_layer,
    merge,
    read_yaml,
)
from citynav.learning.progress import Progress
from citynav.settings import validate

FORMAT_VERSION = 1
_CONFIG = "config.yaml"
_MAY_CHANGE_ON_RESUME = {"cities", "minutes", "steps", "device"}


@dataclass(frozen=True)
class Run:
    folder: Path
    config: RunConfig
    checkpoint: Weights | None  # the newest when the folder was opened

    @property
    def progress(self) -> Progress:
        return Progress(**self.checkpoint.facts["progress"]) if self.checkpoint else Progress()

    def open_city(self, folder: str | PathLike[str] | None = None) -> City:
        """The city that the run learns, where it was or, if it has moved, in `folder`."""
        city = open_city(folder or self.config.cities[0])
        if self.checkpoint and self.checkpoint.facts["cities"] != [city.fingerprint]:
            raise CitynavError(
                f"{city.path} is not the city that {self.folder} learned"
                f" ({self.checkpoint.facts['city_names'][0]})"
            )
        return city

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other trainer out of the folder."""
        try:
            with FileLock(self.folder / ".lock", timeout=0):
                yield
        except Timeout as error:
            raise CitynavError(f"{self.folder} is being trained by another process") from error


def open_run(folder: str | PathLike[str]) -> Run:
    folder = Path(folder)
    if not (folder / _CONFIG).is_file():
        cause = f"it has no {_CONFIG}" if folder.exists() else "no such folder"
        raise CitynavError(f"{folder} is not a run: {cause}")
    with reading(folder / _CONFIG) as path:
        values = read_yaml(path)
        check_format(path, values["format_version"], FORMAT_VERSION)
        try:
            config = validate(RunConfig, values)
        except CitynavError as error:
            raise CitynavError(f"{path}: {error}") from error
    return Run(folder, config, load_checkpoint(folder) if list_checkpoints(folder) else None)


def prepare_run(
    out: Path,
    config: str | None = None,
    assignments: Sequence[str] = (),
    resume: bool = False,
    **options: object,
) -> Run:
    """Check everything that can be checked, and only then write the resolved config into `out`.

    `options` are top-level settings; those that are None or empty were not given.
    """
    given = {key: value for key, value in options.items() if value not in (None, ())}
    asked = merge(assignments_layer(assignments), given)
    if resume:
        run = _resumed(open_run(out), config, asked)
    else:
        require_unused(out, "choose another --out, or add --resume")
        run = Run(out, validate(RunConfig, merge(config_layer(config or "default"), asked)), None)
    city = run.open_city()
    start_nodes(city, run.config.task.goal_radius_m)
    pick_device(run.config.device)
    resolved = run.config.model_copy(update={"cities": (str(city.path.resolve()),)})
    out.mkdir(parents=True, exist_ok=True)
    with run.locked():
        text = yaml.safe_dump(resolved.model_dump(mode="json"), sort_keys=False)
        replace_file(out / _CONFIG, text.encode())
    return Run(out, resolved, run.checkpoint)


def _resumed(run: Run, config: str | None, asked: Layer) -> Run:
    """Minutes asked for come on top of those spent; steps are the new total."""
    saved, progress = run.config.model_dump(mode="json"), run.progress
    repeated = config_layer(config) if config else {}
    repeated = {key: value for key, value in repeated.items() if key not in _MAY_CHANGE_ON_RESUME}
    new = validate(RunConfig, merge(merge(saved, repeated), asked))
    for key, value in new.model_dump(mode="json", exclude=_MAY_CHANGE_ON_RESUME).items():
        if value != saved[key]:
            raise CitynavError(f"--resume cannot change {key}: see {run.folder / _CONFIG}")
    if new.minutes and asked.get("minutes"):
        new = new.model_copy(update={"minutes": new.minutes + progress.seconds / 60})
    if progress.finished(new):
        raise CitynavError(
            f"{run.folder} has finished its {progress.steps:,} steps:"
            " to go on, give --minutes or a larger --steps"
        )
    return Run(run.folder, new, run.checkpoint)
