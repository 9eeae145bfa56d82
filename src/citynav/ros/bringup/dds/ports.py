"""Keeping a node off the shared-memory ports of dead ones, and noticing when it loses its own.

Fast DDS's senders keep a port mapped until its listener stalls in waiting or in processing. One
that was killed between the two looks healthy for good. The next process gets the same number and
a new file, so it is discovered and heard, but all that is sent to it goes to the old file.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from citynav.ros.bringup.dds.environment import CLOSED_PROFILE, OPEN_PROFILE, PROFILE, SMALL_PROFILE
from citynav.ros.bringup.dds.shared_memory import clean_shared_memory

_MAPPED = re.compile(rb"/fast(?:rtps|dds)_port(\d+)( \(deleted\))?$", re.MULTILINE)
_LOCKED = re.compile(r"/fast(?:rtps|dds)_port(\d+)_el\b")
_BASE, _DOMAIN_GAIN, _PARTICIPANT_GAIN, _OFFSETS = 7400, 250, 2, (0, 10, 1, 11)  # as in RTPS
_GRAPH_PORTS = 400  # below the base, for ROS's lists of nodes; all domains share them
_SPARE_PORTS = 16  # for processes that start meanwhile, or that we cannot see


@contextmanager
def avoiding_dead_ports() -> Iterator[None]:
    """Around the making of the process's first node. A user's own profile is left alone."""
    given = os.environ.get(PROFILE, "")
    is_ours = os.path.realpath(given) in map(
        os.path.realpath, (CLOSED_PROFILE, OPEN_PROFILE, SMALL_PROFILE)
    )
    if not (is_ours and (ports := _port_element())):
        yield
        return
    with tempfile.NamedTemporaryFile("w", prefix="citynav-", suffix=".xml") as file:
        file.write(Path(given).read_text().replace("<rtps>", f"<rtps>{ports}"))
        file.flush()
        os.environ[PROFILE] = file.name
        try:
            yield
        finally:
            os.environ[PROFILE] = given


def _port_element() -> str:
    """For a profile. It is empty if the usual ports will do."""
    clean_shared_memory()  # so that dead ports show as deleted
    live, dead = _mapped_ports()
    base, offsets = port_numbering(int(os.environ.get("ROS_DOMAIN_ID") or 0), len(live), dead)
    if (base, offsets) == (_BASE, _OFFSETS):
        return ""
    fields = "".join(f"<offsetd{i}>{offset}</offsetd{i}>" for i, offset in enumerate(offsets))
    return f"<port><portBase>{base}</portBase>{fields}</port>"


def port_numbering(domain: int, live_ports: int, dead: Set[int]) -> tuple[int, tuple[int, ...]]:
    """RTPS's port base and offsets d0 to d3, such that discovery's ports stay where they are.

    Fast DDS counts up to the first free port, so a whole stretch must have no dead one.
    """

    def shift(first: int, gain: int, direction: int) -> int:
        stretch = range(first, first + (live_ports + _SPARE_PORTS) * gain, gain)
        shifts = count(0, direction * gain)
        return next(by for by in shifts if not any(port - by in stretch for port in dead))

    graph_shift = shift(_BASE - _GRAPH_PORTS, 1, -1)
    data_shift = shift(_BASE + _DOMAIN_GAIN * domain + _OFFSETS[3], _PARTICIPANT_GAIN, 1)
    d0, d1, d2, d3 = (offset - graph_shift for offset in _OFFSETS)
    return _BASE + graph_shift, (d0, d1, d2, d3 + data_shift)


class LostPortError(Exception):
    """Only a new process can mend it."""


def own_ports_check() -> Callable[[], None]:
    """A function to call now and then, which raises once this process can be sent nothing.

    Senders to a dead node make and remove its port's file over and over, and can remove that of
    the next node to take the number. Fast DDS goes on listening to the removed file.
    """
    own, suspects = set[int](), set[int]()
    for link in Path("/proc/self/fd").glob("*"):  # psutil would leave out those that are removed
        with suppress(OSError):
            own.update(map(int, _LOCKED.findall(str(link.readlink()))))

    def check() -> None:
        nonlocal suspects
        live, dead = _mapped_ports("self")
        # If all of /dev/shm was emptied, as at a logout, the nodes still share the removed files.
        missing = own & dead - live if live else set()
        if lost := missing & suspects:  # Fast DDS itself takes a moment to replace a file
            raise LostPortError(f"its shared-memory port {min(lost)} was removed from /dev/shm")
        suspects = missing

    return check


def _mapped_ports(pids: str = "[0-9]*") -> tuple[set[int], set[int]]:
    """The ports that processes have open: those whose files exist, and those whose do not."""
    live: set[int] = set()
    dead: set[int] = set()
    for process in Path("/proc").glob(pids):
        with suppress(OSError):
            for port, deleted in _MAPPED.findall((process / "maps").read_bytes()):
                (dead if deleted else live).add(int(port))
    return live, dead
