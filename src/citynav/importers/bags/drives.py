"""Finding the files of bags, and telling which of them are parts of one drive."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from citynav.bounded_yaml import Limits, load_yaml
from citynav.errors import CitynavError, shortened
from citynav.files import reading
from citynav.importers.bags.bag import FIX, IMAGES, POSES, Bag
from citynav.importers.bags.storage import (
    MCAP,
    ROS1,
    SQLITE,
    Part,
    UnclosedError,
    magic_of,
    open_part,
)

_NAME = re.compile(r".*\.(bag|mcap|db3)(\.active|\.zstd?)?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(?:_\d{4}(?:-\d\d){5})?_\d+\.bag(?:\.active)?", re.IGNORECASE)
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif")
_MOST_GAP_S, _MOST_OVERLAP_S = 10.0, 5.0
_METADATA = Limits(5_000_000, 500_000)  # a topic with its QoS takes 1 kB and 60 values
_log = logging.getLogger(__name__)


def is_bag(path: Path) -> bool:
    """A bag's file, or a folder of bags that is not rather one of photographs."""
    if not path.is_dir():
        return bool(_NAME.fullmatch(path.name)) or _begins_as(path, ROS1, MCAP, SQLITE)
    if not (files := _files_in(path)):
        return False
    pictures = sum(file.suffix.lower() in _PICTURES for file in path.rglob("*"))
    return (path / "metadata.yaml").exists() or pictures <= len(files)


def open_drives(paths: Sequence[Path], opened: ExitStack) -> list[Bag]:
    found = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
    files, parts = {file.resolve(): file for file in found}, []
    for file in files.values():
        try:
            parts.append(open_part(file, opened))
        except UnclosedError as error:
            if file in paths or len(files) == 1:
                raise
            _log.warning(f"left out a part: {error}")
    for path in paths:
        _mention_other_parts(path, set(files))
    listed: dict[Path, Path] = {}
    for folder in dict.fromkeys(part.path.parent for part in parts if part.path not in paths):
        listed |= dict.fromkeys(_listed_files(folder, parts), folder)
    drives: list[list[Part]] = []
    for part in sorted((part for part in parts if part.counts), key=lambda part: part.start_s):
        for drive in drives:
            is_listed = listed.get(part.path, 0) == listed.get(drive[-1].path)
            if drive[0].is_ros1 == part.is_ros1 and (is_listed or _belongs(part, drive)):
                drive.append(part)
                break
        else:
            drives.append([part])
    if not drives:
        raise CitynavError(f"{paths[0]} holds no messages")
    return [Bag(listed.get(drive[0].path, drive[0].path), drive) for drive in drives]


def _begins_as(file: Path, *magics: bytes) -> bool:
    try:
        return file.is_file() and magic_of(file) in magics
    except CitynavError:
        return False


def _files_in(folder: Path) -> list[Path]:
    """Its own and its folders', less hidden ones and the backups that `rosbag` leaves."""
    with reading(folder):
        files = sorted([*folder.iterdir(), *folder.glob("*/*")])
    return [
        file
        for file in files
        if not any(name.startswith(".") for name in file.relative_to(folder).parts)
        and file.suffix.lower() not in _PICTURES
        and not (".orig." in file.name and file.with_name(file.name.replace(".orig", "")) in files)
        and not (file.suffix.startswith(".zst") and file.with_suffix("") in files)
        and ((_NAME.fullmatch(file.name) and not file.is_dir()) or _begins_as(file, ROS1, MCAP))
    ]


def _belongs(part: Part, drive: Sequence[Part]) -> bool:
    """It carries on where the drive ended, or holds other sensors of the same time."""
    gap_s = part.start_s - max(each.end_s for each in drive)
    topics, bag = {topic for each in drive for topic in each.kinds}, Bag(part.path, [part])
    overlap_s = min(_MOST_OVERLAP_S, bag.duration_s / 2)
    is_next = part.start_s > drive[-1].start_s and -overlap_s <= gap_s <= _MOST_GAP_S
    if is_next and topics & set(part.kinds):
        return True
    cameras, positions = bag.topics(*IMAGES), bag.topics(FIX, *POSES)
    so_far = Bag(part.path, drive)
    both_whole = cameras and positions and so_far.topics(*IMAGES) and so_far.topics(FIX, *POSES)
    return gap_s < 0 and not both_whole and not topics & {*cameras, *positions}


def _listed_files(folder: Path, parts: Sequence[Part]) -> list[Path]:
    """Those that `metadata.yaml` names as one bag's. The files are believed before it."""
    try:
        told = load_yaml(folder / "metadata.yaml", _METADATA)
        told = told["rosbag2_bagfile_information"]
        names, count = told["relative_file_paths"], int(told["message_count"])
        files = [folder / Path(name).name for name in names]
    except CitynavError as error:
        _log.warning(f"{error}; the bag is read without it")
        return []
    except (OSError, LookupError, TypeError, ValueError, OverflowError):
        return []
    if (found := sum(part.counts.total() for part in parts if part.path.parent == folder)) < count:
        present = set(folder.iterdir())
        lost = shortened(", ".join(file.name for file in files if file not in present), 200)
        _log.warning(
            f"{folder / 'metadata.yaml'} counts {count:,} messages, but leads to {found:,}:"
            + (f" {lost} is missing" if lost else " it is stale, or a part of the bag is lost")
        )
    return files


def _mention_other_parts(path: Path, given: set[Path]) -> None:
    if path.is_file() and (own := _NUMBERED.fullmatch(path.name)):
        others = [
            file.name
            for file in sorted(path.parent.iterdir())
            if (other := _NUMBERED.fullmatch(file.name))
            and other[1] == own[1]
            and file.resolve() not in given
        ]
        given.update((path.parent / name).resolve() for name in others)
        if others:
            _log.warning(
                f"{path} seems to be one part of a split bag, and {len(others)} more lie beside it"
                f" ({', '.join(others[:3])}): give them too, or their folder"
            )
