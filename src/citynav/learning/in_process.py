"""Training in one plain loop: with the classes that the nodes wrap, or with tensors on a GPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from citynav.agents.actor import Actor, CudaGraph, Views
from citynav.agents.devices import pick_device, upload
from citynav.city.projection import Sampling
from citynav.city.store import City
from citynav.envs.goals import Curriculum
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import AnySimulation, GridSimulation, Simulation
from citynav.envs.tensors import DRAWS, MOST_NODES, CourierState, TensorCourier
from citynav.learning.feature_store import features_file, training_views
from citynav.learning.rollouts import Step, step_from, step_of
from citynav.learning.run import Run, claimed
from citynav.learning.trainer import Callback, Trainer
from citynav.perception.features import CityFeatures, NoisyFeatures, TrainingViews

_DAYS = 2**52
_UPLOAD_NODES = 256


class World:
    """One of a run's simulations. Its views are projected on the GPU, if one has room."""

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
        self.now = Simulation(city, config.world, config.task, seed, config.curriculum, start_step)
        if config.is_pretrained or config.visits or city.visit_folders or city.seen is not None:
            descriptor = run.weights.build_descriptor() if config.is_pretrained else None
            days_seed = stream_seed(seed, Stream.DAYS, start_step)
            self._seen = training_views(run, city, descriptor, days_seed)
        elif _fits_on_gpu(city, device):
            self._projector = GpuProjector(city, device)

    def views(self) -> Views:
        poses, projector = self.now.poses, self._projector
        if self._seen:
            return self._seen.of_episodes(poses, self.now.views)
        return projector.views(poses.node, poses.bearing_deg) if projector else self.now.views()

    def catch_up(self, steps: int) -> None:
        """Advance the curriculum to the steps of all learners."""
        if isinstance(self.now, Simulation):
            self.now.catch_up(steps)

    def step(self, actor: Actor, with_views: bool) -> Step:
        views, poses, task_step = self.views(), self.now.poses, self.now.task_step
        policy_output = actor.act(views, task_step.goal_code, task_step.reward, poses.first)
        self.now.step(policy_output.action.numpy())
        return step_of(views if with_views else None, poses, task_step, policy_output)


def has_tensor_world(run: Run, city: City, device: torch.device) -> bool:
    """Whether `TensorWorld` knows the run's rules and pictures, and has room on a GPU."""
    config = run.config
    plain = config.task.kind == "courier" and not config.task.coin_share
    if device.type != "cuda" or not plain or len(city.graph) > MOST_NODES:
        return False
    visits = run.open_visits(city)
    if any(each.seen is not None for each in (city, *(visit.source for visit in visits))):
        return False
    return config.is_pretrained or (not visits and _fits_on_gpu(city, device))


class TensorWorld:
    """A `World` whose steps stay on the GPU. Its random numbers differ from the CPU's."""

    def __init__(self, run: Run, index: int, city: City, device: torch.device) -> None:
        config = run.config
        seed, self._steps = config.world_seed(index), run.progress.world_steps(config)
        self.policy_seed = stream_seed(seed, Stream.POLICY, self._steps)
        self._generator = torch.Generator(device)
        self._generator.manual_seed(stream_seed(seed, Stream.WORLD, self._steps))
        self._curriculum, self._agents = config.curriculum or Curriculum(), config.world.agents
        self._span_m = float(np.hypot(*np.ptp(city.graph.xy_m, axis=0)))
        self._courier = TensorCourier(city, config.world, config.task, device)
        self._pictures = (
            NoisyFeatures(
                features_on(device, CityFeatures.read(features_file(run, city))),
                config.world.error_scale(city),
            )
            if config.is_pretrained
            else GpuProjector(city, device)
        )
        self._cuda_graph: CudaGraph | None = None
        draws, range_m = self._draws()
        self._keep(self._observe(self._courier.reset(draws, range_m), draws[-1].long(), draws))

    def catch_up(self, steps: int) -> None:
        self._steps = max(self._steps, steps)

    def step(self, actor: Actor, with_views: bool) -> Step:
        now, views, courier = self._now, self._views, self._courier
        goal_code = courier.goal_codes[now.goal_node]
        output = actor.act_on_device(views, goal_code, now.reward, now.first)
        inputs = output.action, *self._draws(), self._day, *now
        if views.is_cuda and not self._cuda_graph:
            self._cuda_graph = CudaGraph(self._advance, inputs)
        self._keep((self._cuda_graph or self._advance)(*inputs))
        more = {"xy_m": courier.xy_m[now.node], "goal_code": goal_code}
        fields = now._asdict() | output._asdict() | more | {"terminal": torch.zeros_like(now.first)}
        return step_from(views if with_views else None, fields)

    def _draws(self) -> tuple[Tensor, Tensor]:
        """Uniform numbers `[DRAWS + 1, B]`, the last for the days, and the curriculum's range."""
        device, shape = self._generator.device, (DRAWS + 1, self._agents)
        draws = torch.rand(shape, generator=self._generator, dtype=torch.float64, device=device)
        range_m = self._curriculum.goal_range_m(self._steps, self._span_m)
        self._steps += self._agents
        return draws, torch.full((), range_m, device=device)

    def _advance(
        self, action: Tensor, draws: Tensor, range_m: Tensor, day: Tensor, *state: Tensor
    ) -> Sequence[Tensor]:
        return self._observe(
            self._courier.step(CourierState(*state), action, draws, range_m), day, draws
        )

    def _observe(self, now: CourierState, day: Tensor, draws: Tensor) -> Sequence[Tensor]:
        day = torch.where(now.first, (draws[-1] * _DAYS).long(), day)
        if isinstance(self._pictures, NoisyFeatures):
            return self._pictures.at(day, now.node, now.bearing_deg), day, *now
        return self._pictures.views(now.node, now.bearing_deg), day, *now

    def _keep(self, observed: Sequence[Tensor]) -> None:
        self._views, self._day, self._now = observed[0], observed[1], CourierState(*observed[2:])


