import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from citynav.agents.actor import Actor
from citynav.agents.devices import autocast
from citynav.agents.network import CityNav, NetworkSettings
from citynav.agents.weights import Weights
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.learning.impala import Learner, LearnerSettings
from citynav.learning.rollouts import RolloutBuffer, step_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def plain_losses(learner, rollout):
    """In one thread, and with every view encoded."""
    return learner._losses(rollout, None)


def rollouts(town, network, device, with_views):
    now = Simulation(
        town, WorldSettings(agents=6, episode_steps=8, stagger_steps=1), TaskSettings(), 0
    )
    actor, buffer = (
        Actor(Weights.of(network, version=0, reuse_features=True), device, 0, True),
        RolloutBuffer(5),
    )
    for _ in range(16):
        views, poses, task_step = now.views(), now.poses, now.task_step
        policy_output = actor.act(views, task_step.goal_code, task_step.reward, poses.first)
        if rollout := buffer.add(
            step_of(views if with_views else None, poses, task_step, policy_output)
        ):
            yield rollout
        now.step(policy_output.action.numpy())


@pytest.mark.parametrize("with_views", [True, False])
@pytest.mark.parametrize(
    ("device", "bf16"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=needs_gpu)],
)
def test_with_no_lag_the_learner_retraces_the_actor(town, monkeypatch, with_views, device, bf16):
    """Across rollouts, resets and dropout. Large weights make any slip in those show."""
    if not bf16:
        monkeypatch.setattr("citynav.agents.devices.cpu_flags", set)
    device = torch.device(device)
    torch.manual_seed(0)
    network = CityNav([len(town.landmarks)], NetworkSettings(dropout=0.5)).to(device)
    for parameter in network.parameters():
        parameter.data *= 3
    learner = Learner(network, LearnerSettings(unroll_steps=5), device)
    collected = list(rollouts(town, network, device, with_views))
    assert len(collected) == 3
    for rollout in collected:
        with autocast(device):
            log_probs = learner.forward(rollout.to(device)).logits.log_softmax(-1).cpu()
        retraced = log_probs.gather(-1, rollout.action[..., None])[:-1, :, 0]
        expected = rollout.log_prob[:-1].cpu()
        assert_close(retraced, expected, rtol=0, atol=0.03 if bf16 else 1e-5)


@pytest.mark.parametrize("with_views", [True, False])
def test_the_encoder_trains_only_on_views(town, with_views):
    network, device = CityNav([len(town.landmarks)], NetworkSettings()), torch.device("cpu")
    before = {name: value.clone() for name, value in network.named_parameters()}
    rollout = next(rollouts(town, network, device, with_views))
    Learner(network, LearnerSettings(unroll_steps=5), device).update([rollout], progress=0.0)
    for name, value in network.named_parameters():
        assert torch.equal(value, before[name]) == (name.startswith("encoder") and not with_views)


@pytest.mark.parametrize("reuse", [True, False])
def test_chunks_of_views_give_the_plain_update(town, monkeypatch, reuse):
    monkeypatch.setattr("citynav.agents.devices.cpu_flags", set)
    monkeypatch.setattr("citynav.learning.impala._CHUNK_VIEWS", 7)
    network, device = CityNav([len(town.landmarks)], NetworkSettings()), torch.device("cpu")
    rollout, plain = next(rollouts(town, network, device, True)), copy.deepcopy(network)
    assert len(np.unique(np.concatenate(rollout.views), axis=0)) in range(8, 36)
    learner = Learner(
        network,
        LearnerSettings(unroll_steps=5, entropy_cost=0, value_cost=1, reuse_features=reuse),
        device,
    )
    monkeypatch.setattr(learner.optimiser, "zero_grad", lambda: None)
    learner.update([rollout], progress=0.0)
    losses = plain_losses(Learner(plain, LearnerSettings(unroll_steps=5), device), rollout)
    sum(losses[name].sum() for name in ("policy", "value", "heading")).backward()
    for fast, slow in zip(network.parameters(), plain.parameters(), strict=True):
        assert_close(fast.grad, slow.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.system
def test_rewards_alone_teach_the_action_that_pays(town):
    """Plain IMPALA with the paper's optimiser, paid one step after each sharp right turn."""
    torch.manual_seed(0)
    network, device = CityNav([len(town.landmarks)], NetworkSettings()), torch.device("cpu")
    settings = LearnerSettings(unroll_steps=5, discount=0.5, heading_cost=0, learning_rate=0.005)
    learner, buffer = Learner(network, settings, device), RolloutBuffer(5)
    actor = Actor(Weights.of(network, version=0), device, 0, training=True)
    now = Simulation(town, WorldSettings(agents=16), TaskSettings(), 0)
    paid = [np.zeros(16, np.float32)]
    for _ in range(250):
        task_step = now.task_step._replace(reward=paid[-1])
        policy_output = actor.act(
            now.views(), task_step.goal_code, task_step.reward, now.poses.first
        )
        if rollout := buffer.add(step_of(None, now.poses, task_step, policy_output)):
            learner.update([rollout], progress=0.0)
            actor.load(Weights.of(network, version=0))
        now.step(policy_output.action.numpy())
        paid.append((policy_output.action == 4).float().numpy())
    assert np.mean(paid[1:6]) < 0.35
    assert np.mean(paid[-20:]) > 0.9


@pytest.mark.parametrize(("terminal", "clip"), [(True, True), (False, True), (False, False)])
def test_only_a_truncated_episode_bootstraps(town, terminal, clip):
    network, device = (
        CityNav([len(town.landmarks)], NetworkSettings(dropout=0)),
        torch.device("cpu"),
    )
    network.value.weight.data.zero_()
    network.value.bias.data.fill_(10)
    now = Simulation(town, WorldSettings(episode_steps=1), TaskSettings(), 0)
    actor, buffer = Actor(Weights.of(network, version=0), device, 0, True), RolloutBuffer(1)
    for _ in range(2):
        task_step = now.task_step._replace(
            reward=np.full(1, 70, np.float32), terminal=now.poses.last & terminal
        )
        policy_output = actor.act(
            now.views(), task_step.goal_code, task_step.reward, now.poses.first
        )
        rollout = buffer.add(step_of(now.views(), now.poses, task_step, policy_output))
        now.step(policy_output.action.numpy())
    settings = LearnerSettings(unroll_steps=1, discount=0.5, clip_rewards=clip)
    losses = plain_losses(Learner(network, settings, device), rollout)
    target = (1 if clip else 70) + (0 if terminal else 0.5 * 10)
    assert losses["value"].item() == pytest.approx(0.5 * (target - 10) ** 2, rel=0.02)
