"""A table's file, whose lines are read as they are needed."""

from collections import deque
from collections.abc import Iterable, Iterator
from io import BytesIO, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from citynav.errors import CitynavError
from citynav.files import reading

MAX_TABLE_BYTES = 256_000_000
MAX_LINES = 10_000_000
MAX_LINE_CHARACTERS = 1_000_000
_FIRST_LINES, _LAST_LINES = 1000, 200  # of a sample
_SAMPLE_CHARACTERS = 250_000  # at either end
_BLOCK_CHARACTERS = 1 << 16


class Lines:
    """Can be gone through more than once. A file past a limit is refused before any is parsed."""

    def __init__(self, path: Path, max_lines: int = MAX_LINES) -> None:
        self._path, self._piped = path, b""
        with reading(path):
            if path.is_fifo() and path.is_relative_to("/dev"):  # the shell's, as in `<(...)`
                with path.open("rb") as pipe:
                    self._piped = pipe.read(MAX_TABLE_BYTES + 1)
            if max(path.stat().st_size, len(self._piped)) > MAX_TABLE_BYTES:
                raise CitynavError(
                    f"{path} is larger than the {MAX_TABLE_BYTES / 1e6:.0f} MB allowed"
                )
            if not (self._piped or path.is_file()):  # a device or a pipe may never end
                raise CitynavError(f"{path} is not a file")
        count = 0
        for block in self._blocks():
            if (count := count + len(block)) > max_lines:
                raise CitynavError(f"{path} has more than the {max_lines:,} lines allowed")

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._blocks())

    def sample(self) -> list[str]:
        """Its first lines and its last."""
        lines = iter(self)
        first = _few(islice(lines, _FIRST_LINES))
        return first + last_lines(lines)

    def _open(self) -> BinaryIO:
        return BytesIO(self._piped) if self._piped else self._path.open("rb")

    def _blocks(self) -> Iterator[list[str]]:
        with reading(self._path), TextIOWrapper(self._open(), "utf-8-sig") as file:
            try:
                while block := file.readlines(_BLOCK_CHARACTERS):
                    if len(block[-1]) > MAX_LINE_CHARACTERS:  # a long line ends its block
                        raise CitynavError(
                            f"{self._path} has a line of more than the {MAX_LINE_CHARACTERS:,}"
                            " characters allowed"
                        )
                    yield block
            except UnicodeDecodeError as error:
                raise CitynavError(f"{self._path} is not UTF-8 text: save it as UTF-8") from error


def last_lines(lines: Iterable[str]) -> list[str]:
    return _few(reversed(deque(lines, _LAST_LINES)))[::-1]


def _few(lines: Iterable[str]) -> list[str]:
    taken, characters = [], 0
    for line in lines:
        taken.append(line)
        if (characters := characters + len(line)) > _SAMPLE_CHARACTERS:
            break
    return taken
