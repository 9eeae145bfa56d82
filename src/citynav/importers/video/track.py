"""A receiver's fixes, where it was between them, and the GPX files that hold them."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
from lxml import etree
from scipy.ndimage import median_filter

from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.assembly.sequences import places_m, wild_rows
from citynav.importers.source import posix_s

MAX_GPX_BYTES = 50_000_000
MAX_TRACKS = 1_000

_LEAST_GAP_S, _MOST_GAP_S = 15.0, 60.0
_STANDING_M = 10.0
_END_S = 1.0
_NOISE_M, _SPURT_M_S, _SPURT_M_S2 = 15.0, 5.0, 0.5  # by which a step may exceed those around it
_SPEED_WINDOW_S = 11.0
_OTHER_FORMATS = {  # how each begins, and GPSBabel's name for it
    "FIT": (rb"(?s)^.{8}\.FIT", "garmin_fit"),
    "TCX": (rb"<(\w+:)?TrainingCenterDatabase", "gtrnctr"),
    "NMEA": (rb"\$[A-Z]{2}(RMC|GGA|GLL|GSA|GSV),", "nmea"),
    "KML": (rb"<(\w+:)?kml", "kml"),
}


@dataclass(frozen=True, eq=False)
class Track:
    """Fixes in order of time."""

    time_s: np.ndarray  # [N]
    lat_lng_deg: np.ndarray  # [N, 2]
    has_zone: bool = True  # if not, its times may be local ones

    @classmethod
    def of(cls, fixes: Sequence[Sequence[float]] | np.ndarray) -> "Track":
        """From rows of time, latitude and longitude, less those that are no place or are wild."""
        rows = np.array(fixes, float).reshape(-1, 3)
        on_earth = (abs(rows[:, 1:]) <= (90, 180)).all(axis=1) & rows[:, 1:].any(axis=1)
        rows = rows[on_earth & np.isfinite(rows[:, 0])]
        # A fast receiver whose times are written in whole seconds gives several fixes of each.
        time_s, first = np.unique(rows[:, 0], return_index=True)
        track = cls(time_s, rows[first, 1:])
        if len(time_s) < 3:
            return track
        # Wild fixes go before frames are placed, which would be spread along the way to them.
        track = track._without(track._stale())
        xy_m = places_m(*track.lat_lng_deg.T)
        return track._without(wild_rows(np.zeros(len(xy_m)), track.time_s, xy_m))

    def _without(self, rows: np.ndarray | list[int]) -> "Track":
        return Track(np.delete(self.time_s, rows), np.delete(self.lat_lng_deg, rows, axis=0))

    def _stale(self) -> np.ndarray:
        """Bool `[N]`: a fix's repeats before a jump, as in a fast log of a slow receiver."""
        moved = np.append(True, steps_m(self.lat_lng_deg) > 0)
        spot = moved.cumsum()
        return ~moved & np.isin(spot, spot[:-1][self._jumps()])

    def filled_from(self, other: "Track") -> "Track":
        """With the other's fixes only where this has none, so that two receivers do not zigzag."""
        missing = np.isnan(self.places(other.time_s, end_s=0)[:, 0])
        time_s, first = np.unique(np.append(self.time_s, other.time_s[missing]), return_index=True)
        places = np.vstack([self.lat_lng_deg, other.lat_lng_deg[missing]])[first]
        return Track(time_s, places, self.has_zone and other.has_zone)

    def places(self, time_s: np.ndarray, end_s: float = _END_S) -> np.ndarray:
        """Latitude and longitude `[..., 2]`; NaN in a pause or a jump, or `end_s` past the ends."""
        places = np.full((*time_s.shape, 2), np.nan)
        if len(self.time_s) < 2:
            return places
        known = (time_s >= self.time_s[0] - end_s) & (time_s <= self.time_s[-1] + end_s)
        if known.any():
            step = np.searchsorted(self.time_s[1:-1], time_s)
            known &= self._is_bridged[step]
            lat_deg, lng_deg = self.lat_lng_deg.T
            lng_deg = np.interp(time_s[known], self.time_s, np.unwrap(lng_deg, period=360))
            places[known, 0] = np.interp(time_s[known], self.time_s, lat_deg)
            places[known, 1] = wrap_deg(lng_deg)
        return places

    @cached_property
    def _is_bridged(self) -> np.ndarray:
        """`[N - 1]`: whether the receiver's way from each fix to the next is known."""
        steps_s = np.diff(self.time_s)
        crossed = steps_s <= np.clip(3 * np.median(steps_s), _LEAST_GAP_S, _MOST_GAP_S)
        # After a long pause a receiver may be where it was, and have been far away meanwhile.
        stood = (steps_m(self.lat_lng_deg) <= _STANDING_M) & (steps_s <= 5 * _MOST_GAP_S)
        return (crossed | stood) & ~self._jumps()

    def _jumps(self) -> np.ndarray:
        """`[N - 1]`: the steps that are far too long for the speed around them."""
        lengths_m, steps_s = steps_m(self.lat_lng_deg), np.diff(self.time_s)
        usual_s = np.median(steps_s)
        window = int(np.clip(_SPEED_WINDOW_S / usual_s, 5, 201)) | 1
        usual_m_s = median_filter(lengths_m / steps_s, window, mode="mirror")
        # In a sparse track a whole dash between two stops is too short to move that median.
        most_m_s = 2 * usual_m_s + _SPURT_M_S + _SPURT_M_S2 * (steps_s + 3 * usual_s)
        return lengths_m > _NOISE_M + most_m_s * steps_s


