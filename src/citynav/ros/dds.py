"""Fast DDS: whom a node can hear, its shared-memory ports, and the room that it takes."""

import fcntl
import filecmp
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from citynav.errors import CitynavError
from citynav.ros import ros_distro
from citynav.settings import CONFIG_FOLDER

if TYPE_CHECKING:
    from citynav.ros.bringup.programs import Program

_DISTRO = ros_distro()
IS_HUMBLE = _DISTRO == "humble"  # which has no discovery range and no static peers
# From Kilted on, Fast DDS 3 has other names for the variable and for some of a profile's tags.
_IS_FAST_DDS_2 = _DISTRO in ("humble", "iron", "jazzy")
_PROFILES = CONFIG_FOLDER if _IS_FAST_DDS_2 else CONFIG_FOLDER / "kilted"
_OLD_PROFILE = "FASTRTPS_DEFAULT_PROFILES_FILE"
PROFILE = _OLD_PROFILE if _IS_FAST_DDS_2 else "FASTDDS_DEFAULT_PROFILES_FILE"
_SEGMENT_PREFIX = "fastrtps" if _IS_FAST_DDS_2 else "fastdds"  # of its files in /dev/shm
CLOSED_PROFILE = str(_PROFILES / "fastdds.xml")
_SMALL_PROFILE = str(_PROFILES / "fastdds-small.xml")
_SMALL_SENDERS = (
    "sensors",
    "localiser",
    "navigator",
    "watchdog",
    "visualizer",
    "viewer",
    "recorder",
)
OPEN_PROFILE = str(_PROFILES / "fastdds-network.xml")
_RANGE, _PEERS, _RMW = "ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_STATIC_PEERS", "RMW_IMPLEMENTATION"
_SERVER, _ACCEPT = "ROS_DISCOVERY_SERVER", "CITYNAV_ACCEPT_HOSTS"
# Idle BLAS threads spin, on cores that the other nodes need.
_ALWAYS = {"OPENBLAS_NUM_THREADS": "1"}
CLOSED = _ALWAYS | {
    _RANGE: "LOCALHOST",
    _PEERS: "",
    _SERVER: "",
    _ACCEPT: "",
    _RMW: "rmw_fastrtps_cpp",
    _OLD_PROFILE: "",
    PROFILE: CLOSED_PROFILE,
    "SKIP_DEFAULT_XML_FILE": "1",  # or one in the working folder would replace the profile
}
if IS_HUMBLE:
    CLOSED["ROS_LOCALHOST_ONLY"] = "1"

_FOLDER = Path("/dev/shm")
_SEGMENT_MB, _SMALL_MB = 75, 25
_TRAINING_NODES = 4
_MAPPED = re.compile(rb"/fast(?:rtps|dds)_port(\d+)( \(deleted\))?$", re.MULTILINE)
_LOCKED = re.compile(r"/fast(?:rtps|dds)_port(\d+)_el\b")
_BASE, _DOMAIN_GAIN, _PARTICIPANT_GAIN, _OFFSETS = 7400, 250, 2, (0, 10, 1, 11)  # as in RTPS
_GRAPH_PORTS = 400  # below the base, for ROS's lists of nodes; all domains share them
_SPARE_PORTS = 16  # for processes that start meanwhile, or that we cannot see


def open_environment(peer: str = "", small_packets: bool = True) -> dict[str, str]:
    """The variables for a node that talks to another host. Only one side need name its peer."""
    if IS_HUMBLE:
        raise CitynavError("actors on other hosts need ROS 2 Jazzy or later, and this is Humble")
    datagram_bytes = 1400 if small_packets else 65500
    opened = {_ACCEPT: "1", PROFILE: OPEN_PROFILE, _PEERS: peer}
    return CLOSED | opened | {"CITYNAV_DATAGRAM": str(datagram_bytes)}


