"""One video file: what it says of itself, its frames' times, and decoding a few of them."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, dropwhile, groupby, islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from citynav.city.cameras.looks import is_twin_fisheye
from citynav.city.cameras.patches import Patch, enough_px, patch_of
from citynav.city.cameras.pictures import WHOLE, PictureError
from citynav.city.view_sizes import Band
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.source import Decode, a_few, have_open_seams, posix_s
from citynav.importers.video.optics import View, view_of
from citynav.importers.video.telemetry import Telemetry, read_settings, telemetry_of
from citynav.machine import cores

MAX_FRAMES, MAX_FRAME_PIXELS = 5_000_000, 16_384 * 8_192
UNSTITCHED = {".360": "GoPro Player", ".insv": "Insta360 Studio", ".osv": "DJI Studio"}
"""The program that exports each."""

# Not playlists, which FFmpeg knows by their contents and follows to other files and servers.
_FORMATS = "mov,matroska,avi,mpegts"
_SHORT_S = 0.5
_CHECKED_FRAMES = 600
_LATE_S = 0.25  # a frame may stand in for one that the index put this much earlier
_MOST_THREADS = 8  # each holds frames of its own


class Stamp(NamedTuple):
    """When a video was filmed, by its receiver or else by its camera's clock."""

    time_s: float  # POSIX time; NaN if it is not told
    is_end: bool = False  # of the recording and in UTC, as Android writes it
    has_zone: bool = False  # if neither, it may be either end, and local time written as UTC


@dataclass(frozen=True, eq=False)
class Clip:
    path: Path
    pts: np.ndarray  # int64 [N], ascending: when each frame is shown, in ticks
    keys: np.ndarray  # the rows of key frames, from 0
    tick_s: float
    view: View
    stamp: Stamp
    telemetry: Telemetry | None
    speed_up: float  # above 1 for a time lapse, and below 1 for slow motion
    lost_s: float = 0.0  # from its end, if it is cut short

    @property
    def time_s(self) -> np.ndarray:
        """When each frame is played, from the first that a player shows."""
        return (self.pts - self.pts[self.pts >= 0][0]) * self.tick_s

    @property
    def playing_s(self) -> float:
        time_s = self.time_s
        return float(2 * time_s[-1] - time_s[max(-2, -len(time_s))]) + self.lost_s

    def elapsed_s(self, time_s: np.ndarray) -> np.ndarray:
        """How long after the first frame those that are played at `time_s` were taken."""
        return self.telemetry.elapsed_s(time_s) if self.telemetry else self.speed_up * time_s

    @cached_property
    def duration_s(self) -> float:
        """How long it took to film."""
        return float(self.elapsed_s(np.array(self.playing_s)))

    @property
    def start_s(self) -> float:
        return self.stamp.time_s - self.stamp.is_end * self.duration_s


def read_clip(file: Path, field_of_view_deg: float | None, time_lapse: float | None = None) -> Clip:
    if program := UNSTITCHED.get(file.suffix.lower()):
        raise CitynavError(
            f"{file} is not stitched: export it from {program} as an equirectangular MP4, and its"
            " track as GPX if the export does not keep it"
        )
    with reading(file):
        try:
            clip = _clip(file, field_of_view_deg, time_lapse)
        except (av.InvalidDataError, av.EOFError, av.ArgumentError) as error:
            raise CitynavError(
                f"{file} is no video, or is damaged or cut short; an MP4 file whose recording or"
                " copying did not finish lacks its index"
            ) from error
        except av.error.MemoryError as error:
            raise ValueError("a box or a frame claims to be larger than the memory") from error
    rows = a_few(clip.keys.tolist() if len(clip.keys) > 3 else range(len(clip.pts)))
    frames = filter(None, _frames(clip, rows))  # decoded only if they are looked at
    samples = (clip.view.upright(frame, min(frame.width, 512), 64) for frame in frames)
    if clip.view.is_guessed and have_open_seams(samples):
        raise CitynavError(
            f"{file} is twice as wide as high, but its left and right edges do not meet: give"
            " --field-of-view, which is 360 if it does show the whole sphere"
        )
    return clip


def _clip(file: Path, field_of_view_deg: float | None, time_lapse: float | None) -> Clip:
    with _opened(file) as (container, stream):
        if (frame := next(container.decode(stream), None)) is None:
            raise CitynavError(f"{file} holds no frame that can be decoded")
        aspect = float(stream.sample_aspect_ratio or 1)
        view = view_of(file, frame, aspect, read_settings(file), field_of_view_deg)
    with _opened(file) as (container, stream):
        pts, is_key = _frame_times(file, container, stream)
        tick_s, tags = float(stream.time_base or 0), container.metadata
        told_s = (stream.duration or 0) * tick_s or (container.duration or 0) / av.time_base
    if not (keys := np.flatnonzero(is_key)).size or pts[-1] < 0:
        raise CitynavError(f"{file} holds no frame that can be decoded")
    stamp, speed_up = _stamp(tags), time_lapse or _speed_up(tags, np.diff(pts) * tick_s)
    telemetry = telemetry_of(_payloads(file), stamp.time_s, speed_up)
    if telemetry and math.isfinite(telemetry.start_s):
        stamp = Stamp(telemetry.start_s, has_zone=True)
    clip = Clip(file, pts[keys[0] :], keys - keys[0], tick_s, view, stamp, telemetry, speed_up)
    if clip.playing_s < told_s - _SHORT_S:
        logging.getLogger(__name__).warning(
            f"{file} is cut short: it has pictures for {clip.playing_s:,.1f} of {told_s:,.1f} s"
        )
        return replace(clip, lost_s=told_s - clip.playing_s)
    return clip


