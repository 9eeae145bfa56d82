"""Which files are videos, and which of them are chapters of one recording."""

import re
from collections.abc import Iterator
from pathlib import Path

UNSTITCHED = {".360": "GoPro Player", ".insv": "Insta360 Studio", ".osv": "DJI Studio"}
"""The program that exports each."""

_SUFFIXES = {".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", *UNSTITCHED}
_GOPRO_NAME = re.compile(r"(?:GOPR|(G[HXSP])(\d\d))(\d{4})", re.IGNORECASE)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def videos_in(folder: Path) -> Iterator[Path]:
    """At any depth, but for hidden ones, such as those that macOS leaves on a memory card."""
    for file in folder.rglob("*"):
        if is_video(file) and not any(p.startswith(".") for p in file.relative_to(folder).parts):
            yield file


def chapter_of(file: Path) -> tuple[Path, int]:
    """What the chapters of one recording have in common, and this one's number, from 0.

    GX010042 is followed by GX020042, and on older cameras GOPR0042 by GP010042.
    """
    if not (match := _GOPRO_NAME.fullmatch(file.stem)):
        return file, 0
    prefix, chapter = (match[1] or "GP").upper(), int(match[2] or 0)
    return file.with_stem(prefix + match[3]), chapter if prefix == "GP" else chapter - 1


def filming_order(file: Path) -> tuple[str, int]:
    """By name with its numbers in order, and each recording's chapters together."""
    recording, chapter = chapter_of(file)
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(recording)), chapter


def track_beside(file: Path) -> Path | None:
    names = (stem + suffix for stem in (file.stem, file.name) for suffix in (".gpx", ".GPX"))
    return next((path for path in map(file.with_name, names) if path.is_file()), None)
