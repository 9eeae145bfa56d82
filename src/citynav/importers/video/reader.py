"""Videos as recordings: which files belong together, when they began, and which frames serve."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import cache, reduce
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from citynav.errors import CitynavError
from citynav.importers import source
from citynav.importers.source import Decode, Reading, Recording, Shot, Skipped, name_in
from citynav.importers.video.clip import UNSTITCHED, Clip, decode_frames, read_clip
from citynav.importers.video.track import Track, read_gpx, steps_m

MAX_VIDEOS = 1_000

_SUFFIXES = {".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", *UNSTITCHED}
_GOPRO_NAME = re.compile(r"(?:GOPR|(G[HXSP])(\d\d))(\d{4})", re.IGNORECASE)
_MOST_CHANNELS = 8  # of a dashcam, whose files alternate
_SEAM_S, _ROUNDING_S = 2.0, 0.99  # files' times are in whole seconds
_ZONES_S = 1800.0 * np.arange(-24, 29)
_LEAST_KEY_GAP_S, _MOST_GAP_S = 0.2, 2.1
_SHOTS_A_NODE, _LEAST_STEP_M = 3, 0.5
_WHOLE_SHARE = 0.95  # of a video, which a track with the right clock places
_LATE_TRACK_S = 15.0
_START_ADVICE = "give --start-time, the time of the first frame by the track's clock"


class Take(NamedTuple):
    """The files of one camera that follow one another, and the track that places them."""

    clips: list[Clip]
    start_s: float  # POSIX time; NaN if it is unknown
    is_certain: bool  # that time comes from the user, from a receiver, or with its zone
    track: Track = Track.of([])

    @property
    def duration_s(self) -> float:
        return sum(clip.duration_s for clip in self.clips)

    def clip_starts_s(self) -> Iterator[tuple[Clip, float]]:
        correction_s, start_s = self.start_s - self.clips[0].start_s, self.start_s
        for clip in self.clips:
            # A dashcam's files overlap or leave gaps, which must not add up. Chapters do neither.
            own_s = clip.start_s + correction_s
            if not _chapter_of(clip.path)[1] and abs(own_s - start_s) >= _ROUNDING_S:
                start_s = own_s
            yield clip, start_s
            start_s += clip.duration_s

    def placed_share(self, shifts_s: np.ndarray | float = 0.0) -> np.ndarray:
        """How much of it the track places, if it began later by each of `shifts_s` `[...]`."""
        time_s = np.add.outer(self.start_s + shifts_s, np.linspace(0, self.duration_s, 200))
        return np.isfinite(self.track.places(time_s)[..., 0]).mean(axis=-1)

    def spans(self) -> str:
        first_s, last_s = self.track.time_s[[0, -1]]
        runs = f"runs from {_iso(self.start_s)} to {_iso(self.start_s + self.duration_s)}"
        if math.isnan(self.start_s):
            runs = f"lasts {self.duration_s:,.0f} s and does not say when it began,"
        tracked = f"the track runs from {_iso(first_s)} to {_iso(last_s)}"
        return f"{self.clips[0].path} {runs} and {tracked}"


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def videos_in(folder: Path) -> Iterator[Path]:
    """At any depth, but for hidden ones, such as those that macOS leaves on a memory card."""
    for file in folder.rglob("*"):
        if is_video(file) and not any(p.startswith(".") for p in file.relative_to(folder).parts):
            yield file


def read_videos(paths: Sequence[Path], how: Reading) -> list[Recording]:
    """One recording for each video, with its chapters and the cameras that filmed beside it.

    A shot's name is `FILE@SECONDS`. A file that cannot serve is refused if it was named, and left
    out if it was found in a folder.
    """
    found = [file for path in paths for file in (videos_in(path) if path.is_dir() else [path])]
    if len(found) > MAX_VIDEOS:
        raise CitynavError(f"{paths[0]}: more than the {MAX_VIDEOS:,} videos allowed")
    clips, takes, faults = [], [], dict[Path, CitynavError]()

    @contextmanager
    def unless_faulty(files: Sequence[Path]) -> Iterator[None]:
        try:
            yield
        except CitynavError as error:
            if any(file in paths for file in files):
                raise
            faults.update({file: error for file in files if file not in faults})

    tracks = cache(read_gpx)
    if how.track:
        tracks(how.track)
    for file in sorted({file.resolve(): file for file in found}.values(), key=_filming_order):
        with unless_faulty([file]):
            clips.append(read_clip(file, how.field_of_view, how.time_lapse))
    by_clock = defaultdict(list)  # one camera's videos vouch for each other's times
    for take in _takes(clips, how.start_time):
        with unless_faulty([clip.path for clip in take.clips]):
            takes.append(take := _with_track(take, tracks, how))
            by_clock[take.is_certain, take.clips[0].stamp.is_end, take.track.has_zone].append(take)
    # A start in UTC is by the track's own clock. One in another zone holds if the track is in UTC.
    for alike in by_clock.values() if not how.start_time or how.start_time.utcoffset() else ():
        with unless_faulty([clip.path for take in alike for clip in take.clips]):
            _check_clock(alike)
    for take in takes:
        with unless_faulty([clip.path for clip in take.clips]):
            if take.clips[0].path not in faults:
                _check_overlap(take)
    takes = [take for take in takes if take.clips[0].path not in faults]
    for path in paths:
        ours = [error for file, error in faults.items() if file.is_relative_to(path)]
        if ours and not any(take.clips[0].path.is_relative_to(path) for take in takes):
            raise ours[0]
    recordings = [_recording(rig, how.spacing) for rig in _rigs(takes)]
    for fault in dict.fromkeys(faults.values()):
        logging.getLogger(__name__).warning(f"left out {fault}")
    for file in faults:
        recordings[0].skipped["videos that cannot serve"].append(name_in(file.parent, file))
    return recordings


def _chapter_of(file: Path) -> tuple[Path, int]:
    """What the chapters of one recording have in common, and this one's number, from 0.

    GX010042 is followed by GX020042, and on older cameras GOPR0042 by GP010042.
    """
    if not (match := _GOPRO_NAME.fullmatch(file.stem)):
        return file, 0
    prefix, chapter = (match[1] or "GP").upper(), int(match[2] or 0)
    return file.with_stem(prefix + match[3]), chapter if prefix == "GP" else chapter - 1


def _filming_order(file: Path) -> tuple[str, int]:
    """By name with its numbers in order, and each recording's chapters together."""
    recording, chapter = _chapter_of(file)
    return source.numbers_in_order(str(recording)), chapter


