import itertools
import shutil

import gymnasium
import pytest
import torch

import citynav
from citynav.agents.checkpoint import load_checkpoint
from citynav.errors import CitynavError
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run


def actions_in(run, city):
    """Each with its logits."""
    env = gymnasium.make("citynav/Courier-v0", city=city.path)
    agent, actions = citynav.load_agent(run, city=city.path), []
    observation, reward = env.reset(seed=0)[0], 0.0
    for _ in range(40):
        action = agent.act(observation, reward)
        actions.append((action, agent.logits.tolist()))
        observation, reward, *_ = env.step(action)
    return actions


@pytest.mark.parametrize("preset", [None, "paper"])
def test_a_transfer_trains_only_the_new_pathway_and_outlives_its_source(
    town, village, paper_run, tmp_path, preset
):
    source, out = shutil.copytree(paper_run, tmp_path / "source"), tmp_path / "run"
    settings = ["world.agents=8", "learner.unroll_steps=5", "task.goal_code=scalars"]
    run = prepare_run(
        out, preset, settings, cities=[str(village.path)], transfer_from=str(source), steps=400
    )
    calls = itertools.count()
    train_in_process(run, interrupted=lambda: next(calls) > 20)
    halfway = load_checkpoint(out).under("network.")
    shutil.rmtree(source)
    train_in_process(prepare_run(out, resume=True))

    old, new = (load_checkpoint(folder).under("network.") for folder in (paper_run, out))
    assert all(torch.equal(value, new[name]) for name, value in old.items())
    assert all(name.startswith("pathways.1.") for name in new.keys() - old.keys())
    assert not torch.equal(*(each["pathways.1.lstm.weight_hh_l0"] for each in (halfway, new)))
    assert [record.task.goal_code for record in open_run(out).city_records] == [
        "landmarks",
        "scalars",
    ]
    assert actions_in(out, town) == actions_in(paper_run, town)


def test_a_transfer_keeps_the_network_and_wants_a_new_city(town, village, paper_run, tmp_path):
    options = {"transfer_from": str(paper_run)}
    with pytest.raises(CitynavError, match="already learned by"):
        prepare_run(tmp_path, cities=[str(town.path)], **options)
    with pytest.raises(CitynavError, match="cannot change network"):
        prepare_run(tmp_path, None, ["network.skip=false"], cities=[str(village.path)], **options)


def test_a_transfer_takes_no_landmarks_and_adds_no_teacher(town, village, tmp_path, pretrained):
    listed = f"task.landmarks={town.landmarks[:3].tolist()}"
    source = tmp_path / "source"
    train_in_process(
        prepare_run(source, None, [*pretrained, listed], cities=[str(town.path)], steps=40)
    )
    options = {"cities": [str(village.path)], "transfer_from": str(source)}
    assert prepare_run(tmp_path / "run", **options).config.task.landmarks == ()
    with pytest.raises(CitynavError, match="cannot add a teacher"):
        prepare_run(tmp_path / "taught", "guided", **options)


def test_joint_training_moves_every_pathway_and_resumes_in_order(town, village, tmp_path, small):
    cities = [str(town.path), str(village.path)]
    train_in_process(prepare_run(tmp_path, None, small, cities=cities, steps=160))
    before = load_checkpoint(tmp_path).under("network.pathways.")
    with pytest.raises(CitynavError, match="is not the city that"):
        prepare_run(tmp_path, resume=True, cities=cities[::-1], steps=320)
    with pytest.raises(CitynavError, match="number of cities"):
        prepare_run(tmp_path, resume=True, cities=cities[1:], steps=320)
    train_in_process(prepare_run(tmp_path, resume=True, steps=320))
    after = load_checkpoint(tmp_path).under("network.pathways.")
    assert not any(torch.equal(after[name], before[name]) for name in after if "lstm" in name)
