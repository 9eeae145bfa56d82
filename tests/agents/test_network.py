import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from citynav.agents.network import CityNav, Inputs, NetworkSettings, unroll_lstm
from citynav.envs.goals import CodeSettings, goal_code


@pytest.fixture
def network():
    torch.manual_seed(0)
    return CityNav([7], NetworkSettings())


def test_has_the_papers_layers(network):
    shapes = {name: tuple(p.shape) for name, p in network.named_parameters() if "weight" in name}
    assert shapes == {
        "encoder.conv1.weight": (16, 3, 8, 8),
        "encoder.conv2.weight": (32, 16, 4, 4),
        "encoder.linear.weight": (256, 2592),
        "pathways.0.lstm.weight_ih_l0": (1024, 256 + 7),
        "pathways.0.lstm.weight_hh_l0": (1024, 256),
        "pathways.0.narrowing.weight": (64, 256),
        "pathways.0.heading.0.weight": (128, 256),
        "pathways.0.heading.2.weight": (16, 128),
        "lstm.weight_ih_l0": (1024, 64 + 256 + 5 + 1),
        "lstm.weight_hh_l0": (1024, 256),
        "policy.weight": (5, 256),
        "value.weight": (1, 256),
    }


def test_the_folded_encoder_is_the_plain_one(network):
    encoder, views = network.encoder, torch.randint(256, (3, 84, 84, 3), dtype=torch.uint8)
    maps = encoder.conv2(encoder.conv1(views.permute(0, 3, 1, 2) / 255).relu()).relu()
    plain = encoder.linear(maps.permute(0, 2, 3, 1).flatten(1)).relu()
    fast = encoder(views)
    assert_close(fast, plain)
    assert_close(*(torch.autograd.grad(y.sum(), encoder.conv1.weight)[0] for y in (fast, plain)))


def test_the_fused_unroll_is_a_loop_that_resets():
    torch.manual_seed(0)
    lstm, x, state = torch.nn.LSTM(3, 4), torch.randn(12, 5, 3), torch.randn(5, 2, 4)
    first = torch.rand(12, 5) < 0.15
    first[0, 0] = True
    outputs, final = unroll_lstm(lstm, x, state, first)
    stepped = state
    for t in range(12):
        output, stepped = unroll_lstm(lstm, x[t, None], stepped, first[t, None])
        assert_close(output[0], outputs[t])
    assert_close(stepped, final)
    for agent in range(5):
        carried = (state[agent, :1], state[agent, 1:])
        for t in range(12):
            output, carried = lstm(x[t, agent, None], None if first[t, agent] else carried)
            assert_close(outputs[t, agent], output[0])
        assert_close(final[agent], torch.cat(carried))


def test_a_first_step_is_the_lstms_first_step(network):
    features, goals, asked = torch.randn(3, 256), torch.rand(4, 7), torch.randint(4, (3, 2))
    pairs = torch.stack([torch.cat([features[b], goals[g]]) for b in range(3) for g in asked[b]])
    expected = network.pathway(0).lstm(pairs[None])[0].reshape(3, 2, 256)
    assert_close(network.pathway(0).first_step(features, goals, asked), expected)


def test_the_goal_reaches_the_policy_only_through_the_bottleneck(network):
    features, state = torch.randn(4, 1, 256), torch.zeros(1, 4, 256)
    past = (torch.zeros(4, 1, dtype=torch.int64), torch.zeros(4, 1), torch.zeros(4, 1).bool())

    def moved_by_goal(keep):
        a, b = (network(features, Inputs(torch.rand(4, 1, 7), *past), state, keep) for _ in "ab")
        return not torch.equal(a.logits, b.logits)

    assert moved_by_goal(None)
    assert not moved_by_goal(torch.zeros(4, 1, 256, dtype=torch.bool))


def test_whitening_tells_goals_apart(town):
    codes = torch.as_tensor(goal_code(town, CodeSettings()).of(torch.arange(200).numpy()))
    pathway = CityNav([codes.shape[1]], NetworkSettings()).pathway(0)
    assert_close(pathway.whiten(codes), codes)
    pathway.fit_whitening(codes)
    whitened = pathway.whiten(codes)
    assert whitened.var(dim=0).mean().item() == pytest.approx(1, abs=1e-3)
    assert functional.cosine_similarity(whitened[:, None], whitened, dim=2).mean().abs() < 0.1


def logits_of(network, features, goal, pathway=-1):
    past = (torch.zeros(4, 1, dtype=torch.int64), torch.zeros(4, 1), torch.zeros(4, 1).bool())
    return network(features, Inputs(goal, *past), torch.zeros(1, 4, 256), None, pathway).logits


def test_goalnav_is_one_lstm_that_reads_everything():
    network = CityNav([7], NetworkSettings(architecture="goalnav", heading=False))
    [lstm] = [module for module in network.modules() if isinstance(module, torch.nn.LSTM)]
    features, goal = torch.randn(4, 1, 256), torch.rand(4, 1, 7)
    past = torch.tensor([1.0, 0, 0, 0, 0, 0]).expand(4, 1, 6)
    expected = network.policy(lstm(torch.cat([features, goal, past], -1))[0])
    assert_close(logits_of(network, features, goal), expected)
    assert not any("heading" in name for name, _ in network.named_parameters())
    glance = network.pathway(0).first_step(features[0], goal[0], torch.tensor([[0]]))
    assert_close(glance, lstm(torch.cat([features, goal, 0 * past], -1)[:1])[0])


@pytest.mark.parametrize("skip", [True, False])
def test_only_the_skip_connection_lets_vision_round_the_goal_pathway(skip):
    network, goal = CityNav([7], NetworkSettings(skip=skip)), torch.rand(4, 1, 7)
    network.pathway(0).narrowing.weight.data.zero_()
    a, b = (logits_of(network, torch.randn(4, 1, 256), goal) for _ in "ab")
    assert torch.equal(a, b) != skip


def test_without_vision_every_view_is_alike():
    views = torch.randint(256, (2, 84, 84, 3), dtype=torch.uint8)
    assert torch.equal(*CityNav([7], NetworkSettings(vision=False)).encoder(views))


def test_a_city_trains_its_own_pathway_and_the_shared_policy():
    network = CityNav([7, 3], NetworkSettings())
    logits_of(network, torch.randn(4, 1, 256), torch.rand(4, 1, 7), pathway=0).sum().backward()
    moved = [
        lstm.weight_ih_l0.grad is not None
        for lstm in (*(p.lstm for p in network.pathways), network.lstm)
    ]
    assert moved == [True, False, True]