@contextmanager
def _opened(file: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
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


def _read_only(container: InputContainer, *wanted: Stream) -> None:
    for stream in container.streams:
        stream.discard = Discard.default if stream in wanted else Discard.all


def _payloads(file: Path) -> Iterator[tuple[float, float, bytes]]:
    with _opened(file) as (container, _), suppress(av.InvalidDataError):
        # FFmpeg names GoPro's stream, and has no name for CAMM.
        gopros = [each for each in container.streams.data if each.name == "bin_data"]
        if streams := gopros or list(container.streams.data):
            _read_only(container, *streams)
            for packet in container.demux(streams):
                if packet.pts is not None and packet.time_base:
                    tick_s = float(packet.time_base)
                    yield packet.pts * tick_s, (packet.duration or 0) * tick_s, bytes(packet)


def _stamp(metadata: dict[str, str]) -> Stamp:
    """Apple's own tag is the start, with a zone. Android writes the time when it closes a file."""
    for tag in ("com.apple.quicktime.creationdate", "creation_time"):
        with suppress(KeyError, ValueError):
            time = parse_iso_time(metadata[tag])
            has_zone = tag != "creation_time" and time.tzinfo is not None
            return Stamp(posix_s(time), "com.android.version" in metadata, has_zone)
    return Stamp(math.nan)


def _speed_up(metadata: dict[str, str], steps_s: np.ndarray) -> float:
    """Android tells the rate at which frames were taken, and `steps_s` that of their playing."""
    with suppress(KeyError, ValueError, ZeroDivisionError):
        taken_hz = float(metadata["com.android.capture.fps"])
        if 0 < taken_hz < math.inf and len(steps_s):
            ratio = 1 / float(np.median(steps_s)) / taken_hz
            # In poor light an ordinary video falls to as little as half of the rate that it tells.
            least = 0.3 if 24 <= taken_hz <= 60 else 0.8
            if not least < ratio < 1.25:
                return 1 / float(steps_s.mean()) / taken_hz
    return 1.0


def _frame_times(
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


def _pts_of(packet: av.Packet) -> int | None:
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
            if (pts := _pts_of(packet)) is not None and not packet.is_corrupt:
                yield pts, packet.is_keyframe


def _check_count(file: Path, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise CitynavError(f"{file} has more than the {MAX_FRAMES:,} frames allowed")


def decode_frames(clip: Clip, rows: Sequence[int]) -> Iterator[Decode]:
    """A job for each of those frames, whose rows ascend. A job holds its frame at full size."""
    return (partial(_patch, clip.view, frame) for frame in _frames(clip, rows))


def _patch(view: View, frame: av.VideoFrame | None, band: Band) -> Patch:
    if frame is None:
        raise PictureError("damaged frames")
    rgb = view.upright(frame, *enough_px(view.optics, band))
    if view.optics == WHOLE and is_twin_fisheye(rgb):
        raise PictureError("unstitched fisheye pictures")
    return patch_of(rgb, view.optics, band, view.tilt)


def _frames(clip: Clip, rows: Sequence[int]) -> Iterator[av.VideoFrame | None]:
    """None for a damaged one. As few others are decoded as the coding allows."""
    with reading(clip.path), _opened(clip.path) as (container, stream):
        stream.thread_type, stream.thread_count = "AUTO", min(cores(), _MOST_THREADS)
        for after, group in groupby(rows, lambda row: np.searchsorted(clip.keys, row, "right")):
            wanted = deque(clip.pts[list(group)].tolist())
            key_pts = int(clip.pts[clip.keys[after - 1]])
            with suppress(av.InvalidDataError, av.EOFError, av.PermissionError):
                for frame in _from_key_frame(container, stream, key_pts, set(wanted)):
                    while wanted and frame.pts is not None and frame.pts >= wanted[0]:
                        is_late = (frame.pts - wanted.popleft()) * clip.tick_s > _LATE_S
                        yield None if is_late or frame.is_corrupt else frame
            yield from [None] * len(wanted)


def _from_key_frame(
    container: InputContainer, stream: av.VideoStream, key_pts: int, wanted: set[int]
) -> Iterator[av.VideoFrame]:
    """The frames that are wanted, among those that they refer to, in the order of showing."""
    # A transport stream has no index, and a seek in it may land a little late.
    early = 90_000 if container.format.name == "mpegts" else 0
    container.seek(key_pts - early, stream=stream)
    packets = ((pts, p) for p in container.demux(stream) if (pts := _pts_of(p)) is not None)
    decoder, last_pts = stream.codec_context, max(wanted)
    for pts, packet in dropwhile(lambda p: p[0] < key_pts or not p[1].is_keyframe, packets):
        if packet.is_corrupt:
            break
        packet.pts = pts
        decoder.skip_frame = "DEFAULT" if pts in wanted or packet.is_keyframe else "NONREF"
        yield from decoder.decode(packet)
        wanted.discard(pts)
        if not wanted or (packet.dts is not None and packet.dts > last_pts):
            break
    yield from decoder.decode(None)
