"""A folder's files, and which of them their names show to be no photographs of their own."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from citynav.city.store import is_city
from citynav.errors import CitynavError
from citynav.importers.source import Skipped

MAX_FILES = 1_000_000
UNSTITCHED = "unstitched fisheye pictures"
_PREVIEWS, _DATA = "thumbnails or previews", "depth maps or masks"
_BY_SUFFIX = {
    UNSTITCHED: r"insp|insv|360|36p",
    _PREVIEWS: r"thm|lrv|lrf",
    "raw files": r"dng|gpr|cr[23w]|nef|nrw|arw|raf|orf|rw2|pef|srw|raw",
}
_OF_SYSTEMS = re.compile(r"\..*|@eadir|[@#]recycle|\$recycle\.bin|recycler|__macosx|trash")
_BY_WORD = {
    _PREVIEWS: r"thumb(nail)?s?|previews?",
    _DATA: r"depths?([_ -]?maps?)?|masks?|disparity|segmentation|normals|confidence",
}


def list_files(folder: Path, skipped: Skipped) -> dict[str, Path]:
    """By their paths in the folder, in the order of these."""

    def name(path: str | Path) -> str:
        return os.fsencode(os.path.relpath(path, folder)).decode(errors="backslashreplace")

    def unreadable(error: OSError) -> None:
        skipped["folders that cannot be read"].append(name(error.filename))

    files, seen = {}, set()
    for root, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := Path(root).resolve()) in seen or (root != str(folder) and is_city(real)):
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        for file in (Path(root, each) for each in names):
            if file.is_file():
                files[name(file)] = file
            else:
                skipped["not files"].append(name(file))
        if len(files) > MAX_FILES:
            raise CitynavError(f"{folder} holds more than the {MAX_FILES:,} files allowed")
    return {name: files[name] for name in sorted(files, key=_numbers_in_order)}


def _numbers_in_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name)


def by_products(names: Collection[str]) -> dict[str, str]:
    """Why each is one. Words such as `mask` count only if other files go without them."""
    certain = {name: why for name in names if (why := _certain_reason(name))}
    worded = {name: why for name in names if name not in certain and (why := _worded_reason(name))}
    pictures = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif")
    others = (name for name in names if name not in certain and name not in worded)
    return certain | worded if any(name.lower().endswith(pictures) for name in others) else certain


def _certain_reason(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    if any(map(_OF_SYSTEMS.fullmatch, path.parts)):
        return "hidden files, trash or a file manager's thumbnails"
    return next(
        (why for why, ends in _BY_SUFFIX.items() if re.fullmatch(ends, path.suffix[1:])), None
    )


def _worded_reason(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    for why, word in _BY_WORD.items():
        in_stem = re.search(rf"(^|[\d_. -])({word})$|^({word})[_-]?(\d|img)", path.stem)
        if in_stem or any(re.fullmatch(rf"_?({word})", part) for part in path.parts[:-1]):
            return why
    return None