def _takes(clips: Sequence[Clip], start_time: datetime | None) -> list[Take]:
    """`start_time` is that of the earliest video, and corrects the others by as much."""
    seams = [
        (_unlikeness(clips[before].path.name, clip.path.name), before, row)
        for row, clip in enumerate(clips)
        for before in range(max(row - _MOST_CHANNELS, 0), row)
        if _runs_on(clips[before], clip)
    ]
    # A dashcam's front file ends when its next front and rear files both begin.
    previous: dict[int, int] = {}
    for _, before, row in sorted(seams):
        if row not in previous and before not in previous.values():
            previous[row] = before
    chains: dict[int, list[Clip]] = {}  # by the row of their last clip
    for row, clip in enumerate(clips):
        chains[row] = [*chains.pop(previous.get(row, -1), []), clip]
    takes = [Take(chain, chain[0].start_s, chain[0].stamp.has_zone) for chain in chains.values()]
    if start_time is None or not takes:
        return takes
    first = min(takes, key=lambda take: np.nan_to_num(take.start_s, nan=np.inf))
    later_s = [0.0 if take is first else take.start_s - first.start_s for take in takes]
    return [
        Take(t.clips, start_time.timestamp() + s, True) for t, s in zip(takes, later_s, strict=True)
    ]


def _unlikeness(a: str, b: str) -> tuple[bool, int]:
    """Whether two names differ in more than their digits, and in how many places they differ."""
    return re.sub(r"\d", "", a) != re.sub(r"\d", "", b), sum(map(str.__ne__, a, b))


def _runs_on(before: Clip, clip: Clip) -> bool:
    """As GoPro's next chapter does, or a file that begins when the other ends."""
    recording, chapter = _chapter_of(before.path)
    if _chapter_of(clip.path) == (recording, chapter + 1):
        return True
    gap_s = clip.start_s - before.start_s - before.duration_s
    is_alike = clip.path.parent == before.path.parent and clip.view == before.view
    return is_alike and abs(gap_s) <= min(_SEAM_S, before.duration_s / 2)


