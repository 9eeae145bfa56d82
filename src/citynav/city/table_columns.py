"""A table's columns: the values they may hold, and where a header puts them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from citynav.errors import CitynavError, shortened

NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_MAX_HEADER_CELLS, _MAX_NAME_CHARACTERS = 2000, 200
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_OTHER_QUANTITY = re.compile(
    r"(alt|altitude|ele|elev|elevation|height|z|time|timestamp|date|speed|accuracy|hdop|pitch|roll"
    r"|radius|index|id|easting|northing)(m|s|ft|deg)?"
)


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # what a header may call it, in lower case with no punctuation
    limit: float | None = None  # a number's largest magnitude; None for text
    prose: bool = False  # text that may begin with a quotation mark of its own

    def parsed(self, cell: str) -> str | float | None:
        """None if the cell cannot be of this column."""
        if self.limit is None:
            return cell if cell and (cell.isprintable() or not _CONTROL.search(cell)) else None
        try:
            number = float(cell)
        except ValueError:
            number = _number(cell)
        return number if abs(number) <= self.limit and "_" not in cell else None

    def value(self, cell: str, where: str) -> str | float:
        if (value := self.parsed(cell)) is not None:
            return value
        name, shown = self.names[0], shortened(repr(cell))
        if self.limit is not None:
            raise CitynavError(
                f"{where}: {name} is {shown}, not a number from -{self.limit:g} to {self.limit:g}"
            )
        fault = f"{shown} holds a control character" if cell else "is empty"
        raise CitynavError(f"{where}: {name} {fault}")


LATITUDE = Column(("lat", "latitude", "latdeg", "coordslat"), 90)
LONGITUDE = Column(("lng", "lon", "long", "longitude", "lngdeg", "coordslng"), 180)


class Header(NamedTuple):
    names: list[str]  # of all the table's columns
    order: list[int]  # where each wanted column stands, or -1

    @classmethod
    def of(cls, cells: list[str], columns: Sequence[Column]) -> "Header | None":
        """None if a cell is a number. Units in brackets, and a label such as `Columns:`, go."""
        if len(cells) > _MAX_HEADER_CELLS or any(map(NUMBER.fullmatch, cells)):
            return None
        cells = [cell[:_MAX_NAME_CHARACTERS] for cell in cells]
        names = [_plain(re.sub(r"^.*:|\(.*\)|\[.*\]", "", cell)) for cell in cells]
        whole = [_plain(cell) for cell in cells]
        found = (
            (i for each in (whole, names) for i, name in enumerate(each) if name in column.names)
            for column in columns
        )
        return cls(names, [next(places, -1) for places in found])

    @classmethod
    def usual(cls, columns: Sequence[Column]) -> "Header":
        return cls([column.names[0] for column in columns], list(range(len(columns))))

    @property
    def is_whole(self) -> bool:
        return -1 not in self.order

    def names_a_quantity(self, columns: Sequence[Column]) -> bool:
        """Whether it is a header though it lacks columns, and not a title."""
        named = (at >= 0 and column.limit for at, column in zip(self.order, columns, strict=True))
        return (
            any(named)
            or sum(at >= 0 for at in self.order) > 1
            or all(name in ("x", "y") or is_other(name) for name in self.names)
        )

    def missing(self, columns: Sequence[Column]) -> list[str]:
        """The unnamed columns, unless unknown names stand just where those usually do."""
        unnamed = [(i, columns[i]) for i, at in enumerate(self.order) if at < 0]
        usual = len(self.names) == len(columns)
        usual = usual and all(at in (-1, i) for i, at in enumerate(self.order))
        if usual and all(_may_mean(self.names[i], column) for i, column in unnamed):
            return []
        return [column.names[0] for _, column in unnamed]

    def fits(self, cells: list[str], columns: Sequence[Column]) -> bool:
        return max(self.order) < len(cells) <= len(self.names) and (
            None not in self.parsed(cells, columns)
        )

    def parsed(self, cells: list[str], columns: Sequence[Column]) -> list:
        return list(map(Column.parsed, columns, map(cells.__getitem__, self.order)))


def is_other(name: str) -> bool:
    """Whether it is the name of a number that tables often hold beside those that are read."""
    return bool(_OTHER_QUANTITY.fullmatch(name))


def _may_mean(name: str, column: Column) -> bool:
    if name in ("x", "y"):
        return column == (LONGITUDE if name == "x" else LATITUDE)
    is_axis = name in LATITUDE.names + LONGITUDE.names
    return not is_axis and not (column.limit and is_other(name))


def _plain(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _number(cell: str) -> float:
    plain = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return float(plain) if NUMBER.fullmatch(cell) else math.nan
