"""A table's columns: the values they may hold, and where a header puts them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from citynav.errors import CitynavError

NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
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

    def fault(self, cell: str) -> str | None:
        """Why the cell cannot be of this column."""
        name = self.names[0]
        if self.limit is None:
            if _CONTROL.search(cell):
                return f"{name} {cell!r} holds a control character"
            return None if cell else f"{name} is empty"
        if abs(_number(cell)) <= self.limit:
            return None
        return f"{name} is {cell!r}, not a number from -{self.limit:g} to {self.limit:g}"

    def value(self, cell: str, where: str) -> str | float:
        if fault := self.fault(cell):
            raise CitynavError(f"{where}: {fault}")
        return cell if self.limit is None else _number(cell)


LATITUDE = Column(("lat", "latitude", "latdeg", "coordslat"), 90)
LONGITUDE = Column(("lng", "lon", "long", "longitude", "lngdeg", "coordslng"), 180)


class Header(NamedTuple):
    names: list[str]  # of all the table's columns
    order: list[int]  # where each wanted column stands, or -1

    @classmethod
    def of(cls, cells: list[str], columns: Sequence[Column]) -> "Header | None":
        """None if a cell is a number. Units in brackets, and a label such as `Columns:`, go."""
        if any(map(NUMBER.fullmatch, cells)):
            return None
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
        return max(self.order) < len(cells) <= len(self.names) and not any(
            column.fault(cells[at]) for at, column in zip(self.order, columns, strict=True)
        )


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
