"""Reading text tables as people and spreadsheets save them.

What stands above the header is skipped, and the header gives the separator. A table without a
header must have the columns of a known layout, in their order.
"""

import csv
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from citynav.errors import CitynavError, shortened
from citynav.files import reading

MAX_TABLE_BYTES, MAX_LINES, MAX_LINE_CHARACTERS = 256_000_000, 10_000_000, 1_000_000
_TOP_LINES, _TOP_CHARACTERS = 2000, 500_000  # within which the rows must begin
_SEPARATORS = "\t;|, "
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
_PART = r"(\d{1,3}(?:[.,]\d+)?)"
_SEXAGESIMAL = re.compile(rf"""{_PART} ?(?:deg|°)? ?(?:{_PART}' ?)?(?:{_PART}" ?)?([NSEW]?)""")
_BLANKS = ("", "-", "nan", "na", "n/a", "#n/a", "null", "none", "undef")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
# A spreadsheet's error, such as #NAME? or #N/A, begins no comment.
_COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]{3,6}[!?])#*|//+|%+|;+|--+\s)\s*")
_MARKED_NAME = re.compile(r'\s*("|#\d+ \D|%\S{1,255}\.[a-zA-Z]{3})')
_OTHER_UNIT = re.compile(r"(?i)[\s_(\[](rad(ians?)?|[kcm]m|kilomet(re|er)s|ft|feet)[)\]]?$")
_LABEL_OR_UNIT = re.compile(r"^.*:|[(\[]((decimal )?deg(rees)?|°|m|met(re|er)s|s|seconds|utc)[)\]]")


@dataclass(frozen=True, eq=False)
class Column:
    names: tuple[str, ...]  # what a header may call it, in any case and with any punctuation
    limit: float | None = None  # a number's largest magnitude; None for text
    sides: str = ""  # the letters of a coordinate's positive and negative hemispheres
    may_be_blank: bool = False
    prose: bool = False  # text that may begin with a quotation mark of its own

    def value(self, cell: str) -> str | float:
        """A blank is NaN, or empty text. A `ValueError` says what is wrong with the cell."""
        if self.may_be_blank and cell.casefold() in _BLANKS:
            return "" if self.limit is None else math.nan
        if self.limit is None:
            if cell and (cell.isprintable() or not _CONTROL.search(cell)):
                return cell
            fault = f"{shortened(repr(cell))} holds a control character" if cell else "is empty"
            raise ValueError(f"{self.names[0]} {fault}")
        if abs(number := self._number(cell)) <= self.limit:
            return number
        raise ValueError(
            f"{self.names[0]} is {shortened(repr(cell))}, not a number from -{self.limit:g} to"
            f" {self.limit:g}"
        )

    def _number(self, cell: str) -> float:
        if _NUMBER.fullmatch(cell):
            return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        angle = _SEXAGESIMAL.fullmatch(cell.replace(",", "."))
        if not (self.sides and angle and angle[4] in self.sides):
            return math.nan
        size_deg = sum(float(part or 0) / 60**i for i, part in enumerate(angle.groups()[:3]))
        return -size_deg if angle[4] == self.sides[1] else size_deg


LATITUDE = Column(("lat", "latitude", "lat_deg", "coords.lat"), 90, "NS")
LONGITUDE = Column(("lng", "lon", "long", "longitude", "lng_deg", "coords.lng"), 180, "EW")


class Layout(NamedTuple):
    """The columns of one kind of table."""

    required: Sequence[Column]
    optional: Sequence[Column] = ()
    bare_width: int = 0  # the most cells in a row without a header; 0 if it needs a header


class _Header(NamedTuple):
    layout: Layout
    places: dict[Column, int]
    width: int

    def values(self, cells: list[str]) -> list:
        """In the order of `places`. A `ValueError` says what is wrong with the row."""
        required = self.layout.required
        count = len(_trimmed(cells))
        if count > self.width or any(self.places[column] >= len(cells) for column in required):
            wanted = self.width if self.width > len(self.places) else _listed(self.places)
            raise ValueError(f"{count} values where {wanted} are expected")
        return [column.value(cells[at] if at < count else "") for column, at in self.places.items()]

    def fits(self, cells: list[str]) -> bool:
        try:
            return bool(self.values(cells))
        except ValueError:
            return False


