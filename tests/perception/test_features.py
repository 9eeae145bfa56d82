from dataclasses import replace

import numpy as np
import pytest
import torch

from citynav.city.visits import open_visit
from citynav.envs.world import Poses, WorldSettings
from citynav.learning.config import config_layer
from citynav.learning.feature_store import features_file
from citynav.learning.run import open_run
from citynav.perception.features import CityFeatures, NoisyFeatures, TrainingViews, unit
from citynav.perception.retrieval import ViewMemory

RNG = np.random.default_rng(0)
NODE, BEARING_DEG = RNG.integers(200, size=500), RNG.uniform(0, 360, 500)


@pytest.fixture
def features(mapped_run, town):
    return CityFeatures.read(features_file(open_run(mapped_run), town))


def cosines(first, second):
    return (first * second).sum(axis=1)


def test_cached_descriptors_are_near_those_of_the_pixels(features, mapped_run, town):
    descriptor = open_run(mapped_run).weights.build_descriptor()
    slow = descriptor(torch.from_numpy(town.views(NODE, BEARING_DEG))).numpy()
    assert np.median(cosines(features.at(0 * NODE, NODE, BEARING_DEG), slow)) > 0.93
    assert (features.lookalikes // 32 != np.arange(200)[:, None, None]).all()


def test_errors_are_large_and_last_for_a_day(features):
    noisy, day = NoisyFeatures(features), np.arange(500)
    seen, plain = noisy.at(day, NODE, BEARING_DEG), features.at(0 * NODE, NODE, BEARING_DEG)
    np.testing.assert_allclose(np.linalg.norm(seen, axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(noisy.at(day[::-1], NODE[::-1], BEARING_DEG[::-1])[::-1], seen)
    assert 0.3 < np.median(cosines(seen, plain)) < 0.8
    assert 0.03 < (cosines(seen, plain) > 0.999).mean() < 0.3
    assert np.median(cosines(seen, noisy.at(day + 1, NODE, BEARING_DEG))) < 0.7


def test_the_default_preset_gives_larger_errors_to_photographs_alone(features, town):
    world = WorldSettings(**config_layer("default")["world"])
    plain = features.at(0 * NODE, NODE, BEARING_DEG)

    def likeness(city):
        noisy = NoisyFeatures(features, world.error_scale(city))
        return np.median(cosines(noisy.at(np.arange(500), NODE, BEARING_DEG), plain))

    assert 0.1 < likeness(replace(town, imagery="photo")) < 0.7 * likeness(town)


def test_recall_undoes_errors_and_the_index_agrees_with_comparing_every_view(features):
    memory = ViewMemory(*map(torch.tensor, features.indexed))
    plain = features.at(0 * NODE, NODE, BEARING_DEG)
    seen = torch.tensor(0.6 * plain + features.errors[:500])
    finds = memory.find, memory.find_exhaustively
    quick, slow = (unit(memory.blend(find(seen)).numpy()) for find in finds)
    assert (cosines(quick, slow) > 0.95).mean() > 0.9
    assert (
        np.median(cosines(unit(seen.numpy()), plain)) < 0.7 < 0.9 < np.median(cosines(quick, plain))
    )


def test_an_episode_shows_one_visit_and_the_city_where_that_has_no_picture(town, make_visit):
    kept = np.arange(200) < 120
    visit = open_visit(town, make_visit(town, "white", kept, lambda p: np.full_like(p, 255)))
    views, first = TrainingViews([visit], None, 0), np.ones(500, bool)

    def is_white(first):
        poses = Poses(NODE, BEARING_DEG, first, ~first, None)
        seen = views.of_episodes(poses, lambda: town.views(NODE, BEARING_DEG))
        return (seen == 255).all(axis=(1, 2, 3))

    white = is_white(first)
    assert 0.4 < white[visit.covered[NODE]].mean() < 0.6 and not white[~visit.covered[NODE]].any()
    assert (is_white(~first) == white).all() and (is_white(first) != white).any()
