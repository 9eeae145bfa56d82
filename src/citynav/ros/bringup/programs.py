"""The processes of a graph: their commands and environments, and checks before they start."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from citynav.compat import python_command
from citynav.errors import CitynavError
from citynav.ros.dds import CLOSED
from citynav.ros.interfaces.base_parameters import NodeParameters, to_parameter
from citynav.user_classes import search_environment

STATE_VARIABLE = "CITYNAV_STATE"  # a folder for what nodes must know after a restart
GRACE_S = 60  # for a node that is told to stop to finish its update and save
TERMINATED_STATUS = 143  # a shell's status for SIGTERM, used by a node that then hung
_TOPIC = r"/?[A-Za-z][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*"


class Command(NamedTuple):
    """A process to start, in a form that JSON can hold. A `NodeSpec` has the same attributes."""

    label: str
    namespace: str
    command: list[str]
    environment: Mapping[str, str]  # added to the launcher's own
    essential: bool = False  # its end ends the others
    restartable: bool = False  # it is started again if it crashes or is killed


@dataclass(frozen=True)
class NodeSpec:
    """One of citynav's nodes, with all that is needed to start it."""

    name: str
    namespace: str
    parameters: NodeParameters
    prefix: str = ""  # of its world, where there are several
    environment: Mapping[str, str] = field(default_factory=lambda: CLOSED)
    essential: bool = True
    restartable: bool = False
    remaps: tuple[str, ...] = ()
    use_sim_time: bool = False
    group: str = ""  # of actors, if not the trainer's first
    members: tuple["NodeSpec", ...] = ()  # the nodes of a process that has several

    def beside(self, name: str, params: NodeParameters, essential: bool = True) -> "NodeSpec":
        """Another node in the same world."""
        return replace(self, name=name, parameters=params, essential=essential, use_sim_time=False)

    def trusting(self, names: Sequence[str]) -> "NodeSpec":
        """A copy that may import the user's classes `names`, if this kind of node loads any."""
        if not names or "trust" not in type(self.parameters).model_fields:
            return self
        params = self.parameters.model_copy(update={"trust": tuple(names)})
        environment = {**self.environment, **search_environment(names)}
        return replace(self, parameters=params, environment=environment)

    @property
    def label(self) -> str:
        return str(PurePosixPath(self.group, self.prefix, self.name))

    @property
    def command(self) -> list[str]:
        root = PurePosixPath(self.namespace, self.group)
        command = [*python_command("citynav.ros.node_main"), self.name]
        command += ["--ros-args", "-r", f"__ns:={root / self.prefix}"]
        for shared in ("weights", "frozen_weights", "restart", "progress"):
            command += ["-r", f"{shared}:={root / shared}"]
        for remap in self.remaps:
            command += ["-r", remap]
        command += ["-p", "use_sim_time:=true"] * self.use_sim_time
        # Each node takes those that it declares. `-p NODE:NAME` fails outside the root namespace.
        params = {name: value for node in (*self.members, self) for name, value in node.parameters}
        for name, value in params.items():
            command += ["-p", f"{name}:={json.dumps(to_parameter(value), ensure_ascii=False)}"]
        return command


Program = NodeSpec | Command


def claim_topics(programs: Sequence[Program]) -> ExitStack:
    """Refuses a namespace that another graph on this machine has, since their steps would mix.

    The claim lasts until the result is closed or the process ends.
    """
    domain = os.environ.get("ROS_DOMAIN_ID") or "0"
    advice = {f"namespace {programs[0].namespace}": "another namespace"}
    if any(program.label == "robot_sim" for program in programs):
        advice["/clock"] = "another ROS_DOMAIN_ID"
    with ExitStack() as claims:
        for name, remedy in advice.items():
            claim = claims.enter_context(socket.socket(socket.AF_UNIX))
            try:
                claim.bind("\0citynav-" + hashlib.sha256(f"{domain} {name}".encode()).hexdigest())
            except OSError as error:
                raise CitynavError(
                    f"another citynav graph has {name} in domain {domain}: stop it or use {remedy}"
                ) from error
        return claims.pop_all()


def check_bag(out: Path) -> Path:
    if out.exists():
        raise CitynavError(f"{out} already exists: record to another name")
    return out


def check_remap(remap: str) -> str:
    if not re.fullmatch(f"{_TOPIC}:={_TOPIC}", remap):
        raise CitynavError(f"--remap {remap}: expected FROM:=TO, with two topics' names")
    return remap


def check_namespace(namespace: str) -> str:
    """The namespace with its leading slash."""
    namespace = "/" + namespace.strip("/")
    if not re.fullmatch(r"/|(/[A-Za-z_][A-Za-z0-9_]*)+", namespace):
        raise CitynavError(f"namespace {namespace} is not a ROS name: use letters, digits, _ and /")
    return namespace
