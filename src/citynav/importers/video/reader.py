"""Videos as recordings: which frames are shots, and where each was taken."""

import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from citynav.city.cameras.patches import span_deg
from citynav.errors import CitynavError
from citynav.importers.source import (
    FASTEST_PATH_M_S,
    PATH_FRAME_S,
    Decode,
    Reading,
    Recording,
    Shot,
    Skipped,
)
from citynav.importers.video.clip import Clip, read_clip
from citynav.importers.video.clocks import check_alignment, told_start_s
from citynav.importers.video.files import chapter_of, filming_order, track_beside, videos_in
from citynav.importers.video.frames import decode_frames
from citynav.importers.video.gpx import read_gpx
from citynav.importers.video.track import Track, steps_m

MAX_VIDEOS = 1_000

_LEAST_KEY_GAP_S, _MOST_GAP_S = 0.2, 2.1
_SHOTS_A_NODE, _LEAST_STEP_M = 3, 0.5
_SEAM_S, _ROUNDING_S = 2.0, 0.99  # files' times are in whole seconds

_Places = Callable[[np.ndarray], np.ndarray]
"""From seconds into a clip `[N]` to latitudes and longitudes `[N, 2]`, or NaN."""


def read_videos(paths: Sequence[Path], how: Reading) -> list[Recording]:
    """One recording for each video with its chapters. A shot's name is `FILE@SECONDS`.

    A file that cannot serve is refused if it was named, and left out if it was found in a folder.
    """
    found = [file for path in paths for file in (videos_in(path) if path.is_dir() else [path])]
    if len(found) > MAX_VIDEOS:
        raise CitynavError(f"{paths[0]}: more than the {MAX_VIDEOS:,} videos allowed")
    clips, recordings, faults = [], [], {}

    @contextmanager
    def unless_faulty(files: Sequence[Path]) -> Iterator[None]:
        try:
            yield
        except CitynavError as error:
            if any(file in paths for file in files):
                raise
            faults[files[0]] = error

    tracks = cache(read_gpx)
    if how.track:
        tracks(how.track)
    for file in sorted({file.resolve(): file for file in found}.values(), key=filming_order):
        with unless_faulty([file]):
            clips.append(read_clip(file, how.field_of_view))
    chains = _chains(clips)
    for chain, start_s in zip(chains, _starts_s(chains, how), strict=True):
        with unless_faulty([clip.path for clip in chain]):
            recordings.append(_recording(chain, start_s, tracks, how))
    for path in paths:
        ours = [error for file, error in faults.items() if file.is_relative_to(path)]
        if ours and not any(each.path.is_relative_to(path) for each in recordings):
            raise ours[0]
    for file, fault in faults.items():
        logging.getLogger(__name__).warning(f"left out {fault}")
        recordings[0].skipped["videos that cannot serve"].append(_text(file.name))
    return recordings


def _chains(clips: Sequence[Clip]) -> list[list[Clip]]:
    """The files of each recording: GoPro's chapters, or neighbours whose times run on."""
    chains: list[list[Clip]] = []
    for clip in clips:
        if chains and _runs_on(chains[-1][-1], clip):
            chains[-1].append(clip)
        else:
            chains.append([clip])
    return chains


def _runs_on(before: Clip, clip: Clip) -> bool:
    recording, chapter = chapter_of(before.path)
    if chapter_of(clip.path) == (recording, chapter + 1):
        return True
    gap_s = told_start_s(clip) - told_start_s(before) - before.duration_s
    is_alike = clip.path.parent == before.path.parent and clip.optics == before.optics
    return is_alike and abs(gap_s) <= min(_SEAM_S, before.duration_s / 2)


def _starts_s(chains: Sequence[Sequence[Clip]], how: Reading) -> list[float]:
    """`--start-time` is that of the earliest video, and corrects the others by as much."""
    told_s = np.array([told_start_s(chain[0]) for chain in chains])
    if how.start_time is None or not chains:
        return told_s.tolist()
    first = np.nan_to_num(told_s, nan=np.inf).argmin()
    later_s = told_s - told_s[first]
    later_s[first] = 0
    return (how.start_time.timestamp() + later_s).tolist()