class Table:
    """A file in the first of `layouts` that fits it. Its rows can be gone through once."""

    def __init__(
        self, path: Path, lines: Iterable[tuple[int, str]], layouts: Sequence[Layout]
    ) -> None:
        self._path, self._layouts, lines = path, layouts, iter(lines)
        self._has_prose = any(column.prose for column in layouts[0].required)
        self._separators = _SEPARATORS.strip(" ") if self._has_prose else _SEPARATORS
        top, characters = [], 0
        for line, text in islice(lines, _TOP_LINES):
            top.append((line, text))
            if (characters := characters + len(text)) > _TOP_CHARACTERS:
                break
        self.names: list[str] = []  # as the header has them, if there is one
        start, self._separator, self._header = self._find_header(top) or self._find_rows(top)
        self.layout, self.places = self._header.layout, self._header.places
        self._lines = chain(top[start:], lines)
        above = top[: start - bool(self.names)]
        self.title = above[-1][1].strip() if above else ""  # the last line that was skipped
        titles = [line for line, text in above if any(_cells(text, self._separator))]
        self._warn(titles, "skipped as a title")

    def __iter__(self) -> Iterator[tuple[int, dict[Column, Any]]]:
        """The line number and the values of each row."""
        header, commented_out = self._header, []
        shortest, numbers_end = (math.inf, 0), 0
        marks: dict[tuple[str, bool], str] = {}  # by mark, and whether it may be of thousands
        for line, text in self._lines:
            where = f"{self._path}, line {line}"
            is_whole = self._has_prose or _COMMENT.match(text)
            further = () if is_whole else (text for _, text in self._lines)
            try:
                if not any(cells := _cells(text, self._separator, further)):
                    continue
                if _COMMENT.match(cells[0]) and not (
                    _MARKED_NAME.match(text) and header.fits(cells)
                ):
                    commented_out += [line] if header.fits(cells) else []
                    continue
                values = header.values(cells)
            except (ValueError, csv.Error) as error:
                again = isinstance(error, ValueError) and self._named(cells, line)
                if not again or again.places.keys() != header.places.keys():
                    raise CitynavError(f"{where}: {error}") from error
                header = again  # as where two files were joined
                continue
            # In a row that lacks a cell, the numbers after it may have moved to the left.
            shortest = min(shortest, (len(cells), line))
            for at in range(numbers_end, len(cells)):
                numbers_end = at + 1 if _NUMBER.fullmatch(cells[at]) else numbers_end
            if shortest[0] < numbers_end:
                raise CitynavError(
                    f"{self._path}, line {shortest[1]}: {shortest[0]} values where other rows have"
                    f" {numbers_end}; leave an empty cell for the one that is missing"
                )
            for column, at in header.places.items():
                cell = cells[at] if column.limit and at < len(cells) else ""
                if mark := "," if "," in cell else "." if "." in cell else "":
                    is_doubtful = (column.limit or 0) >= 1000 and bool(_THOUSANDS.fullmatch(cell))
                    marks.setdefault((mark, is_doubtful), f"{where}: {column.names[0]} is {cell}")
            yield line, dict(zip(header.places, values, strict=True))
        doubtful = marks.get((",", True)) or marks.get((".", True))
        is_mixed = len({mark for mark, _ in marks}) > 1
        if doubtful and (is_mixed or list(marks) == [(self._separator, True)]):
            raise CitynavError(
                f"{doubtful}, which may have decimals or a thousands separator: write all numbers"
                " with a decimal point and no thousands separator"
            )
        self._warn(commented_out, "skipped as a comment; to keep it, put its first cell in quotes")
        if not shortest[1]:
            raise CitynavError(f"{self._path} has no rows of {_listed(self.layout.required)}")

    def _find_header(self, top: list[tuple[int, str]]) -> tuple[int, str, _Header] | None:
        """Where the rows start in `top`, their separator, and their columns."""
        for (at, (line, text)), separator in product(enumerate(top), self._separators):
            names = _names(text, separator)
            if not (header := self._named(names, line)):
                continue
            separators = [separator]
            if separator == " " or _COMMENT.match(_cells(text, separator)[0]):
                # A sentence may name the columns too, but is not as wide as the rows.
                below = next((text for _, text in top[at + 1 :] if not _COMMENT.match(text)), "")
                separators = [s for s in self._separators if len(_cells(below, s)) == len(names)]
            if separators:
                above = (_cells(text, separators[0]) for _, text in top[:at])
                if sum(header.fits(row) for row in above if not _COMMENT.match(row[0])) > 1:
                    raise CitynavError(f"{self._path}, line {line}: the header is below some rows")
                self.names = names
                return at + 1, separators[0], header
        return None

    def _named(self, names: list[str], line: int) -> _Header | None:
        """None unless they name all that a layout requires."""
        if len(names) < 2 or any(map(_NUMBER.fullmatch, names)):
            return None
        plain = list(map(_plain, names))
        for layout in self._layouts:
            found = {c: _places(c, plain) for c in (*layout.required, *layout.optional)}
            if not all(found[column] for column in layout.required):
                continue
            for column, places in found.items():
                if len(places) > 1:
                    raise CitynavError(
                        f"{self._path}, line {line}: {' and '.join(names[at] for at in places)}"
                        f" could each be {column.names[0]}, which is known as"
                        f" {', '.join(column.names)}; rename all but one"
                    )
            return _Header(layout, {c: at[0] for c, at in found.items() if at}, len(names))
        return None

    def _find_rows(self, top: list[tuple[int, str]]) -> tuple[int, str, _Header]:
        """As `_find_header`, by the last sound row, since the first lines may be titles."""
        rows = [(at, text) for at, (_, text) in enumerate(top) if not _COMMENT.match(text)]
        bare = [_bare(layout) for layout in self._layouts if layout.bare_width]
        for (_, last), separator, header in product(reversed(rows), self._separators, bare):
            cells = _trimmed(_cells(last, separator))
            if header.fits(cells):
                start = next(at for at, text in rows if header.fits(_cells(text, separator)))
                for line, text in top[:start]:
                    self._check_title(line, text, separator, header, len(cells), last)
                return start, separator, header
        no_rows = f"{self._path} has no rows of {_listed(self._layouts[0].required)}"
        if not rows:
            raise CitynavError(no_rows + (": every line is a comment" if top else ""))
        for (line, text), separator in product(top, self._separators):
            self._check_names(line, _names(text, separator))
        separator = next((each for each in self._separators if each in rows[-1][1].strip()), ",")
        for line, text in top:
            self._check_title(line, text, separator, bare[0], len(bare[0].places), text)
        line, text = top[rows[-1][0]]
        raise CitynavError(f"{no_rows}: line {line} has {len(_cells(text, separator))} values")

    def _check_title(
        self, line: int, text: str, separator: str, header: _Header, width: int, row_text: str
    ) -> None:
        """Refuses a line above bare rows that may be a damaged row, or an unknown header."""
        cells = _trimmed(_cells(text, separator))
        if len(names := _names(text, separator)) == width:
            self._check_names(line, names)
        is_sentence = f"{separator} " in text and f"{separator} " not in row_text
        has_fraction = any(_NUMBER.fullmatch(cell) and re.search("[.,]", cell) for cell in cells)
        if _COMMENT.match(text) or not (has_fraction or (len(cells) == width and not is_sentence)):
            return
        try:
            header.values(cells)
        except ValueError as error:
            raise CitynavError(
                f"{self._path}, line {line}: {error}. If this is a title, begin it with #; a"
                f" header must name {_known(header.layout.required)}"
            ) from error

    def _check_names(self, line: int, names: list[str]) -> None:
        """Refuses a header that names only some of the columns."""
        plain, unitless = list(map(_plain, names)), [_OTHER_UNIT.sub("", n[:200]) for n in names]
        layout = max(self._layouts, key=lambda x: sum(bool(_places(c, plain)) for c in x.required))
        missing = [column for column in layout.required if not _places(column, plain)]
        if (odd := list(filter(_OTHER_UNIT.search, names))) and self._named(unitless, line):
            raise CitynavError(
                f"{self._path}, line {line}: convert {shortened(' and '.join(odd))} to degrees or"
                f" metres; a header must name {_known(layout.required)}"
            )
        if 0 < len(missing) < len(layout.required):
            raise CitynavError(
                f"{self._path}, line {line}: the header has no column {_known(missing)}"
            )

    def _warn(self, lines: list[int], what: str) -> None:
        if lines:
            named = ("lines " if lines[1:] else "line ") + shortened(", ".join(map(str, lines)))
            logging.getLogger(__name__).warning("%s, %s: %s", self._path, named, what)


