"""The messages of one drive, in however many files."""

import heapq
import math
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from citynav.importers.bags.chunks import unpacked_message
from citynav.importers.bags.storage import ZSTD, Part, Row, reading_records

IMAGES = ("sensor_msgs/Image", "sensor_msgs/CompressedImage")
POSES = (
    "nav_msgs/Odometry",
    "geometry_msgs/PoseWithCovarianceStamped",
    "geometry_msgs/PoseStamped",
)
FIX, IMU, INFO = "sensor_msgs/NavSatFix", "sensor_msgs/Imu", "sensor_msgs/CameraInfo"
TF = "tf2_msgs/TFMessage"


class Bag:
    """Messages are read by ROS's standard definitions, whatever the files hold."""

    def __init__(self, path: Path, parts: Sequence[Part]) -> None:
        self.path, self._parts, self._is_ros1 = path, parts, parts[0].is_ros1
        self.counts = sum((part.counts for part in parts), Counter[str]())
        self.kinds = {
            topic: kind.replace("/msg/", "/").replace("tf/tfMessage", TF)
            for topic, kind in sorted(each for part in parts for each in part.kinds.items())
        }
        self.duration_s = max(part.end_s for part in parts) - min(part.start_s for part in parts)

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
        """Those that are whole among the first `most`."""
        found = (self.parsed(topic, raw) for _, _, raw in islice(self.rows([topic]), most))
        return (message for message in found if message is not None)

    def stamp_s(self, raw: bytes) -> float:
        """Of a message that begins with a header, with nothing else parsed. NaN if it has none."""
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
            yield topic, received_ns, raw


@cache
def _types(is_ros1: bool) -> Typestore:
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if (name := "tf2_msgs/msg/TFMessage") not in types.types:
        types.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return types
