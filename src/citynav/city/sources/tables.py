"""Reading small text tables as people and spreadsheets really save them."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from citynav.city.sources.table_columns import (
    LATITUDE,
    LONGITUDE,
    NUMBER,
    Column,
    Header,
    is_other,
)
from citynav.city.sources.table_rows import Row, Table, split_rows, split_table
from citynav.errors import CitynavError
from citynav.files import reading

__all__ = [
    "LATITUDE",
    "LONGITUDE",
    "MAX_TABLE_BYTES",
    "Column",
    "as_text",
    "read_rows",
    "read_table",
]

MAX_TABLE_BYTES = 256_000_000
_NAMED_LINES = 10


def read_table(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, list]]:
    """Line number and values of each row. Columns come in the given order, or a header's."""
    table = split_table(_lines(path), columns)
    header = _checked_header(path, table, columns)
    expected = ", ".join(column.names[0] for column in columns)
    if not table.rows:
        last = next((row for row in reversed(table.above) if not row.is_marked), None)
        short = last and not table.header and len(last.cells) < len(columns)
        cause = f": line {last.line} has only {len(last.cells)} of these" if last and short else ""
        raise CitynavError(f"{path} has no rows of {expected}{cause}")
    commented_out = []
    may_shift = _may_shift(header, table.rows)
    for row in table.rows:
        cells, where = row.cells, f"{path}, line {row.line}"
        if table.is_comment(row, header, columns):
            if header.fits(cells, columns):
                commented_out.append(row.line)
        elif (again := Header.of(cells, columns)) and again.is_whole:
            header, may_shift = again, _may_shift(again, table.rows)
        elif not max(header.order) < row.width or len(cells) > len(header.names):
            raise CitynavError(f"{where}: {len(cells)} values where {expected} are expected")
        elif may_shift and row.width < len(header.names):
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


def as_text(node_id: str) -> str:
    """Quote an id that a spreadsheet would run. Plain ids, Street View's `-abc_1` too, stay."""
    harmless = not node_id.startswith(("=", "+", "-", "@")) or re.fullmatch(r"-[\w-]*", node_id)
    return node_id if harmless else f"'{node_id}"


def read_rows(path: Path, width: int) -> list[Row]:
    """Every line, for a table of at least that `width` whose further columns are optional."""
    return list(split_rows(_lines(path), width, False))


def _lines(path: Path) -> list[str]:
    with reading(path):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise CitynavError(f"{path} is larger than the {MAX_TABLE_BYTES / 1e6:.0f} MB allowed")
        try:
            with path.open(encoding="utf-8-sig") as file:
                return file.readlines()
        except UnicodeDecodeError as error:
            raise CitynavError(f"{path} is not UTF-8 text: save it as UTF-8") from error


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


def _may_shift(header: Header, rows: list[Row]) -> bool:
    """Whether a row that lacks a cell would still give numbers: those of the columns after."""
    after = max(header.order) + 1
    if after >= len(header.names):
        return False
    cells = (row.cells[after] for row in rows if len(row.cells) > after and not row.is_marked)
    return is_other(header.names[after]) or any(map(NUMBER.fullmatch, cells))


def _warn(path: Path, lines: list[int], what: str) -> None:
    if lines:
        more = f" and {len(lines) - _NAMED_LINES:,} more" if len(lines) > _NAMED_LINES else ""
        named = ", ".join(map(str, lines[:_NAMED_LINES])) + more
        word = "lines" if len(lines) > 1 else "line"
        logging.getLogger(__name__).warning("%s, %s %s: %s", path, word, named, what)
