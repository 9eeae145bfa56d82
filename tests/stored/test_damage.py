"""Damage, and sizes that are too large, are refused with the name of their file."""

import io
import json
import os
import resource
import signal
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from citynav.agents.checkpoint import list_checkpoints, load_checkpoint, save_checkpoint
from citynav.agents.weights import Weights
from citynav.city.store import open_city, write_city
from citynav.errors import CitynavError
from citynav.evaluation.trials import Plan, _trial
from citynav.learning.feature_store import _cached
from citynav.learning.monitor import Monitor
from citynav.learning.run import Progress, open_run
from citynav.learning.trainer import Trainer

KINDS = ["paper", "board", "routed", "mapped"]


def blank_tail(path):
    size = path.stat().st_size
    os.truncate(path, size // 10)
    os.truncate(path, size)


def flip_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def edit(path, **changes):
    with np.load(path) as stored:
        arrays = dict(stored)
    np.savez(path, **arrays | {name: change(arrays[name]) for name, change in changes.items()})


@contextmanager
def refused_in_little_memory(match):
    tracemalloc.start()
    try:
        with pytest.raises(CitynavError, match=match):
            yield
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    "name", ["graph.npz", "panoramas.npy", "seen.npy", "visits/2/panoramas.npy"]
)
def test_a_citys_file_that_ends_in_zeros_is_named(city, strip_checksums, name, is_old):
    if is_old:
        strip_checksums((city / name).parent)
        open_city(city)
    blank_tail(path := city / name)
    with pytest.raises(CitynavError, match=f"{path.parent}.*{path.name}"):
        open_city(city)


def test_an_edited_graph_or_scene_is_named(city, strip_checksums):
    edit(city / "scene.npz", walls=lambda walls: walls + 1)
    with pytest.raises(CitynavError, match=r"scene\.npz is damaged"):
        open_city(city)
    edit(city / "graph.npz", edges=lambda edges: edges[1:])
    with pytest.raises(CitynavError, match=r"graph\.npz is damaged"):
        open_city(city)
    strip_checksums(city)
    with pytest.raises(CitynavError, match=r"graph\.npz.* do not match the fingerprint"):
        open_city(city)


def test_city_info_finds_the_bit_that_opening_misses(lane, command):
    assert command(f"city info {lane.path}")[0] == 0
    flip_bit(lane.path / "panoramas.npy", lane.panoramas[0].size + 20_000)
    open_city(lane.path)
    status, _, errors = command(f"city info {lane.path}")
    assert status == 1 and "panoramas.npy is damaged" in errors


def test_fingerprints_stay_as_they_were(tmp_path, make_graph):
    graph = make_graph([(0, 0)] * 40)
    pictures = np.arange(40 * 96).astype(np.uint8).reshape(40, 4, 8, 3)
    more = {"day": 2, "seen": np.full((40, 128), 7, np.uint8)}
    city = write_city(tmp_path / "city", graph, np.zeros((1, 2)), pictures, (4, 8, 3), **more)
    assert city.fingerprint == "8a0801e34e70fe32"


@pytest.mark.parametrize("key", ["fingerprint", "portable_fingerprint"])
def test_a_changed_fingerprint_is_noticed(city, key):
    manifest = json.loads((path := city / "city.json").read_text())
    path.write_text(json.dumps(manifest | {key: "0" * 16}))
    with pytest.raises(CitynavError, match="do not match the fingerprint"):
        open_city(city)


