"""Importing the classes that users name in their settings, and only those that they trust.

A name may also come from a stored run or from a message. So nothing is imported outside a
`trusting` block, which each entry point opens with the names that its caller gave.
"""

import json
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from citynav.errors import CitynavError

BaseT = TypeVar("BaseT")

_NAME = re.compile(r"[^\W\d][\w.]{0,200}:[^\W\d][\w.]{0,200}")
_SEARCH_PATH = "CITYNAV_MODULE_PATH"
_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())


def is_class_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def name_of(value: Any) -> Any:
    """Turn a class into its MODULE:CLASS, and pass anything else through."""
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else value


def checked_name(key: str, value: Any, *built_in: str) -> Any:
    """Validate a setting that names a class or one of the `built_in` choices."""
    value = name_of(value)
    if value not in built_in and not is_class_name(value):
        others = f"{', '.join(built_in)}, or " if built_in else ""
        raise ValueError(
            f"{key} is {value!r}: use {others}MODULE:CLASS for a class at the top of your own file"
        )
    return value


def checked_arguments(key: str, value: Any) -> Any:
    """Validate keyword arguments, and return them as a stored run will give them back."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{key} may hold only finite numbers, text, true, false, null, lists and dicts"
        ) from error


@contextmanager
def trusting(names: str | type | Iterable[str | type] | None) -> Iterator[None]:
    """Allow these classes to be imported within the block."""
    several = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    try:
        more = {checked_name("trust", name) for name in several if name is not None}
    except ValueError as error:
        raise CitynavError(str(error)) from error
    token = _trusted.set(_trusted.get() | more)
    try:
        yield
    finally:
        _trusted.reset(token)


def trusted() -> list[str]:
    return sorted(_trusted.get())


def require_trusted(names: Iterable[object], where: object) -> None:
    """Refuse any of `names` that names a user's class which is not trusted."""
    if missing := sorted({str(n) for n in names if is_class_name(n)} - _trusted.get()):
        flags = " ".join(f"--trust {name}" for name in missing)
        raise CitynavError(
            f"{where} names {' and '.join(missing)}, which would be imported and run:"
            f" if you trust that code, add {flags} (in Python, trust={missing})"
        )


def load_class(name: str, base: type[BaseT]) -> type[BaseT]:
    """Import a trusted class from Python's path, or else from the working folder."""
    require_trusted([name], "a setting")
    handed_down = os.environ.get(_SEARCH_PATH, "").split(os.pathsep)
    folders = dict.fromkeys(filter(None, [*handed_down, str(Path.cwd())]))
    sys.path += [folder for folder in folders if folder not in sys.path]
    with blaming(name, "cannot be imported"):
        found = pkgutil.resolve_name(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise CitynavError(f"{name} is not a subclass of {base.__name__}")
    return found


@contextmanager
def blaming(name: str, what: str) -> Iterator[None]:
    """Turn what a user's code raises into one line, which says where in that code it happened."""
    try:
        yield
    except CitynavError:
        raise
    except Exception as error:
        module = name.partition(":")[0]
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
        at = f" (line {lines[-1]} of {module})" if lines else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise CitynavError(f"{name} {what}: {cause}{at}") from error


def search_environment(names: Collection[str]) -> dict[str, str]:
    """The environment variables by which another process finds the same modules."""
    for name in names:
        if name.startswith("__main__:"):
            raise CitynavError(
                f"{name} exists only in this process: for the nodes, put it in a file and name it"
                " as MODULE:CLASS"
            )
    folders = [str(Path(folder).resolve()) for folder in (*sys.path, "")]
    return {_SEARCH_PATH: os.pathsep.join(folders)} if names else {}
