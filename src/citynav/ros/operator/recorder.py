"""Writes what rviz shows, and what the agent did, to an MCAP bag."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from nav_msgs.msg import Path as PathMessage
from rclpy.qos import QoSProfile
from rosbags import interfaces
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from sensor_msgs.msg import Image
from std_msgs.msg import String
from visualization_msgs.msg import MarkerArray

from citynav.ros.bringup.programs import check_bag
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import RecorderParameters
from citynav.ros.node import BaseNode, Spin, latched

TYPES = get_typestore(Stores.ROS2_JAZZY)
_LIVE = {
    "viz/agents": MarkerArray,
    "viz/route": PathMessage,
    "viz/view": Image,
    "viz/panorama": Image,
}
_STEPS = (topics.POSE, topics.DESTINATION, topics.REWARD, topics.ACTION)
_KEPT = {"viz/map": MarkerArray, "goal_status": String} | {t.name: t.kind for t in _STEPS}


class RecorderNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("recorder")
        params = self.declare(RecorderParameters)
        self._out, self._depth = check_bag(Path(params.out)), params.queue_depth

    def run(self, spin: Spin, interrupted: Callable[[], bool]) -> None:
        """Records the topics without their namespace, so that the rviz configs play the bag."""
        with new_bag(self._out) as bag:
            for name, kind in (_LIVE | _KEPT).items():
                connection = bag.add_connection(
                    f"/{name}",
                    f"{kind.__module__.partition('.')[0]}/msg/{kind.__name__}",
                    typestore=TYPES,
                    offered_qos_profiles=[_offered(name in _KEPT)],
                )
                qos = latched(self._depth) if name in _KEPT else QoSProfile(depth=self._depth)
                self.create_subscription(
                    kind, name, partial(_write, bag, connection), qos, raw=True
                )
            super().run(spin, interrupted)


def _write(bag: Writer, connection: Any, data: bytes) -> None:
    bag.write(connection, time.time_ns(), data)


@contextmanager
def new_bag(out: Path) -> Iterator[Writer]:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = Path(scratch, "bag") if out.suffix == ".mcap" else out
        bag = Writer(folder, version=8, storage_plugin=StoragePlugin.MCAP)
        bag.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
        bag.open()
        try:
            yield bag
        finally:  # whatever went wrong, what has been written is kept
            try:
                bag.close()
            finally:
                if folder != out:
                    next(folder.glob("*.mcap")).rename(out)


def _offered(is_kept: bool) -> interfaces.Qos:
    never, durability = interfaces.QosTime(0, 0), interfaces.QosDurability
    return interfaces.Qos(
        history=interfaces.QosHistory.KEEP_LAST,
        depth=10,
        reliability=interfaces.QosReliability.RELIABLE,
        durability=durability.TRANSIENT_LOCAL if is_kept else durability.VOLATILE,
        deadline=never,
        lifespan=never,
        liveliness=interfaces.QosLiveliness.AUTOMATIC,
        liveliness_lease_duration=never,
        avoid_ros_namespace_conventions=False,
    )