def _with_track(take: Take, tracks: Callable[[tuple[Path, ...]], Track], how: Reading) -> Take:
    files = how.track or _beside(take, ".gpx")
    if not files and any(clip.telemetry for clip in take.clips):
        take = take._replace(start_s=float(np.nan_to_num(take.start_s)), is_certain=True)
        own = (
            Track(start_s + clip.telemetry.track.time_s, clip.telemetry.track.lat_lng_deg)
            for clip, start_s in take.clip_starts_s()
            if clip.telemetry
        )
        return take._replace(track=reduce(Track.filled_from, own))
    if not (files := files or _beside(take, ".fit", ".tcx", ".nmea")):  # whose refusal names them
        first = take.clips[0].path
        raise CitynavError(
            f"{first} holds no GoPro or CAMM track with a fix: give --track, or put"
            f" {first.stem}.gpx beside it"
        )
    take = take._replace(track=tracks(files))
    if math.isnan(take.start_s):
        advice = "import it by itself, with --start-time" if how.start_time else _START_ADVICE
        raise CitynavError(f"{take.spans()}: {advice}")
    return take


def _beside(take: Take, *suffixes: str) -> tuple[Path, ...]:
    """The files that have one of its files' names and one of those suffixes, in either case."""
    files = (
        clip.path.with_name(stem + suffix)
        for clip in take.clips
        for stem in (clip.path.stem, clip.path.name)
        for suffix in (*suffixes, *map(str.upper, suffixes))
    )
    return tuple(filter(Path.is_file, files))


def _check_clock(takes: Sequence[Take]) -> None:
    """Refuses if the track fits another reading of these videos' times as well as the plain one.

    A file's `creation_time` may be that of either end, and local. So may a track's times be local,
    if they name no zone. Android is known to write the end in UTC, so its start has to fit better.
    """
    first = min(takes, key=lambda take: take.start_s)
    is_end = first.clips[0].stamp.is_end
    is_bare = not (first.is_certain or is_end)
    zones_s = _ZONES_S[abs(_ZONES_S).argsort()] if is_bare or not first.track.has_zone else [0.0]

    def shifts_s(take: Take) -> np.ndarray:
        """`[zones, 2]`, of which the first is 0."""
        other_end_s = take.clips[0].duration_s * (1 if is_end else -1)
        return np.add.outer(zones_s, [0.0, 0.0 if take.is_certain else other_end_s])

    shares = np.array([take.placed_share(shifts_s(take)) for take in takes])
    placed_s = np.tensordot([take.duration_s for take in takes], shares, 1)
    margins_s = first.clips[0].duration_s / 10 * np.array([1, -1 if is_end else 1])
    is_rival = (abs(shifts_s(first)) > _SEAM_S) & (placed_s + margins_s > placed_s[0, 0])
    if (rivals_s := is_rival * placed_s).any():
        zone, end = np.unravel_index(rivals_s.argmax(), rivals_s.shape)
        local = "the file's time is local" if is_bare else "the track's times are local"
        other_end = f"the file's time is that of its {'start' if is_end else 'end'}"
        readings = " and ".join([local] * bool(zone) + [other_end] * bool(end))
        raise CitynavError(
            f"{first.spans()}, which fits if {readings}: if so give --start-time"
            f" {_iso(first.start_s + shifts_s(first)[zone, end])}, and if not"
            f" --start-time {_iso(first.start_s)} or whenever it really began"
        )
    if is_bare and not any(map(_is_covered, takes)) and (share := shares[:, 0, 0].max()):
        raise CitynavError(f"{first.spans()}, which places only {share:.0%}: {_START_ADVICE}")


def _is_covered(take: Take) -> bool:
    """A right clock's track may miss a few seconds at each end, and a small share in between."""
    near_s = np.linspace(0, min(_LATE_TRACK_S, take.duration_s), 16)
    ends = take.track.places(take.start_s + np.array([near_s, take.duration_s - near_s]), end_s=0)
    share = float(take.placed_share())
    is_whole = share >= _WHOLE_SHARE or (1 - share) * take.duration_s <= _LATE_TRACK_S
    return is_whole and bool(np.isfinite(ends).any(axis=1).all())


def _check_overlap(take: Take) -> None:
    if not (share := float(take.placed_share())):
        raise CitynavError(f"{take.spans()}, with no fix during the video: {_START_ADVICE}")
    if share < _WHOLE_SHARE:
        logging.getLogger(__name__).warning(f"{take.spans()}, which places {share:.0%} of it")


