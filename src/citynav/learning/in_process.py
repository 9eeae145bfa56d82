"""Training in one plain loop, with the classes that the nodes wrap."""

from collections.abc import Callable
from pathlib import Path

import torch

from citynav.agents.actor import Actor, Views
from citynav.agents.devices import pick_device
from citynav.city.store import City
from citynav.envs.grid.simulation import GridSimulation
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import AnySimulation, Simulation
from citynav.learning.feature_store import training_views
from citynav.learning.rollouts import Step, step_of
from citynav.learning.run import Run, claimed
from citynav.learning.tensor_world import GpuProjector, TensorWorld, fits_on_gpu, has_tensor_world
from citynav.learning.trainer import Callback, Trainer
from citynav.perception.training_views import TrainingViews


class World:
    """One of a run's worlds. Its views are cut on the GPU, if there is one that has room."""

    def __init__(self, run: Run, index: int, device: torch.device) -> None:
        config, self._projector = run.config, None
        seed, start_step = config.world_seed(index), run.progress.world_steps(config)
        self.policy_seed = stream_seed(seed, Stream.POLICY, start_step)
        self.now: AnySimulation
        self._seen: TrainingViews | None = None
        if config.gridworld:
            self.now = GridSimulation(config.gridworld, config.world, seed, start_step)
            return
        city = run.open_city(Path(config.cities[index]))
        rules = config.world, config.task, seed, config.curriculum, start_step
        self.now = Simulation(city, *rules, roaming=config.roaming)
        if config.is_pretrained or config.visits or city.visit_folders or city.seen is not None:
            descriptor = run.weights.build_descriptor() if config.is_pretrained else None
            days_seed = stream_seed(seed, Stream.DAYS, start_step)
            self._seen = training_views(run, city, descriptor, days_seed)
        elif fits_on_gpu(city, device) and not config.roaming:
            self._projector = GpuProjector(city, device)

    def views(self) -> Views:
        poses, projector = self.now.poses, self._projector
        if self._seen:
            return self._seen.of_episodes(poses, self.now.views)
        return projector.views(poses.node, poses.bearing_deg) if projector else self.now.views()

    def catch_up(self, steps: int) -> None:
        """With the steps of all learners, for the curriculum."""
        if isinstance(self.now, Simulation):
            self.now.catch_up(steps)

    def step(self, actor: Actor, with_views: bool) -> Step:
        views, poses, task_step = self.views(), self.now.poses, self.now.task_step
        policy_output = actor.act(views, task_step.goal_code, task_step.reward, poses.first)
        self.now.step(policy_output.action.numpy())
        return step_of(views if with_views else None, poses, task_step, policy_output)


def train_in_process(
    run: Run, interrupted: Callable[[], bool] = lambda: False, on_update: Callback | None = None
) -> None:
    with claimed(run.folder):
        _train(run, interrupted, on_update)


def _world(run: Run, index: int, cities: list[City], device: torch.device) -> World | TensorWorld:
    if cities and has_tensor_world(run, cities[index], device):
        return TensorWorld(run, index, cities[index], device)
    return World(run, index, device)


def _train(run: Run, interrupted: Callable[[], bool], on_update: Callback | None) -> None:
    device = pick_device(run.config.device)
    trainer = Trainer(run, device, on_update)
    worlds = [_world(run, index, trainer.cities, device) for index in range(run.config.worlds)]
    with trainer.session(interrupted):
        trainer.survey(interrupted)
        weights = trainer.first_weights()
        actors = [
            Actor(weights, device, world.policy_seed, True, pathway)
            for pathway, world in enumerate(worlds, -len(worlds))
        ]
        while not (trainer.finished or interrupted()):
            pairs = zip(worlds, actors, strict=True)
            if trainer.add([world.step(actor, trainer.needs_views) for world, actor in pairs]):
                weights = trainer.weights()
                for world, actor in zip(worlds, actors, strict=True):
                    actor.load(weights)
                    world.catch_up(trainer.progress.world_steps(run.config))