def features_on(device: torch.device, features: CityFeatures) -> CityFeatures:
    tensors: dict[str, Any] = {
        name: torch.tensor(array, device=device)
        for name, array in vars(features).items()
        if array is not None
    }
    return CityFeatures(**tensors)


def _fits_on_gpu(city: City, device: torch.device) -> bool:
    """Whether the panoramas take under half of a GPU's free memory."""
    return device.type == "cuda" and 2 * city.panoramas.nbytes < torch.cuda.mem_get_info(device)[0]


class GpuProjector:
    """`City.views` in PyTorch, to within rounding."""

    def __init__(self, city: City, device: torch.device) -> None:
        count, height, self._width, _ = city.panoramas.shape
        self._device = device
        self._heading_deg = torch.tensor(city.graph.heading_deg, device=device)
        self._columns = torch.empty(count, self._width, height, 3, dtype=torch.uint8, device=device)
        for start in range(0, count, _UPLOAD_NODES):
            part = city.panoramas[start : start + _UPLOAD_NODES].swapaxes(1, 2)
            self._columns[start : start + _UPLOAD_NODES] = torch.tensor(part)
        ahead, row = (
            torch.tensor(a, device=device) for a in Sampling.of(height, self._width, city.view)
        )
        self._ahead, self._upper = ahead, row.long().clamp(max=height - 2)
        self._lower_weight = (row - self._upper).float()[..., None]
        self._across = torch.arange(len(ahead), device=device)

    def views(self, nodes: np.ndarray | Tensor, bearing_deg: np.ndarray | Tensor) -> Tensor:
        """RGB uint8 `[B, S, S, 3]` from `nodes` `[B]` towards `bearing_deg` `[B]`."""
        node, facing_deg = (upload(each, self._device)[:, None] for each in (nodes, bearing_deg))
        column = (facing_deg - self._heading_deg[node]) % 360 * self._width / 360 + self._ahead
        left = column.long()
        blended = torch.lerp(
            self._columns[node, left % self._width].float(),
            self._columns[node, (left + 1) % self._width].float(),
            (column - left).float()[..., None, None],
        )
        above, below = (blended[:, self._across, self._upper + down] for down in (0, 1))
        views = torch.lerp(above, below, self._lower_weight).round_()
        return views.to(torch.uint8, memory_format=torch.contiguous_format)


def train_in_process(
    run: Run, interrupted: Callable[[], bool] = lambda: False, on_update: Callback | None = None
) -> None:
    with claimed(run.folder):
        device = pick_device(run.config.device)
        trainer = Trainer(run, device, on_update)
        worlds = [_world(run, index, trainer.cities, device) for index in range(run.config.worlds)]
        with trainer.session(interrupted):
            trainer.survey(interrupted)
            weights = trainer.first_weights()
            pairs = [
                (world, Actor(weights, device, world.policy_seed, True, pathway))
                for pathway, world in enumerate(worlds, -len(worlds))
            ]
            while not (trainer.finished or interrupted()):
                if trainer.add([world.step(actor, trainer.needs_views) for world, actor in pairs]):
                    weights = trainer.weights()
                    for world, actor in pairs:
                        actor.load(weights)
                        world.catch_up(trainer.progress.world_steps(run.config))


def _world(run: Run, index: int, cities: list[City], device: torch.device) -> World | TensorWorld:
    if cities and has_tensor_world(run, cities[index], device):
        return TensorWorld(run, index, cities[index], device)
    return World(run, index, device)
