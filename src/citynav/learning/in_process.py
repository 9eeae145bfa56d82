"""Training in one plain loop, with the classes that the nodes wrap."""

from collections.abc import Callable

from citynav.agents.actor import Actor
from citynav.agents.devices import pick_device
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.learning.run import Run
from citynav.learning.trainer import Trainer
from citynav.learning.trajectories import Step


def train_in_process(run: Run, interrupted: Callable[[], bool] = lambda: False) -> None:
    config, start_step = run.config, run.progress.steps
    device = pick_device(config.device)
    trainer = Trainer(run, device)
    now = Simulation(
        trainer.city, config.world, config.task, config.seed, config.curriculum, start_step
    )
    with trainer.session():
        trainer.survey(interrupted)
        seed = stream_seed(config.seed, Stream.POLICY, start_step)
        actor = Actor(trainer.weights(), device, seed, training=True)
        while not (trainer.finished or interrupted()):
            views, poses, deliveries = now.views(), now.poses, now.deliveries
            decision = actor.act(views, deliveries.goal_code, deliveries.reward, poses.first)
            if trainer.add(
                Step(views if trainer.needs_views else None, poses, deliveries, decision)
            ):
                actor.load(trainer.weights())
            now.step(decision.action.numpy())
