"""Splitting a table's lines into cells, and telling its rows from what stands above them."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from citynav.city.table_columns import LATITUDE, NUMBER, Column, Header
from citynav.city.table_lines import Lines, last_lines

_SEPARATORS = "\t;|, "
_TOP_ROWS, _TOP_CHARACTERS = 20_000, 2_000_000  # within which the data must begin
_MARK = re.compile(r"\s*(#+|//+|%+|;+|--+\s)\s*")
_NUMBERED_NAME = re.compile(r"#\d+ \D")
_COORDINATE = re.compile(r"[-+\N{MINUS SIGN}]?\d+[.,]\d{3,}")


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]  # without the empty ones at its end
    width: int  # with them

    @property
    def is_marked(self) -> bool:
        return bool(_MARK.match(self.cells[0]))


class Table(NamedTuple):
    above: list[Row]  # titles, comments and the header
    rows: list[Row]  # from the first row of data on, comments included; of a long table, the first
    header: Header | None
    header_row: Row | None
    marks_are_text: bool  # as where every id begins with #
    separator: str

    def is_comment(self, row: Row, header: Header, columns: Sequence[Column]) -> bool:
        if not row.is_marked:
            return False
        return not (self.marks_are_text or (_is_name(row) and header.fits(row.cells, columns)))


def split_table(lines: Lines, columns: Sequence[Column]) -> Table:
    """With the separator that gives the most sound rows: titles and comments have no vote."""
    prose = any(column.prose for column in columns)
    sample = lines.sample()

    def merit(separator: str) -> tuple[int, ...]:
        rows = list(_split(sample, separator, prose))
        table = _table(rows, columns, separator)
        header = table.header if table.header and table.header.is_whole else Header.usual(columns)
        sound = [header.fits(row.cells, columns) for row in table.rows if not row.is_marked]
        last = next((row.cells for row in reversed(rows) if not row.is_marked), [])
        # Where no column is a number, any title of two words would be a sound row.
        ends_well = not any(column.limit for column in columns) and sound[-1:] == [True]
        numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in last)
        return ends_well, sum(sound), bool(table.header), numbers, len(table.rows), len(last) > 1

    separator = max(_SEPARATORS.strip(" ") if prose else _SEPARATORS, key=merit)
    rows, top, characters = _split(lines, separator, prose), [], 0
    for row in islice(rows, _TOP_ROWS):
        top.append(row)
        if (characters := characters + len(row.text)) > _TOP_CHARACTERS:
            break
    return _table(top, columns, separator, rows)


def data_rows(lines: Lines, table: Table, columns: Sequence[Column]) -> Iterator[Row]:
    """The table's `rows`, to the end of the file."""
    rows = _split(lines, table.separator, any(column.prose for column in columns))
    return islice(rows, len(table.above), None)


def split_rows(lines: Lines, width: int, prose: bool) -> list[Row]:
    """Where only the least `width` is known. The last rows choose the separator, not titles."""
    sample = last_lines(line for line in lines if line.strip() and not _MARK.match(line))

    def merit(separator: str) -> tuple[bool, int, bool]:
        rows = list(_split(sample, separator, prose))
        whole = [
            row.width >= width
            and not any(cell.endswith((",", ";")) for cell in row.cells[:2])
            and any(map(NUMBER.fullmatch, row.cells))
            for row in rows
        ]
        return whole[-1:] == [True], sum(whole), bool(rows) and rows[-1].width >= width

    separator = max(_SEPARATORS.strip(" ") if prose else _SEPARATORS, key=merit)
    return list(_split(lines, separator, prose))


def _split(lines: Iterable[str], separator: str, prose: bool) -> Iterator[Row]:
    for line, text, cells in _records(iter(lines), separator, prose):
        cells, width = list(map(str.strip, cells)), len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, text, cells, len(cells) if separator == " " else width)


def _records(
    lines: Iterator[str], separator: str, prose: bool
) -> Iterator[tuple[int, str, list[str]]]:
    """The number of each one's last line, its first line, and its cells."""
    line = 0
    again: deque[str] = deque()  # the lines that a stray quotation mark took in
    while text := again.popleft() if again else next(lines, ""):
        line += 1
        if '"' not in text:
            cells = (text.rstrip() if prose else text).split(separator)
            yield line, text, list(filter(None, cells)) if separator == " " else cells
            continue
        # Lines that were taken in once are not taken in again, which could take quadratic time.
        taken: list[str] = []
        source = [text.rstrip()] if prose else chain([text], () if again else _noted(lines, taken))
        try:
            # Strictly, so that a title's stray quotation mark does not take in the rows below it.
            reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
            cells = next(reader, [])
            line += len(taken)
        except csv.Error:
            cells = text.split(separator) if prose else _cells(text, separator)
            again.extend(taken)
        yield line, text, cells


