import json
import shutil

import numpy as np
import pytest

from citynav.city.paths.registration import register
from citynav.city.store import open_city
from citynav.errors import CitynavError

FILES = ["keyframes.npz", "keyframes.npy", "points.npz"]


@pytest.fixture
def copy(taught, tmp_path):
    return shutil.copytree(taught.path, tmp_path / "city")


def drop_checksums(city):
    manifest = json.loads((city / "city.json").read_text())
    (city / "city.json").write_text(json.dumps(manifest | {"checksums": {}}))


def test_stored_keyframes_register_against_the_next_ones(taught):
    paths = taught.paths()
    for index in (5, 15, len(paths) - 8):
        step_m = np.hypot(*(paths.poses[index + 1] - paths.poses[index])[:2])
        match = register(paths.reference(index), paths.view(index + 1), np.eye(6)[0] * 0.25)
        np.testing.assert_allclose(match.camera[:2], (step_m, 0), atol=0.08)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "empty", "halved", "flipped"])
def test_a_damaged_file_is_named(copy, command, name, damage):
    data = bytearray((file := copy / "paths" / name).read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[: {"empty": 0, "halved": len(data) // 2}.get(damage)])
    if damage == "missing":
        file.unlink()
    status, _, errors = command(f"city info {copy}")
    assert status == 1 and f"paths/{name}" in errors and errors.count("\n") == 1


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_named_without_checksums_too(copy, name):
    drop_checksums(copy)
    (copy / "paths" / name).write_bytes((copy / "paths" / name).read_bytes()[:-100])
    with pytest.raises(CitynavError, match=f"paths/{name} is damaged"):
        open_city(copy).paths()


def test_a_missing_folder_is_named(copy):
    shutil.rmtree(copy / "paths")
    with pytest.raises(CitynavError, match="paths/"):
        open_city(copy).paths()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("starts", lambda starts: starts[:-1]),
        ("starts", lambda starts: starts[::-1]),
        ("starts", lambda starts: starts.astype(float)),
        ("points", lambda points: points[:, :3]),
        ("points", lambda points: points * np.nan),
        ("camera_m", lambda camera_m: camera_m + 1e9),
    ],
)
def test_points_that_do_not_fit_are_refused(copy, name, change):
    drop_checksums(copy)
    with np.load(file := copy / "paths/points.npz") as stored:
        arrays = dict(stored)
    np.savez(file, **arrays | {name: change(arrays[name])})
    with pytest.raises(CitynavError, match=r"points\.npz is damaged"):
        open_city(copy).paths()