@pytest.mark.parametrize(
    ("file", "name", "change", "cause"),
    [
        ("graph", "landmarks", lambda each: each[:0], "it has 0 landmarks"),
        ("graph", "landmarks", lambda each: each.repeat(300, axis=0), "it has 2,400 landmarks"),
        ("graph", "landmarks", np.ravel, "landmarks has shape"),
        ("graph", "landmarks", lambda each: each * np.nan, "landmarks is not finite"),
        ("graph", "lat_deg", lambda each: each * np.nan, "lat_deg is not finite"),
        ("graph", "lng_deg", lambda each: each * 1000, "its nodes span more than the 100 km"),
        ("graph", "edges", lambda each: each + 1, "edges names a row that is not there"),
        ("scene", "junctions", lambda each: each.astype(int), "junctions cannot be of type"),
        ("scene", "walls", lambda each: each * np.nan, "walls is not finite"),
        ("scene", "walls", lambda each: each * [1, 1, 20_000, 1], "its lines are longer"),
    ],
)
def test_arrays_that_make_no_sense_are_named(city, strip_checksums, file, name, change, cause):
    edit(city / f"{file}.npz", **{name: change})
    strip_checksums(city, refingerprint=True)
    with pytest.raises(CitynavError, match=f"{file}.npz is damaged: {cause}"):
        open_city(city).scene()


def npy_header(descr, shape):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "copies", "compression", "cause"),
    [
        (npy_header("<f8", (10**9,)), 1, zipfile.ZIP_STORED, "not of the size"),
        (npy_header("<U0", (10**12,)), 1, zipfile.ZIP_STORED, "neither numbers nor text"),
        (npy_header("|O", (0,)), 1, zipfile.ZIP_STORED, "neither numbers nor text"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", 1, zipfile.ZIP_STORED, "version 1.0"),
        (npy_header("|u1", (999,)) + bytes(999), 1, zipfile.ZIP_DEFLATED, "compressed"),
        (npy_header("|u1", (0,)), 200, zipfile.ZIP_STORED, "too many arrays"),
    ],
    ids=["long", "empty texts", "pickle", "long header", "bomb", "many"],
)
def test_an_archives_claims_are_not_believed(city, data, copies, compression, cause):
    with zipfile.ZipFile(city / "graph.npz", "w", compression) as archive:
        for number in range(copies):
            archive.writestr(f"{number}.npy", data)
    with refused_in_little_memory(f"graph.npz is damaged: .*{cause}"):
        open_city(city)


def test_panoramas_that_are_too_large_are_not_read(city):
    (path := city / "panoramas.npy").write_bytes(header := npy_header("|u1", (40, 9000, 9000, 3)))
    os.truncate(path, len(header) + 40 * 9000 * 9000 * 3)
    with refused_in_little_memory("panoramas.npy is damaged: .* larger than the 4096x2048"):
        open_city(city)


@pytest.mark.parametrize("name", ["city.json", "street_names.json", "graph.npz", "scene.npz"])
def test_a_huge_file_is_not_read(city, name):
    os.truncate(city / name, 2**33)
    with refused_in_little_memory(f"{name} is damaged: it is larger than"):
        open_city(city)


@pytest.mark.parametrize(("count", "cause"), [(10**6, "nested too deeply"), (10**7, "2,000,000")])
def test_json_of_too_many_values_is_refused(city, count, cause):
    (city / "city.json").write_text("[" * count)
    with refused_in_little_memory(f"city.json is damaged: .*{cause}"):
        open_city(city)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_that_ends_in_zeros_is_named(checkpoints, tmp_path, kind):
    (old := tmp_path / "old").write_bytes(checkpoints[kind].to_bytes())
    save_checkpoint(tmp_path, checkpoints[kind])
    for path, cause in [(old, ""), (*list_checkpoints(tmp_path), "it does not match its checksum")]:
        load_checkpoint(path)
        blank_tail(path)
        with pytest.raises(CitynavError, match=f"{path} is damaged: {cause}"):
            load_checkpoint(path)


def test_the_checksum_covers_the_metadata(checkpoints, tmp_path):
    save_checkpoint(tmp_path, checkpoints["board"])
    [path] = list_checkpoints(tmp_path)
    flip_bit(path, path.read_bytes().index(b'updates\\": 0') + 11)
    with pytest.raises(CitynavError, match="does not match its checksum"):
        load_checkpoint(path)


