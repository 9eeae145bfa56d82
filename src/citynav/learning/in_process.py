"""Training in one plain loop, with the classes that the nodes wrap."""

from collections.abc import Callable

from citynav.agents.actor import Actor
from citynav.agents.devices import pick_device
from citynav.envs.grid.simulation import GridSimulation
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import AnySimulation, Simulation
from citynav.learning.run import Run
from citynav.learning.trainer import Trainer
from citynav.learning.trajectories import Step


def train_in_process(run: Run, interrupted: Callable[[], bool] = lambda: False) -> None:
    config = run.config
    start_step = run.progress.steps // config.worlds
    device = pick_device(config.device)
    trainer = Trainer(run, device)
    seeds = [config.world_seed(world) for world in range(config.worlds)]
    worlds: list[AnySimulation] = [
        Simulation(
            city,
            config.world,
            config.task,
            seed,
            config.curriculum,
            start_step,
            roaming=config.roaming,
        )
        for city, seed in zip(trainer.cities, seeds, strict=False)
    ]
    if config.gridworld:
        worlds = [GridSimulation(config.gridworld, config.world, config.seed, start_step)]
    with trainer.session():
        trainer.survey(interrupted)
        weights = trainer.weights()
        actors = [
            Actor(weights, device, stream_seed(seed, Stream.POLICY, start_step), True, pathway)
            for pathway, seed in enumerate(seeds, -len(seeds))
        ]
        while not (trainer.finished or interrupted()):
            pairs = zip(worlds, actors, strict=True)
            if trainer.add([_step(now, actor, trainer.needs_views) for now, actor in pairs]):
                weights = trainer.weights()
                for actor in actors:
                    actor.load(weights)


def _step(now: AnySimulation, actor: Actor, with_views: bool) -> Step:
    views, poses, deliveries = now.views(), now.poses, now.deliveries
    decision = actor.act(views, deliveries.goal_code, deliveries.reward, poses.first)
    now.step(decision.action.numpy())
    return Step(views if with_views else None, poses, deliveries, decision)
