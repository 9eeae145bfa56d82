"""Preset quick: routes learned on places, whose codes the encoder's memory then recalls."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import citynav
from citynav.agents.networks.citynav import STATE_SHAPE, CityNav, Inputs, NetworkSettings
from citynav.learning.in_process import train_in_process
from citynav.learning.runs.feature_store import features_file
from citynav.learning.runs.folder import open_run
from citynav.learning.runs.preparation import prepare_run
from citynav.learning.trainer import Trainer
from citynav.perception.features import CityFeatures, unit


@pytest.mark.parametrize("settings", [{}, {"skip": False}, {"architecture": "goalnav"}])
def test_the_first_logits_are_those_of_a_whole_first_step(settings):
    torch.manual_seed(0)
    network, features = CityNav([7], NetworkSettings(**settings)), torch.rand(1, 6, 256)
    first = torch.ones(1, 6, dtype=torch.bool)
    inputs = Inputs(torch.rand(1, 6, 7), first.long(), torch.ones(1, 6), first)
    outputs = network(features, inputs, torch.rand(6, *STATE_SHAPE))
    assert_close(network.first_logits(features[0], outputs.message[0]), outputs.logits[0])


@pytest.fixture
def quick(town, tmp_path, pretrained):
    def prepare(*settings, **options):
        options = {"cities": [str(town.path)], "steps": 80} | options
        return prepare_run(tmp_path / "run", "quick", [*pretrained, *settings], **options)

    return prepare


def test_a_short_survey_leaves_an_agent_that_arrives_from_pixels(quick, monkeypatch):
    run = quick("survey={batch_views: 256, share: 0.9997}", steps=40)
    train_in_process(run)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 120)
    scores = citynav.evaluate(run.folder, episodes=8, change="blank")
    assert scores["training_pictures"]["oracle_ratio"] > 0.3
    assert scores["changes"]["blank"]["oracle_ratio"] < 0.1


def test_each_view_recalls_the_code_of_its_own_pose_also_after_a_stop(quick, town):
    run, updates = quick(), []
    train_in_process(run, lambda: len(updates) > 2, updates.append)
    [memory] = open_run(run.folder).weights.build_memories()
    assert torch.equal(memory.codes, memory.vectors)
    train_in_process(open_run(run.folder))

    run = open_run(run.folder)
    [memory], features = run.weights.build_memories(), CityFeatures.read(features_file(run, town))
    [ground] = Trainer(run, torch.device("cpu"))._survey._grounds
    node, bearing_deg = np.arange(200), np.arange(200) % 32 * 11.25
    poses = ground.sampler.at(node, bearing_deg, town.graph.xy_m)
    wanted = ground.coder(ground.coder.read(poses)).detach().numpy()
    seen = torch.tensor(features.at(0 * node, node, bearing_deg))
    for recall in (memory, memory.exhaustively):
        recalled = unit(recall(seen).numpy() - wanted.mean(axis=0))
        assert np.median((recalled * unit(wanted - wanted.mean(axis=0))).sum(axis=1)) > 0.97


def test_without_a_teacher_the_memory_holds_no_codes(quick):
    run = quick("teacher=null")
    train_in_process(run)
    assert open_run(run.folder).weights.build_memories()[0].codes is None
