"""One video file: its frames' times and what it says of itself. Only its first frame is decoded."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timezone
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from citynav.city.cameras.patches import Optics
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.video.files import UNSTITCHED
from citynav.importers.video.gpmf import Telemetry, read_settings, telemetry_of
from citynav.importers.video.index import frame_times
from citynav.importers.video.optics import optics_of, quarter_turns

MAX_FRAME_PIXELS = 16_384 * 8_192

# Not playlists, which FFmpeg knows by their contents and follows to other files and servers.
_FORMATS = "mov,matroska,avi,mpegts"
_SHORT_S = 0.5


class Stamp(NamedTuple):
    """When a file says that it was made."""

    time_s: float  # NaN if it does not
    is_end: bool = False  # of the recording, and not its start
    has_zone: bool = False  # if not, it may be local time that is written as UTC


@dataclass(frozen=True, eq=False)
class Clip:
    path: Path
    pts: np.ndarray  # int64 [N], ascending: when each frame is shown, in ticks
    keys: np.ndarray  # the rows of key frames, from 0
    tick_s: float
    optics: Optics
    quarter_turns: int  # anticlockwise, that set a frame upright
    stamp: Stamp
    telemetry: Telemetry | None
    lost_s: float = 0.0  # from its end, if it is cut short

    @property
    def time_s(self) -> np.ndarray:
        """Of each frame, from the first that a player shows."""
        return (self.pts - self.pts[self.pts >= 0][0]) * self.tick_s

    @property
    def duration_s(self) -> float:
        time_s = self.time_s
        return float(2 * time_s[-1] - time_s[max(-2, -len(time_s))]) + self.lost_s


@contextmanager
def open_video(file: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Only the largest video stream is read from the disk."""
    options = {"format_whitelist": _FORMATS, "max_pixels": str(MAX_FRAME_PIXELS)}
    with av.open(str(file.absolute()), options=options, metadata_errors="replace") as container:
        streams = [
            stream
            for stream in container.streams.video
            if stream.codec_context and not stream.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise CitynavError(f"{file} holds no video that can be decoded")
        stream = max(streams, key=lambda each: each.width * each.height)
        _read_only(container, stream)
        yield container, stream


def read_clip(file: Path, field_of_view_deg: float | None) -> Clip:
    if program := UNSTITCHED.get(file.suffix.lower()):
        raise CitynavError(
            f"{file} is not stitched: export it from {program} as an equirectangular MP4, and its"
            " track as GPX if the export does not keep it"
        )
    with reading(file):
        try:
            return _clip(file, field_of_view_deg)
        except (av.InvalidDataError, av.EOFError, av.ArgumentError) as error:
            raise CitynavError(
                f"{file} is no video, or is damaged or cut short; an MP4 file whose recording or"
                " copying did not finish lacks its index"
            ) from error
        except av.error.MemoryError as error:
            raise ValueError("a box or a frame claims to be larger than the memory") from error


def _clip(file: Path, field_of_view_deg: float | None) -> Clip:
    with open_video(file) as (container, stream):
        if (frame := next(container.decode(stream), None)) is None:
            raise CitynavError(f"{file} holds no frame that can be decoded")
        aspect = float(stream.sample_aspect_ratio or 1)
        optics = optics_of(file, frame, aspect, read_settings(file), field_of_view_deg)
    with open_video(file) as (container, stream):
        pts, is_key = frame_times(file, container, stream)
        tick_s, stamp = float(stream.time_base or 0), _stamp(container.metadata)
        told_s = (stream.duration or 0) * tick_s or (container.duration or 0) / av.time_base
    if not (keys := np.flatnonzero(is_key)).size or pts[-1] < 0:
        raise CitynavError(f"{file} holds no frame that can be decoded")
    telemetry, turns = telemetry_of(_payloads(file)), quarter_turns(frame)
    clip = Clip(file, pts[keys[0] :], keys - keys[0], tick_s, optics, turns, stamp, telemetry)
    if clip.duration_s < told_s - _SHORT_S:
        logging.getLogger(__name__).warning(
            f"{file} is cut short: it has pictures for {clip.duration_s:,.1f} of {told_s:,.1f} s"
        )
        return replace(clip, lost_s=told_s - clip.duration_s)
    return clip


def _payloads(file: Path) -> Iterator[tuple[float, float, bytes]]:
    with open_video(file) as (container, _), suppress(av.InvalidDataError):
        if streams := [each for each in container.streams.data if each.name == "bin_data"]:
            _read_only(container, *streams)
            for packet in container.demux(streams):
                if packet.pts is not None and packet.time_base:
                    tick_s = float(packet.time_base)
                    yield packet.pts * tick_s, (packet.duration or 0) * tick_s, bytes(packet)


def _read_only(container: InputContainer, *wanted: Stream) -> None:
    for stream in container.streams:
        stream.discard = Discard.default if stream in wanted else Discard.all


def _stamp(metadata: dict[str, str]) -> Stamp:
    """Apple's own tag is the start, with a zone. Android writes the time when it closes a file."""
    for tag in ("com.apple.quicktime.creationdate", "creation_time"):
        with suppress(KeyError, ValueError):
            time = parse_iso_time(metadata[tag])
            time_s = time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()
            has_zone = tag != "creation_time" and time.tzinfo is not None
            return Stamp(time_s, "com.android.version" in metadata, has_zone)
    return Stamp(math.nan)
