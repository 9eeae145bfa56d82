"""The one exception that citynav raises for bad input."""

from collections.abc import Iterator
from contextlib import contextmanager

EXPLAINED_STATUS = 3  # a node exits with this once it has printed why


class CitynavError(ValueError):
    """Bad input. The message is one line that names the file or option and the cause."""


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turn whatever is raised on data from another process into one line that names it."""
    try:
        yield
    except Exception as error:
        raise CitynavError(f"{what} is malformed: {' '.join(str(error).split())}") from error


def command_error(name: object, status: int, complaints: str) -> CitynavError:
    """Of a command that failed: the last line of its standard error."""
    lines = complaints.splitlines() or [f"{name} ended with status {status}"]
    return CitynavError(lines[-1].removeprefix("citynav: "))