def _rigs(takes: Sequence[Take]) -> list[list[Take]]:
    """Takes that the same track places at the same time are the cameras of one body."""
    rigs: list[list[Take]] = []
    for take in takes:
        beside = [rig for rig in rigs if any(_is_beside(take, other) for other in rig)]
        rigs = [rig for rig in rigs if not any(rig is each for each in beside)]
        rigs.append([*(other for rig in beside for other in rig), take])
    return rigs


def _is_beside(a: Take, b: Take) -> bool:
    start_s = max(a.start_s, b.start_s)
    end_s = min(a.start_s + a.duration_s, b.start_s + b.duration_s)
    if end_s - start_s < min(a.duration_s, b.duration_s) / 2:
        return False
    time_s = np.linspace(start_s, end_s, 12)[1:-1]
    ours, theirs = a.track.places(time_s), b.track.places(time_s)
    return np.array_equal(ours, theirs, equal_nan=True) and not np.isnan(ours).all()


def _recording(rig: Sequence[Take], spacing_m: float) -> Recording:
    clips = [clip for take in rig for clip in take.clips]
    folder = os.path.commonpath([clip.path.absolute().parent for clip in clips])
    shots, frames, skipped = [], {}, Skipped()
    body = name_in(folder, clips[0].path)
    for camera, take in enumerate(rig):
        for clip, start_s in take.clip_starts_s():
            file, view, time_s = name_in(folder, clip.path), clip.view, clip.time_s
            elapsed_s = clip.elapsed_s(time_s)
            places = take.track.places(start_s + elapsed_s)
            for row in _shot_rows(clip, elapsed_s, places, spacing_m):
                name, (lat_deg, lng_deg) = f"{file}@{time_s[row]:.3f}", places[row].tolist()
                if math.isnan(lat_deg):
                    skipped["no fix at their time"].append(name)
                elif name not in frames:
                    frames[name] = clip, row
                    taken_s = start_s + float(elapsed_s[row])
                    optics = str(camera), view.yaw_deg, view.span_deg
                    shots.append(Shot(name, body, taken_s, lat_deg, lng_deg, math.nan, *optics))

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        for clip in clips:
            if named := {frames[name][1]: name for name in names if frames[name][0] is clip}:
                rows = sorted(named)
                yield from zip(map(named.__getitem__, rows), decode_frames(clip, rows), strict=True)

    return Recording(clips[0].path, shots, decoders, skipped)


def _shot_rows(
    clip: Clip, elapsed_s: np.ndarray, places: np.ndarray, spacing_m: float
) -> list[int]:
    """Key frames, which decode by themselves, and others only where those lie too far apart.

    At a walk they lie close enough for a taught path. The arrays have a row for each frame.
    """
    keys = clip.keys[np.unique(elapsed_s[clip.keys] // _LEAST_KEY_GAP_S, return_index=True)[1]]
    rows = np.union1d(keys, [len(elapsed_s) - 1])
    rows = _divided(rows, np.diff(elapsed_s[rows]) / _MOST_GAP_S)
    step_m = max(spacing_m / _SHOTS_A_NODE, _LEAST_STEP_M)
    rows = _divided(rows, np.nan_to_num(steps_m(places[rows])) / step_m)
    seconds = np.diff(elapsed_s[rows])
    is_slow = steps_m(places[rows]) < source.FASTEST_PATH_M_S * seconds
    rows = _divided(rows, is_slow * seconds / source.PATH_FRAME_S)
    probed = rows[:-1][np.diff(elapsed_s[rows]) > 3 * source.PROBE_S]
    probed = probed[:: len(probed) // (2 * source.PROBES) + 1]
    rows = np.union1d(rows, elapsed_s.searchsorted(elapsed_s[probed] + 0.9 * source.PROBE_S))
    return rows[clip.pts[rows] >= 0].tolist()


def _divided(rows: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """With rows put evenly into each of the `[N - 1]` gaps, to make at least that many parts."""
    between = [
        np.linspace(a, b, min(math.ceil(count), b - a), endpoint=False).round().astype(int)
        for (a, b), count in zip(pairwise(rows.tolist()), parts.tolist(), strict=True)
        if count > 1
    ]
    return np.unique(np.concatenate([rows, *between]))


def _iso(time_s: float) -> str:
    try:
        return f"{datetime.fromtimestamp(round(time_s), timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
    except (ValueError, OverflowError):
        return "a time outside the calendar"
