"""The world that stays on a GPU, against the one on the CPU."""

import numpy as np
import pytest
import torch

from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.tensors import TensorCourier
from citynav.envs.world import WorldSettings
from citynav.learning.feature_store import features_file
from citynav.learning.in_process import features_on, train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.perception.features import CityFeatures, NoisyFeatures

CPU, FAR = torch.device("cpu"), torch.tensor(torch.inf)
DEVICES = [CPU, *[torch.device("cuda")] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("forward", ["central", "nearest"])
def test_given_the_same_starts_and_goals_it_moves_and_pays_the_same(town, forward, device):
    world = WorldSettings(agents=16, episode_steps=150, stagger_steps=7)
    task, rng = TaskSettings(forward=forward), np.random.default_rng(0)
    slow, quick = Simulation(town, world, task, seed=1), TensorCourier(town, world, task, device)
    quick._draw_goals = lambda *_: torch.tensor(slow.task_step.goal_node, device=device)

    def draws():
        start, bearing = (slow.poses.node + 0.5) / len(town.graph), slow.poses.bearing_deg / 360
        return torch.tensor(np.stack([start, bearing, start]), device=device), FAR

    now, paid = quick.reset(*draws()), np.zeros(2)
    for _ in range(400):
        wanted = slow.poses._asdict() | slow.task_step._asdict()
        found = now._asdict() | {"last": now.steps_left == 0}
        found |= {"goal_code": quick.goal_codes[now.goal_node], "xy_m": quick.xy_m[now.node]}
        for name in wanted.keys() - {"terminal"}:
            np.testing.assert_allclose(found[name].cpu(), wanted[name], atol=1e-4, err_msg=name)
        paid += (wanted["goal_reward"] > 0).sum(), (wanted["reward"] > wanted["goal_reward"]).sum()
        action = rng.choice(5, 16, p=[0.8, 0.05, 0.05, 0.05, 0.05])
        slow.step(action)
        now = quick.step(now, torch.tensor(action, device=device), *draws())
    assert paid.min() > 3


@pytest.mark.parametrize(
    ("range_m", "goals"), [(1, {3}), (260, {3, 4, 5}), (np.inf, set(range(3, 20)))]
)
def test_goals_are_drawn_evenly_from_those_that_the_task_allows(make_city, range_m, goals):
    links = [(node, node + 1) for node in range(29) if node != 19]
    city = make_city([(49 * node, 0) for node in range(30)], links)
    courier = TensorCourier(city, WorldSettings(agents=1020), TaskSettings(), CPU)
    draws = torch.zeros(3, 1020, dtype=torch.float64)
    draws[2] = (torch.arange(1020) + 0.5) / 1020
    drawn, counts = courier.reset(draws, torch.tensor(range_m)).goal_node.unique(return_counts=True)
    assert set(drawn.tolist()) == goals and counts.max() == counts.min()


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_days_errors_are_the_same(mapped_run, town, device):
    features, rng = (
        CityFeatures.read(features_file(open_run(mapped_run), town)),
        np.random.default_rng(0),
    )
    poses = rng.integers(2**62, size=500), rng.integers(200, size=500), rng.uniform(0, 360, 500)
    tensors = (torch.tensor(each, device=device) for each in poses)
    found = NoisyFeatures(features_on(device, features)).at(*tensors)
    np.testing.assert_allclose(found.cpu(), NoisyFeatures(features).at(*poses), atol=1e-4)


def test_a_step_reads_no_number_and_leaves_nothing_on_the_cpu(mapped_run, town):
    """PyTorch's meta device holds no numbers, and refuses the CPU's tensors as a GPU does."""
    meta, features = (
        torch.device("meta"),
        CityFeatures.read(features_file(open_run(mapped_run), town)),
    )
    courier = TensorCourier(town, WorldSettings(agents=4), TaskSettings(), meta)
    randomness = torch.empty(3, 4, dtype=torch.float64, device=meta), FAR.to(meta)
    now = courier.reset(*randomness)
    now = courier.step(now, now.node, *randomness)
    seen = NoisyFeatures(features_on(meta, features)).at(now.node, now.node, now.bearing_deg)
    assert seen.shape == (4, 128) and all(each.is_meta for each in (seen, *now))


@pytest.mark.parametrize("preset", [pytest.param("default", marks=pytest.mark.system), "unguided"])
def test_a_run_in_it_finishes_with_a_lower_loss(town, tmp_path, pretrained, monkeypatch, preset):
    monkeypatch.setattr("citynav.learning.in_process.has_tensor_world", lambda *_: True)
    monkeypatch.setattr("citynav.learning.in_process.World", None)
    name = "loss/view_place" if preset == "default" else "loss/entropy"
    steps, fall = (4000, 0.8) if preset == "default" else (1200, 1.0)
    run = prepare_run(tmp_path, preset, pretrained[:2], cities=[str(town.path)], steps=steps)
    updates = []
    train_in_process(run, on_update=updates.append)
    loss = [each[name] for each in updates if name in each]
    assert open_run(tmp_path).progress.steps == steps
    assert np.mean(loss[-5:]) < fall * np.mean(loss[:5])
