"""What every reader of a camera's pictures gives: where each was taken, and a way to decode it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from citynav.city.cameras.patches import Patch
from citynav.city.sources.source import Skipped
from citynav.city.views.sizes import Band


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
    error_m: float = float("nan")  # of the position, as a standard deviation, if it was told
    credit: str = ""  # its maker and its licence, where these are owed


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
