"""Careful reading and writing, shared by everything that citynav stores."""

import os
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from citynav.errors import CitynavError


@contextmanager
def reading(path: Path, advice: str = "") -> Iterator[Path]:
    """Turn whatever a parser raises on a missing or damaged file into one line that names it."""
    try:
        yield path
    except CitynavError:
        raise
    except FileNotFoundError as error:
        raise CitynavError(f"{path}: no such file") from error
    except OSError as error:
        raise CitynavError(f"{path}: {error.strerror or error}") from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CitynavError(f"{path} is damaged: {cause}{advice}") from error


def check_format(path: Path, found: int, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise CitynavError(
            f"{path} has format version {found}, and this citynav reads up to {newest}: upgrade it"
        )


def require_unused(
    folder: Path, advice: str = "choose another name", ours: Container[str] = ()
) -> None:
    """Refuse to write where someone's files are."""
    if folder.exists() and (
        not folder.is_dir() or any(each.name not in ours for each in folder.iterdir())
    ):
        raise CitynavError(f"{folder} already exists and is not an empty folder: {advice}")


def cache_folder() -> Path:
    """For what can be made or fetched again."""
    return Path(
        os.environ.get("CITYNAV_CACHE") or platformdirs.user_cache_path("citynav")
    ).resolve()


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def replace_file(path: Path, data: bytes) -> None:
    """Write so that a reader, or a crash, finds the old contents or the new and never a part."""
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise CitynavError(f"{path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
