import json

import gymnasium
import numpy as np
import pytest
import torch

import citynav
from citynav.agents.baselines import Oracle
from citynav.agents.mapped import CityMap, MappedPolicy
from citynav.envs.goals import goal_code
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.learning.run import open_run


@pytest.fixture
def short_episodes(monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 250)


@pytest.mark.system
def test_it_arrives_by_night_and_not_with_blank_views(command, mapped_run, night, short_episodes):
    options = f"--visit {night.path} --change blank --episodes 6 --json"
    metadata = json.loads(command(f"eval {mapped_run} {options}")[1])
    assert metadata["training_pictures"]["oracle_ratio"] > 0.9 and metadata["oracle_ratio"] > 0.85
    assert metadata["changes"]["blank"]["oracle_ratio"] < 0.15


def test_it_knows_each_goal_by_its_code(mapped_run, town):
    known = CityMap.from_tensors(open_run(mapped_run).weights.under("maps.0."))
    codes = goal_code(town, TaskSettings()).of(np.arange(200))
    assert [known.goal_node(code) for code in codes] == list(range(200))


def test_carried_elsewhere_without_being_told_it_goes_on_as_the_oracle_would(mapped_run, town):
    policy = MappedPolicy(open_run(mapped_run).weights, torch.device("cpu"), 0)
    now, earned = Simulation(town, WorldSettings(agents=4), TaskSettings(), 0), []
    oracle = Oracle(town.graph, TaskSettings(), 4)

    def mapped():
        task_step = now.task_step
        return policy.choose(now.views(), task_step.goal_code, task_step.reward, np.zeros(4, bool))

    for drive in (mapped, lambda: oracle.act(now.poses, now.task_step.goal_node)):
        earned.append(0)
        for seed in range(3):
            now.reset(seed)
            for _ in range(120):
                now.step(drive())
                earned[-1] += now.task_step.goal_reward.sum()
    assert earned[0] > 0.8 * earned[1] > 0


def test_it_drives_under_load_agent_with_no_city_folder_and_no_reward(mapped_run, town):
    agent = citynav.load_agent(max((mapped_run / "checkpoints").iterdir()))
    env, earned = gymnasium.make("citynav/Courier-v0", city=town.path), 0
    observation, _ = env.reset(seed=0)
    for _ in range(150):
        observation, reward, *_ = env.step(agent.act(observation))
        earned += reward
    assert earned > 50
    with pytest.raises(citynav.CitynavError, match="not finite"):
        agent.act(observation | {"goal": observation["goal"] * np.nan})


def test_its_report_does_not_call_it_map_free(command, mapped_run, tmp_path, monkeypatch):
    for module in ("episodes", "report.findings"):
        monkeypatch.setattr(f"citynav.evaluation.{module}.EPISODE_STEPS", 15)
    monkeypatch.setattr("citynav.evaluation.report.findings.TRIPS", 2)
    assert command(f"report {mapped_run} --episodes 1 --out page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "street graph" in page and "map-free" not in page


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export {run}", "no network to export"),
        ("train --out {run} --resume --in-process", "a finished map"),
        ("train --out new --city {city} --transfer-from {run} --in-process", "no city's pathway"),
        ("train --out new --city {city} --config mapped --set task.goal_code=none", "goal's node"),
        ("train --out new --city {city} --config mapped --set network.encoder=paper", "resnet18"),
    ],
)
def test_what_it_cannot_do_is_refused(command, mapped_run, town, line, cause):
    status, _, errors = command(line.format(run=mapped_run, city=town.path))
    assert status == 1 and cause in errors


def test_a_map_whose_numbers_point_outside_it_is_refused(mapped_run, tmp_path):
    weights = open_run(mapped_run).weights
    weights.tensors["maps.0.rows"] = weights.tensors["maps.0.rows"] + 1
    (tmp_path / "bad").write_bytes(weights.to_bytes())
    with pytest.raises(citynav.CitynavError, match="do not fit together"):
        citynav.load_agent(tmp_path / "bad")
