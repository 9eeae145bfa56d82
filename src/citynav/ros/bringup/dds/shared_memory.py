"""The room that Fast DDS takes in /dev/shm."""

import fcntl
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from citynav.errors import CitynavError
from citynav.ros.bringup.dds.environment import (
    CLOSED_PROFILE,
    OPEN_PROFILE,
    PROFILE,
    SEGMENT_PREFIX,
    SMALL_SENDERS,
)
from citynav.ros.bringup.programs import Program

_FOLDER = Path("/dev/shm")
_SEGMENT_MB, _SMALL_MB = 75, 25
_TRAINING_NODES = 4


def clean_shared_memory() -> None:
    """Remove the segments and ports of dead processes. A live owner holds the `_el` file's lock.

    `fastdds shm clean` is not safe beside running nodes: it lets go of a lock before it removes,
    and takes a live port for dead if a sender is just opening it.
    """
    for lock in _FOLDER.glob(f"{SEGMENT_PREFIX}_*_el"):
        with suppress(OSError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                name = lock.name.removesuffix("_el")
                for left in (name, f"sem.{name}_mutex", lock.name):
                    (_FOLDER / left).unlink(missing_ok=True)


def check_shared_memory(programs: Sequence[Program] = ()) -> None:
    """Without room for each node's segment, Fast DDS starts and then delivers nothing."""
    large = [p for p in programs if p.environment.get(PROFILE) in (CLOSED_PROFILE, OPEN_PROFILE)]
    sizes_mb = [_SMALL_MB if each.label in SMALL_SENDERS else _SEGMENT_MB for each in large]
    needed_mb = sum(sizes_mb) if programs else _TRAINING_NODES * _SEGMENT_MB
    if _free_mb() < needed_mb:
        clean_shared_memory()
    if (free_mb := _free_mb()) < needed_mb:
        raise CitynavError(
            f"/dev/shm has {free_mb} MB free and the nodes need {needed_mb}: enlarge it"
            " (in Docker, --shm-size=1g) or use `citynav train --in-process`"
        )


def _free_mb() -> int:
    return shutil.disk_usage(_FOLDER).free // 2**20


def room_for_nodes() -> int:
    """How many more nodes' segments fit."""
    return _free_mb() // _SEGMENT_MB