@pytest.fixture
def load(tmp_path):
    def written(tensors, metadata):
        (tmp_path / "agent").write_bytes(Weights(tensors, metadata).to_bytes())
        return load_checkpoint(tmp_path / "agent")

    return written


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("paper", {"goal_sizes": [30_000]}),
        ("paper", {"goal_sizes": [8] * 100_000}),
        ("paper", {"junk": [0] * 200_000}),
        ("paper", {"view": {"size_px": 30_000}}),
        ("routed", {"network": {"encoder": "resnet18", "perceptron_width": 10**8}}),
        ("board", {"board": {"relative_state_width": 256}}),
    ],
)
def test_no_network_is_built_for_sizes_that_the_file_lacks(
    checkpoints, load, monkeypatch, kind, change
):
    monkeypatch.setattr(Weights, "build_network", lambda _: pytest.fail("it was built"))
    with pytest.raises(CitynavError, match="agent is damaged"):
        load(checkpoints[kind].tensors, checkpoints[kind].metadata | change)


@pytest.mark.parametrize(("size", "cause"), [(2**31, "header describes"), (2**33, "larger than")])
def test_a_huge_checkpoint_is_not_read(board, size, cause):
    os.truncate(list_checkpoints(board)[-1], size)
    with refused_in_little_memory(f"safetensors is damaged: .*{cause}"):
        open_run(board)


def test_each_key_of_the_metadata_is_checked(checkpoints, load):
    tensors, whole = checkpoints["paper"].tensors, checkpoints["paper"].metadata
    for key in whole:
        faulty = [whole | {key: "text"}]
        faulty += [{k: v for k, v in whole.items() if k != key}] * (key != "view")
        for metadata in faulty:
            with pytest.raises(CitynavError, match=f"agent is damaged: .*{key}"):
                load(tensors, metadata)


def test_a_stored_nan_is_named(checkpoints, load):
    weights, nan = checkpoints["paper"], {"network.value.bias": torch.tensor([torch.nan])}
    with pytest.raises(CitynavError, match=r"agent is damaged: network\.value\.bias is not finite"):
        load(weights.tensors | nan, weights.metadata)


def test_running_averages_of_another_size_never_reach_the_optimiser(board):
    weights = load_checkpoint(board)
    weights.tensors["optimisers.learner.0.exp_avg"] = torch.ones(1)
    save_checkpoint(board, weights)
    with pytest.raises(CitynavError, match="does not fit the checkpoint"):
        Trainer(open_run(board), torch.device("cpu"))


def test_another_runs_checkpoint_is_refused(board, checkpoints):
    save_checkpoint(board, checkpoints["paper"])
    with pytest.raises(CitynavError, match=r"config\.yaml does not fit the checkpoint"):
        open_run(board)


def test_a_checkpoint_that_could_not_be_found_again_is_not_written(board):
    list_checkpoints(board)[-1].rename(board / "checkpoints" / "99999999.safetensors")
    with pytest.raises(CitynavError, match="has the last possible number"):
        save_checkpoint(board, load_checkpoint(board))


@pytest.mark.parametrize("damage", [blank_tail, lambda path: os.truncate(path, 5000)])
def test_a_damaged_cache_is_made_again(checkpoints, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path))
    whole = (path := _cached("features", [], checkpoints["board"].to_bytes)).read_bytes()
    assert _cached("features", [], lambda: pytest.fail("it was made twice")) == path
    damage(path)
    assert _cached("features", [], checkpoints["board"].to_bytes).read_bytes() == whole


@pytest.mark.parametrize("scores", [[], {}, {"goal_reward": "high"}])
def test_an_experiments_damaged_scores_are_named(tmp_path, scores):
    plan = Plan.model_construct(out=tmp_path)
    (folder := plan.folder("citynav", 0)).mkdir(parents=True)
    (folder / "scores.json").write_text(json.dumps(scores))
    with pytest.raises(CitynavError, match=r"scores\.json is damaged"):
        _trial(None, plan, "citynav", 0, None)


def test_a_log_that_cannot_grow_is_named(tmp_path):
    monitor = Monitor(tmp_path / "tensorboard", Progress(), 0, quiet=True)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (60, limit[1]))
    try:
        with pytest.raises(CitynavError, match=r"tfevents[.\d]+: File too large"):
            monitor.record({"train/goal_reward": 1.0}, 0)
            monitor.write()
        monitor.close(0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
