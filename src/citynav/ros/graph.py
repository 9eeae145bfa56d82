"""The training graph, described once for the launch file and the command line."""

import os
import zlib

from citynav.envs.goals import GoalSettings
from citynav.learning.run import Run
from citynav.machine import cores
from citynav.ros import parameters
from citynav.ros.programs import NodeSpec
from citynav.settings import validate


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
