"""What a reader is told, and what it gives: a map's street graph, or a recording's shots."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeVar

import numpy as np

from citynav.city.cameras.looks import has_open_seam
from citynav.city.cameras.patches import Patch
from citynav.city.graph import StreetGraph
from citynav.city.places import NamedPlace
from citynav.city.view_sizes import Band, Picture
from citynav.errors import CitynavError

Pictures = Callable[[Sequence[str]], Iterator[Picture]]
"""For nodes' ids, in the graph's order."""
Heading = Literal["auto", "recorded", "travel"]

STORED_ERROR_M = 1e-4  # of the shots of a city that is being extended, which stay as they are
MAX_UNCUT_NODES = 2_000_000
_NAMED = 10
# Without odometry, a taught path needs frames so close in time, from a camera that is no faster.
PATH_FRAME_S, FASTEST_PATH_M_S = 0.2, 4.0
# The motion check finds a time lapse by so many pairs of frames, so close in time.
PROBES, PROBE_S = 8, 0.1
_CHUNK_BYTES = 1 << 16
_T = TypeVar("_T")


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
    rotate: int | None = None  # degrees clockwise that make the pictures upright
    topic: tuple[str, ...] = ()
    footpaths: bool = False
    private_roads: bool = False
    field_of_view: float | None = None  # degrees across a flat picture
    track: tuple[Path, ...] = ()  # GPX files
    start_time: datetime | None = None  # of a video's first frame, by the track's clock
    time_lapse: float | None = None  # real seconds for each second of video
    origin: tuple[float, ...] | None = None  # latitude and longitude at which odometry is zero
    server: str | None = None  # of Panoramax
    bbox: tuple[float, ...] | None = None  # south, west, north and east; every source is cut to it
    extended: tuple[float, ...] | None = None  # a place in a city that is among the sources
    is_whole: bool = False  # no region will be cut, so a reader may refuse too many nodes early


class Shot(NamedTuple):
    """One picture, before it is decoded."""

    name: str  # unique within its recording; a node's id is that of one of its shots
    track: str  # of the one body that carried it; a rig's cameras share theirs
    time_s: float  # NaN if even the order is unknown; shots of one time count in the order given
    lat_deg: float
    lng_deg: float
    heading_deg: float  # as recorded, of the picture's middle; NaN where none was
    camera: str = ""  # tells the cameras of one rig apart
    mount_deg: float = 0.0  # clockwise from the body's front to the picture's middle, if known
    span_deg: float = 360.0  # of the horizon that the picture shows
    error_m: float = math.nan  # of the position, as a standard deviation, if it was told
    credit: str = ""  # its maker and its licence, where these are owed
    odometry: tuple[float, ...] = (math.nan,) * 3  # the body's x, y and yaw, which never jump
    camera_m: tuple[float, ...] = (0.0, 0.0)  # ahead of the body's middle, and to its left
    is_dead_reckoned: bool = False  # its position is only its odometry, laid on the Earth
    heading_may_be_altitude: bool = False  # it comes from a table's unnamed column


class NamedShot(NamedTuple):
    """The name that was given to the place where a shot was taken."""

    name: str
    shot: str


Decode = Callable[[Band], Patch]
"""A job, for any thread, that decodes one picture. A `PictureError` says why it cannot."""

Decoders = Callable[[Collection[str]], Iterator[tuple[str, Decode]]]
"""For those shots' names, in whatever order the files are best read. Each call is one pass over
the recording, and holds only a few pictures at a time."""


@dataclass(frozen=True)
class Recording:
    path: Path
    shots: list[Shot]
    decoders: Decoders
    skipped: Skipped = field(default_factory=Skipped)
    places: Sequence[NamedShot] = ()
    fixed_places: Mapping[str, NamedPlace] = field(default_factory=dict)
    is_city: bool = False  # its shots were checked when the city was made, and stay as they are


def posix_s(time: datetime) -> float:
    """A time that names no zone is taken as UTC."""
    return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()


def name_in(folder: str | Path, file: str | Path) -> str:
    """The file's path from the folder, with escapes for bytes that are not UTF-8."""
    return os.fsencode(os.path.relpath(file, folder)).decode(errors="backslashreplace")


def numbers_in_order(name: str) -> str:
    """A key that sorts `9.jpg` before `10.jpg`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name)


def a_few(items: Sequence[_T]) -> list[_T]:
    """Up to four, spread from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(len(items), 4)).astype(int)]


def have_open_seams(samples: Iterable[np.ndarray | None]) -> bool:
    """Whether a camera whose pictures are shaped like spheres is really flat.

    It is if the left and right edges do not meet in most of a few pictures `[H, W, 3]`. None stands
    for a damaged one, which has no vote. A logo in a corner opens only the top or the bottom.
    """
    cuts = ((rgb, len(rgb) // 4) for rgb in samples if rgb is not None)
    votes = [has_open_seam(rgb[n:]) and has_open_seam(rgb[: len(rgb) - n]) for rgb, n in cuts]
    return 2 * sum(votes) > len(votes)


def unpacked_chunks(
    path: Path, stream: IO[bytes], max_ratio: int, any_ratio_bytes: int
) -> Iterator[bytes]:
    """From the `stream` that unpacks `path`. The ratio counts only past `any_ratio_bytes`."""
    left_bytes = max(max_ratio * path.stat().st_size, any_ratio_bytes)
    while chunk := stream.read(_CHUNK_BYTES):
        if (left_bytes := left_bytes - len(chunk)) < 0:
            raise CitynavError(
                f"{path} unpacks to more than the {max_ratio:,} times its size allowed:"
                " if you trust it, unpack it yourself"
            )
        yield chunk
