"""GPX files."""

import codecs
import logging
import re
from collections.abc import Sequence
from datetime import timezone
from functools import reduce
from pathlib import Path

import gpxpy
from gpxpy.gpx import GPX

from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.video.track import Track

MAX_GPX_BYTES = 50_000_000
MAX_TRACKS = 1_000
_ENDLESS_NAMESPACE = re.compile(r"\sxmlns[^=]{200}")


def read_gpx(files: Sequence[Path]) -> Track:
    """By POSIX time. Where tracks overlap in time, the first counts."""
    return reduce(Track.filled_from, (track for file in files for track in _tracks(file)))


def _tracks(file: Path) -> list[Track]:
    gpx, warn = _parsed(file), logging.getLogger(__name__).warning
    lines: list[list] = [[p for s in track.segments for p in s.points] for track in gpx.tracks]
    if not any(point.time for line in lines for point in line):
        lines += [route.points for route in gpx.routes] + [gpx.waypoints]
    if len(lines) > MAX_TRACKS:
        raise CitynavError(f"{file} holds more than the {MAX_TRACKS:,} tracks allowed")
    points = [point for line in lines for point in line]
    if not points:
        raise CitynavError(f"{file} holds no GPX track")
    if not (times := [point.time for point in points if point.time]):
        raise CitynavError(
            f"{file} has no times in ISO 8601, so it cannot place a video: give the track that was"
            " recorded, and not a planned route"
        )
    if untimed := len(points) - len(times):
        warn(f"{file}: left out {untimed:,} of {len(points):,} points, which have no time")
    if any(time.tzinfo is None for time in times):
        warn(f"{file}: its times name no zone, and are taken as UTC")
    tracks = [_track(line) for line in lines]
    if sum(len(track.time_s) for track in tracks) < 2:
        raise CitynavError(f"{file} has fewer than two points with a position and their own time")
    return tracks


def _track(points: list) -> Track:
    return Track.of(
        [
            (
                p.time.replace(tzinfo=p.time.tzinfo or timezone.utc).timestamp(),
                p.latitude,
                p.longitude,
            )
            for p in points
            if p.time and p.type_of_gpx_fix != "none"
        ]
    )


def _parsed(file: Path) -> GPX:
    with reading(file, "; a track must be a GPX file"), file.open("rb") as opened:
        data = opened.read(MAX_GPX_BYTES + 1)
        if len(data) > MAX_GPX_BYTES:
            raise CitynavError(f"{file} is larger than the {MAX_GPX_BYTES / 1e6:g} MB allowed")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Only names can be other than ASCII, and none is used.
        text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
        if "<!ENTITY" in text:
            raise CitynavError(f"{file} declares XML entities, which no GPX file needs")
        if _ENDLESS_NAMESPACE.search(text):  # many of them would take gpxpy hours
            raise ValueError("an xmlns has no value")
        return gpxpy.parse(text.lstrip())
