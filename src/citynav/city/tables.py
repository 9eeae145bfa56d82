"""Reading text tables as people and spreadsheets really save them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from citynav.city.table_columns import (
    LATITUDE,
    LONGITUDE,
    NUMBER,
    Column,
    Header,
    is_other,
)
from citynav.city.table_lines import MAX_LINES, MAX_TABLE_BYTES, Lines
from citynav.city.table_rows import Row, Table, data_rows, split_rows, split_table
from citynav.errors import CitynavError

__all__ = [
    "LATITUDE",
    "LONGITUDE",
    "MAX_TABLE_BYTES",
    "Column",
    "read_rows",
    "read_table",
]

_NAMED_LINES = 10


def read_table(
    path: Path, columns: Sequence[Column], max_lines: int = MAX_LINES
) -> Iterator[tuple[int, list]]:
    """Line number and values of each row. Columns come in the given order, or a header's."""
    lines = Lines(path, max_lines)
    table = split_table(lines, columns)
    header = _checked_header(path, table, columns)
    expected = ", ".join(column.names[0] for column in columns)
    if not table.rows:
        last = next((row for row in reversed(table.above) if not row.is_marked), None)
        short = last and not table.header and len(last.cells) < len(columns)
        cause = f": line {last.line} has only {len(last.cells)} of these" if last and short else ""
        raise CitynavError(f"{path} has no rows of {expected}{cause}")
    commented_out = []
    has_numbers = any(column.limit for column in columns)
    numbered = cache(lambda: _numbered_places(data_rows(lines, table, columns)))
    for row in data_rows(lines, table, columns):
        cells = row.cells
        # Most rows are whole and sound, and their numbers show that they are no header.
        is_plain = has_numbers and len(cells) == len(header.names) and not row.is_marked
        if is_plain and None not in (values := header.parsed(cells, columns)):
            yield row.line, values
            continue
        where = f"{path}, line {row.line}"
        if table.is_comment(row, header, columns):
            if header.fits(cells, columns):
                commented_out.append(row.line)
        elif (again := Header.of(cells, columns)) and again.is_whole:
            header = again
        elif not max(header.order) < row.width or len(cells) > len(header.names):
            raise CitynavError(f"{where}: {len(cells)} values where {expected} are expected")
        elif row.width < len(header.names) and _may_shift(header, numbered):
            raise CitynavError(
                f"{where}: {row.width} values under the columns {', '.join(header.names)};"
                " leave an empty cell for the one that is missing"
            )
        else:
            cells = cells + [""] * (row.width - len(cells))
            places = zip(header.order, columns, strict=True)
            yield row.line, [column.value(cells[at], where) for at, column in places]
    titles = [row.line for row in table.above if row is not table.header_row]
    _warn(path, titles, "skipped as a title")
    _warn(path, commented_out, "skipped as a comment; if it is a row, put its first cell in quotes")


def read_rows(path: Path, width: int, max_lines: int = MAX_LINES) -> list[Row]:
    """Every line, for a table of at least that `width` whose further columns are optional."""
    return split_rows(Lines(path, max_lines), width, False)


def _checked_header(path: Path, table: Table, columns: Sequence[Column]) -> Header:
    header, row, usual = table.header, table.header_row, Header.usual(columns)
    if header is None or row is None:
        return usual
    if header.is_whole:
        return header
    if missing := header.missing(columns):
        raise CitynavError(
            f"{path}, line {row.line}: the header has no column {' or '.join(missing)};"
            f" the table needs {', '.join(usual.names)}"
        )
    _warn(path, [row.line], f"the columns are taken for {', '.join(usual.names)}")
    return usual


def _may_shift(header: Header, numbered: Callable[[], set[int]]) -> bool:
    """Whether a row that lacks a cell would still give numbers: those of the columns after."""
    after = max(header.order) + 1
    if after >= len(header.names):
        return False
    return is_other(header.names[after]) or after in numbered()


def _numbered_places(rows: Iterable[Row]) -> set[int]:
    """Where any row has a number."""
    whole = (row.cells for row in rows if not row.is_marked)
    return {at for cells in whole for at, cell in enumerate(cells) if NUMBER.fullmatch(cell)}


def _warn(path: Path, lines: list[int], what: str) -> None:
    if lines:
        more = f" and {len(lines) - _NAMED_LINES:,} more" if len(lines) > _NAMED_LINES else ""
        named = ", ".join(map(str, lines[:_NAMED_LINES])) + more
        word = "lines" if len(lines) > 1 else "line"
        logging.getLogger(__name__).warning("%s, %s %s: %s", path, word, named, what)
