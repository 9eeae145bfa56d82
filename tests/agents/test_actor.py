import numpy as np
import torch
from torch.testing import assert_close

from citynav.agents.actor import Actor, FeatureCache, ViewIndex
from citynav.agents.checkpoint import load_checkpoint
from citynav.agents.network import CityNav, NetworkSettings
from citynav.agents.weights import Weights
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.perception.encoders import PaperEncoder


def test_one_byte_makes_a_view_new():
    views = np.zeros((4, 84, 84, 3), np.uint8)
    views[1, -1, -1, -1] = views[3, -1, -1, -1] = 1
    index = ViewIndex()
    numbers, new = index.add(views)
    assert numbers == [0, 1, 0, 1] and len(new) == 2
    assert index.add(views[::-1]) == ([1, 0, 1, 0], [])


@torch.no_grad()
def test_the_cache_gives_what_the_encoder_does_even_when_it_fills_up():
    rng, encoder = np.random.default_rng(0), PaperEncoder((84, 84, 3))
    pool, cache = rng.integers(256, size=(12, 84, 84, 3), dtype=np.uint8), FeatureCache(encoder, 9)
    for _ in range(12):
        views = pool[rng.integers(12, size=4)]
        assert_close(cache(views), encoder(torch.as_tensor(views)))


def test_a_first_step_forgets_the_episode_before(town, paper_run):
    actor = Actor(load_checkpoint(paper_run), torch.device("cpu"), 0, training=False)
    views, goal = town.views(np.arange(2), np.zeros(2)), np.full((2, len(town.landmarks)), 0.1)
    firsts = [(True, True), (False, False), (True, False), (False, False)]
    states = [actor.act(views, goal, np.ones(2), np.array(first)).state for first in firsts]
    assert torch.equal(states[3][0], states[1][0])
    assert not torch.equal(states[3][1], states[1][1])


def test_a_lone_agent_thinks_as_one_of_a_batch(town, paper_run):
    weights = load_checkpoint(paper_run)
    lone, batch = (Actor(weights, torch.device("cpu"), 0, training=False) for _ in range(2))
    now = Simulation(town, WorldSettings(agents=2), TaskSettings(), seed=0)
    inputs = now.views(), now.task_step.goal_code, now.task_step.reward, now.poses.first
    lone.act(*(each[:1] for each in inputs))
    batch.act(*inputs)
    torch.testing.assert_close(lone.outputs.state, batch.outputs.state[:1], atol=0.02, rtol=0.02)


def test_new_weights_empty_the_actors_cache(town):
    old, new = (
        Weights.of(CityNav([3], NetworkSettings()), version=0, reuse_features=True)
        for _ in range(2)
    )
    used, fresh = (Actor(each, torch.device("cpu"), 0, training=True) for each in (old, new))
    inputs = town.views(np.arange(2), np.zeros(2)), np.zeros((2, 3)), np.zeros(2), np.ones(2, bool)
    used.act(*inputs)
    used.load(new)
    assert torch.equal(used.act(*inputs).features, fresh.act(*inputs).features)
