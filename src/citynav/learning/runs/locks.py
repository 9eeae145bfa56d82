"""Keeping two trainings out of one folder. The kernel frees a lock whose holder is killed."""

import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from citynav.errors import CitynavError
from citynav.files import writing

LOCK_FILES = _TRAINER, _LAUNCHER = ".lock", ".launcher.lock"
_LAST_SAVE_S = 5.0  # for the trainer of a command that has just been killed


def locked(folder: Path) -> AbstractContextManager[None]:
    """Held by whoever writes."""
    return _held(folder / _TRAINER, _LAST_SAVE_S)


def claimed(folder: Path) -> AbstractContextManager[None]:
    """Held by whoever starts the trainer, so that the folder is not free while that restarts."""
    return _held(folder / _LAUNCHER, 0)


def file_lock(path: Path, wait_s: float = -1) -> FileLock:
    """Locking may truncate, so a link or a pipe of that name is removed first."""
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
