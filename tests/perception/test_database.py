import math

import numpy as np
import pytest

from citynav.city.cameras.patches import FOCAL_PX, PATCH_PX
from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.perception.database import MOST_PATCHES, Patches, PlaceDatabase, Query, verify
from citynav.perception.features import quantise, unit
from citynav.perception.retrieval import cluster

RNG = np.random.default_rng


def patches_of(views):
    features = np.zeros((len(views), MOST_PATCHES, 128), np.int8)
    for row, view in zip(features, views, strict=True):
        row[: view[..., 0].size] = quantise(view.reshape(-1, 128))
    return Patches(features, np.array([view.shape[:2] for view in views]))


def keyframe_arrays(views, vectors):
    """Along a street that runs east, 10 m apart."""
    poses, vectors = np.outer(np.arange(len(views)), (10.0, 0, 0)), quantise(vectors)
    arrays = {"poses": poses, "sequence": np.zeros(len(views), int), "vectors": vectors}
    arrays |= zip(("patches", "grids"), patches_of(views), strict=True)
    clusters = cluster(vectors, np.ones(len(views), bool))
    return arrays | dict(zip(("centroids", "start", "rows"), clusters, strict=True))


def test_a_poses_score_is_that_of_a_plain_blend_in_the_visit_that_matches_best():
    rng, xy_m = RNG(0), np.array([(-10.0, 0), (0, 0), (10, 0)])
    table = quantise(rng.normal(size=(2, 3, 32, 128)))
    table[:, :, 20:] = 0
    database = PlaceDatabase.of_nodes(xy_m, table, cluster(table, table.any(axis=-1)))
    stored, descriptor = unit(table), unit(rng.normal(size=128))
    observation = database.observe(Query(descriptor))
    for share, yaw_rad in rng.uniform((0, -1.5), (1, 1.5), (20, 2)):
        below = math.floor(bearing := bearing_deg_from_yaw(yaw_rad) * 32 / 360)
        turned = np.array([below + 1 - bearing, bearing - below]) @ stored[:, 1:, below:][:, :, :2]
        expected = (unit(np.array([1 - share, share]) @ turned) @ descriptor).max()
        found = observation.scores_at(np.array([[10 * share, 3, yaw_rad]]))
        assert found[0] == pytest.approx(expected, abs=1e-3)
    unseen = observation.scores_at(np.array([[5, 0, math.pi], [30, 0, 0]]))
    assert np.isnan(unseen).all() and not observation.log_likelihoods(unseen).any()


def slow_inliers(query, reference):
    cells = [
        np.indices(each.shape[:2]).reshape(2, -1).T - (np.array(each.shape[:2]) - 1) / 2
        for each in (query, reference)
    ]
    similarity = query.reshape(-1, 128) @ unit(quantise(reference.reshape(-1, 128))).T
    mutual = [
        (similarity[i, j], i, j)
        for i, j in enumerate(similarity.argmax(axis=1))
        if similarity[:, j].argmax() == i
    ]
    mutual, sums = sorted(mutual)[-64:], []
    for zoom in (0.7, 0.84, 1.0, 1.19, 1.41):
        shifts = [(w, cells[1][j] * zoom**0.5 - cells[0][i] / zoom**0.5) for w, i, j in mutual]
        sums += [sum(w for w, b in shifts if math.dist(a, b) < 1.9) for _, a in shifts]
    return max(sums)


@pytest.mark.parametrize("columns_right", [-5, 0, 3])
def test_verification_counts_as_a_plain_loop_does_and_gives_the_turn(columns_right):
    rng = RNG(0)
    scene = unit(rng.normal(size=(14, 31, 128)))
    query = unit(scene[2:13, 6 + columns_right :][:, :19] + rng.normal(0, 0.1, (11, 19, 128)))
    same = scene[:, 6:25]
    shuffled = rng.permutation(same.reshape(-1, 128)).reshape(same.shape)
    references = [same, same[:, 3:-3], shuffled, unit(rng.normal(size=same.shape))]
    inliers, right_rad = verify(query, patches_of(references), np.arange(4))
    np.testing.assert_allclose(
        inliers, [slow_inliers(query, each) for each in references], rtol=1e-3
    )
    assert inliers[:2].min() > 4 * inliers[2:].max()
    np.testing.assert_allclose(
        right_rad[:2], math.atan(columns_right * PATCH_PX / FOCAL_PX), atol=0.02
    )


def test_patches_overrule_the_descriptor_and_an_expected_place_is_verified_too():
    rng = RNG(0)
    views, vectors = unit(rng.normal(size=(60, 14, 19, 128))), unit(rng.normal(size=(60, 128)))
    database = PlaceDatabase.of_keyframes(keyframe_arrays(views, vectors))
    turned = np.roll(views[40], -2, axis=1)
    found = database.observe(Query(unit(2 * vectors[5] + vectors[40]), turned))
    np.testing.assert_allclose(
        found.poses[0], (400, 0, -math.atan(2 * PATCH_PX / FOCAL_PX)), atol=0.02
    )
    right, wrong_way = found.scores_at(found.poses[0] + [(0, 0, 0), (0, 0, 0.6)])
    assert right > wrong_way + 1

    query, pose = Query(-vectors[40], views[40]), np.array([[400.0, 0, 0]])
    assert (
        database.observe(query).scores_at(pose)
        < 0
        < database.observe(query, pose[0]).scores_at(pose)
    )


def test_a_place_that_was_recorded_many_times_still_stands_out():
    rng = RNG(0)
    views, vectors = unit(rng.normal(size=(40, 6, 8, 128))), unit(rng.normal(size=(40, 128)))
    arrays = keyframe_arrays(views.repeat(32, axis=0), vectors.repeat(32, axis=0))
    arrays["poses"] = np.outer(np.arange(40).repeat(32), (10.0, 0, 0))
    found = PlaceDatabase.of_keyframes(arrays).observe(Query(vectors[20], views[20]))
    assert (
        found.log_likelihoods(found.scores_at(np.array([[200.0, 0, 0]])), found.rival_score()) > 10
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rows", lambda rows: rows + 1),
        ("start", lambda start: start[::-1].copy()),
        ("poses", lambda poses: poses * np.nan),
        ("sequence", lambda sequence: sequence[1:]),
        ("vectors", lambda vectors: vectors[:, :64]),
        ("patches", lambda patches: patches[1:]),
        ("grids", lambda grids: 0 * grids),
    ],
)
def test_a_stored_map_whose_parts_do_not_fit_is_refused(name, change):
    arrays = keyframe_arrays(RNG(0).normal(size=(5, 4, 4, 128)), RNG(0).normal(size=(5, 128)))
    with pytest.raises(ValueError, match="do not fit"):
        PlaceDatabase.of_keyframes(arrays | {name: change(arrays[name])})
