"""Whatever is done to a stored file, using it succeeds or raises a CitynavError of one line.

CITYNAV_FUZZ_EXAMPLES sets the number of examples in each test. Example N is always the same.
"""

import copy
import json
import os
import random
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import yaml

from citynav.agents.agent import trained_policy
from citynav.agents.checkpoint import list_checkpoints, load_checkpoint, with_checksum
from citynav.agents.weights import Weights
from citynav.city.render.renderer import Renderer
from citynav.city.store import open_city, verify_city
from citynav.city.visits import Coverage, own_visits
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.evaluation.report.figures import learning_curve
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer

EXAMPLES = int(os.environ.get("CITYNAV_FUZZ_EXAMPLES", 20))
CPU = torch.device("cpu")
VALUES = [None, True, 0, -1, 1, 3, 30_000, 10**30, 0.5, 1e300, float("nan"), "", "x\ny", "\ud800"]
VALUES += [
    "auto",
    "mapped",
    "resnet18",
    "goalnav",
    "x" * 5000,
    [],
    [0],
    [[]],
    [1] * 99,
    {},
    {"a": 1},
]
DTYPES = [bool, np.uint8, np.int8, np.int32, np.int64, np.float16, np.float32, np.float64]


def examples():
    return ((number, random.Random(number)) for number in range(EXAMPLES))


@contextmanager
def refused_or_fine(number):
    try:
        yield
    except CitynavError as error:
        assert len(str(error).splitlines()) == 1, f"example {number}"
    except Exception as error:
        raise AssertionError(f"example {number}") from error


def mutated_bytes(rng, data):
    """Headers lie at the start of a file, and a zip's at its end."""
    near = rng.randrange(min(len(data), rng.choice([16, 128, 4096, len(data)])))
    at, length = rng.choice([near, near, len(data) - 1 - near]), rng.choice([1, 1, 4, 64])
    middle = rng.choice([rng.randbytes(length), bytes(length), b"\xff" * length, b"9" * length])
    rest = rng.choice([data[at + length :]] * 5 + [data[at:], b"", bytes(len(data[at + length :]))])
    return data[:at] + middle + rest


def mutated_values(rng, values):
    """A copy in which one value, at any depth, is replaced, removed or repeated."""
    parent = values = copy.deepcopy(values)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list) and rng.random() < 0.75):
            break
        parent = parent[key]
    if (draw := rng.random()) < 0.15:
        del parent[key]
    else:
        parent[key] = [parent[key]] * 2 if draw < 0.2 else rng.choice(VALUES)
    return values


def mutated_array(rng, array):
    def with_odd_numbers():
        changed, odd = array.copy(), rng.choice([0, -1, 89, 10**6, 1e-30, 1e30, np.nan, np.inf])
        changed.flat[rng.choice([rng.randrange(array.size), slice(None)])] = np.array(odd).astype(
            array.dtype
        )
        return changed

    rows = np.atleast_1d(array)
    changes = [rows[:0], rows[:1], rows[1:], rows[::-1], rows[..., 1:], rows[None], rows.T]
    changes += [rows.ravel(), np.concatenate([rows, rows]), np.zeros((), array.dtype)]
    with np.errstate(all="ignore"):
        if array.size and rng.random() < 0.4:
            return with_odd_numbers()
        if rng.random() < 0.3:
            return (
                np.zeros(array.shape)
                if array.dtype.kind == "U"
                else array.astype(rng.choice(DTYPES))
            )
    return rng.choice(changes).copy()


def mutated_arrays(rng, arrays):
    # Each family of names, such as a backbone's layers, is as likely as any other.
    families = {}
    for name in sorted(arrays):
        families.setdefault(name.rstrip("0123456789"), []).append(name)
    name = rng.choice(rng.choice(list(families.values())))
    others = {key: array for key, array in arrays.items() if key != name}
    if (draw := rng.random()) < 0.1:
        return others
    if draw < 0.15:
        return arrays | {f"{name}x": arrays[name]}
    return arrays | {name: mutated_array(rng, arrays[name])}


