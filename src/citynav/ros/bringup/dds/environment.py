"""Whom a node can hear. DDS takes that from the environment of the node's process."""

import logging
import os

from citynav.settings import CONFIG_FOLDER

PROFILE = "FASTRTPS_DEFAULT_PROFILES_FILE"
CLOSED_PROFILE = str(CONFIG_FOLDER / "fastdds.xml")
OPEN_PROFILE = str(CONFIG_FOLDER / "fastdds-network.xml")
_RANGE, _PEERS, _RMW = "ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_STATIC_PEERS", "RMW_IMPLEMENTATION"
# Idle BLAS threads spin, on cores that the other nodes need.
_ALWAYS = {"OPENBLAS_NUM_THREADS": "1"}
CLOSED = _ALWAYS | {
    _RANGE: "LOCALHOST",
    _PEERS: "",
    "ROS_DISCOVERY_SERVER": "",
    _RMW: "rmw_fastrtps_cpp",
    PROFILE: CLOSED_PROFILE,
    "SKIP_DEFAULT_XML_FILE": "1",  # or one in the working folder would replace the profile
}


def open_environment(peer: str = "", small_packets: bool = True) -> dict[str, str]:
    """For a node that talks to another host. Only one of the two need name the other."""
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
    own = {name: given[name] for name in (_RMW, PROFILE) if given.get(name)}
    if changed := [name for name in own if own[name] != CLOSED[name]]:
        log.warning(f"your {' and '.join(changed)} may let other hosts send goals")
    return CLOSED | own
