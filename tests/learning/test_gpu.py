"""The CUDA path against the CPU's. What can run without a GPU does."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from citynav.agents.actor import Actor
from citynav.agents.network import CityNav, NetworkSettings
from citynav.agents.weights import Weights
from citynav.learning.impala import Learner
from citynav.learning.in_process import GpuProjector, TensorWorld, World
from citynav.learning.preparation import prepare_run
from citynav.learning.rollouts import RolloutBuffer
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer
from citynav.user_classes import trusting

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=needs_gpu)])
def test_views_cut_by_pytorch_are_the_citys(town, device):
    rng = np.random.default_rng(0)
    poses = rng.integers(len(town.graph), size=64), rng.uniform(-360, 720, 64)
    views = GpuProjector(town, device).views(*poses)
    assert views.is_contiguous() and views.dtype == torch.uint8
    assert np.abs(views.cpu().numpy().astype(int) - town.views(*poses)).max() <= 2


@needs_gpu
def test_the_replayed_policy_follows_the_cpus_through_new_weights_and_sizes(town):
    rng = np.random.default_rng(0)
    first, second = (Weights.of(CityNav([7], NetworkSettings()), version=0) for _ in range(2))
    actors = [Actor(first, device, 0, training=False) for device in (CPU, CUDA)]
    for step, agents in enumerate([4] * 6 + [9] * 3):
        views = town.views(rng.integers(200, size=agents), rng.uniform(0, 360, agents))
        inputs = rng.random((agents, 7)), rng.random(agents), rng.random(agents) < 0.2
        for actor in actors:
            actor.load(first if step < 3 else second)
        on_cpu, on_gpu = (actor.act(views, *inputs) for actor in actors)
        # The goal LSTM's state does not depend on the actions, which the two sample differently.
        assert_close(
            on_gpu.state[:, :2].cpu().float(), on_cpu.state[:, :2].float(), rtol=0, atol=0.01
        )
        assert_close(on_gpu.features.cpu().float(), on_cpu.features.float(), rtol=0, atol=0.01)


@needs_gpu
def test_a_warm_policy_sees_gridworlds_negative_numbers(board_run):
    run = open_run(board_run)
    now, features = World(run, 0, CPU).now, []
    for device in (CPU, CUDA):
        actor = Actor(run.weights, device, 0, training=False)
        actor.warm_up()
        inputs = now.views(), now.task_step.goal_code, now.task_step.reward, now.poses.first
        features.append(actor.act(*(each[:1] for each in inputs)).features.cpu().float())
    assert now.views()[:1].min() < 0
    assert_close(*features, rtol=0.02, atol=0.02)


USERS_ENCODER = """
from torch import nn

class Brightness(nn.Module):
    out_features = 3
    seen = []

    def __init__(self, view_shape):
        super().__init__()

    def forward(self, views):
        self.seen.append(views.max().item())
        return views.float().mean(dim=(1, 2)) / 255
