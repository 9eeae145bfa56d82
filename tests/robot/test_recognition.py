"""A street of `town`, recorded in the sun and recognised by its keyframes on an overcast day."""

import json
import math
import shutil
from contextlib import suppress

import cv2
import numpy as np
import pytest
import torch

import citynav
from citynav.city.cameras.patches import Lens, Photograph, rectified
from citynav.city.cameras.pictures import Cover
from citynav.city.keyframes import KeyframePoses, Packed, write_keyframes
from citynav.city.store import write_city
from citynav.errors import CitynavError
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.perception.mapping import references_of
from citynav.robot.localiser import Localiser
from citynav.robot.odometry import ORIGIN, Pose
from citynav.robot.recognition import KeyframeRecogniser, ViewRecogniser, node_shown, recogniser_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def recogniser(street_run):
    run = open_run(street_run)
    return recogniser_of(run, run.open_cities()[0], CPU)


def test_a_short_street_is_mapped_and_recognised_without_the_cache_or_the_hub(
    command, street_run, record_street, town, tmp_path, monkeypatch
):
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    record_street(tmp_path / "walk", town, np.arange(2, 90, 5))
    found = json.loads(command(f"check {street_run} walk --field-of-view 80 --json --map m.png")[1])
    assert found["within_tolerance"] >= 0.7 and found["recall_at_1"] >= 0.8
    assert found["sure_and_wrong"] == 0
    assert cv2.imread(str(tmp_path / "m-matches.png")).std() > 10
    assert 10 < open_run(street_run).config.task.goal_radius_m < 25


def test_in_other_streets_it_stays_lost(command, street_run, record_street, village, tmp_path):
    record_street(tmp_path / "walk", village, np.arange(2, 90, 5))
    found = json.loads(command(f"check {street_run} walk --field-of-view 80 --json --map m.png")[1])
    assert found["lost"] == 1


def test_a_cameras_noise_is_no_evidence_to_a_robot_that_stands(recogniser, street_camera, village):
    rgb, rng = street_camera(village, 40)[1], np.random.default_rng(0)
    view, localiser = (
        rectified(Photograph(rgb, Lens.ideal(160, 120, 80))),
        Localiser(recogniser.city.graph, recogniser.database),
    )
    noisy = [recogniser.describe(cv2.convertScaleAbs(rng.normal(view, 4))) for _ in range(3)]
    assert [bool(localiser.see(each, ORIGIN)) for each in noisy] == [True, False, False]
    assert localiser.see(recogniser.describe(np.roll(view, 80, axis=1)), Pose(0, 0, 0.4))


def test_a_part_of_a_sphere_is_viewed_at_its_own_middle(tmp_path, lane):
    def add(draft):
        picture = Packed.of(Photograph(np.ones((200, 400, 3), np.uint8), Cover(0, 0.3, 0.4, 0.4)))
        write_keyframes(draft, KeyframePoses(*np.zeros((4, 1)), np.zeros(1, int)), [picture])

    city = write_city(
        tmp_path / "part", lane.graph, lane.landmarks, lane.panoramas, (96, 512, 3), add_to=add
    )
    [reference] = references_of(city, [])
    assert reference.turn_deg == pytest.approx(-108) and reference.view().shape == (196, 266, 3)


@pytest.mark.parametrize("left_deg", [-12, 12])
def test_the_patches_give_the_heading(recogniser, street_camera, town, left_deg):
    pose, rgb = street_camera(town, 30, left_rad=math.radians(left_deg))
    view = rectified(Photograph(rgb, Lens.ideal(*rgb.shape[1::-1], 80)))
    yaw_rad = recogniser.database.observe(recogniser.describe(view)).poses[0, 2]
    assert abs(math.remainder(yaw_rad - pose.yaw_rad, math.tau)) < math.radians(4)


def test_a_photograph_names_its_place_or_is_refused(recogniser, street_camera, town, village):
    graph, off_m = recogniser.city.graph, []
    for along_m in (10, 25, 55, 70):
        pose, rgb = street_camera(town, along_m)
        with suppress(CitynavError):
            node = node_shown(rgb, recogniser)
            shown_m = town.graph.frame.to_xy_m(graph.lat_deg[node], graph.lng_deg[node])
            off_m.append(math.dist(shown_m, pose[:2]))
    assert len(off_m) >= 2 and max(off_m) < 15
    with pytest.raises(CitynavError, match="the photograph looks"):
        node_shown(street_camera(village, 40)[1], recogniser)