def robot_environment(accept_hosts: bool) -> dict[str, str]:
    """The variables for a robot's nodes. SUBNET alone opens nothing, as sourcing ROS sets it."""
    if accept_hosts:
        return _ALWAYS | {_RANGE: os.environ.get(_RANGE, "SUBNET"), _ACCEPT: "1"}
    return _closed("give --accept-hosts")


def close_unless_accepted(node: str) -> None:
    """Makes a node that is started by hand as closed to other hosts as a launched one."""
    if os.environ.get(_ACCEPT) != "1":
        os.environ.update(_closed(f"set {_ACCEPT}=1"))
        os.environ[PROFILE] = _SMALL_PROFILE if node in _SMALL_SENDERS else CLOSED_PROFILE


def _closed(remedy: str) -> dict[str, str]:
    """Returns `CLOSED`, or raises if the user's own variables ask for other hosts."""
    names = _PEERS, _SERVER, _RMW, _OLD_PROFILE, PROFILE
    if own := [name for name in dict.fromkeys(names) if not _is_closed(name, os.getenv(name, ""))]:
        raise CitynavError(
            f"with your {' and '.join(own)}, other hosts may be able to send goals and commands:"
            f" unset that, or {remedy}"
        )
    if os.getenv(_RANGE, "LOCALHOST") != "LOCALHOST":
        logging.getLogger(__name__).warning(
            "only this machine's nodes are heard: for other hosts', %s", remedy
        )
    return CLOSED


def _is_closed(variable: str, value: str) -> bool:
    """Whether the value keeps other hosts out. A copy of a closed profile counts."""
    if not value or variable in (_PEERS, _SERVER, _RMW):
        return value in ("", CLOSED[variable])
    ours = (CLOSED_PROFILE, _SMALL_PROFILE, CONFIG_FOLDER / "fastdds.xml")
    return Path(value).is_file() and any(filecmp.cmp(value, each, shallow=False) for each in ours)


def clean_shared_memory() -> None:
    """Remove the segments and ports of dead processes. A live owner holds the `_el` file's lock.

    `fastdds shm clean` is not safe beside running nodes: it lets go of a lock before it removes,
    and takes a live port for dead if a sender is just opening it.
    """
    for lock in _FOLDER.glob(f"{_SEGMENT_PREFIX}_*_el"):
        with suppress(OSError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                name = lock.name.removesuffix("_el")
                for left in (name, f"sem.{name}_mutex", lock.name):
                    (_FOLDER / left).unlink(missing_ok=True)


def check_shared_memory(programs: Sequence["Program"] = ()) -> None:
    """Raises unless each node's segment fits, as Fast DDS would start and then deliver nothing."""
    large = [p for p in programs if p.environment.get(PROFILE) in (CLOSED_PROFILE, OPEN_PROFILE)]
    sizes_mb = [_SMALL_MB if each.label in _SMALL_SENDERS else _SEGMENT_MB for each in large]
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


@contextmanager
def avoiding_dead_ports() -> Iterator[None]:
    """Keeps the process's first node, made within this, off the ports of dead processes.

    Fast DDS's senders keep a port mapped until its listener stalls in waiting or in processing. One
    that was killed between the two looks healthy for good. The next process gets the same number
    and a new file, so all that is sent to it goes to the old one. A user's profile is left alone.
    """
    profile = os.environ.get(PROFILE, "")
    is_ours = os.path.realpath(profile) in map(
        os.path.realpath, (CLOSED_PROFILE, OPEN_PROFILE, _SMALL_PROFILE)
    )
    if not (is_ours and (ports := _port_element())):
        yield
        return
    with tempfile.NamedTemporaryFile("w", prefix="citynav-", suffix=".xml") as file:
        file.write(Path(profile).read_text().replace("<rtps>", f"<rtps>{ports}"))
        file.flush()
        os.environ[PROFILE] = file.name
        try:
            yield
        finally:
            os.environ[PROFILE] = profile


def _port_element() -> str:
    """A profile's `<port>` element that avoids dead ports, or nothing if the usual ones do."""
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
    """The node can no longer be sent anything. Only a new process mends that."""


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
