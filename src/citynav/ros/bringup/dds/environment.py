"""Whom a node can hear. DDS takes that from the environment of the node's process."""

import filecmp
import logging
import os
from pathlib import Path

from citynav.errors import CitynavError
from citynav.ros import ros_distro
from citynav.settings import CONFIG_FOLDER

_DISTRO = ros_distro()
IS_HUMBLE = _DISTRO == "humble"  # which has no discovery range and no static peers
# From Kilted on, Fast DDS 3 has other names for the variable and for some of a profile's tags.
_IS_FAST_DDS_2 = _DISTRO in ("humble", "iron", "jazzy")
_PROFILES = CONFIG_FOLDER if _IS_FAST_DDS_2 else CONFIG_FOLDER / "kilted"
_OLD_PROFILE = "FASTRTPS_DEFAULT_PROFILES_FILE"
PROFILE = _OLD_PROFILE if _IS_FAST_DDS_2 else "FASTDDS_DEFAULT_PROFILES_FILE"
SEGMENT_PREFIX = "fastrtps" if _IS_FAST_DDS_2 else "fastdds"  # of its files in /dev/shm
CLOSED_PROFILE = str(_PROFILES / "fastdds.xml")
SMALL_PROFILE = str(_PROFILES / "fastdds-small.xml")
SMALL_SENDERS = (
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


def open_environment(peer: str = "", small_packets: bool = True) -> dict[str, str]:
    """For a node that talks to another host. Only one of the two need name the other."""
    if IS_HUMBLE:
        raise CitynavError("actors on other hosts need ROS 2 Jazzy or later, and this is Humble")
    datagram_bytes = 1400 if small_packets else 65500
    opened = {_ACCEPT: "1", PROFILE: OPEN_PROFILE, _PEERS: peer}
    return CLOSED | opened | {"CITYNAV_DATAGRAM": str(datagram_bytes)}


def robot_environment(accept_hosts: bool) -> dict[str, str]:
    """A range of SUBNET alone opens nothing, since sourcing ROS sets it."""
    if accept_hosts:
        return _ALWAYS | {_RANGE: os.environ.get(_RANGE, "SUBNET"), _ACCEPT: "1"}
    return _closed("give --accept-hosts")


def close_unless_accepted(node: str) -> None:
    """Makes a node that is started by hand as closed to other hosts as a launched one."""
    if os.environ.get(_ACCEPT) != "1":
        os.environ.update(_closed(f"set {_ACCEPT}=1"))
        os.environ[PROFILE] = SMALL_PROFILE if node in SMALL_SENDERS else CLOSED_PROFILE


def _closed(remedy: str) -> dict[str, str]:
    given = os.environ
    names = _PEERS, _SERVER, _RMW, _OLD_PROFILE, PROFILE
    if own := [name for name in dict.fromkeys(names) if not _is_closed(name, given.get(name, ""))]:
        raise CitynavError(
            f"with your {' and '.join(own)}, other hosts may be able to send goals and commands:"
            f" unset that, or {remedy}"
        )
    if given.get(_RANGE, "LOCALHOST") != "LOCALHOST":
        logging.getLogger(__name__).warning(
            "only this machine's nodes are heard: for other hosts', %s", remedy
        )
    return CLOSED


def _is_closed(variable: str, value: str) -> bool:
    """Whether it names what we would. Each install has its own copy of our profiles."""
    if not value or variable in (_PEERS, _SERVER, _RMW):
        return value in ("", CLOSED[variable])
    ours = (CLOSED_PROFILE, SMALL_PROFILE, CONFIG_FOLDER / "fastdds.xml")
    return Path(value).is_file() and any(filecmp.cmp(value, each, shallow=False) for each in ours)
