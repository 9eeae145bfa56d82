"""Prints the announcements of trainers that accept actors, as JSON, by namespace.

`python -m citynav.ros.bringup.trainer_discovery WAIT_S NAMESPACE [FILE]` takes "" for any
namespace. With FILE, it saves that trainer's descriptor there instead, if it comes in time.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path, PurePosixPath

import rclpy
from rclpy.node import Node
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
    if file:
        _save_descriptor(node, deadline_s, namespace, Path(file))
    else:
        print(json.dumps(_announcements(node, deadline_s, namespace)))
    rclpy.shutdown()


def _save_descriptor(node: Node, deadline_s: float, namespace: str, file: Path) -> None:
    def save(message: UInt8MultiArray) -> None:
        file.write_bytes(message.data)

    topic = str(PurePosixPath(namespace, DESCRIPTOR.name))
    node.create_subscription(UInt8MultiArray, topic, save, latched(1))
    with deferred_interrupts() as interrupted:
        while time.monotonic() < deadline_s and not (file.exists() or interrupted()):
            rclpy.spin_once(node, timeout_sec=SPIN_S)


def _announcements(node: Node, deadline_s: float, namespace: str) -> dict[str, str]:
    asked: set[str] = set()
    found: dict[str, str] = {}

    def hear(space: str, message: String) -> None:
        nonlocal deadline_s
        found[space] = message.data
        deadline_s = min(deadline_s, time.monotonic() + (0 if namespace else _OTHERS_S))

    with deferred_interrupts() as interrupted:
        while time.monotonic() < deadline_s and not interrupted():
            for name, _ in node.get_topic_names_and_types():
                space, topic = str(PurePosixPath(name).parent), PurePosixPath(name).name
                if topic == ANNOUNCEMENT and namespace in ("", space) and space not in asked:
                    asked.add(space)
                    node.create_subscription(String, name, partial(hear, space), latched(1))
            rclpy.spin_once(node, timeout_sec=SPIN_S)
    return found


if __name__ == "__main__":
    main(*sys.argv[1:])
