import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from citynav.city.build import build_invented_city
from citynav.city.graph import street_names
from citynav.city.places import place_landmarks
from citynav.city.store import open_city, write_city
from citynav.errors import CitynavError

NAMES = ["Rue Émile", "", "=A\t|\n", "Rue Émile"]


def test_photographs_come_back_as_written(tmp_path, make_graph):
    graph = make_graph([(0, 0), (10, 0)])
    panoramas = np.random.default_rng(0).integers(0, 256, (2, 8, 16, 3), np.uint8)
    city = write_city(tmp_path / "city", graph, np.zeros((1, 2)), panoramas, (8, 16, 3))
    np.testing.assert_array_equal(city.panoramas, panoramas)
    assert (city.imagery, city.scene(), city.graph.ids.tolist()) == ("photo", None, ["p0", "p1"])


@pytest.mark.parametrize("day", [-1, 1.5, "night", True])
def test_a_day_that_is_none_is_refused(make_city, day):
    path = make_city([(0, 0), (10, 0)]).path / "city.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"day": day}))
    with pytest.raises(CitynavError, match=r"city\.json.*its day"):
        open_city(path.parent)


@pytest.mark.parametrize(
    ("key", "value"),
    [("imagery", "film"), ("fingerprint", "abc"), ("credit", 1), ("visits", 17), ("checksums", [])],
)
def test_a_wrong_value_in_the_description_is_named(make_city, key, value):
    path = make_city([(0, 0), (10, 0)]).path / "city.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(CitynavError, match=rf"city\.json is damaged: its {key}"):
        open_city(path.parent)


def test_a_credit_is_made_printable(make_city):
    path = make_city([(0, 0), (10, 0)]).path / "city.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"credit": "a\x1bb\ud800c"}))
    assert open_city(path.parent).credit == "a b c"


def test_views_are_cut_from_the_shared_map_without_a_copy(town):
    assert isinstance(town.panoramas, np.memmap)
    assert not town.panoramas.flags.writeable
    assert np.shares_memory(town._projector._columns, town.panoramas)


def test_an_interrupted_write_leaves_nothing(tmp_path, make_graph):
    def panoramas():
        yield np.zeros((8, 16, 3), np.uint8)
        raise KeyboardInterrupt

    graph = make_graph([(0, 0), (10, 0)])
    with pytest.raises(KeyboardInterrupt):
        write_city(tmp_path / "city", graph, np.zeros((1, 2)), panoramas(), (8, 16, 3))
    assert list(tmp_path.iterdir()) == []


def test_other_files_are_never_overwritten(tmp_path, make_graph):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(CitynavError, match="already exists"):
        build_invented_city(tmp_path, make_graph([(0, 0), (10, 0)]))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_files_that_arrive_during_a_write_are_left_alone(tmp_path, make_graph):
    def panoramas():
        yield np.zeros((8, 16, 3), np.uint8)
        (tmp_path / "thesis.tex").write_text("years of work")

    with pytest.raises(CitynavError, match="already exists"):
        write_city(tmp_path, make_graph([(0, 0)]), np.zeros((1, 2)), panoramas(), (8, 16, 3))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_city_too_large_for_the_disk_is_refused_unrendered(tmp_path, make_graph):
    with pytest.raises(CitynavError, match=r"needs 3000000\.0 GB"):
        write_city(tmp_path / "city", make_graph([(0, 0)]), np.zeros((1, 2)), [], (10**7, 10**8, 3))


def test_a_stray_coordinate_is_named(tmp_path, make_graph):
    with pytest.raises(CitynavError, match="position of node p2"):
        build_invented_city(tmp_path / "city", make_graph([(0, 0), (10, 0), (5e6, 0)]))


