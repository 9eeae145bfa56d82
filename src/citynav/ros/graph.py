"""The training graph, described once for the launch file and the command line."""

import json
import os
import re
import shutil
import sys
import zlib
from dataclasses import dataclass

from citynav.errors import CitynavError
from citynav.learning.run import Run
from citynav.machine import cores
from citynav.ros import parameters
from citynav.settings import CONFIG_FOLDER, validate

_SHARED_MEMORY_MB = 300
GRACE_S = 60  # for a node that is told to stop to finish its update and save
ENVIRONMENT = {
    "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
    "RMW_IMPLEMENTATION": "rmw_fastrtps_cpp",
    "FASTRTPS_DEFAULT_PROFILES_FILE": str(CONFIG_FOLDER / "fastdds.xml"),
    # Idle BLAS threads spin, on cores that the other nodes need.
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class NodeSpec:
    name: str
    namespace: str
    parameters: parameters.NodeParameters

    @property
    def command(self) -> list[str]:
        """Run it with `ENVIRONMENT` added to the launcher's own."""
        command = [sys.executable, "-P", "-m", "citynav.ros.node_main", self.name]
        command += ["--ros-args", "-r", f"__ns:={self.namespace}"]
        for name, value in self.parameters.model_dump().items():
            command += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
        return command


def training_graph(run: Run, namespace: str | None = None) -> list[NodeSpec]:
    """The four nodes. Their default namespace is the run's own, so no other run hears them."""
    config, folder = run.config, str(run.folder.resolve())
    if namespace is None:
        namespace = f"/citynav/run_{zlib.crc32(os.fsencode(folder)):08x}"
    # The policy is never more steps ahead of the trainer than this.
    depth = (config.learner.max_lag + 1) * config.learner.unroll_steps + 2
    seeded = {"queue_depth": depth, "seed": config.seed, "start_step": run.progress.steps}
    in_city = seeded | {"city": config.cities[0]}
    nodes = {
        "streetlearn": validate(
            parameters.StreetLearnParameters,
            in_city | dict(config.world) | {"goal_radius_m": config.task.goal_radius_m},
        ),
        "courier": validate(
            parameters.CourierParameters, in_city | dict(config.task) | dict(config.curriculum)
        ),
        "policy": validate(
            parameters.PolicyParameters,
            seeded | {"device": config.device, "threads": max(1, cores() // 3)},
        ),
        "trainer": parameters.TrainerParameters(
            run=folder, queue_depth=depth, device=config.device, threads=max(1, cores() // 2)
        ),
    }
    return [NodeSpec(name, namespace, given) for name, given in nodes.items()]


def check_shared_memory() -> None:
    """Without room for each node's segment, Fast DDS starts and then delivers nothing."""
    free_mb = shutil.disk_usage("/dev/shm").free // 2**20
    if free_mb < _SHARED_MEMORY_MB:
        raise CitynavError(
            f"/dev/shm has {free_mb} MB free and the nodes need {_SHARED_MEMORY_MB}: enlarge it"
            " (in Docker, --shm-size=1g) or use `citynav train --in-process`"
        )


def check_namespace(namespace: str) -> str:
    """The namespace with its leading slash."""
    namespace = "/" + namespace.strip("/")
    if not re.fullmatch(r"/|(/[A-Za-z_][A-Za-z0-9_]*)+", namespace):
        raise CitynavError(f"namespace {namespace} is not a ROS name: use letters, digits, _ and /")
    return namespace