"""


@pytest.fixture
def actor_on(tmp_path, monkeypatch):
    """Builds an actor, and its weights. With `users`, its encoder is the one above."""
    (tmp_path / "brightness.py").write_text(USERS_ENCODER)
    monkeypatch.syspath_prepend(tmp_path)

    def build(device, users=False):
        encoder = "brightness:Brightness" if users else "paper"
        with trusting([encoder] if users else []):
            weights = Weights.of(CityNav([7], NetworkSettings(encoder=encoder)), version=0)
            return Actor(weights, device, 0, training=False), weights

    return build


def test_only_a_step_with_no_code_of_a_users_is_captured(actor_on, monkeypatch):
    graph = SimpleNamespace(fits=lambda inputs: True)
    monkeypatch.setattr("citynav.agents.actor.CudaGraph", lambda *_: graph)

    def captured(actor):
        actor._device = CUDA
        return actor._step_function(()) is graph

    actor, weights = actor_on(CPU)
    assert captured(actor) and not captured(actor_on(CPU, users=True)[0])
    module = actor.unrounded(weights)
    assert not captured(actor)
    monkeypatch.setattr(Weights, "build_network", lambda _: deepcopy(module))  # as when scored
    assert not captured(Actor(weights, CPU, 0, training=False))


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=needs_gpu)])
def test_a_users_encoder_and_hooks_run_at_every_step(actor_on, device):
    def act(actor, level):
        views = np.full((1, 84, 84, 3), level, np.uint8)
        actor.act(views, np.zeros((1, 7)), np.zeros(1), np.zeros(1, bool))

    users, (hooked, weights), levels = actor_on(device, users=True)[0], actor_on(device), []
    act(hooked, 0)
    hooked.unrounded(weights).encoder.register_forward_pre_hook(
        lambda _, inputs: levels.append(inputs[0].max().item())
    )
    for level in range(1, 6):
        act(users, level)
        act(hooked, level)
    assert levels == users._network.encoder.module.seen[-5:] == [1, 2, 3, 4, 5]


class Reads(TorchFunctionMode):
    """Lists the calls that would wait for a GPU, if their tensor were on one."""

    NAMES = frozenset({"item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__"})

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ in self.NAMES or kwargs.get("force"):
            self.calls.append(function.__name__)
        return function(*args, **kwargs)


def test_an_update_waits_for_its_device_a_few_times_and_not_for_each_loss_or_tensor(
    town, tmp_path, small
):
    run = prepare_run(tmp_path, None, small, cities=[str(town.path)])
    weights = Trainer(run, CPU).weights()
    world, actor, buffer = World(run, 0, CPU), Actor(weights, CPU, 0, True), RolloutBuffer(5)
    with Reads() as acting:
        rollout = [buffer.add(world.step(actor, False)) for _ in range(6)][-1]
    learner = Learner(weights.build_network(), run.config.learner, CPU)
    with Reads() as learning:
        losses = learner.update([rollout], 0.0)
        weights.check_finite()
    assert acting.calls == ["__bool__", "cpu"] * 6
    # Each LSTM asks where episodes start. Then come the losses, and the weights' sums.
    assert learning.calls == ["nonzero", "tolist"] * 2 + ["numpy", "tolist"]
    assert len(losses) > 3 and len(weights.tensors) > 20


def test_agents_in_the_tensor_world_never_wait_for_their_device(default_run, town):
    run = open_run(default_run)
    world, actor = TensorWorld(run, 0, town, CPU), Actor(run.weights, CPU, 0, True)
    learner, buffer = Trainer(run, CPU)._learner, RolloutBuffer(5)
    with Reads() as acting:
        rollout = [buffer.add(world.step(actor, False)) for _ in range(6)][-1]
    with Reads() as learning:
        learner.update([rollout], 0.0)
    assert acting.calls == [] and learning.calls == ["nonzero", "tolist"] * 2 + ["numpy"]


@needs_gpu
def test_descriptors_on_the_gpu_are_the_cpus(town, mapped_run):
    descriptor = open_run(mapped_run).weights.build_descriptor()
    views = torch.from_numpy(town.views(np.arange(64), np.arange(64) * 7.0))
    on_cpu = descriptor(views)
    assert (descriptor.to(CUDA)(views.to(CUDA)).cpu() * on_cpu).sum(dim=1).min() > 0.9


@needs_gpu
def test_an_update_on_the_gpu_is_the_cpus(town, tmp_path, small):
    run = prepare_run(tmp_path, "paper", small[:2], cities=[str(town.path)])
    weights = Weights.of(CityNav([len(town.landmarks)], run.config.network), version=0)
    world, actor, buffer = World(run, 0, CPU), Actor(weights, CPU, 0, True), RolloutBuffer(5)
    rollout, moves = [buffer.add(world.step(actor, True)) for _ in range(6)][-1], []
    for device in (CPU, CUDA):
        network = weights.build_network().to(device)
        Learner(network, run.config.learner, device).update([rollout], 0.0)
        pairs = zip(network.parameters(), weights.build_network().parameters(), strict=True)
        moves.append(torch.cat([(after.cpu() - before).flatten() for after, before in pairs]))
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[0].norm()


@needs_gpu
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("mode", [["--in-process"], []])
def test_a_run_on_the_gpu_goes_on_on_the_cpu(citynav, town, tmp_path, small, preset, mode):
    options = ["--city", town.path, "--config", preset, *(f"--set={s}" for s in small[:2]), *mode]
    citynav("train", "--out", tmp_path, "--steps", 400, "--device", "cuda", *options)
    citynav("train", "--out", tmp_path, "--steps", 480, "--device", "cpu", "--resume", *mode)
    assert open_run(tmp_path).progress.steps == 480