@pytest.mark.parametrize("name", ["city.json", "graph.npz", "panoramas.npy", "scene.npz"])
def test_a_truncated_or_missing_file_is_named(town, tmp_path, name):
    panoramas = np.zeros((len(town.graph), 4, 8, 3), np.uint8)
    write_city(tmp_path / "city", town.graph, town.landmarks, panoramas, (4, 8, 3), town.scene())
    size = (path := tmp_path / "city" / name).stat().st_size
    for kept in [size - 2, size - 30, *range(size - 31, 0, -size // 10), 3, 0]:
        os.truncate(path, kept)
        with pytest.raises(CitynavError, match=f"{name} is damaged"):
            open_city(path.parent).scene()
    path.unlink()
    with pytest.raises(CitynavError, match=name):
        open_city(path.parent).scene()


def test_a_newer_format_is_refused(town, tmp_path):
    path = shutil.copytree(town.path, tmp_path / "city") / "city.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CitynavError, match="format version 99"):
        open_city(path.parent)


def test_every_city_is_format_3_and_knows_what_was_seen(lane, make_recorded):
    recorded = make_recorded(lane, 90, 270)
    manifests = [json.loads((each.path / "city.json").read_text()) for each in (lane, recorded)]
    assert [each["format_version"] for each in manifests] == [3, 3]
    bearing_deg = np.array([90, 110, 130, 270])
    assert recorded.has_seen(np.full(4, 3), bearing_deg).tolist() == [True, True, False, False]
    assert lane.has_seen(np.full(4, 3), bearing_deg).all()


def test_a_processors_rounding_does_not_change_the_fingerprint(tmp_path, make_graph):
    def written(name, **changes):
        graph, blank = replace(plain, **changes), np.zeros((3, 4, 8, 3), np.uint8)
        return write_city(tmp_path / name, graph, place_landmarks(graph), blank, (4, 8, 3))

    plain = replace(
        make_graph([(0, 0), (10, 0), (30, 5)]),
        lat_deg=np.array([0, 5e-7, 5e-8]),  # halfway between two decimals
        heading_deg=np.array([0, 12.3455, 90]),
        altitude_m=np.array([0, np.nan, 70.0005]),
    )
    city = written("plain")
    for sign in (-1, 1):
        nudged = {
            name: getattr(plain, name) + sign * 6e-14
            for name in ("lat_deg", "lng_deg", "heading_deg", "altitude_m")
        }
        other = written(f"nudged{sign}", **nudged | {"heading_deg": nudged["heading_deg"] % 360})
        assert other.fingerprint == city.fingerprint and other.fingerprints != city.fingerprints
    for name, change in {"lat_deg": 1e-7, "heading_deg": 0.01, "altitude_m": 0.01}.items():
        other = written(name, **{name: getattr(plain, name) + change})
        assert not other.fingerprints & city.fingerprints


def test_damaged_bearings_and_a_missing_visit_are_named(lane, make_recorded):
    folder = make_recorded(lane, 90, 270).path
    shutil.rmtree(folder / "visits" / "2")
    with pytest.raises(CitynavError, match="visits/2 is missing"):
        open_city(folder)
    for damage in (lambda path: os.truncate(path, 200), lambda path: np.save(path, np.zeros(3))):
        damage(folder / "seen.npy")
        with pytest.raises(CitynavError, match=r"seen\.npy is damaged"):
            open_city(folder)
    (folder / "seen.npy").unlink()
    with pytest.raises(CitynavError, match=r"seen\.npy: no such file"):
        open_city(folder)


@pytest.fixture
def plain(make_city):
    return make_city([(10 * i, 0) for i in range(5)])


@pytest.fixture
def named(plain, tmp_path):
    graph = replace(plain.graph, street_name=street_names(NAMES))
    return write_city(
        tmp_path / "named", graph, plain.landmarks, np.array(plain.panoramas), (4, 8, 3)
    )


def test_names_are_stored_and_change_neither_fingerprint_nor_graph_file(plain, named):
    assert plain.graph.street_name is None and named.graph.street_name.tolist() == NAMES
    assert named.fingerprint == plain.fingerprint
    with np.load(named.path / "graph.npz") as new, np.load(plain.path / "graph.npz") as old:
        assert new.files == old.files


def test_names_survive_a_cut(named):
    assert named.graph.subgraph([2, 3, 4]).street_name.tolist() == NAMES[2:]


@pytest.mark.parametrize("text", ['{"Elm": [4]}', '{"Elm": [-1]}', '{"Elm": 1}', "[]", '{"El'])
def test_damaged_names_are_refused(named, text):
    (named.path / "street_names.json").write_text(text)
    with pytest.raises(CitynavError, match=r"street_names\.json is damaged"):
        open_city(named.path)