def mutated_checkpoint(rng, weights):
    """Its bytes, with a checksum that is right, or with none."""
    if (draw := rng.random()) < 0.2:
        return mutated_bytes(rng, weights.to_bytes())
    if draw < 0.5:
        changed = Weights(weights.tensors, mutated_values(rng, weights.metadata))
    else:
        arrays = mutated_arrays(rng, {name: each.numpy() for name, each in weights.tensors.items()})
        changed = Weights({k: torch.tensor(v) for k, v in arrays.items()}, weights.metadata)
    data = changed.to_bytes()
    return b"".join(with_checksum(data)) if rng.random() < 0.5 else data


def use_city(folder):
    verify_city(city := open_city(folder))
    json.dumps(Coverage(city, own_visits(city)).summary(), ensure_ascii=False).encode()
    now = Simulation(city, WorldSettings(agents=2), TaskSettings(goal_radius_m=10), seed=0)
    now.step(np.arange(2))
    now.views()
    if scene := city.scene():
        Renderer(scene).panorama(city.graph.xy_m[0], 0.0, 32, 8)


@pytest.mark.parametrize("how", ["bytes", "values"])
def test_cities(street, city, strip_checksums, how):
    use_city(city)
    files = sorted(path for path in city.rglob("*.*"))
    for number, rng in examples():
        shutil.copytree(street.path, city, dirs_exist_ok=True)
        path = rng.choice([*files, *[city / "graph.npz", city / "scene.npz"] * 3])
        if how == "bytes":
            strip_checksums(path.parent)
            path.write_bytes(mutated_bytes(rng, path.read_bytes()))
        elif path.suffix == ".json":
            path.write_text(json.dumps(mutated_values(rng, json.loads(path.read_text()))))
        elif path.suffix == ".npy":
            np.save(path, array := mutated_array(rng, np.load(path)))
            strip_checksums(path.parent, refingerprint=array.ndim > 1)
        else:
            with np.load(path) as stored:
                arrays = dict(stored)
            np.savez(path, **mutated_arrays(rng, arrays))
            strip_checksums(path.parent, refingerprint=True)
        with refused_or_fine(number):
            use_city(city)


def use_checkpoint(path):
    weights = load_checkpoint(path)
    shape = (weights.board.surroundings_size,) if weights.board else weights.view.shape
    views, goal = np.ones((1, *shape), np.uint8), np.ones((1, weights.metadata["goal_sizes"][-1]))
    trained_policy(weights, CPU, 0).choose(views, goal, np.zeros(1), np.ones(1, bool))


@pytest.mark.parametrize("kind", ["paper", "board", "routed", "mapped"])
def test_checkpoints(checkpoints, tmp_path, kind):
    (path := tmp_path / "checkpoint").write_bytes(checkpoints[kind].to_bytes())
    use_checkpoint(path)
    for number, rng in examples():
        path.write_bytes(mutated_checkpoint(rng, checkpoints[kind]))
        with refused_or_fine(number):
            use_checkpoint(path)


def use_run(folder):
    learning_curve(run := open_run(folder), 0)
    run.progress.finished(run.config)
    for optimiser in Trainer(run, CPU)._optimisers.values():
        for parameter in optimiser.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter)
        optimiser.step()


def test_runs(board):
    use_run(board)
    weights, newest = load_checkpoint(board), list_checkpoints(board)[-1]
    config, log = board / "config.yaml", max(board.glob("tensorboard/*"))
    for number, rng in examples():
        whole = (path := rng.choice([config, config, log, newest])).read_bytes()
        if path == newest:
            path.write_bytes(mutated_checkpoint(rng, weights))
        elif path == config and rng.random() < 0.7:
            path.write_text(yaml.safe_dump(mutated_values(rng, yaml.safe_load(whole))))
        else:
            path.write_bytes(mutated_bytes(rng, whole))
        with refused_or_fine(number):
            use_run(board)
        path.write_bytes(whole)
