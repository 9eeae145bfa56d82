"""What a camera embeds in a video: GoPro's GPMF and Google's CAMM.

They are described at github.com/gopro/gpmf-parser and at
developers.google.com/streetview/publish/camm-spec.
"""

import math
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import median_filter

from citynav.importers.source import posix_s
from citynav.importers.video.track import Track

MAX_DILUTION, MAX_ERROR_M = 10.0, 50.0

_HEADER = struct.Struct(">4scBH")  # key, type, bytes in a sample, samples
_NUMBERS = dict(zip("bBsSlLjJfd", "bBhHiIqQfd", strict=True))  # GPMF's letters, and struct's
_YEAR_2000_S = datetime(2000, 1, 1, tzinfo=timezone.utc).timestamp()
_MAX_SETTINGS_BYTES = 1 << 20
_CAMM_BYTES = (16, 12, 16, 16, 16, 28, 60, 16)  # of a record of each type, with its header
_GPS_EPOCH_S = 315_964_800 - 18  # as POSIX time, less the leap seconds since
_DAY_S, _LATEST_S = 86_400, 1e10
_CLOCK_NOISE_S = 3.5  # a receiver's time is seconds off until it has learned the leap seconds


class Field(NamedTuple):
    type: str
    data: bytes

    def numbers(self) -> np.ndarray:
        return np.frombuffer(self.data, ">" + _NUMBERS[self.type]).astype(float)

    def text(self) -> str:
        return self.data.decode("latin-1").strip("\0 ")


class Telemetry(NamedTuple):
    track: Track  # by seconds elapsed since the first frame was taken
    start_s: float  # POSIX time of that frame; NaN if it is not told
    elapsed_s: Callable[[np.ndarray], np.ndarray]  # from seconds of playing


def telemetry_of(
    payloads: Iterable[tuple[float, float, bytes]], made_s: float = math.nan, speed_up: float = 1.0
) -> Telemetry | None:
    """From each payload's start, duration and bytes. None without two good fixes.

    `made_s` is roughly when the file was made, as POSIX time. `speed_up` counts only if the fixes
    have no times.
    """
    found, made_s = [np.empty((0, 4))], time.time() if math.isnan(made_s) else made_s
    for start_s, duration_s, payload in payloads:
        with suppress(KeyError, ValueError, IndexError, struct.error):  # it leaves a gap
            if payload.startswith(b"DEVC"):
                found.append(_gpmf_fixes(payload, start_s, duration_s))
            else:
                found += _camm_fixes(payload, start_s, made_s)
    fixes = np.vstack(found)
    timed = fixes[abs(fixes[:, 3]) < _LATEST_S][:, [0, 3]]
    start_s, elapsed_s = _clock(*timed.T) if len(timed) else (math.nan, lambda s: speed_up * s)
    track = Track.of(np.column_stack([elapsed_s(fixes[:, 0]), fixes[:, 1:3]]))
    return Telemetry(track, start_s, elapsed_s) if len(track.time_s) > 1 else None


def _clock(
    playing_s: np.ndarray, utc_s: np.ndarray
) -> tuple[float, Callable[[np.ndarray], np.ndarray]]:
    """A `Telemetry`'s last two fields, from fixes' times `[N]`. A time lapse may vary its speed."""
    is_news = np.diff(utc_s, prepend=np.nan) != 0
    is_news &= abs(utc_s - np.sort(utc_s)[len(utc_s) // 2]) < _DAY_S
    playing_s, first = np.unique(playing_s[is_news], return_index=True)
    offsets_s = median_filter(utc_s[is_news][first] - playing_s, 5, mode="nearest")
    if np.ptp(offsets_s) < min(_CLOCK_NOISE_S, max(np.ptp(playing_s) / 4, 1)):
        return float(np.median(offsets_s)), np.asarray
    utc_at = make_interp_spline(playing_s, np.maximum.accumulate(playing_s + offsets_s), k=1)
    start_s = float(utc_at(0))
    return start_s, lambda time_s: utc_at(time_s) - start_s


def _camm_fixes(payload: bytes, playing_s: float, made_s: float) -> Iterator[np.ndarray]:
    """The good ones, each `[4]` as in `_gpmf_fixes`."""
    offset = 0
    while payload[offset : offset + 2] == b"\0\0":
        [kind] = struct.unpack_from("<H", payload, offset + 2)
        if kind == 5:
            yield np.array([playing_s, *struct.unpack_from("<2d", payload, offset + 4), np.nan])
        elif kind == 6:
            time_s, fix, *place, error_m = struct.unpack_from("<di2d4xf", payload, offset + 4)
            # The format counts from GPS's epoch, ten years after POSIX's, which many cameras use.
            epoch_s = _GPS_EPOCH_S if made_s - time_s > _GPS_EPOCH_S / 2 else 0
            if fix >= 2 and not error_m > MAX_ERROR_M:
                yield np.array([playing_s, *place, time_s + epoch_s if time_s > 0 else np.nan])
        offset += _CAMM_BYTES[kind]


def _gpmf_fixes(payload: bytes, start_s: float, duration_s: float) -> np.ndarray:
    """The good ones, `[N, 4]`: the video's time, latitude, longitude, and POSIX time or NaN."""
    streams = [
        dict(_fields(stream.data))
        for device in _all(b"DEVC", payload)
        for stream in _all(b"STRM", device.data)
    ]
    if stream := next((each for each in streams if b"GPS9" in each), None):
        letters = stream[b"TYPE"].text() if b"TYPE" in stream else "lllllllSS"
        layout = ">" + "".join(_NUMBERS[letter] for letter in letters)
        rows = _scaled(np.array(list(struct.iter_unpack(layout, stream[b"GPS9"].data))), stream)
        utc_s = _YEAR_2000_S + _DAY_S * rows[:, 5] + rows[:, 6]
        good = (rows[:, 8] >= 2) & (rows[:, 7] <= MAX_DILUTION)
    elif stream := next((each for each in streams if b"GPS5" in each), None):
        rows = _scaled(stream[b"GPS5"].numbers().reshape(-1, 5), stream)
        utc_s = np.full(len(rows), np.nan)
        with suppress(KeyError, ValueError):
            utc_s[0] = posix_s(datetime.strptime(stream[b"GPSU"].text(), "%y%m%d%H%M%S.%f"))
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


def read_settings(file: Path) -> dict[bytes, Field]:
    """A GoPro's, which an MP4 file holds in the box moov/udta/GPMF."""
    with file.open("rb") as opened:
        size = file.stat().st_size
        for name in (b"moov", b"udta", b"GPMF"):
            size = _enter_box(opened, name, size)
        data = opened.read(min(size, _MAX_SETTINGS_BYTES))
    nested = [field for device in _all(b"DEVC", data) for field in _fields(device.data)]
    return dict([*nested, *_fields(data)])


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
