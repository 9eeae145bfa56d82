"""Prints the announcements of trainers that accept actors, as JSON, by namespace.

`python -m citynav.ros.bringup.trainer_discovery WAIT_S NAMESPACE [FILE]` takes "" for any
namespace. With FILE, it saves that trainer's descriptor there instead, if it comes in time.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import rclpy
from std_msgs.msg import String, UInt8MultiArray

from citynav.machine import deferred_interrupts
from citynav.ros.dds import avoiding_dead_ports
from citynav.ros.interfaces.parameters import ANNOUNCEMENT
from citynav.ros.interfaces.topics import DESCRIPTOR
from citynav.ros.node import SPIN_S, latched

_OTHERS_S = 1.5  # for a second trainer to be heard, once one has been


def main(wait_s: str, namespace: str, file: str = "") -> None:
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    with avoiding_dead_ports():
        node = rclpy.create_node("trainer_discovery")
    deadline_s = time.monotonic() + float(wait_s)
    kind, topic = (UInt8MultiArray, DESCRIPTOR.name) if file else (String, ANNOUNCEMENT)
    subscribed: set[str] = set()
    found: dict[str, Any] = {}

    def hear(space: str, message: Any) -> None:
        nonlocal deadline_s
        found[space] = message.data
        deadline_s = min(deadline_s, time.monotonic() + (0 if namespace else _OTHERS_S))

    with deferred_interrupts() as interrupted:
        while time.monotonic() < deadline_s and not interrupted():
            for name, _ in node.get_topic_names_and_types():
                space, leaf = str(PurePosixPath(name).parent), PurePosixPath(name).name
                if leaf == topic and namespace in ("", space) and space not in subscribed:
                    subscribed.add(space)
                    node.create_subscription(kind, name, partial(hear, space), latched(1))
            rclpy.spin_once(node, timeout_sec=SPIN_S)
    if not file:
        print(json.dumps(found))
    elif found:
        Path(file).write_bytes(found[namespace])
    rclpy.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