def _noted(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for text in lines:
        taken.append(text)
        yield text


def _cells(text: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([text.strip()], delimiter=separator, skipinitialspace=True), [])
    return [text]


def _table(
    rows: list[Row], columns: Sequence[Column], separator: str, further: Iterable[Row] = ()
) -> Table:
    headers = (None if row.is_marked else Header.of(row.cells, columns) for row in rows)
    at, named = next(((i, h) for i, h in enumerate(headers) if h and h.is_whole), (-1, None))
    usual = Header.usual(columns)
    below = [row for row in rows[at + 1 :] if not row.is_marked or _is_name(row)]
    as_text = not below and any(
        " " not in row.cells[0] and (named or usual).fits(row.cells, columns) for row in rows
    )
    as_text = as_text and all(row.is_marked and not _is_name(row) for row in further)

    def is_data(index: int, row: Row) -> bool:
        fits = (named if named and index > at else usual).fits(row.cells, columns)
        if row.is_marked:
            return fits and (as_text or _is_name(row))
        if index <= at:
            return index < at and fits and (LATITUDE not in columns or _has_coordinate(row))
        return fits or _is_damaged_row(row, columns, is_under_header=bool(named))

    start = next((i for i, row in enumerate(rows) if is_data(i, row)), len(rows))
    above, data = rows[:start], rows[start:]
    header, header_row = _header(above, data[0] if data else None, columns, separator)
    return Table(above, data, header, header_row, as_text, separator)


def _header(
    above: list[Row], first: Row | None, columns: Sequence[Column], separator: str
) -> tuple[Header | None, Row | None]:
    """The lowest line that names every column; or else one as wide as the rows that names some."""
    found: list[tuple[tuple[bool, bool, int], Header, Row]] = []
    for row in above:
        ways = [row.cells]
        if mark := _MARK.match(row.text):
            ways = [_cells(row.text[mark.end() :].strip(), each) for each in _SEPARATORS]
        for cells in ways:
            cells = cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]
            if not cells or not (header := Header.of(cells, columns)):
                continue
            as_wide = first is None or len(first.cells) <= len(cells) <= first.width
            if header.is_whole:
                counts = as_wide or not mark or (separator != " " and cells == _unmarked(row))
            else:
                counts = as_wide and header.names_a_quantity(columns)
            if counts and (first or not mark):
                found.append(((header.is_whole, not mark, row.line), header, row))
    if not found:
        return None, None
    return max(found, key=lambda each: each[0])[1:]


def _unmarked(row: Row) -> list[str]:
    return [_MARK.sub("", row.cells[0], count=1), *row.cells[1:]]


def _is_name(row: Row) -> bool:
    """Whether its mark begins a name: one in quotation marks, or such as `#2 Gate`."""
    return row.text.lstrip().startswith('"') or bool(_NUMBERED_NAME.match(row.cells[0]))


def _has_coordinate(row: Row) -> bool:
    return any(map(_COORDINATE.fullmatch, row.cells))


def _is_damaged_row(row: Row, columns: Sequence[Column], is_under_header: bool) -> bool:
    """Of a line that is no sound row: whether it must be refused, and not skipped as a title."""
    cells = row.cells
    if is_under_header:
        again = Header.of(cells, columns)
        return not (again and again.is_whole)
    if _has_coordinate(row):
        return True
    if (header := Header.of(cells, columns)) and header.names_a_quantity(columns):
        return False
    pairs = list(zip(columns, cells, strict=False))
    if any(" " in cell for column, cell in pairs if not (column.limit or column.prose)):
        return False
    numbers = sum(bool(column.limit) for column in columns)
    sound = sum(bool(column.limit) and column.parsed(cell) is not None for column, cell in pairs)
    if len(cells) > len(columns):
        return sound == numbers and " ".join(cells) != row.text.strip()
    if len(cells) == len(columns) and numbers < 2:
        return True
    return len(cells) > 1 and " " not in cells[0] and 2 * sound >= numbers > 0
