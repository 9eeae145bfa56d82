"""Careful reading and writing, shared by everything that citynav stores."""

import json
import os
import re
import stat
import unicodedata
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from citynav.errors import CitynavError

_MAX_JSON_MB, _MAX_JSON_VALUES = 64, 2_000_000
_MAX_CAUSE = 300  # characters, since a parser may quote the whole of its input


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
        raise CitynavError(f"{path} is damaged: {cause[:_MAX_CAUSE]}{advice}") from error


@contextmanager
def reading_stored(path: Path, max_mb: float = float("inf"), advice: str = "") -> Iterator[Path]:
    """Like `reading`, for a file that citynav wrote and that anyone may have replaced since."""
    with reading(path, advice):
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("it is not a regular file")
        if not found.st_size:  # as the kernel's endless files also claim to be
            raise ValueError("it is empty")
        if found.st_size > max_mb * 2**20:
            raise ValueError(f"it is larger than the {max_mb:,} MB allowed")
        yield path


@contextmanager
def stored_json(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's JSON object. Any error within the block is reported as damage to it."""
    with reading_stored(path, _MAX_JSON_MB):
        yield json_object(path.read_bytes())


def json_object(data: bytes, max_values: int = _MAX_JSON_VALUES) -> dict[str, Any]:
    # A value of three bytes takes twenty times that once it is parsed.
    if sum(map(data.count, b",[{")) > max_values:
        raise ValueError(f"it holds more than the {max_values:,} values allowed")
    try:
        found = json.loads(data)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
    if not isinstance(found, dict):
        raise ValueError("its JSON is not an object")
    return found


def check_format(path: Path, found: object, newest: int) -> None:
    if type(found) is not int or not 0 <= found < 2**31:
        raise CitynavError(f"{path} is damaged: its format_version is not a version number")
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
    """The folder for what can be computed or downloaded again."""
    return Path(
        os.environ.get("CITYNAV_CACHE") or platformdirs.user_cache_path("citynav")
    ).resolve()


def require_no_link(folder: Path) -> None:
    """Refuse a link in place of a folder whose name citynav chose, and not the user."""
    if folder.is_symlink():
        raise CitynavError(
            f"{folder} is a symbolic link, and citynav writes through none that you did not name:"
            " put a folder in its place"
        )


def make_subfolder(folder: Path) -> None:
    require_no_link(folder)
    with writing(folder):
        folder.mkdir(exist_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add the file's name to errors that lack one, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        raise CitynavError(f"{path}: {error.strerror or error}") from error


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def replace_file(path: Path, *parts: bytes | memoryview) -> None:
    """Write so that a reader, or a crash, finds the old contents or the new and never a part.

    A link at `path`, or at its draft, is replaced and not followed.
    """
    draft = draft_of(path)
    if os.path.lexists(draft):
        with writing(draft):
            draft.unlink(missing_ok=True)
    try:
        with writing(path):
            with draft.open("xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            draft.unlink()


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def spreadsheet_text(cell: str) -> str:
    """Quote a cell that a spreadsheet might run. Plain ids such as `-abc_1` stay as they are."""
    first = unicodedata.normalize("NFKC", cell)[:1]
    is_risky = first in ("=", "+", "-", "@") or first.isspace() or not first.isprintable()
    return f"'{cell}" if is_risky and not re.fullmatch(r"-[\w-]*", cell) else cell


def markdown_code(text: str) -> str:
    """Make a code span on one line, which nothing in `text` can end."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
