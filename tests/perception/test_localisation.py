"""On a row of nodes with random descriptors."""

import numpy as np
import pytest

from citynav.perception.database import NODE_VIEWS, PlaceDatabase
from citynav.perception.features import quantise, unit
from citynav.perception.localisation import CARRIED, SLIP, TEMPERING, VEER, GraphFilter
from citynav.perception.retrieval import cluster

YES, NO, NONE = np.ones(1, bool), np.zeros(1, bool), np.zeros(1)


def ring(nodes, seen=True, **options):
    """Facing the first half of the compass, forward leads to the next node."""
    table = quantise(np.random.default_rng(0).standard_normal((1, nodes, 32, 128)))
    ahead = (np.arange(nodes)[:, None] + (np.arange(64) < 32)) % nodes
    xy_m, seen = np.outer(np.arange(nodes), (10.0, 0.0)), np.broadcast_to(seen, table.shape[:3])
    known = table * seen[..., None]
    database = PlaceDatabase.of_nodes(xy_m, known, cluster(known, seen))
    return table[0].astype(np.float32), ahead, GraphFilter(database, xy_m, ahead, **options)


def noisy(descriptor, cosine, rng):
    return unit(cosine * descriptor + (1 - cosine**2) ** 0.5 * unit(rng.standard_normal((1, 128))))


def test_keeping_every_pose_it_is_a_dense_bayes_filter_and_with_few_it_follows_one(monkeypatch):
    rng = np.random.default_rng(1)
    table, ahead, localiser = ring(12, poses_kept=12 * 64)
    between = unit(unit(table) + np.roll(unit(table), -1, axis=1))
    poses = np.stack([unit(table), between], axis=2).reshape(12, 64, 128)
    dense, node, facing = np.full((12, 64), 1 / (12 * 64)), 3, 10
    sparse = ring(12, poses_kept=32)[2]
    everywhere = localiser.belief
    everywhere.node[0], everywhere.bearing_bin[0] = np.divmod(np.arange(dense.size), 64)
    everywhere.probability[0], everywhere.elsewhere[0] = dense.ravel(), 0
    for step in range(30):
        forward, turn = step % 3 != 0, 0 if step % 3 else rng.choice([-12, -4, 4, 12])
        node, facing = ahead[node, facing] if forward else node, (facing + turn) % 64
        seen = noisy(poses[node, facing], 0.4, rng)
        inputs = YES & forward, NONE + turn * 360 / 64, seen, NONE + 1
        rough = sparse.update(*inputs)
        with monkeypatch.context() as patch:
            patch.setattr("citynav.perception.localisation._NEGLIGIBLE", 0)
            belief = localiser.update(*inputs)

        moved, slip = np.zeros_like(dense), SLIP * forward
        np.add.at(moved, (ahead if forward else np.arange(12)[:, None], np.arange(64)), dense)
        veered = VEER * (np.roll(moved, 1, axis=1) + np.roll(moved, -1, axis=1))
        dense = np.roll((1 - 2 * VEER - slip) * moved + veered + slip * dense, turn, axis=1)
        evidence = (NODE_VIEWS.sharpness[0] * poses @ seen[0]).clip(min=-NODE_VIEWS.most_against)
        dense = ((1 - CARRIED) * dense + CARRIED / dense.size) * np.exp(TEMPERING * evidence)
        dense /= dense.sum()
        assert belief.probability.sum() + belief.elsewhere[0] == pytest.approx(1)
        np.testing.assert_allclose(
            belief.probability, dense[belief.node, belief.bearing_bin], atol=1e-4
        )
        assert step < 8 or dense[rough.node[0, 0], rough.bearing_bin[0, 0]] > dense.max() / 2


def test_it_finds_itself_again_when_carried_elsewhere():
    (table, _, localiser), rng = ring(2000), np.random.default_rng(0)
    for start in (100, 1500, 700):
        for node in range(start, start + 12):
            belief = localiser.update(YES, NONE, noisy(unit(table[node, 5]), 0.7, rng), NONE + 1)
        assert (belief.node[0, 0], belief.bearing_bin[0, 0]) == (node, 10)
        assert belief.probability[0, 0] > 0.8


def test_views_that_tell_nothing_leave_it_unsure():
    _, _, localiser = ring(500)
    for _ in range(20):
        belief = localiser.update(NO, NONE + 22.5, np.zeros((1, 128)), NONE + 1)
    assert belief.elsewhere[0] > 0.95


@pytest.mark.parametrize("trust", [0, 1])
def test_the_belief_is_carried_through_bearings_that_no_camera_saw(trust):
    (table, _, localiser), rng = ring(40, abs(np.arange(32) - 8) <= 2), np.random.default_rng(2)
    for node in range(3):
        localiser.update(YES, NONE, noisy(unit(table[node, 8]), 0.7, rng), NONE + 1)
    for turn in range(1, 5):
        unfamiliar = unit(rng.standard_normal((1, 128)))
        belief = localiser.update(NO, NONE + 67.5, unfamiliar, NONE + trust)
        assert (belief.node[0, 0], belief.bearing_bin[0, 0]) == (2, (16 + 12 * turn) % 64)
    assert belief.probability[0, 0] > 0.7
