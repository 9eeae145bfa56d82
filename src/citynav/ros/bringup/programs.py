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
from typing import NamedTuple, Protocol

from citynav.compat import python_command
from citynav.errors import CitynavError
from citynav.ros.dds import CLOSED
from citynav.ros.interfaces.base_parameters import NodeParameters, to_parameter
from citynav.user_classes import search_environment

STATE_VARIABLE = "CITYNAV_STATE"  # a folder for what nodes must know after a restart
GRACE_S = 60  # for a node that is told to stop to finish its update and save
TERMINATED_STATUS = 143  # of a node that stopped for SIGTERM and then hung, as shells write it
_TOPIC = r"/?[A-Za-z][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*"


class Program(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def namespace(self) -> str: ...

    @property
    def command(self) -> list[str]: ...

    @property
    def environment(self) -> Mapping[str, str]:
        """Added to the launcher's own."""

    @property
    def essential(self) -> bool:
        """Whether its end ends the others."""

    @property
    def restartable(self) -> bool:
        """Whether it is started again if it crashes or is killed."""


@dataclass(frozen=True)
class NodeSpec:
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

    def beside(self, name: str, given: NodeParameters, essential: bool = True) -> "NodeSpec":
        """Another node in the same world."""
        return replace(self, name=name, parameters=given, essential=essential, use_sim_time=False)

    def trusting(self, names: Sequence[str]) -> "NodeSpec":
        """The same, able to import those classes of the user's if it is a node that needs any."""
        if not names or "trust" not in type(self.parameters).model_fields:
            return self
        given = self.parameters.model_copy(update={"trust": tuple(names)})
        environment = {**self.environment, **search_environment(names)}
        return replace(self, parameters=given, environment=environment)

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
        given = {name: value for node in (*self.members, self) for name, value in node.parameters}
        for name, value in given.items():
            command += ["-p", f"{name}:={json.dumps(to_parameter(value), ensure_ascii=False)}"]
        return command


class Command(NamedTuple):
    """A `Program` as JSON holds it."""

    label: str
    namespace: str
    command: list[str]
    environment: Mapping[str, str]
    essential: bool
    restartable: bool


def claim_topics(programs: Sequence[Program]) -> ExitStack:
    """Keep a second graph on this machine off these topics, until closed or the process ends.

    Its steps would end the first graph.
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
