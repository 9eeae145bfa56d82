"""The training graph, described once for the launch file and the command line."""

import json
import os
import re
import shutil
import sys
import zlib
from dataclasses import dataclass
from pathlib import PurePosixPath

from citynav.envs.goals import GoalSettings
from citynav.errors import CitynavError
from citynav.learning.run import Run
from citynav.machine import cores
from citynav.ros import parameters
from citynav.settings import CONFIG_FOLDER, validate

_SEGMENT_MB = 75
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
    prefix: str = ""  # of its world, where there are several

    @property
    def label(self) -> str:
        return self.prefix + self.name

    @property
    def command(self) -> list[str]:
        """Run it with `ENVIRONMENT` added to the launcher's own."""
        root = PurePosixPath(self.namespace)
        command = [sys.executable, "-P", "-m", "citynav.ros.node_main", self.name]
        command += ["--ros-args", "-r", f"__ns:={root / self.prefix}"]
        command += ["-r", f"weights:={root / 'weights'}"]
        for name, value in self.parameters:
            text = json.dumps(parameters.to_parameter(value), ensure_ascii=False)
            command += ["-p", f"{name}:={text}"]
        return command


def training_graph(run: Run, namespace: str | None = None) -> list[NodeSpec]:
    """A trainer, and a world and a policy for each city.

    Their default namespace is the run's own, so no other run hears them.
    """
    config, folder = run.config, str(run.folder.resolve())
    if namespace is None:
        namespace = f"/citynav/run_{zlib.crc32(os.fsencode(folder)):08x}"
    # The policy is never more steps ahead of the trainer than this.
    depth = (config.learner.max_lag + 1) * config.learner.unroll_steps + 2
    nodes = [
        NodeSpec(name, namespace, given, prefix)
        for world, prefix in enumerate(parameters.world_prefixes(config.worlds))
        for name, given in _world_nodes(run, world, depth).items()
    ]
    trainer = parameters.TrainerParameters(
        run=folder, queue_depth=depth, device=config.device, threads=max(1, cores() // 2)
    )
    return [*nodes, NodeSpec("trainer", namespace, trainer)]


def _world_nodes(run: Run, world: int, depth: int) -> dict[str, parameters.NodeParameters]:
    config = run.config
    seeded = {
        "queue_depth": depth,
        "seed": config.world_seed(world),
        "start_step": run.progress.steps // config.worlds,
    }
    acting = {
        "device": config.device,
        "threads": max(1, cores() // (3 * config.worlds)),
        "pathway": world - config.worlds,
    }
    policy = validate(parameters.PolicyParameters, seeded | acting)
    if config.gridworld:
        on_board = seeded | dict(config.world, board=config.gridworld)
        return {"gridworld": validate(parameters.GridWorldParameters, on_board), "policy": policy}
    in_city = seeded | {"city": config.cities[world]}
    goals = config.task.model_dump(include={*GoalSettings.model_fields, "forward"})
    task = dict(config.task) | dict(config.curriculum or {})
    return {
        "streetlearn": validate(
            parameters.StreetLearnParameters,
            in_city | dict(config.world, roaming=config.roaming) | goals,
        ),
        "courier": validate(parameters.CourierParameters, in_city | task),
        "policy": policy,
    }


def check_shared_memory(nodes: int = 4) -> None:
    """Without room for each node's segment, Fast DDS starts and then delivers nothing."""
    free_mb, needed_mb = shutil.disk_usage("/dev/shm").free // 2**20, nodes * _SEGMENT_MB
    if free_mb < needed_mb:
        raise CitynavError(
            f"/dev/shm has {free_mb} MB free and the nodes need {needed_mb}: enlarge it"
            " (in Docker, --shm-size=1g) or use `citynav train --in-process`"
        )


def check_namespace(namespace: str) -> str:
    """The namespace with its leading slash."""
    namespace = "/" + namespace.strip("/")
    if not re.fullmatch(r"/|(/[A-Za-z_][A-Za-z0-9_]*)+", namespace):
        raise CitynavError(f"namespace {namespace} is not a ROS name: use letters, digits, _ and /")
    return namespace
