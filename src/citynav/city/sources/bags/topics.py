"""Choosing a bag's camera, position and compass."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.highlevel import AnyReader, AnyReaderError

from citynav.city.cameras.pictures import PictureError, is_two_to_one
from citynav.city.sources.bags.frames import frame_size
from citynav.errors import CitynavError

_IMAGES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_FIX, _IMU = "sensor_msgs/msg/NavSatFix", "sensor_msgs/msg/Imu"
_SAMPLED = 20


class Topics(NamedTuple):
    camera: str
    fix: str
    imu: str | None


def raw_messages(bag: AnyReader, *topics: str | None) -> Iterator[tuple[Any, int, bytes]]:
    return bag.messages([each for each in bag.connections if each.topic in topics])


def parsed(bag: AnyReader, connection: Any, raw: bytes) -> Any:
    """The message, or None if it is damaged."""
    try:
        return bag.deserialize(raw, connection.msgtype)
    except AnyReaderError:
        return None


def has_orientation(imu: Any) -> bool:
    q = imu.orientation
    return imu.orientation_covariance[0] != -1 and 0.7 < math.hypot(q.x, q.y, q.z, q.w) < 1.4


def choose_topics(path: Path, bag: AnyReader, named: Sequence[str], with_imu: bool) -> Topics:
    """Of each kind the only one that can serve, or else the one that is `named`."""
    kinds = {name: info.msgtype or "" for name, info in bag.topics.items() if info.msgcount}
    asked = [name for name in kinds if name.lstrip("/") in {each.lstrip("/") for each in named}]
    notes, cameras = {name: kind.rpartition("/")[2] for name, kind in kinds.items()}, []
    for name in (name for name, kind in kinds.items() if kind in _IMAGES):
        size, note = _look_at(bag, name)
        notes[name] += f", {note}"
        if size and (is_two_to_one(*size) or (name in asked and size[0] > 2 * size[1])):
            cameras.append(name)
    listing = "its topics are " + (", ".join(f"{n} ({notes[n]})" for n in notes) or "none")
    fixes = [name for name, kind in kinds.items() if kind == _FIX]
    imus = [
        name
        for name, kind in kinds.items()
        if kind == _IMU and any(map(has_orientation, _sample(bag, name)))
    ]
    for name in named:
        if name.lstrip("/") not in {each.lstrip("/") for each in (*cameras, *fixes, *imus)}:
            raise CitynavError(
                f"--topic {name} is no panorama, NavSatFix or Imu with an orientation in {path}:"
                f" {listing}"
            )
    needed = {
        "panoramic camera (twice as wide as high, or wider and named by --topic)": cameras,
        "NavSatFix": fixes,
    }
    if lacking := [what for what, found in needed.items() if not found]:
        raise CitynavError(f"{path} has no {' and no '.join(lacking)}: {listing}")
    twins = {f"{name}/compressed" for name in cameras} - set(asked)
    camera = _only(path, [name for name in cameras if name not in twins], asked)
    return Topics(
        camera, _only(path, fixes, asked), _only(path, imus, asked) if imus and with_imu else None
    )


def _only(path: Path, found: list[str], asked: list[str]) -> str:
    found = [name for name in found if name in asked] or found
    if len(found) > 1:
        raise CitynavError(f"{path} has {' and '.join(found)}: choose one with --topic")
    return found[0]


def _sample(bag: AnyReader, topic: str) -> Iterator[Any]:
    for connection, _, raw in islice(raw_messages(bag, topic), _SAMPLED):
        if message := parsed(bag, connection, raw):
            yield message


def _look_at(bag: AnyReader, topic: str) -> tuple[tuple[int, int] | None, str]:
    """The size of the first readable frame, and a few words about it or about why there is none."""
    note = ""
    for message in _sample(bag, topic):
        try:
            width, height = frame_size(message)
        except PictureError as error:
            note = str(error)
        else:
            return (width, height), f"{width}x{height}"
    return None, note
