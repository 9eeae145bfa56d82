"""GoPro's metadata format, as github.com/gopro/gpmf-parser describes it."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from citynav.importers.video.track import Track

MAX_DILUTION = 10.0

_HEADER = struct.Struct(">4scBH")  # key, type, bytes in a sample, samples
_NUMBERS = dict(zip("bBsSlLjJfd", "bBhHiIqQfd", strict=True))  # GPMF's letters, and struct's
_YEAR_2000_S = datetime(2000, 1, 1, tzinfo=timezone.utc).timestamp()
_MAX_SETTINGS_BYTES = 1 << 20


class Field(NamedTuple):
    type: str
    data: bytes

    def numbers(self) -> np.ndarray:
        return np.frombuffer(self.data, ">" + _NUMBERS[self.type]).astype(float)

    def text(self) -> str:
        return self.data.decode("latin-1").strip("\0 ")


class Telemetry(NamedTuple):
    track: Track  # by seconds from the video's start
    start_s: float  # POSIX time of that start; NaN if it is not told
    speed_up: float  # of a time lapse; else 1


def telemetry_of(payloads: Iterable[tuple[float, float, bytes]]) -> Telemetry | None:
    """From each payload's start, duration and bytes. None without two good fixes."""
    found = [np.empty((0, 4))]
    for start_s, duration_s, payload in payloads:
        streams = [
            dict(_fields(stream.data))
            for device in _all(b"DEVC", payload)
            for stream in _all(b"STRM", device.data)
        ]
        with suppress(KeyError, ValueError, IndexError, struct.error):  # it leaves a gap
            found.append(_fixes(streams, start_s, duration_s))
    fixes = np.vstack(found)
    if len((track := Track.of(fixes[:, :3])).time_s) < 2:
        return None
    video_s, utc_s = fixes[np.isfinite(fixes[:, 3])][:, [0, 3]].T
    if not len(utc_s):
        return Telemetry(track, np.nan, 1.0)
    moved_on = np.diff(video_s) > 0
    rates = np.diff(utc_s)[moved_on] / np.diff(video_s)[moved_on]
    speed_up = float(np.median(rates)) if len(rates) and np.median(rates) > 1.5 else 1.0
    return Telemetry(track, float(np.median(utc_s - speed_up * video_s)), speed_up)


def read_settings(file: Path) -> dict[bytes, Field]:
    """The camera's, which an MP4 file holds in the box moov/udta/GPMF."""
    with file.open("rb") as opened:
        size = file.stat().st_size
        for name in (b"moov", b"udta", b"GPMF"):
            size = _enter_box(opened, name, size)
        data = opened.read(min(size, _MAX_SETTINGS_BYTES))
    nested = [field for device in _all(b"DEVC", data) for field in _fields(device.data)]
    return dict([*nested, *_fields(data)])


def _fixes(streams: list[dict[bytes, Field]], start_s: float, duration_s: float) -> np.ndarray:
    """The good ones, `[N, 4]`: the video's time, latitude, longitude, and POSIX time or NaN."""
    if stream := next((each for each in streams if b"GPS9" in each), None):
        letters = stream[b"TYPE"].text() if b"TYPE" in stream else "lllllllSS"
        layout = ">" + "".join(_NUMBERS[letter] for letter in letters)
        rows = _scaled(np.array(list(struct.iter_unpack(layout, stream[b"GPS9"].data))), stream)
        utc_s = _YEAR_2000_S + 86_400 * rows[:, 5] + rows[:, 6]
        good = (rows[:, 8] >= 2) & (rows[:, 7] <= MAX_DILUTION)
    elif stream := next((each for each in streams if b"GPS5" in each), None):
        rows = _scaled(stream[b"GPS5"].numbers().reshape(-1, 5), stream)
        utc_s = np.full(len(rows), np.nan)
        with suppress(KeyError, ValueError):
            first = datetime.strptime(stream[b"GPSU"].text(), "%y%m%d%H%M%S.%f")
            utc_s[0] = first.replace(tzinfo=timezone.utc).timestamp()
        has_fix = b"GPSF" not in stream or stream[b"GPSF"].numbers()[0] >= 2
        is_precise = b"GPSP" not in stream or stream[b"GPSP"].numbers()[0] <= 100 * MAX_DILUTION
        good = np.full(len(rows), has_fix and is_precise)
    else:
        return np.empty((0, 4))
    video_s = start_s + np.linspace(0, duration_s, len(rows), endpoint=False)
    return np.column_stack([video_s, rows[:, :2], utc_s])[good]


def _scaled(rows: np.ndarray, stream: dict[bytes, Field]) -> np.ndarray:
    divisors = stream[b"SCAL"].numbers()
    return rows / np.where(divisors == 0, np.nan, divisors)


def _fields(data: bytes) -> Iterator[tuple[bytes, Field]]:
    """Of one level of nesting, up to one that is cut short."""
    offset = 0
    while offset + _HEADER.size <= len(data):
        key, letter, sample_bytes, samples = _HEADER.unpack_from(data, offset)
        offset, size = offset + _HEADER.size, sample_bytes * samples
        if offset + size > len(data):
            return
        yield key, Field(letter.decode("latin-1"), data[offset : offset + size])
        offset += size + -size % 4


def _all(wanted: bytes, data: bytes) -> list[Field]:
    return [field for key, field in _fields(data) if key == wanted]


def _enter_box(file: BinaryIO, name: bytes, within_bytes: int) -> int:
    """Move to the contents of the next box of that name, and give their size; 0 if it is absent."""
    end = file.tell() + within_bytes
    while (start := file.tell()) + 8 <= end:
        size, found = int.from_bytes(file.read(4), "big"), file.read(4)
        size = int.from_bytes(file.read(8), "big") if size == 1 else size
        if not file.tell() <= start + size <= end:
            break
        if found == name:
            return start + size - file.tell()
        file.seek(start + size)
    return 0
