"""Finding the files of bags, and reading those of one drive as one stream of messages."""

import heapq
import logging
import math
import re
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from citynav.bounded_yaml import Limits, load_yaml
from citynav.errors import CitynavError, shortened
from citynav.files import reading
from citynav.importers.bags.storage import (
    MCAP,
    ROS1,
    SQLITE,
    ZSTD,
    Part,
    Row,
    UnclosedError,
    magic_of,
    open_part,
    reading_records,
    unpacked_message,
)

_FFMPEG, _FOXGLOVE = "ffmpeg_image_transport_msgs/FFMPEGPacket", "foxglove_msgs/CompressedVideo"
PACKED = ("sensor_msgs/CompressedImage", _FFMPEG, _FOXGLOVE)
IMAGES = ("sensor_msgs/Image", *PACKED)
POSES = (
    "nav_msgs/Odometry",
    "geometry_msgs/PoseWithCovarianceStamped",
    "geometry_msgs/PoseStamped",
)
FIX, IMU, INFO = "sensor_msgs/NavSatFix", "sensor_msgs/Imu", "sensor_msgs/CameraInfo"
TF = "tf2_msgs/TFMessage"
# The fields that follow a header in ROS 2 and in ROS 1, named as a CompressedImage's are.
_PACKET_FIELDS = {
    _FFMPEG: (
        "int32 w,int32 h,string format,uint64 pts,uint8 flags,bool is_bigendian,uint8[] data",
        "uint8[] data,int32 w,int32 h,string format,uint64 pts,uint8 flags",
    ),
    _FOXGLOVE: ("uint8[] data,string format",) * 2,
}
_NAME = re.compile(r".*\.(bag|mcap|db3)(\.active|\.zstd?)?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(?:_\d{4}(?:-\d\d){5})?_\d+\.bag(?:\.active)?", re.IGNORECASE)
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif")
_MOST_GAP_S, _MOST_OVERLAP_S = 10.0, 5.0
_METADATA = Limits(5_000_000, 500_000)  # a topic with its QoS takes 1 kB and 60 values
_log = logging.getLogger(__name__)


class Bag:
    """The files of one drive. Messages are read by ROS's standard definitions."""

    def __init__(self, path: Path, parts: Sequence[Part]) -> None:
        self.path, self._parts, self._is_ros1 = path, parts, parts[0].is_ros1
        self.counts = sum((part.counts for part in parts), Counter[str]())
        self.kinds = {
            topic: kind.replace("/msg/", "/").replace("tf/tfMessage", TF)
            for topic, kind in sorted(each for part in parts for each in part.kinds.items())
        }
        self.duration_s = max(part.end_s for part in parts) - min(part.start_s for part in parts)

    def warn(self, note: str) -> None:
        _log.warning(f"{self.path}: {note}")

    def topics(self, *kinds: str) -> list[str]:
        return [topic for topic, kind in self.kinds.items() if kind in kinds]

    def rows(self, topics: Collection[str]) -> Iterator[Row]:
        parts = [part for part in self._parts if any(part.counts[topic] for topic in topics)]
        return heapq.merge(*(_rows(part, topics) for part in parts), key=lambda row: row[1])

    def parsed(self, topic: str, raw: bytes) -> Any:
        """The message, or None if it is damaged."""
        types = _types(self._is_ros1)
        parse = types.deserialize_ros1 if self._is_ros1 else types.deserialize_cdr
        try:
            return parse(raw, self.kinds[topic].replace("/", "/msg/"))
        except (SerdeError, ValueError, IndexError, AssertionError, struct.error):
            return None

    def messages(self, topic: str, most: int | None = None) -> Iterator[Any]:
        """The undamaged messages among a topic's first `most`."""
        found = (self.parsed(topic, raw) for _, _, raw in islice(self.rows([topic]), most))
        return (message for message in found if message is not None)

    def stamp_s(self, raw: bytes) -> float:
        """The stamp in a message's header, with nothing else parsed. NaN if it is too short."""
        if len(raw) < 16:
            return math.nan
        # It follows ROS 1's sequence number, or CDR's four bytes that give the byte order.
        layout = "<II" if self._is_ros1 else "<iI" if raw[1] & 1 else ">iI"
        seconds, nanoseconds = struct.unpack_from(layout, raw, 4)
        return seconds + nanoseconds / 1e9


def _rows(part: Part, topics: Collection[str]) -> Iterator[Row]:
    with reading_records(part.path):
        for topic, received_ns, raw in part.rows(topics):
            if not (isinstance(received_ns, int) and isinstance(raw, bytes)):  # SQLite holds any
                raise ValueError(f"a message on {topic} lacks its time or its data")
            if not part.is_ros1 and raw[:4] == ZSTD:
                raw = unpacked_message(raw)
            if part.is_ros1 and part.kinds[topic].endswith("/CompressedVideo"):
                raw = bytes(4) + raw  # its time and frame lack only a number to be a header
            yield topic, received_ns, raw


@cache
def _types(is_ros1: bool) -> Typestore:
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if (name := "tf2_msgs/msg/TFMessage") not in types.types:
        types.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    for kind, fields in _PACKET_FIELDS.items():
        definition = "\n".join(["std_msgs/Header header", *fields[is_ros1].split(",")])
        types.register(get_types_from_msg(definition, kind.replace("/", "/msg/")))
    return types


def is_bag(path: Path) -> bool:
    """Whether it is a bag's file, or a folder with more bags than photographs."""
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
    """The bags in it and in its subfolders, less hidden ones and the backups of `rosbag`."""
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
    """Whether a part starts where the drive ended, or holds other sensors of the same time."""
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
    """The files that `metadata.yaml` lists, with a warning if it counts more messages."""
    try:
        told = load_yaml(folder / "metadata.yaml", _METADATA)["rosbag2_bagfile_information"]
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
    """Warns of a split bag's parts that are not `given`, and adds them so that it warns once."""
    if not (path.is_file() and (own := _NUMBERED.fullmatch(path.name))):
        return
    files = (file for file in sorted(path.parent.iterdir()) if file.resolve() not in given)
    if others := [f for f in files if (it := _NUMBERED.fullmatch(f.name)) and it[1] == own[1]]:
        given.update(file.resolve() for file in others)
        _log.warning(
            f"{path} seems to be one part of a split bag, and {len(others)} more lie beside it"
            f" ({', '.join(file.name for file in others[:3])}): give them too, or their folder"
        )
