"""The training graph, and a training from start to end."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from citynav.envs.seeding import Stream, stream_seed
from citynav.errors import CitynavError
from citynav.learning.config import MAX_ACTOR_GROUPS, MAX_BATCH_STEPS, Layer, RunConfig
from citynav.learning.distributed import learners_run, world_size
from citynav.learning.feature_store import features_file
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import Run, open_run
from citynav.learning.trainer import Callback
from citynav.machine import cores, deferred_interrupts
from citynav.perception.descriptors import Descriptor
from citynav.ros import require_ros
from citynav.ros.bringup.displays import check_display, with_display
from citynav.ros.bringup.launching import Display, TrainOptions
from citynav.ros.bringup.processes import Prefix, run_graph
from citynav.ros.bringup.programs import NodeSpec, check_namespace
from citynav.ros.dds import CLOSED, check_shared_memory, open_environment, room_for_nodes
from citynav.ros.interfaces import parameters
from citynav.settings import validate
from citynav.user_classes import search_environment, trusted

_CORES_A_WORLD = 4  # for its nodes, and for the learner's threads that take its steps
_NODES_A_WORLD, _OTHER_NODES = 3, 3


def train(
    options: TrainOptions,
    display: Display,
    in_process: bool = False,
    prefix_of: Prefix = lambda _: (),
) -> Run | None:
    """Starts `run_training` from the options of the command or the launch file."""
    settings = options.model_dump(exclude={"trust", "namespace", "accept_actors"})
    how = in_process, options.namespace, options.accept_actors, display
    prepare = partial(prepare_run, **settings)
    return run_training(options.out, prepare, options.cities, *how, prefix_of=prefix_of)


def run_training(
    out: Path,
    prepare: Callable[[], Run],
    cities: Sequence[str],
    in_process: bool,
    namespace: str | None = None,
    accept_actors: bool = False,
    display: Display = "none",
    callback: Callback | None = None,
    stopped: Callable[[], bool] = lambda: False,
    prefix_of: Prefix = lambda _: (),
) -> Run | None:
    """Checks the options, calls `prepare` to write the run into `out`, and trains it.

    A signal, or being `stopped`, saves the run and ends the training. Returns the run as it then
    stands, or None to each of several learners but the first.
    """
    if in_process and (display != "none" or accept_actors):
        option = "--accept-actors" if accept_actors else "--display"
        raise CitynavError(f"{option} needs the nodes, so it cannot go with --in-process")
    if callback and not in_process:
        raise CitynavError("a callback needs in_process: the trainer's node is another process")
    display = check_display(display)
    namespace = check_namespace(namespace) if namespace else None
    if not in_process:
        require_ros(", or use --in-process")
        check_shared_memory()
        search_environment(trusted())
    with learners_run(prepare, tuple(cities)) as run, deferred_interrupts() as interrupted:
        is_learned = run.config.method != "mapped"
        if is_learned and in_process:
            train_in_process(run, lambda: interrupted() or stopped(), callback)
        elif is_learned:
            # Only the first learner has the folder `out`, and the namespace that was asked for.
            nodes = training_graph(run, namespace if run.folder == out else None, accept_actors)
            run_graph(with_display(nodes, display), interrupted, prefix_of)
    return open_run(out) if run.folder == out else None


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
    """How many groups of actors fit. A run with `steps` has one, so any machine repeats it."""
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
        NodeSpec(name, namespace, params, prefix, restartable=True)
        for world, prefix in enumerate(parameters.world_prefixes(config.worlds))
        for name, params in _world_nodes(
            config, world, start_step, remote, pictures[world] if pictures else {}
        ).items()
    ]


def training_pictures(run: Run, descriptor: Descriptor | None = None) -> list[Layer]:
    """For each city's world, its `features` or `visits`. `descriptor` replaces the run's own."""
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
    """The topics' depth, which is the most steps by which the policy can lead the trainer."""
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
    streets = in_city | dict(config.world, view=config.view) | pictures
    streets |= parameters.world_rules(config.task)
    task = dict(config.task) | dict(config.curriculum or {})
    return {
        "streetlearn": validate(parameters.StreetLearnParameters, streets),
        "courier": validate(parameters.CourierParameters, in_city | task),
        "policy": policy,
    }
