"""The room that Fast DDS takes in /dev/shm."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence

from citynav.errors import CitynavError
from citynav.ros.discovery import CLOSED_PROFILE, OPEN_PROFILE, PROFILE
from citynav.ros.programs import Program

_SEGMENT_MB = 75
_TRAINING_NODES = 4


def clean_shared_memory() -> None:
    """Have Fast DDS's own tool remove what killed nodes left. It spares what is in use."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if tool := shutil.which("fastdds", path=path):
        subprocess.run([tool, "shm", "clean"], env=os.environ | {"PATH": path}, capture_output=True)


def check_shared_memory(programs: Sequence[Program] = ()) -> None:
    """Without room for each node's segment, Fast DDS starts and then delivers nothing."""
    large = [p for p in programs if p.environment.get(PROFILE) in (CLOSED_PROFILE, OPEN_PROFILE)]
    needed_mb = (len(large) if programs else _TRAINING_NODES) * _SEGMENT_MB
    if _free_mb() < needed_mb:
        clean_shared_memory()
    if (free_mb := _free_mb()) < needed_mb:
        raise CitynavError(
            f"/dev/shm has {free_mb} MB free and the nodes need {needed_mb}: enlarge it"
            " (in Docker, --shm-size=1g) or use `citynav train --in-process`"
        )


def _free_mb() -> int:
    return shutil.disk_usage("/dev/shm").free // 2**20