@pytest.mark.parametrize("shape", [(84, 85, 3), (0, 14, 3), (210, 266, 3), (28, 28)])
def test_a_view_that_is_not_rectified_is_refused(recogniser, shape):
    with pytest.raises(CitynavError, match="whole patches"):
        recogniser.describe(np.zeros(shape, np.uint8))


def test_a_damaged_map_is_named(street_run, tmp_path):
    run = open_run(shutil.copytree(street_run, tmp_path / "run"))
    [path] = (run.folder / "places").iterdir()
    with path.open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    with pytest.raises(CitynavError, match=f"{path.name} is damaged"):
        recogniser_of(run, run.open_cities()[0], CPU)


@pytest.fixture
def tiny(tmp_path, record_street, town, brief_features, dinov2_weights, resnet_weights):
    """Maps a recording of so many pictures, 6 m apart, and gives its recogniser."""

    def make(pictures, *settings):
        record_street(tmp_path / "walk", town, 6 * np.arange(pictures))
        city = citynav.import_city(tmp_path / "walk", tmp_path / "city", field_of_view=80)
        run = prepare_run(tmp_path / "map", "mapped", settings, cities=[str(city.path)])
        return recogniser_of(run, city, CPU)

    return make


def finds_itself(recogniser, index):
    view = rectified(recogniser.city.keyframes()[index])
    found = recogniser.database.observe(recogniser.describe(view)).poses[0]
    return np.allclose(found, recogniser.database.references.poses[index], atol=0.02)


def test_a_map_of_one_picture_builds(tiny):
    assert finds_itself(tiny(1), 0)


def test_keyframes_beyond_those_that_it_was_fitted_to_are_mapped_too(tiny, monkeypatch):
    monkeypatch.setattr("citynav.perception.mapping._FIT_VIEWS", 3)
    recogniser = tiny(5)
    assert all(finds_itself(recogniser, index) for index in range(5))


def test_without_a_place_model_the_views_from_the_nodes_serve(tiny, tmp_path):
    assert isinstance(tiny(3, "place_model=none"), ViewRecogniser)
    assert not (tmp_path / "map" / "places").exists()


def test_too_many_keyframes_are_refused_at_once(tiny, monkeypatch):
    monkeypatch.setattr("citynav.perception.mapping.MAX_VIEWS", 3)
    with pytest.raises(CitynavError, match="4 views, more than the 3 allowed"):
        tiny(4)


def test_a_users_onnx_model_retrieves_and_is_kept_in_the_run(tiny, tmp_path):
    onnx = pytest.importorskip("onnx")
    (tmp_path / "model").mkdir()
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        colours (float[1, 3, 32, 48] picture) => (float[1, 72] descriptor) {
            pooled = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(picture)
            descriptor = Flatten(pooled)
        }""")
    onnx.save(model, tmp_path / "model" / "Colours.ONNX")
    city = tiny(5, f"place_model={tmp_path / 'model'}").city
    shutil.rmtree(tmp_path / "model")
    recogniser = recogniser_of(open_run(tmp_path / "map"), city, CPU)
    assert isinstance(recogniser, KeyframeRecogniser) and finds_itself(recogniser, 3)
    # It sees only the mean of each block of its own 32 by 48 pixels.
    view = rectified(city.keyframes()[3])
    blurred = (recogniser.describe(each).descriptor for each in (view, cv2.blur(view, (7, 7))))
    assert np.dot(*blurred) > 0.995


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("place_model=missing", "is not an ONNX file"),
        ("place_model=text.onnx", "must be one ONNX file"),
        ("place_weights=.", "place_weights: . has no model.safetensors"),
    ],
)
def test_a_model_that_cannot_serve_leaves_no_run(tiny, tmp_path, monkeypatch, setting, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(CitynavError, match=cause):
        tiny(2, setting)
    assert not (tmp_path / "map").exists()


@pytest.mark.system
def test_a_real_path_is_recognised_in_another_season(command, real_data, dinov2_weights):
    assert command(f"city import {real_data}/park/leaf park --field-of-view 70")[0] == 0
    assert command("train --city park --config mapped --out map")[0] == 0
    found = json.loads(command(f"check map {real_data}/park/snow --field-of-view 70 --json")[1])
    assert found["within_tolerance"] >= 0.85 and found["sure_and_wrong"] <= 0.03