def _recording(
    chain: Sequence[Clip], start_s: float, tracks: Callable[[tuple[Path, ...]], Track], how: Reading
) -> Recording:
    first, skipped = chain[0], Skipped()
    beside = tuple(file for clip in chain if (file := track_beside(clip.path)))
    if track := tracks(files) if (files := how.track or beside) else None:
        check_alignment(chain, start_s, track, how.start_time is not None)
    elif not any(clip.telemetry for clip in chain):
        raise CitynavError(
            f"{first.path} holds no GoPro track with a fix: give --track, or put"
            f" {first.path.stem}.gpx beside it"
        )
    shots, frames = [], {}
    correction_s, start_s = start_s - told_start_s(first), 0.0 if math.isnan(start_s) else start_s
    for clip in chain:
        # A dashcam's files overlap or leave gaps, which must not add up. Chapters do neither.
        own_s = told_start_s(clip) + correction_s
        if not chapter_of(clip.path)[1] and abs(own_s - start_s) >= _ROUNDING_S:
            start_s = own_s
        speed_up = clip.telemetry.speed_up if clip.telemetry else 1.0
        places, time_s = _places(clip, track, start_s, speed_up), clip.time_s
        rows, span = _shot_rows(clip, places, how.spacing), span_deg(clip.optics)
        for row, (lat_deg, lng_deg) in zip(rows, places(time_s[rows]).tolist(), strict=True):
            name = f"{_text(clip.path.name)}@{time_s[row]:.3f}"
            if math.isnan(lat_deg):
                skipped["no fix at their time"].append(name)
            elif name not in frames:
                frames[name] = clip, row
                taken_s, body = start_s + speed_up * float(time_s[row]), _text(first.path)
                shots.append(Shot(name, body, taken_s, lat_deg, lng_deg, math.nan, span_deg=span))
        start_s += speed_up * clip.duration_s

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        for clip in chain:
            if named := {frames[name][1]: name for name in names if frames[name][0] is clip}:
                rows = sorted(named)
                yield from zip(map(named.__getitem__, rows), decode_frames(clip, rows), strict=True)

    return Recording(first.path, shots, decoders, skipped)


def _places(clip: Clip, track: Track | None, start_s: float, speed_up: float) -> _Places:
    if track:
        return lambda time_s: track.places(start_s + speed_up * time_s)
    return (clip.telemetry.track if clip.telemetry else Track.of([])).places


def _shot_rows(clip: Clip, places: _Places, spacing_m: float) -> list[int]:
    """Key frames, which decode by themselves, and others only where those lie too far apart.

    At a walk they lie close enough for a taught path.
    """
    time_s = clip.time_s
    keys = clip.keys[np.unique(time_s[clip.keys] // _LEAST_KEY_GAP_S, return_index=True)[1]]
    rows = np.union1d(keys, [len(time_s) - 1])
    rows = _divided(rows, np.diff(time_s[rows]) / _MOST_GAP_S)
    step_m = max(spacing_m / _SHOTS_A_NODE, _LEAST_STEP_M)
    rows = _divided(rows, np.nan_to_num(steps_m(places(time_s[rows]))) / step_m)
    seconds = np.diff(time_s[rows])
    is_slow = steps_m(places(time_s[rows])) < FASTEST_PATH_M_S * seconds
    rows = _divided(rows, is_slow * seconds / PATH_FRAME_S)
    return rows[time_s[rows] >= 0].tolist()


def _divided(rows: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """With rows put evenly into each of the `[N - 1]` gaps, to make at least that many parts."""
    between = [
        np.linspace(a, b, min(math.ceil(count), b - a), endpoint=False).round().astype(int)
        for (a, b), count in zip(pairwise(rows.tolist()), parts.tolist(), strict=True)
        if count > 1
    ]
    return np.unique(np.concatenate([rows, *between]))


def _text(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
