"""Reading small text tables as people and spreadsheets really save them."""

import csv
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from citynav.errors import CitynavError
from citynav.files import reading

MAX_TABLE_BYTES = 256_000_000
_SEPARATORS = "\t;|, "
_SAMPLE_LINES = 200
_FINE_DECIMALS = 6  # of a degree: 11 cm
_HABIT_ROWS, _RARE_SHARE = 20, 0.005
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # what a header may call it, in lower case with no punctuation
    limit: float | None = None  # a number's largest magnitude; None for text
    prose: bool = False  # text that may begin with a quotation mark of its own


LATITUDE = Column(("lat", "latitude", "latdeg", "coordslat"), 90)
LONGITUDE = Column(("lng", "lon", "long", "longitude", "lngdeg", "coordslng"), 180)


def read_table(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, list]]:
    """Line number and values of each row. Columns come in the given order, or a header's."""
    order, width = list(range(len(columns))), len(columns)
    rows = _rows(path, len(columns), any(column.prose for column in columns))
    headers = (
        i for i, (_, cells) in enumerate(rows[:_SAMPLE_LINES]) if _header_order(cells, columns)
    )
    header = next(headers, None)
    started, titles, last_cells = False, [], []
    for index, (line, cells) in enumerate(rows):
        if (named := _header_order(cells, columns)) is not None:
            order, width = named, len(cells)
        elif not started and _is_title(cells, columns, None if header is None else index < header):
            titles.append(line)
        else:
            started = True
            where = f"{path}, line {line}"
            if not max(order) < len(cells) <= width:
                expected = ", ".join(column.names[0] for column in columns)
                raise CitynavError(f"{where}: {len(cells)} values where {expected} are expected")
            if len(cells) - 1 in order and columns[order.index(len(cells) - 1)].limit:
                last_cells.append((line, cells[-1]))
            yield line, [_value(cells[i], c, where) for i, c in zip(order, columns, strict=True)]
    if not started:
        raise CitynavError(f"{path} has no rows of {', '.join(c.names[0] for c in columns)}")
    if last_cells and last_cells[-1][0] == rows[-1][0] and lacks_last_line_break(path):
        _check_last_number(path, last_cells)
    for line in titles:
        logging.getLogger(__name__).warning("%s, line %d: skipped as a title", path, line)


def as_text(node_id: str) -> str:
    """Quote an id that a spreadsheet would run. Plain ids, Street View's `-abc_1` too, stay."""
    harmless = not node_id.startswith(("=", "+", "-", "@")) or re.fullmatch(r"-[\w-]*", node_id)
    return node_id if harmless else f"'{node_id}"


def lacks_last_line_break(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() not in b"\r\n"


def _check_last_number(path: Path, cells: list[tuple[int, str]]) -> None:
    """A number that was cut has fewer decimals than those above it, if they keep to a habit."""
    *above, last = (len(re.sub(r"^[^.,]*.?", "", cell)) for _, cell in cells)
    usual = min(np.quantile(above or 0, _RARE_SHARE), _FINE_DECIMALS)
    if last < usual and len(above) >= (2 if usual >= _FINE_DECIMALS - 1 else _HABIT_ROWS):
        line, cell = cells[-1]
        raise CitynavError(
            f"{path}, line {line}: the file seems cut short inside the number {cell};"
            " if it is whole, end it with a line break"
        )


def _rows(path: Path, width: int, prose: bool) -> list[tuple[int, list[str]]]:
    with reading(path):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise CitynavError(f"{path} is larger than the {MAX_TABLE_BYTES / 1e6:.0f} MB allowed")
        try:
            with path.open(encoding="utf-8-sig") as file:
                lines = file.readlines()
        except UnicodeDecodeError as error:
            raise CitynavError(f"{path} is not UTF-8 text: save it as UTF-8") from error
        split, sample = _split_prose if prose else _split, lines[:_SAMPLE_LINES]
        separators = _SEPARATORS.strip(" ") if prose else _SEPARATORS
        # csv.Sniffer is misled by titles and decimal commas; the known width is not.
        separator = max(separators, key=lambda s: _whole_rows(split(sample, s), width))
        return list(split(lines, separator))


def _whole_rows(rows: Iterator[tuple[int, list[str]]], width: int) -> int:
    return sum(len(cells) >= width and not cells[0].endswith((",", ";")) for _, cells in rows)


def _split_prose(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each line is a row. Quotes that do not enclose whole cells are part of the text."""
    for number, line in enumerate(lines, 1):
        try:
            rows = list(_split([line.rstrip()], separator, strict=True))
        except csv.Error:
            rows = list(_split([line], separator, quoting=csv.QUOTE_NONE))
        yield from ((number, cells) for _, cells in rows)


def _split(lines: list[str], separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _header_order(cells: list[str], columns: Sequence[Column]) -> list[int] | None:
    if any(_NUMBER.fullmatch(cell) for cell in cells):
        return None
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    order = [next((i for i, name in enumerate(names) if name in c.names), -1) for c in columns]
    if -1 not in order:
        return order
    # Some names are unknown: it is a header still if a number's stands in its usual place.
    usual = len(cells) == len(columns) and all(at in (-1, i) for i, at in enumerate(order))
    named = any(at >= 0 and column.limit for at, column in zip(order, columns, strict=True))
    return list(range(len(columns))) if usual and named else None


def _is_title(cells: list[str], columns: Sequence[Column], above_header: bool | None) -> bool:
    """With no header to go by, a damaged row of data is told from a title by its numbers."""
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    if above_header is not None:
        return above_header and sum(numbers) < 2
    if len(cells) < len(columns):
        return not any(numbers[1:2])
    return all(column.limit for column in columns) and not any(numbers)


def _value(cell: str, column: Column, where: str) -> str | float:
    name = column.names[0]
    if column.limit is None:
        if not cell:
            raise CitynavError(f"{where}: {name} is empty")
        if _CONTROL.search(cell):
            raise CitynavError(f"{where}: {name} {cell!r} holds a control character")
        return cell
    plain = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    number = float(plain) if _NUMBER.fullmatch(cell) else math.nan
    if not abs(number) <= column.limit:
        raise CitynavError(
            f"{where}: {name} is {cell!r}, not a number from -{column.limit:g} to {column.limit:g}"
        )
    return number
