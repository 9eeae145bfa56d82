"""What every importer gives, and what it may be told."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from citynav.city.graph import StreetGraph
from citynav.city.views.sizes import Picture

Pictures = Callable[[Sequence[str]], Iterator[Picture]]
"""For nodes' ids, in the graph's order."""
Heading = Literal["auto", "recorded", "travel"]

MAX_UNCUT_NODES = 2_000_000
_NAMED = 10


class Skipped(defaultdict[str, list[str]]):
    """The names of what was left out, by reason."""

    def __init__(self) -> None:
        super().__init__(list)

    def lines(self) -> list[str]:
        return [
            f"skipped {len(names):,} ({reason}): {', '.join(names[:_NAMED])}"
            + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
            for reason, names in self.items()
        ]


@dataclass(frozen=True)
class Source:
    graph: StreetGraph
    pictures: Pictures | None = None
    skipped: Skipped = field(default_factory=Skipped)


@dataclass(frozen=True)
class Reading:
    """How to read a source. Each field but the last two is an option of `city import`."""

    spacing: float = 10.0  # metres between nodes
    heading: Heading = "auto"
    heading_offset: float = 0.0  # degrees
    topic: tuple[str, ...] = ()
    footpaths: bool = False
    private_roads: bool = False
    field_of_view: float | None = None  # degrees across a flat picture
    track: tuple[Path, ...] = ()  # GPX files
    start_time: datetime | None = None  # of a video's first frame, by the track's clock
    origin: tuple[float, ...] | None = None  # latitude and longitude at which odometry is zero
    server: str | None = None  # of Panoramax
    bbox: tuple[float, ...] | None = None  # south, west, north and east; every source is cut to it
    extended: tuple[float, ...] | None = None  # a place in a city that is among the sources
    is_whole: bool = False  # no region will be cut, so a reader may refuse too many nodes early
