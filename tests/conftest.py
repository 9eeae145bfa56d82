import os
import shlex
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

from citynav.city.build import build_invented_city
from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.landmarks import place_landmarks
from citynav.city.sources.nodes_links import read_graph
from citynav.city.sources.town import generate_town
from citynav.city.store import open_city, write_city
from citynav.cli.main import main
from citynav.errors import CitynavError
from citynav.learning.in_process import train_in_process
from citynav.learning.runs.preparation import prepare_run
from citynav.machine import keep_large_blocks
from citynav.perception.published import published_weights


def claim_ros_domain():
    """One that no other pytest process on this machine has, for as long as the lock lives."""
    for domain in range(20, 100):
        lock = FileLock(Path(tempfile.gettempdir()) / f"citynav-test-domain-{domain}.lock")
        with suppress(OSError):
            lock.acquire(blocking=False)
            return str(domain), lock
    raise RuntimeError("other tests hold every ROS domain")


os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"  # as Humble always does
os.environ["ROS_DOMAIN_ID"], _domain_lock = claim_ros_domain()

keep_large_blocks()
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_state_home(tmp_path_factory):
    """For the nodes that fixtures of a wider scope than one test start."""
    folder = tmp_path_factory.mktemp("state")
    os.environ["XDG_STATE_HOME"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def state_home(shared_state_home, monkeypatch):
    """So that what one test's robot remembers reaches no other test, nor the user's robot."""
    folder = shared_state_home / uuid.uuid4().hex
    folder.mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session", autouse=True)
def made_once(tmp_path_factory):
    """Gives the folder of that name, having had `make` fill it unless another worker has."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["CITYNAV_CACHE"] = str(root / "cache")

    def folder(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def town(made_once):
    graph, river = generate_town(200, seed=3)
    return open_city(made_once("town", lambda out: build_invented_city(out, graph, 3, river)))


@pytest.fixture(scope="session")
def village(tmp_path_factory):
    graph, river = generate_town(120, seed=4)
    return build_invented_city(tmp_path_factory.mktemp("cities") / "village", graph, 4, river)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def manhattan(real_data):
    return read_graph(real_data / "manhattan")


@pytest.fixture(scope="session")
def make_graph():
    """Builds a graph from positions in metres; without `links`, one street through them all."""

    def make(xy_m, links=None):
        xy_m = np.array(xy_m, float)
        links = [(i, i + 1) for i in range(len(xy_m) - 1)] if links is None else links
        lat_deg, lng_deg = LocalFrame(0.0, 0.0).to_lat_lng(xy_m)
        ids = np.array([f"p{i}" for i in range(len(xy_m))])
        return StreetGraph(ids, lat_deg, lng_deg, np.zeros(len(ids)), undirected_edges(links))

    return make


@pytest.fixture
def make_city(tmp_path, make_graph):
    """Builds a city with blank panoramas, for tests of rules that do not look."""

    def make(xy_m, links=None):
        graph = make_graph(xy_m, links)
        blank = np.zeros((len(graph), 4, 8, 3), np.uint8)
        return write_city(tmp_path / "plain", graph, place_landmarks(graph), blank, (4, 8, 3))

    return make


@pytest.fixture
def make_visit(tmp_path):
    """Imports a city's `kept` nodes again, with other ids, another order and other headings."""

    def make(city, name, kept=None, paint=lambda panorama: panorama):
        rng, shape = np.random.default_rng(0), city.panoramas.shape[1:]
        nodes = np.arange(len(city.graph)) if kept is None else np.flatnonzero(kept)
        part, order = city.graph.subgraph(nodes), rng.permutation(len(nodes))
        columns = rng.integers(shape[1], size=len(nodes))
        graph = StreetGraph(
            np.array([f"v{i}" for i in range(len(nodes))]),
            part.lat_deg[order],
            part.lng_deg[order],
            (part.heading_deg[order] - columns * 360 / shape[1]) % 360,
            undirected_edges(np.argsort(order)[part.edges].tolist()),
        )
        turned = zip(nodes[order], columns, strict=True)
        panoramas = (paint(np.roll(city.panoramas[n], by, axis=1)) for n, by in turned)
        return write_city(tmp_path / name, graph, city.landmarks, panoramas, shape).path

    return make


@pytest.fixture
def make_recorded(tmp_path):
    """A city as a forward camera of 70 by 43 degrees saw it: a visit for each of `facing_deg`.

    Each is a bearing, or one for each node, with NaN where that visit has no picture.
    """

    def write(folder, city, facing_deg, **options):
        facing_deg = np.broadcast_to(facing_deg, len(city.graph))
        nodes, (height, width, _) = np.flatnonzero(~np.isnan(facing_deg)), city.panoramas.shape[1:]
        graph, facing_deg = city.graph.subgraph(nodes), facing_deg[nodes, None]
        columns_deg = graph.heading_deg[:, None] + (np.arange(width) + 0.5) * 360 / width - 180
        shown = abs(wrap_deg(columns_deg - facing_deg)) <= 35
        half = round(width * 21.5 / 360)
        rows = np.arange(height).clip(height // 2 - half, height // 2 + half - 1)
        pictures = city.panoramas[nodes][:, rows] * shown[:, None, :, None]
        seen = np.uint8(43) * (abs(wrap_deg(np.arange(128) * 360 / 128 - facing_deg)) <= 35)
        shape = pictures.shape[1:]
        return write_city(folder, graph, city.landmarks, pictures, shape, seen=seen, **options)

    def make(city, first_deg, *later_deg):
        def add_visits(draft):
            for number, facing_deg in enumerate(later_deg, 2):
                write(draft / "visits" / str(number), city, facing_deg)

        return write(tmp_path / "recorded", city, first_deg, add_to=add_visits)

    return make


@pytest.fixture
def lane(tmp_path, make_graph):
    """A street of 31 nodes that runs east, with whole panoramas of coloured blocks."""
    graph = make_graph([(10 * node, 0) for node in range(31)])
    blocks = np.random.default_rng(0).integers(20, 256, (31, 24, 32, 3), np.uint8)
    pictures = blocks.repeat(4, axis=1).repeat(16, axis=2)
    return write_city(tmp_path / "lane", graph, place_landmarks(graph), pictures, (96, 512, 3))


@pytest.fixture(scope="session")
def small():
    """Settings that make an update quick, with no features to compute first."""
    return [
        "world.agents=8",
        "learner.unroll_steps=5",
        "survey.batch_views=32",
        "actor_groups=1",
        "network.encoder=paper",
    ]


@pytest.fixture(scope="session")
def run_once(made_once):
    def folder(name, *arguments, **options):
        return made_once(
            name, lambda out: train_in_process(prepare_run(out, *arguments, **options))
        )

    return folder


@pytest.fixture(scope="session")
def trained_run(town, run_once):
    """An agent that has had about twenty seconds of the default preset, from a fixed seed."""
    settings = [
        "network.encoder=paper",
        "world.agents=32",
        "survey.batch_views=64",
        "survey.share=0.4",
    ]
    return run_once("run", None, settings, cities=[str(town.path)], steps=40_000)


@pytest.fixture(scope="session")
def resnet_weights():
    try:
        return published_weights("resnet18")
    except CitynavError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def pretrained(small, resnet_weights):
    """`small`, with the encoder that the presets choose."""
    return small[:-1]


@pytest.fixture(scope="session")
def pretrained_run(town, run_once, resnet_weights):
    settings = ["world.agents=32", "survey.batch_views=64"]
    return run_once("pretrained", None, settings, cities=[str(town.path)], steps=40_000)


@pytest.fixture(scope="session")
def mapped_run(town, made_once, resnet_weights):
    return made_once("mapped", lambda out: prepare_run(out, "mapped", cities=[str(town.path)]))


@pytest.fixture(scope="session")
def night(made_once):
    """`town` after dark."""
    graph, river = generate_town(200, seed=3)
    return open_city(made_once("night", lambda out: build_invented_city(out, graph, 3, river, 4)))


@pytest.fixture
def brief_extraction(monkeypatch, tmp_path):
    """Few changed views, kept apart from the other tests' features."""
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("citynav.perception.extraction._FIT_VIEWS", 256)
    monkeypatch.setattr("citynav.perception.extraction._ERROR_VIEWS", 128)


@pytest.fixture(scope="session")
def grid_run(run_once):
    return run_once("grid", "gridworld", steps=30_000)


@pytest.fixture(scope="session")
def robot_run(town, small, run_once):
    """Hardly trained."""
    return run_once("robot", "robot", small, cities=[str(town.path)], steps=80)


@pytest.fixture(scope="session")
def board_run(run_once):
    """Hardly trained."""
    return run_once("board", "gridworld", steps=1)


@pytest.fixture(scope="session")
def citynav():
    """Runs the command in a process of its own."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "citynav.cli", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=240)
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `citynav` in this process and in a scratch folder; gives status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["citynav", *shlex.split(line)])
        try:
            status = main() or 0
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run
