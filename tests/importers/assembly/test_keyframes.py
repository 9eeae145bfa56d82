import json

import numpy as np
import pytest

from citynav.city.cameras.patches import Lens, Photograph, Tilt
from citynav.city.cameras.pictures import WHOLE
from citynav.city.geodesy import wrap_deg
from citynav.city.integrity import checksum
from citynav.city.keyframes import KeyframePoses, Keyframes, Packed, write_keyframes
from citynav.city.store import open_city, verify_city
from citynav.errors import CitynavError


def places_m(city, visit=1):
    poses = open_city([city.path, *city.visit_folders][visit - 1]).keyframes().poses
    return city.graph.frame.to_xy_m(poses.lat_deg, poses.lng_deg)


def test_a_flat_camera_keeps_pictures_between_the_nodes_and_a_sphere_only_at_them(studio):
    path_m = studio.line((0, 0), (100, 0), 0.5)
    flat = studio.city(studio.recording(path_m, span_deg=70))
    assert len(flat.graph) == 11 and max(studio.decoded.values()) == 1 == studio.calls
    np.testing.assert_allclose(places_m(flat)[:, 0], np.arange(-50, 51, 2.5), atol=0.01)
    sphere = studio.city(studio.recording(path_m, true_deg=10, name="b"), heading="recorded")
    np.testing.assert_allclose(places_m(sphere), sphere.graph.xy_m, atol=0.01)
    poses = sphere.keyframes().poses
    assert np.allclose(poses.bearing_deg, 10) and np.allclose(poses.ahead_deg, 90)


@pytest.mark.parametrize(
    ("told", "options", "expected_deg"),
    [
        (lambda told: told + np.arange(41) % 3, {}, 90 + np.arange(41) % 3),
        (lambda told: told * np.nan, {}, 90),
        (lambda told: np.where(np.arange(41) == 17, 250, told), {}, 90),
        (lambda told: told, {"heading_offset": 20}, 110),
    ],
)
def test_they_get_the_corrections_that_the_nodes_get(studio, told, options, expected_deg):
    path_m = studio.line((0, 0), (100, 0), 2.5)
    recording = studio.recording(path_m, told_deg=told(np.full(41, 90.0)), span_deg=70)
    found_deg = studio.city(recording, **options).keyframes().poses.bearing_deg
    assert abs(wrap_deg(found_deg - expected_deg)).max() < 0.1


def test_each_visit_has_its_own_and_a_region_only_those_within_it(studio):
    first, second = (
        studio.recording(studio.line((0, north_m), (200, north_m), 2.5), name=name, span_deg=70)
        for name, north_m in (("a", 0), ("b", 0.5))
    )
    city = studio.city(first, second, cut=lambda graph: graph.subgraph(np.arange(8)))
    own, again = places_m(city), places_m(city, 2)
    assert 28 <= len(own) == len(again) <= 33 and np.ptp(own[:, 0]) < 80
    assert np.ptp(own[:, 1]) < 0.01


def test_pictures_of_a_turn_on_the_spot_keep_their_own_bearings_beside_a_noisy_compass(studio):
    path_m = np.insert(studio.line((0, 0), (200, 0), 2.5), 41, [(100, 0)] * 2, axis=0)
    true_deg = np.insert(np.full(81, 90.0), 41, [180, 270])
    told_deg = np.random.default_rng(0).normal(true_deg, 10)
    city = studio.city(studio.recording(path_m, true_deg, told_deg, span_deg=70))
    assert abs(wrap_deg(city.keyframes().poses.bearing_deg - true_deg)).max() < 35


def test_an_unordered_repeat_stays_out_of_the_first_visit(studio):
    first = studio.recording(studio.line((0, 0), (100, 0), 2.5), span_deg=70)
    path_m = np.random.default_rng(0).permutation(studio.line((0, 0.5), (200, 0.5), 2.5))
    second = studio.recording(path_m, name="b", span_deg=70, time_s=np.nan)
    city = studio.city(first, second)
    own, again = (places_m(city, visit) - city.graph.xy_m[0] for visit in (1, 2))
    assert own[own[:, 1] > 0.25, 0].min() > 100 and (again[:, 1] > 0.25).all()
    assert len(again) >= 41 and again[:, 0].max() < 115


def test_a_damaged_keyframe_gives_way_to_the_next_picture(studio):
    recording = studio.recording(studio.line((0, 0), (1, 0), 0.5), damaged=[0], span_deg=70)
    assert len(studio.city(recording).keyframes()) == 1


def test_they_are_stored_whole_with_their_lens_and_no_finer_than_is_needed(tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 255, 4000)[:, None], (2000, 4000, 3)).astype(np.uint8)
    fisheye = Lens(400, 200, (100.0, 0, 199, 0, 100, 99, 0, 0, 1), "equidistant", (0.1, 0, 0, 0))
    given = [
        Photograph(ramp, Lens.ideal(4000, 2000, 90), Tilt(3, -2)),
        Photograph(ramp[::10, ::10].copy(), fisheye),
        Photograph(ramp, WHOLE),
    ]
    poses = KeyframePoses(*np.zeros((4, 3)), np.arange(3))
    write_keyframes(tmp_path, poses, map(Packed.of, given))
    stored = Keyframes(tmp_path)
    for index, width_px in enumerate((500, 400, 1570)):
        rgb, *camera = stored[index]
        assert rgb.shape == (width_px // 2, width_px, 3) and camera == list(given[index][1:])
        np.testing.assert_allclose(rgb[9, :, 0], np.linspace(0, 255, width_px), atol=3)


@pytest.fixture
def recorded(studio):
    return studio.city(studio.recording(studio.line((0, 0), (50, 0), 2.5), span_deg=70))


@pytest.mark.parametrize("name", ["keyframes.npy", "keyframes.npz"])
def test_a_file_that_is_damaged_or_missing_is_named(recorded, name):
    with (recorded.path / name).open("r+b") as file:
        file.seek(300)
        file.write(b"damage")
    with pytest.raises(CitynavError, match=f"{name} is damaged"):
        verify_city(open_city(recorded.path))
    (recorded.path / name).unlink()
    with pytest.raises(CitynavError, match=f"{name}: no such file"):
        open_city(recorded.path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("starts", lambda starts: starts + 1),
        ("starts", lambda starts: np.r_[0, starts[1] + 9, starts[2:]]),
        ("camera", lambda camera: camera + 1),
        ("lat_deg", lambda lat_deg: lat_deg * np.nan),
        ("sequence", lambda sequence: sequence[1:]),
        ("optics", lambda _: np.array(["[0, 0, 0, 1]"])),
        ("optics", lambda _: np.array(['[9, 9, [1], "", []]'])),
    ],
)
def test_a_table_that_does_not_fit_is_refused(recorded, name, change):
    path, manifest = recorded.path / "keyframes.npz", recorded.path / "city.json"
    arrays, told = dict(np.load(path)), json.loads(manifest.read_text())
    np.savez(path, **arrays | {name: change(arrays[name])})
    told["checksums"][path.name] = checksum(path)
    manifest.write_text(json.dumps(told))
    with pytest.raises(CitynavError, match=r"keyframes\.np. is damaged"):
        open_city(recorded.path).keyframes()[1]
