import io
import shutil
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import safetensors
import torch

import citynav
from citynav.agents.checkpoint import list_checkpoints, load_checkpoint, save_checkpoint
from citynav.agents.weights import Weights
from citynav.learning.preparation import prepare_run


@pytest.mark.system
def test_a_loaded_agent_delivers_through_gymnasium(town, trained_run):
    env, agent = (
        gymnasium.make("citynav/Courier-v0", city=town.path),
        citynav.load_agent(trained_run),
    )
    observation, _ = env.reset(seed=0)
    agent.reset()
    reward, task_step = 0.0, 0
    for _ in range(1000):
        observation, reward, _, _, info = env.step(agent.act(observation, reward))
        task_step += info["goal_reward"] > 0
    assert task_step >= 8


def test_a_goal_from_another_city_is_refused(paper_run):
    observation = {"view": np.zeros((84, 84, 3), np.uint8), "goal": np.zeros(99, np.float32)}
    with pytest.raises(citynav.CitynavError, match="another city"):
        citynav.load_agent(paper_run).act(observation, 0.0)


def test_checkpoints_are_plain_safetensors_and_the_newest_three_stay(paper_run, tmp_path):
    weights = load_checkpoint(paper_run)
    for version in range(5):
        save_checkpoint(tmp_path, Weights(weights.tensors, weights.metadata | {"version": version}))
    paths = list_checkpoints(tmp_path)
    assert [load_checkpoint(path).metadata["version"] for path in paths] == [2, 3, 4]
    with safetensors.safe_open(paths[-1], "pt") as file:
        name = "network.encoder.conv1.weight"
        assert torch.equal(file.get_tensor(name), weights.tensors[name])


def test_a_damaged_checkpoint_is_named(paper_run, tmp_path):
    newest = list_checkpoints(shutil.copytree(paper_run, tmp_path / "run"))[-1]
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.raises(citynav.CitynavError, match=f"{newest.name} is damaged"):
        citynav.load_agent(tmp_path / "run")


@pytest.mark.system
def test_a_loaded_agent_crosses_gridworld(grid_run):
    env, agent = citynav.GridWorld(7, 7, seed=0), citynav.load_agent(grid_run)
    state, reward, dones = env.reset(), 0.0, []
    for _ in range(30):
        state, reward, done = env.step(agent.act(state, reward))
        dones.append(done)
    assert any(dones)


def test_a_gridworld_agent_takes_the_states_of_its_own_board_only(board_run):
    agent = citynav.load_agent(board_run)
    assert agent.act(citynav.GridWorld(7, 7, seed=0).reset()) in range(5)
    with pytest.raises(citynav.CitynavError, match="states of 27 numbers"):
        agent.act([0, 0, 2, 2])


def test_a_pretrained_network_that_has_acted_can_be_copied_saved_and_scored(
    lane, pretrained, brief_features, tmp_path, monkeypatch
):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 20)
    settings = [*pretrained, "task.goal_radius_m=10"]
    run = prepare_run(tmp_path / "run", None, settings, cities=[str(lane.path)])
    agent = citynav.load_agent(run.folder, device="cpu")
    module, views = agent.module, lane.views(np.arange(2), np.zeros(2))
    agent.act({"view": views, "goal": np.zeros((2, len(lane.landmarks)), np.float32)})
    features = module.encoder(torch.from_numpy(views))
    for copied in (deepcopy(module), deepcopy(agent).module):
        assert torch.equal(copied.encoder(torch.from_numpy(views)), features)
    torch.save(module, saved := io.BytesIO())
    assert saved.tell() > sum(parameter.nbytes for parameter in module.parameters())
    assert citynav.evaluate(agent, episodes=1)["episodes"] == 1


def test_a_hook_on_the_encoder_sees_a_view_that_comes_again(town, paper_run, monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 20)
    agent, calls = citynav.load_agent(paper_run, device="cpu"), []
    observation = gymnasium.make("citynav/Courier-v0", city=town).reset(seed=0)[0]
    agent.act(observation)
    agent.module.encoder.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        agent.act(observation)
    assert len(calls) == 3
    citynav.evaluate(agent, episodes=1)
    assert len(calls) >= 3 + 20
