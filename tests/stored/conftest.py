"""A tiny city with every kind of file, and a small checkpoint of every kind of agent."""

import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from citynav.agents.mapped import CityMap
from citynav.agents.network import CityNav, NetworkSettings
from citynav.agents.route_table import GoalFeatures, RouteTable
from citynav.agents.weights import DESCRIPTOR, CityRecord, Weights
from citynav.city.integrity import fingerprints
from citynav.city.places import place_landmarks
from citynav.city.projection import ViewSettings
from citynav.city.render.buildings import invent_scene
from citynav.city.store import write_city
from citynav.envs.goals import goal_code
from citynav.envs.grid import Board
from citynav.envs.tasks import TaskSettings
from citynav.learning.run import Progress
from citynav.perception.features import CityFeatures
from citynav.perception.retrieval import ViewMemory, cluster

NODES = 40


@pytest.fixture(scope="session")
def street(tmp_path_factory, make_graph):
    """Not to be changed: `city` is a copy."""
    graph = replace(
        make_graph([(10 * node, node % 2) for node in range(NODES)]),
        altitude_m=np.zeros(NODES),
        in_tunnel=np.zeros(NODES, bool),
        street_name=np.array(["Elm"] * (NODES - 1), object),
    )
    rng, shape = np.random.default_rng(0), (12, 64, 3)

    def write(folder, **more):
        pictures = rng.integers(1, 256, (NODES, *shape), np.uint8)
        seen = rng.integers(1, 60, (NODES, 128), np.uint8)
        return write_city(folder, graph, place_landmarks(graph), pictures, shape, seen=seen, **more)

    return write(
        tmp_path_factory.mktemp("stored") / "street",
        scene=invent_scene(graph, 0, None),
        add_to=lambda draft: write(draft / "visits" / "2"),
    )


@pytest.fixture
def city(street, tmp_path):
    return shutil.copytree(street.path, tmp_path / "city")


@pytest.fixture
def board(board_run, tmp_path):
    return shutil.copytree(board_run, tmp_path / "board")


@pytest.fixture(scope="session")
def strip_checksums():
    """Makes a city like an older one. With `refingerprint`, as if it was written as it is now."""

    def strip(folder, refingerprint=False):
        manifest = json.loads((folder / "city.json").read_text())
        del manifest["checksums"], manifest["sample_checksums"], manifest["portable_fingerprint"]
        if refingerprint:
            with np.load(folder / "graph.npz") as graph:
                columns, seen = (np.load(folder / f"{name}.npy") for name in ("panoramas", "seen"))
                arrays = dict(enumerate(graph.values()))  # unnamed, as damaged ones may not round
                manifest["fingerprint"] = fingerprints(arrays, columns, 0, seen)[0]
        (folder / "city.json").write_text(json.dumps(manifest))

    return strip


@pytest.fixture(scope="session")
def checkpoints(street):
    """By kind. They are untrained, and their pretrained encoder is noise."""
    torch.manual_seed(0)
    task, view = TaskSettings(goal_radius_m=10), ViewSettings(size_px=32)
    metadata = {"format_version": 1, "version": 0, "progress": asdict(Progress())}
    learned = metadata | {"locales": [CityRecord.of(street, task).model_dump(mode="json")]}
    codes = goal_code(street, task).of(np.arange(NODES))
    table = np.random.default_rng(0).integers(-127, 128, (1, NODES, 32, 128), np.int8)
    covered = np.ones((1, NODES), bool)
    features = CityFeatures(table, covered, *[None] * 3, *cluster(table, table.any(axis=-1)))

    def network(board=None, **settings):
        sizes = [2 if board else codes.shape[1]]
        return CityNav(sizes, NetworkSettings(architecture="goalnav", **settings), board, view)

    routed = network(encoder="resnet18", perceptron_width=16, route_table=True)
    for tensor in routed.descriptor.buffers():
        tensor.uniform_(0.01, 0.1)
    views, axes = len(features.rows), torch.rand(codes.shape[1], 4)
    memory = ViewMemory(*map(torch.tensor, features.indexed), torch.ones(views, 48).char())
    goal_features = GoalFeatures(axes[:, 0].clone(), axes, torch.rand(4, 8), torch.rand(8))
    ways, turns = torch.randint(-1, 9, (views, 2)).int(), torch.randint(256, (views, 2)).byte()
    routed.remember([memory], [RouteTable(goal_features, ways, turns, torch.rand(10, 13))])
    layout = {"goal_sizes": routed.goal_sizes, "board": None, "view": view.model_dump()}
    mapped = Weights({}, learned | layout | {"agent": "mapped", "network": {"encoder": "resnet18"}})
    mapped.put(DESCRIPTOR, routed.descriptor.state_dict())
    mapped.put("maps.0.", CityMap.of(street, task, features).tensors())
    return {
        "paper": Weights.of(network(), **learned),
        "board": Weights.of(network(Board()), locales=[], **metadata),
        "routed": Weights.of(routed, **learned),
        "mapped": mapped,
    }
