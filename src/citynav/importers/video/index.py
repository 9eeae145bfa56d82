"""When each of a video's frames is shown, and which are key frames, with none decoded."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from citynav.errors import CitynavError

MAX_FRAMES = 5_000_000

_CHECKED_FRAMES = 600


def frame_times(
    file: Path, container: InputContainer, stream: av.VideoStream
) -> tuple[np.ndarray, np.ndarray]:
    """Ticks `[N]`, ascending, and whether each is a key frame's.

    They come from an MP4 file's index if it foretells the first packets, as it does not for open
    groups of pictures. Otherwise the whole file is read.
    """
    packets = _packets(file, container, stream)
    first = list(islice(packets, _CHECKED_FRAMES))
    if first and "mp4" in container.format.name and len(stream.index_entries) >= stream.frames > 0:
        pts, is_key = _from_index(file, stream, first[0][0])
        foretold = set(
            zip(*(each[: 2 * len(first)].tolist() for each in (pts, is_key)), strict=True)
        )
        if foretold.issuperset(first):
            return pts, is_key
    pts, is_key = np.fromiter(chain(first, packets), (np.int64, 2)).T
    pts, rows = np.unique(pts, return_index=True)
    return pts, is_key[rows]


def pts_of(packet: av.Packet) -> int | None:
    """AVI has only times of decoding."""
    return packet.dts if packet.pts is None else packet.pts


def _from_index(
    file: Path, stream: av.VideoStream, first_pts: int
) -> tuple[np.ndarray, np.ndarray]:
    """An index has times of decoding, which are those of showing a fixed number of frames ago."""
    entries = stream.index_entries
    _check_count(file, len(entries))
    fields = ((each.timestamp, each.is_keyframe, each.pos + each.size) for each in entries)
    dts, is_key, end = np.fromiter(fields, (np.int64, 3), len(entries)).T
    delay = min(int(np.searchsorted(dts, first_pts)), len(dts) - 1)
    last_step = dts[-1] - dts[max(-2, -len(dts))]
    pts = np.append(dts[delay:], dts[-1] + last_step * np.arange(1, delay + 1))
    whole = end <= file.stat().st_size
    return pts[whole], is_key[whole]


def _packets(
    file: Path, container: InputContainer, stream: av.VideoStream
) -> Iterator[tuple[int, bool]]:
    with suppress(av.InvalidDataError):
        for count, packet in enumerate(container.demux(stream)):
            _check_count(file, count)
            if (pts := pts_of(packet)) is not None and not packet.is_corrupt:
                yield pts, packet.is_keyframe


def _check_count(file: Path, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise CitynavError(f"{file} has more than the {MAX_FRAMES:,} frames allowed")
