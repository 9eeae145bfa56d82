"""The graph of a group of actors that joins a running trainer, from its host or another."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch

from citynav.agents.devices import pick_device
from citynav.compat import python_command
from citynav.errors import CitynavError, parsing
from citynav.files import check_format
from citynav.learning.config import RunConfig
from citynav.learning.run import FORMAT_VERSION, Run, check_same_cities
from citynav.machine import tied
from citynav.perception.descriptors import Descriptor, build_descriptor
from citynav.ros.bringup.displays import with_display
from citynav.ros.bringup.launching import Display, RemoteActorOptions
from citynav.ros.bringup.programs import Program, check_namespace
from citynav.ros.bringup.training import actor_nodes, training_pictures
from citynav.ros.dds import CLOSED, open_environment
from citynav.ros.interfaces.parameters import REMOTE_PREFIX
from citynav.settings import validate
from citynav.user_classes import require_trusted, trusted


def remote_actor_graph(options: RemoteActorOptions, display: Display) -> list[Program]:
    """Asks the trainer for the run's settings, and plans a group with a random name and seed."""
    pick_device(options.device)
    try:
        address = socket.gethostbyname(options.trainer)
    except (OSError, UnicodeError) as error:
        raise CitynavError(f"host {options.trainer} is unknown") from error
    namespace, summary = _announcement(address, options)
    check_format(Path(namespace), summary["format_version"], FORMAT_VERSION)
    if summary["format_version"] < FORMAT_VERSION:
        raise CitynavError("the trainer runs an older citynav: use one version on every host")
    print(f"joining the trainer on the host named {summary['host']}", file=sys.stderr)
    cities = check_same_cities(options.city or summary["config"]["cities"], summary["fingerprints"])
    visits = [str(Path(each).resolve()) for each in options.visit or summary["config"]["visits"]]
    seed = secrets.randbits(63)
    own = {"cities": cities, "visits": visits, "device": options.device, "seed": seed}
    config = validate(RunConfig, summary["config"] | own)
    require_trusted(config.user_classes, f"the trainer on {options.trainer}")
    run = Run(Path(namespace), config, None)
    _check_same_visits(run, summary)
    descriptor = _descriptor(address, namespace, config, options) if config.is_pretrained else None
    pictures = training_pictures(run, descriptor)

    group = str(PurePosixPath(namespace, REMOTE_PREFIX + secrets.token_hex(4)))
    # Small packets would slow views down even on their way to the policy beside them.
    keeps_views = bool(config.transfer_from or config.is_pretrained)
    is_far, nodes = not IPv4Address(address).is_loopback, []
    for node in actor_nodes(config, group, summary["world_steps"], remote=True, pictures=pictures):
        small_packets = not (node.name == "streetlearn" and keeps_views)
        environment = open_environment(address, small_packets) if is_far else CLOSED
        params = node.parameters
        if node.name == "policy":
            params = params.model_copy(update={"wait_s": options.wait_s})
        nodes.append(replace(node, parameters=params, environment=environment).trusting(trusted()))
    return with_display(nodes, display)


def _check_same_visits(run: Run, summary: dict[str, Any]) -> None:
    are_here = all(map(os.path.exists, run.config.visits))
    if not are_here or run.visit_fingerprints != summary["visits"]:
        named = ", ".join(summary["config"]["visits"]) or "none"
        raise CitynavError(
            "this host lacks the run's visits, or has others: copy each city's whole folder, and"
            f" give --visit for a copy of each that the trainer was given ({named})"
        )


def _descriptor(
    address: str, namespace: str, config: RunConfig, options: RemoteActorOptions
) -> Descriptor:
    """Fetches the trainer's descriptor. One fitted here would describe the views differently."""
    with tempfile.TemporaryDirectory(prefix="citynav-") as scratch:
        file = Path(scratch, "descriptor.safetensors")
        _ask(address, options.wait_s, namespace, file)
        if not file.exists():
            raise CitynavError(
                f"the trainer's descriptor has not come in {options.wait_s:g} s: raise --wait-s"
            )
        descriptor = build_descriptor(config.view.shape, config.network.encoder)
        with parsing("the trainer's descriptor"):
            descriptor.load_state_dict(safetensors.torch.load_file(file))
    return descriptor


def _ask(address: str, *arguments: object) -> bytes:
    """Runs `trainer_discovery` as a child, since DDS reads its settings from the environment."""
    answer = subprocess.run(
        tied([*python_command("citynav.ros.bringup.trainer_discovery"), *arguments]),
        env=os.environ | open_environment(address),
        stdout=subprocess.PIPE,
    )
    if answer.returncode:
        raise CitynavError(f"looking for the trainer failed with status {answer.returncode}")
    return answer.stdout


def _announcement(address: str, options: RemoteActorOptions) -> tuple[str, dict[str, Any]]:
    namespace = check_namespace(options.namespace) if options.namespace else ""
    lines = _ask(address, options.wait_s, namespace).splitlines()
    # Fast DDS writes its warnings to standard output.
    found = json.loads(next(x for x in lines if x.startswith(b"{")))
    if not found:
        raise CitynavError(
            f"no trainer on {options.trainer} has answered in {options.wait_s:g} s: it needs"
            " --accept-actors, the same ROS_DOMAIN_ID and, if one is given, the same namespace"
        )
    if len(found) > 1:
        raise CitynavError(f"choose a trainer with --namespace: {', '.join(sorted(found))}")
    [(namespace, text)] = found.items()
    return namespace, json.loads(text)