def read_table(
    path: Path, columns: Sequence[Column], max_lines: int = MAX_LINES
) -> Iterator[tuple[int, list]]:
    """Line number and values of each row. Columns come in the given order, or a header's."""
    table = Table(path, read_lines(path, max_lines), [Layout(columns, bare_width=len(columns))])
    return ((line, list(row.values())) for line, row in table)


def read_lines(path: Path, max_lines: int = MAX_LINES) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. A file past a limit is refused unparsed."""
    with reading(path):
        is_piped = path.is_fifo() and path.is_relative_to("/dev")  # the shell's, as in `<(...)`
        size = path.stat().st_size
        if not (is_piped or path.is_file()):  # a device or a pipe may never end
            raise CitynavError(f"{path} is not a file")
        with path.open("rb") as file:
            data = file.read(MAX_TABLE_BYTES + 1) if size <= MAX_TABLE_BYTES else b""
    if max(size, len(data)) > MAX_TABLE_BYTES:
        raise CitynavError(f"{path} is larger than the {MAX_TABLE_BYTES / 1e6:.0f} MB allowed")
    if max(data.count(b"\n"), data.count(b"\r")) > max_lines:
        raise CitynavError(f"{path} has more than the {max_lines:,} lines allowed")
    try:
        for line, text in enumerate(TextIOWrapper(BytesIO(data), "utf-8-sig"), 1):
            if len(text) > MAX_LINE_CHARACTERS:
                raise CitynavError(
                    f"{path} has a line of more than the {MAX_LINE_CHARACTERS:,} characters allowed"
                )
            if not text.isspace():
                yield line, text
    except UnicodeDecodeError as error:
        raise CitynavError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def _cells(text: str, separator: str, further: Iterable[str] = ()) -> list[str]:
    """A cell in quotation marks may go on in the `further` lines."""
    cells = text.split(None if separator == " " else separator)
    if '"' in text:
        lines = chain([text.rstrip(" \n") + "\n"], further)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if reader.line_num > 1:
                raise csv.Error("a quotation mark is not closed") from error
    return [cell.strip() for cell in cells] or [""]


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _names(text: str, separator: str) -> list[str]:
    """The cells of a header, which may be written as a comment."""
    if _COMMENT.match(text) and not text.startswith(separator):
        text = _COMMENT.sub("", text, count=1)
    return _trimmed(_cells(text, separator))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", _LABEL_OR_UNIT.sub("", name[:200].casefold()))


def _places(column: Column, plain_names: list[str]) -> list[int]:
    """Where a header has its first name, or else where it has the others."""
    first, *others = (name.lower().replace("_", "").replace(".", "") for name in column.names)
    wanted = [first] if first in plain_names else others
    return [at for at, name in enumerate(plain_names) if name in wanted]


def _bare(layout: Layout) -> _Header:
    columns = [*layout.required, *layout.optional][: layout.bare_width]
    return _Header(layout, {column: at for at, column in enumerate(columns)}, layout.bare_width)


def _listed(columns: Iterable[Column]) -> str:
    return ", ".join(column.names[0] for column in columns)


def _known(columns: Iterable[Column]) -> str:
    return ", ".join(
        column.names[0] + (f" (or {', '.join(column.names[1:])})" if column.names[1:] else "")
        for column in columns
    )
