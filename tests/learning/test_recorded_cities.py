"""Training in a city that a forward camera saw, on several visits."""

import json
import shutil

import numpy as np
import pytest
import torch

import citynav
from citynav.city.visits import own_visits
from citynav.learning.feature_store import features_file
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.perception.features import CityFeatures, NoisyFeatures, TrainingViews

DAY, NODE = np.random.default_rng(0).integers(2**62, size=310), np.arange(310) % 31


@pytest.fixture
def recorded(lane, make_recorded, monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 60)
    return make_recorded(lane, 90, 270, 80)


def test_visits_are_learned_unless_held_out_and_move_with_the_city(command, recorded, small):
    settings = " ".join(f"--set {each}" for each in [*small, "task.goal_radius_m=20"])
    line = f"train --out run --city recorded --hold-out 3 --in-process --steps 1 {settings}"
    status, _, said = command(line)
    assert status == 0 and "visits 1, 2 of the 3" in said and "visits/3 is held out" in said
    shutil.move("recorded", "moved")
    resume = "train --out run --city moved --resume --in-process --steps 400"
    assert "cannot change hold_out" in command(f"{resume} --hold-out 2")[2]
    assert command(resume)[0] == 0
    line = "eval run --visit moved/visits/2 --visit moved/visits/3 --episodes 1 --json"
    scores = json.loads(command(line)[1])["visits"]
    assert [each["unseen"] for each in scores.values()] == [False, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hold_out": 1}, "from 2 up"),
        ({"hold_out": [2, 4]}, "no such visit; the last is 3"),
        ({"hold_out": 2, "visit": "recorded/visits/2"}, "held out"),
    ],
)
def test_a_wrong_hold_out_is_refused(recorded, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(citynav.CitynavError, match=cause):
        citynav.train("run", recorded, settings={"network.encoder": "paper"}, steps=1, **options)


def test_pixels_come_from_a_visit_that_saw_them_or_tell_nothing(recorded):
    [back] = own_visits(recorded, [3])
    training = TrainingViews([back], None, 0, recorded)

    def shown(deg):
        facing_deg = np.full(len(DAY), deg)
        return training.on_days(DAY, NODE, facing_deg, lambda: recorded.views(NODE, facing_deg))

    west, north = shown(270.0), shown(0.0)
    lit = west.any(axis=(1, 2, 3))
    np.testing.assert_array_equal(west[lit], back.views(NODE, np.full(len(DAY), 270.0))[lit])
    assert lit.mean() > 0.8 and 0.2 < north.any(axis=(1, 2, 3)).mean() < 0.6
    np.testing.assert_array_equal(north, shown(0.0))


def test_the_map_holds_what_was_seen_and_its_agent_turns_through_the_rest(
    recorded, lane, tmp_path, resnet_weights, brief_extraction, monkeypatch
):
    rules, where = ["task.goal_radius_m=20"], {"cities": [str(recorded.path)], "hold_out": (3,)}
    run = open_run(prepare_run(tmp_path / "map", "mapped", rules, **where).folder)
    features = CityFeatures.read(features_file(run, recorded))
    np.testing.assert_array_equal(features.table.any(axis=3), features.seen)
    assert features.seen[0, :, 8].all() and features.seen[1, :, 24].all()
    assert features.seen.mean() < 0.2 and features.seen.ravel()[features.rows].all()
    assert features.seen.any(axis=0).ravel()[features.lookalikes[:, 8]].all()

    pose = np.arange(31), np.full(31, 90.0)
    describe = run.weights.build_descriptor()
    whole, cut = (describe(torch.from_numpy(each.views(*pose))) for each in (lane, recorded))
    assert (whole * cut).sum(dim=1).min() > 0.97

    north = NoisyFeatures(features).at(DAY, NODE, np.zeros(len(DAY)))
    assert 0.15 < (north == features.blank).all(axis=1).mean() < 0.5
    np.testing.assert_allclose(np.linalg.norm(north, axis=1), 1, atol=1e-3)

    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 160)
    scores = citynav.evaluate(run.folder, visit=lane, episodes=2)
    assert scores["oracle_ratio"] > 0.7 and scores["training_pictures"]["oracle_ratio"] > 0.7
