"""Keeping two trainings out of one folder. The kernel frees a lock whose holder is killed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import Timeout

from citynav.errors import CitynavError
from citynav.files import file_lock

LOCK_FILES = _TRAINER, _LAUNCHER = ".lock", ".launcher.lock"
_LAST_SAVE_S = 5.0  # for the trainer of a command that has just been killed


def locked(folder: Path) -> AbstractContextManager[None]:
    """Held by whoever writes."""
    return _held(folder / _TRAINER, _LAST_SAVE_S)


def claimed(folder: Path) -> AbstractContextManager[None]:
    """Held by whoever starts the trainer, so that the folder is not free while that restarts."""
    return _held(folder / _LAUNCHER, 0)


@contextmanager
def _held(path: Path, wait_s: float) -> Iterator[None]:
    try:
        with file_lock(path, wait_s):
            yield
    except Timeout as error:
        raise CitynavError(f"{path.parent} is being trained by another process") from error
