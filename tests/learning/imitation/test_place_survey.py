"""The route table: routes that are learned on places, and recalled from views."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from citynav.agents.networks.route_table import TURN_SECTORS
from citynav.agents.policies.learned import Actor
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.tasks.goal_codes import goal_code
from citynav.errors import CitynavError
from citynav.learning.imitation.advisers import PlanningAdviser, TableAdviser
from citynav.learning.imitation.place_survey import TOLERANCE_ACTIONS
from citynav.learning.impala.rollouts import RolloutBuffer
from citynav.learning.in_process import World, train_in_process
from citynav.learning.runs.feature_store import features_file
from citynav.learning.runs.folder import open_run
from citynav.learning.runs.preparation import new_config, prepare_run
from citynav.learning.threads import thread_pool
from citynav.learning.trainer import Trainer
from citynav.perception.features import CityFeatures

CPU = torch.device("cpu")


@pytest.fixture
def new_run(town, tmp_path, pretrained):
    def prepare(name="run"):
        settings = [*pretrained, "survey.share=0.5"]
        return prepare_run(tmp_path / name, None, settings, cities=[str(town.path)], steps=80)

    return prepare


def test_the_written_gradient_is_autograds(new_run, town):
    [fit] = Trainer(new_run(), CPU)._survey._fits
    fit.weights.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    (goals, regrets), features = fit._answers, fit._features
    goals, regrets, fit.weights.grad = goals[:9], regrets[:9], torch.empty_like(fit.weights)
    for span in ((0, 70), (70, 200)):
        fit._learn(features, goals, regrets, span)

    loss = 0
    for node in range(200):
        ways = slice(*fit._exits.start[node : node + 2])
        radii = torch.tensor(town.graph.distances_m(town.graph.xy_m[node], goals.numpy()) / 100)
        relative = torch.cat([(features[goals] - features[node])[:, :-1], torch.ones(9, 1)], 1)
        wanted = (-regrets[:, ways].float() / TOLERANCE_ACTIONS).softmax(1)
        each = -(wanted * (relative @ fit.weights[ways].T).log_softmax(1)).sum(1)
        loss += (each * torch.where(radii > 1, radii**-1.5, 0)).sum()
    assert_close(fit.weights.grad, torch.autograd.grad(loss, fit.weights)[0], atol=1e-3, rtol=1e-3)


def test_a_views_advice_points_along_the_oracles_way(surveyed_run, town):
    run, rng = open_run(surveyed_run), np.random.default_rng(0)
    network, task = run.weights.build_network(), run.config.task
    node, goal, bearing_deg = *rng.integers(200, size=(2, 400)), rng.uniform(0, 360, 400)
    views, codes = town.views(node, bearing_deg), goal_code(town, task).of(goal)
    advice = network.recall(torch.tensor(views), torch.tensor(codes)).advice
    assert_close(advice.sum(dim=1), torch.ones(400))

    planner, faced_deg = (
        Planner(town.graph, task, 400),
        advice.argmax(1).numpy() * 360 / TURN_SECTORS,
    )
    regrets = planner.follow(node, (bearing_deg + faced_deg) % 360, node >= 0, goal)
    is_far = np.linalg.norm(town.graph.xy_m[node] - town.graph.xy_m[goal], axis=1) > 100
    assert (regrets[is_far, 0] == 0).mean() > 0.9


def test_the_table_teaches_nearly_what_the_oracle_does(surveyed_run, town):
    run = open_run(surveyed_run)
    world, actor, buffer = World(run, 0, CPU), Actor(run.weights, CPU, 0, True), RolloutBuffer(30)
    rollout = [buffer.add(world.step(actor, False)) for _ in range(31)][-1]
    [table], task = run.weights.build_route_tables(), run.config.task
    advisers = TableAdviser(table, town.graph, task), PlanningAdviser(town.graph, task, 32, None)
    quick, slow = (each.turn_regrets(rollout).numpy() for each in advisers)
    np.testing.assert_array_equal(np.isinf(quick), np.isinf(slow))
    taught = action_regrets(quick).argmin(axis=-1)[..., None]
    assert (np.take_along_axis(action_regrets(slow), taught, -1) <= 1).mean() > 0.9


def test_no_update_searches_the_city(surveyed_run, monkeypatch):
    run = open_run(surveyed_run)
    monkeypatch.setattr("citynav.envs.planner._search_backwards", None)
    world, actor, buffer = World(run, 0, CPU), Actor(run.weights, CPU, 0, True), RolloutBuffer(10)
    rollout = [buffer.add(world.step(actor, False)) for _ in range(11)][-1]
    assert Trainer(run, CPU)._learner.update([rollout], 0.0)["teacher"] > 0


def test_a_survey_that_is_stopped_goes_on_from_what_it_had_learned(new_run):
    run, updates = new_run(), []
    train_in_process(run, lambda: len(updates) > 2, updates.append)
    stopped = open_run(run.folder)
    [fit] = Trainer(stopped, CPU)._survey._fits
    with thread_pool() as pool:
        assert fit.take_gradient(256, pool) < updates[0]["survey/routes"] * 0.8
    train_in_process(stopped)
    assert open_run(run.folder).weights.build_route_tables()[0].scores[:-1].any()


def test_a_table_that_is_not_its_memorys_is_refused(surveyed_run, town):
    run = open_run(surveyed_run)
    assert len(CityFeatures.read(features_file(run, town)).rows) == 6400
    for name in ("view_ways", "view_turns"):
        key = f"network.route_tables.0.{name}"
        run.weights.tensors[key] = run.weights.tensors[key][:-1]
    with pytest.raises(ValueError, match="does not fit its memory"):
        run.weights.build_network()


@pytest.mark.parametrize(
    "asked",
    [
        {"teacher": None},
        {"survey": None},
        {"network": {"vision": False, "encoder": "resnet18"}},
        {"network": {"encoder": "paper"}},
    ],
)
def test_it_is_left_out_where_it_cannot_be_learned_unless_asked_for(asked, resnet_weights):
    asked = asked | {"cities": ["any"]}
    assert new_config(None, {"cities": ["any"]}).network.route_table
    assert not new_config(None, asked).network.route_table
    with pytest.raises(CitynavError, match="route_table needs a pretrained encoder"):
        new_config(None, asked | {"network": asked.get("network", {}) | {"route_table": True}})


def test_without_it_the_survey_learns_from_views(resnet_weights):
    declined = new_config(None, {"cities": ["any"], "network": {"route_table": False}})
    robot = new_config("robot", {"cities": ["any"]})
    assert declined.survey == robot.survey and robot.survey.walks_after_views
    assert declined.network == robot.network and robot.network.perceptron_width == 2048
