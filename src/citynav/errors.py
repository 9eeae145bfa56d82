"""The one exception that citynav raises for bad input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

EXPLAINED_STATUS = 3  # a node exits with this once it has printed why
MAX_MESSAGE_CHARACTERS = 1000
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


class CitynavError(ValueError):
    """Bad input. The message is one line that names the file or option and the cause."""

    def __str__(self) -> str:
        """Keep the message short and on one line, whatever it quotes from a file."""
        message = _CONTROL.sub(lambda found: repr(found[0])[1:-1], super().__str__())
        return shortened(message, MAX_MESSAGE_CHARACTERS)


def shortened(text: object, characters: int = 80) -> str:
    """Cut the middle out of a text that is longer than so many characters."""
    whole, half = str(text), (characters - len("...")) // 2
    return whole if len(whole) <= characters else f"{whole[:half]}...{whole[-half:]}"


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turn whatever is raised on data from another process into one line that names it."""
    try:
        yield
    except Exception as error:
        raise CitynavError(f"{what} is malformed: {' '.join(str(error).split())}") from error


def command_error(name: object, status: int, complaints: str) -> CitynavError:
    """Make the error for a failed command from the last line of its standard error."""
    lines = complaints.splitlines() or [f"{name} ended with status {status}"]
    return CitynavError(lines[-1].removeprefix("citynav: "))