def steps_m(places: np.ndarray) -> np.ndarray:
    """`[N - 1]`, between latitudes and longitudes `[N, 2]`; NaN beside a NaN."""
    known = places[~np.isnan(places[:, 0])]
    frame = LocalFrame(*known[len(known) // 2]) if len(known) else LocalFrame(0.0, 0.0)
    return np.linalg.norm(np.diff(frame.to_xy_m(*places.T), axis=0), axis=1)


def read_gpx(files: Sequence[Path]) -> Track:
    """By POSIX time. Where tracks overlap in time, the first counts."""
    return reduce(Track.filled_from, (track for file in files for track in _tracks(file)))


def _tracks(file: Path) -> list[Track]:
    gpx = _parsed(file)
    lines = [list(_points(track, "trkpt")) for track in gpx.iter("{*}trk")]
    if not any(time for line in lines for time, _, _ in line):
        lines += [list(_points(route, "rtept")) for route in gpx.iter("{*}rte")]
        lines.append(list(_points(gpx, "wpt")))
    if len(lines) > MAX_TRACKS:
        raise CitynavError(f"{file} holds more than the {MAX_TRACKS:,} tracks allowed")
    if not (count := sum(map(len, lines))):
        raise CitynavError(f"{file} holds no GPX track")
    if not (times := [time for line in lines for time, _, _ in line if time]):
        raise CitynavError(
            f"{file} has no times in ISO 8601, so it cannot place a video: give the track that was"
            " recorded, and not a planned route"
        )
    if untimed := count - len(times):
        logging.getLogger(__name__).warning(f"{file}: left out {untimed:,} points without a time")
    tracks = [Track.of([(posix_s(t), lat, lng) for t, lat, lng in line if t]) for line in lines]
    if sum(len(track.time_s) for track in tracks) < 2:
        raise CitynavError(f"{file} has fewer than two points with a position and their own time")
    return [replace(each, has_zone=all(time.tzinfo for time in times)) for each in tracks]


def _points(parent: etree._Element, tag: str) -> Iterator[tuple[datetime | None, float, float]]:
    """Each one's time, latitude and longitude, as far as it has them. Nothing else is read."""
    for point in parent.iter("{*}" + tag):
        time, place = None, (math.nan, math.nan)
        with suppress(ValueError):
            time = parse_iso_time(point.findtext("{*}time", "").strip())
        with suppress(ValueError):
            if point.findtext("{*}fix", "").strip() != "none":
                place = float(point.get("lat", "")), float(point.get("lon", ""))
        yield time, *place


def _parsed(file: Path) -> etree._Element:
    with reading(file, "; a track must be a GPX file"), file.open("rb") as opened:
        data = opened.read(MAX_GPX_BYTES + 1)
        letters = data.replace(b"\0", b"")  # so that UTF-16 is searched too
        is_gpx = re.search(rb"<(\w+:)?gpx\b", letters)
        for name, (mark, babel_name) in _OTHER_FORMATS.items():
            if not is_gpx and re.search(mark, data[:4096]):
                raise CitynavError(
                    f"{file} is in the {name} format, and holds no GPX track: export it as GPX, or"
                    f" run gpsbabel -i {babel_name} -f {file.name} -o gpx -F {file.stem}.gpx"
                )
        if len(data) > MAX_GPX_BYTES:
            raise CitynavError(f"{file} is larger than the {MAX_GPX_BYTES / 1e6:g} MB allowed")
        if b"<!ENTITY" in letters:
            raise CitynavError(f"{file} declares XML entities, which no GPX file needs")
        # It recovers from what loggers often write, such as an undeclared prefix or a bare &.
        parser = etree.XMLParser(recover=True, resolve_entities=False, no_network=True)
        if (root := etree.fromstring(data.lstrip(), parser)) is None:
            raise CitynavError(f"{file} holds no GPX track, and is not XML")
        if is_gpx and parser.error_log and not re.search(rb"</(\w+:)?gpx\s*>", letters):
            raise ValueError("it is cut short")
        return root
