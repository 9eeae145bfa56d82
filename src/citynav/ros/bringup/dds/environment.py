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
OPEN_PROFILE = str(_PROFILES / "fastdds-network.xml")
_RANGE, _PEERS, _RMW = "ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_STATIC_PEERS", "RMW_IMPLEMENTATION"
# Idle BLAS threads spin, on cores that the other nodes need.
_ALWAYS = {"OPENBLAS_NUM_THREADS": "1"}
CLOSED = _ALWAYS | {
    _RANGE: "LOCALHOST",
    _PEERS: "",
    "ROS_DISCOVERY_SERVER": "",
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
    return CLOSED | {PROFILE: OPEN_PROFILE, _PEERS: peer, "CITYNAV_DATAGRAM": str(datagram_bytes)}


def robot_environment(accept_hosts: bool) -> dict[str, str]:
    """The user's middleware and named peers stand. A range of SUBNET alone opens nothing, since
    sourcing ROS sets it.
    """
    log, given = logging.getLogger(__name__), os.environ
    if accept_hosts:
        return _ALWAYS | {_RANGE: given.get(_RANGE, "SUBNET")}
    if given.get(_PEERS) or given.get("ROS_DISCOVERY_SERVER"):
        log.warning("the environment names peers, so any host that reaches this one can send goals")
        return _ALWAYS | {_RANGE: given.get(_RANGE, "LOCALHOST")}
    if given.get(_RANGE, "LOCALHOST") != "LOCALHOST":
        log.warning("only this machine's nodes are heard: for other hosts', add --accept-hosts")
    own = {name: given[name] for name in (_RMW, _OLD_PROFILE, PROFILE) if given.get(name)}
    own = {name: text for name, text in own.items() if not _is_closed(name, text)}
    if own:
        log.warning(f"your {' and '.join(own)} may let other hosts send goals")
    return CLOSED | ({PROFILE: ""} if _OLD_PROFILE in own else {}) | own


def _is_closed(variable: str, value: str) -> bool:
    """Whether it names what we would. Each install has its own copy of our profiles."""
    if variable == _RMW:
        return value == CLOSED[_RMW]
    ours = (CLOSED_PROFILE, CONFIG_FOLDER / "fastdds.xml")
    return Path(value).is_file() and any(filecmp.cmp(value, each, shallow=False) for each in ours)
