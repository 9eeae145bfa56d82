"""The training graph, described once for the launch file and the command line."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from citynav.envs.goals import StartSettings
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks import TaskSettings, task_class
from citynav.learning.config import MAX_ACTOR_GROUPS, MAX_BATCH_STEPS, Layer, RunConfig
from citynav.learning.distributed import world_size
from citynav.learning.feature_store import features_file
from citynav.learning.run import Run
from citynav.machine import cores
from citynav.perception.descriptors import Descriptor
from citynav.ros.bringup.dds.environment import CLOSED, open_environment
from citynav.ros.bringup.dds.shared_memory import room_for_nodes
from citynav.ros.bringup.programs import NodeSpec
from citynav.ros.interfaces import parameters
from citynav.settings import validate
from citynav.user_classes import trusted

_CORES_A_WORLD = 4  # for its nodes, and for the learner's threads that take its steps
_NODES_A_WORLD, _OTHER_NODES = 3, 3


def training_graph(
    run: Run, namespace: str | None = None, accept_actors: bool = False
) -> list[NodeSpec]:
    """A trainer, and in each group of actors a world and a policy for each city.

    Their default namespace is the run's own, so no other run hears them.
    """
    config, folder = run.config, str(run.folder.resolve())
    if namespace is None:
        namespace = f"/citynav/run_{zlib.crc32(os.fsencode(folder)):08x}"
    groups = config.actor_groups or _groups_for_cores(config)
    trainer = parameters.TrainerParameters(
        run=folder,
        queue_depth=_queue_depth(config),
        device=config.device,
        threads=max(1, cores() // 2),
        accept_actors=accept_actors,
        actor_groups=groups,
    )
    environment = open_environment() if accept_actors else CLOSED
    # Learners meet only at their start, so torchrun must restart them together.
    is_alone = world_size() == 1
    nodes, pictures, start_step = [], training_pictures(run), run.progress.world_steps(config)
    for number, group in enumerate(["", *parameters.further_groups(groups)]):
        seed = stream_seed(config.seed, Stream.GROUPS, number) if group else config.seed
        own = config.model_copy(update={"seed": seed, "actor_groups": groups})
        actors = actor_nodes(own, namespace, start_step, pictures=pictures)
        nodes += [replace(node, group=group) for node in actors]
    nodes += [
        NodeSpec("trainer", namespace, trainer, environment=environment, restartable=is_alone)
    ]
    return [node.trusting(trusted()) for node in nodes]


def _groups_for_cores(config: RunConfig) -> int:
    """A run of so many steps gets one, so that its batches are the same on any machine."""
    if config.steps:
        return 1
    worlds = min(cores() // _CORES_A_WORLD, (room_for_nodes() - _OTHER_NODES) // _NODES_A_WORLD)
    most = MAX_BATCH_STEPS // config.batch_steps
    return max(1, min(min(worlds, MAX_ACTOR_GROUPS) // config.worlds, most))


def actor_nodes(
    config: RunConfig,
    namespace: str,
    start_step: int,
    remote: bool = False,
    pictures: Sequence[Layer] = (),
) -> list[NodeSpec]:
    """One group of actors: a world and a policy for each city.

    `pictures` are further parameters for each city's world.
    """
    return [
        NodeSpec(name, namespace, given, prefix, restartable=True)
        for world, prefix in enumerate(parameters.world_prefixes(config.worlds))
        for name, given in _world_nodes(
            config, world, start_step, remote, pictures[world] if pictures else {}
        ).items()
    ]


def world_rules(task: TaskSettings) -> Layer:
    """The parameters by which the `streetlearn` node keeps in step with the task."""
    rules = task.model_dump(include={*StartSettings.model_fields})
    return rules | {"task_ends_episodes": task_class(task).ends_episodes}


def training_pictures(run: Run, descriptor: Descriptor | None = None) -> list[Layer]:
    """What each city's world shows. The `descriptor` is by default the checkpoint's."""
    if run.config.is_pretrained:
        paths = (features_file(run, city, descriptor) for city in run.open_cities())
        return [{"features": _held_open(path, path.stat().st_ino)} for path in paths]
    return [
        {"visits": [str(visit.source.path) for visit in run.open_visits(city)]}
        for city in run.open_cities()
    ]


@cache
def _held_open(path: Path, _inode: int) -> str:
    """A name for the file that lasts as long as this process, even if the cache is deleted.

    A world reads it whenever it is restarted, and cannot compute it again.
    """
    return f"/proc/{os.getpid()}/fd/{os.open(path, os.O_RDONLY)}"


def _queue_depth(config: RunConfig) -> int:
    """The policy is never more steps ahead of the trainer than this."""
    return (config.learner.max_lag + 1) * config.learner.unroll_steps + 2


def _world_nodes(
    config: RunConfig, world: int, start_step: int, remote: bool, pictures: Layer
) -> dict[str, parameters.NodeParameters]:
    seeded = {
        "queue_depth": _queue_depth(config),
        "seed": config.world_seed(world),
        "start_step": start_step,
    }
    sharing = config.worlds * (2 if remote else 3 * (config.actor_groups or 1))
    acting = {
        "device": config.device,
        "threads": max(1, cores() // sharing),
        "guest": remote,
        "features": "features" in pictures,
        "pathway": world - config.worlds,
    }
    policy = validate(parameters.PolicyParameters, seeded | acting)
    if config.gridworld:
        on_board = seeded | dict(config.world, board=config.gridworld)
        return {"gridworld": validate(parameters.GridWorldParameters, on_board), "policy": policy}
    in_city = seeded | {"city": config.cities[world]}
    task = dict(config.task) | dict(config.curriculum or {})
    return {
        "streetlearn": validate(
            parameters.StreetLearnParameters,
            in_city | dict(config.world, view=config.view) | world_rules(config.task) | pictures,
        ),
        "courier": validate(parameters.CourierParameters, in_city | task),
        "policy": policy,
    }
