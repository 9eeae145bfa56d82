"""What every reader of a camera's pictures gives: where each was taken, and a way to decode it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from citynav.city.cameras.patches import Patch
from citynav.city.places import NamedPlace
from citynav.city.views.sizes import Band
from citynav.importers.source import Skipped

# Without odometry, a taught path needs frames so close in time, from a camera that is no faster.
PATH_FRAME_S, FASTEST_PATH_M_S = 0.2, 4.0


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
