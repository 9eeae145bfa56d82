import gc
import os
import shlex
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

import cv2
import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

from citynav.city.build import build_invented_city
from citynav.city.geodesy import LocalFrame, bearing_deg_from_yaw, wrap_deg
from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.places import place_landmarks
from citynav.city.store import open_city, write_city
from citynav.city.town import generate_town
from citynav.cli.main import main
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.importers.importing import import_city
from citynav.importers.nodes_links import read_graph
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run
from citynav.machine import keep_large_blocks
from citynav.perception import extraction
from citynav.perception.backbones import published_weights
from citynav.robot.odometry import Pose
from citynav.robot.routes import Router
from citynav.robot.simulator import SimulatedBase, SimulatorSettings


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
gc.set_threshold(50_000)  # imports and compilers make many objects, and little garbage
extraction._ERROR_VIEWS = 2048  # a quarter: they are a third of the time that small cities take
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs an agent trained to a threshold is a system test."""
    for item in items:
        if {"trained_run", "grid_run"} & {*item.fixturenames}:
            item.add_marker("system")
    # These need no features, so one worker has them to run while another computes those.
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/city", "tests/importers")))


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk through PyTorch and its like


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
def shared_folder(tmp_path_factory):
    """The same for every worker. It holds their cache of features."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["CITYNAV_CACHE"] = os.environ.get("CITYNAV_TEST_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture(scope="session", autouse=True)
def compile_once(shared_folder):
    """A worker waits for the kernel that another is compiling, and then finds it in the cache."""
    compile_kernel = Dispatcher.compile

    def in_turn(kernel, signature):
        if not kernel.py_func.__module__.startswith("citynav"):
            return compile_kernel(kernel, signature)
        name = f"{kernel.py_func.__module__}.{kernel.py_func.__name__}"
        with global_compiler_lock, FileLock(shared_folder / f"{name}.lock", is_singleton=True):
            return compile_kernel(kernel, signature)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dispatcher, "compile", in_turn)
        yield


@pytest.fixture(scope="session")
def made_once(shared_folder):
    """Gives the folder of that name, having had `make` fill it unless another worker has."""

    def folder(name, make):
        with FileLock(shared_folder / f"{name}.lock"):
            if not (shared_folder / name).exists():
                make(shared_folder / name)
        return shared_folder / name

    return folder


@pytest.fixture(scope="session")
def town(made_once):
    def build(out):
        graph, river = generate_town(200, seed=3)
        city = build_invented_city(out, graph, 3, river)
        # A node that had to compile these kernels would look stalled.
        simulation = Simulation(city, WorldSettings(agents=2), TaskSettings(), seed=0)
        simulation.step(np.zeros(2, np.int64))
        simulation.views()

    return open_city(made_once("town", build))


@pytest.fixture(scope="session")
def village(made_once):
    graph, river = generate_town(120, seed=4)
    return open_city(made_once("village", lambda out: build_invented_city(out, graph, 4, river)))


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
    """The default preset with the paper's encoder, for long enough to deliver."""
    settings = ["network.encoder=paper", "world.agents=32"]
    return run_once("run", None, settings, cities=[str(town.path)], steps=60_000)


@pytest.fixture(scope="session")
def paper_run(town, small, run_once):
    """Hardly trained, with the paper's encoder."""
    return run_once("paper", None, small, cities=[str(town.path)], steps=80)


def weights_or_skip(backbone):
    try:
        return published_weights(backbone)
    except CitynavError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def resnet_weights():
    return weights_or_skip("resnet18")


@pytest.fixture(scope="session")
def pretrained(small, resnet_weights):
    """`small`, with the encoder that the presets choose."""
    return small[:-1]


@pytest.fixture(scope="session")
def guided(pretrained):
    """For the preset of that name."""
    return [*pretrained, "survey.batch_views=32", "network.perceptron_width=64"]


@pytest.fixture(scope="session")
def default_run(town, run_once, resnet_weights):
    """Hardly trained."""
    return run_once("default", None, ["world.agents=32"], cities=[str(town.path)], steps=640)


@pytest.fixture(scope="session")
def mapped_run(town, made_once, resnet_weights):
    return made_once("mapped", lambda out: prepare_run(out, "mapped", cities=[str(town.path)]))


@pytest.fixture(scope="session")
def dinov2_weights():
    return weights_or_skip("dinov2")


@pytest.fixture(scope="session")
def street_camera():
    """Gives the pose and the picture, 80 degrees wide, so many metres along a city's long way."""

    @cache
    def base_and_route(city, day):
        graph = city.graph
        router, far = Router(city), graph.distances_m(graph.xy_m[0]).argmax()
        route = router.route(Pose.at(graph.xy_m[0]), router.goal_at(graph.xy_m[far], far))
        return SimulatedBase(city, SimulatorSettings(day=day), (0, 0), 0), route

    def look(city, along_m, day=2, left_rad=0.0):
        base, route = base_and_route(city, day)
        here_m, next_m = route.ahead(np.array([along_m, along_m + 3]))
        base.pose = Pose.at(here_m, np.arctan2(*(next_m - here_m)[::-1]) + left_rad)
        return base.pose, base.picture()

    return look


@pytest.fixture(scope="session")
def record_street(street_camera, town):
    """Writes those pictures as a recording, with positions as if they were in `town`."""

    def record(folder, city, along_m, day=2, off_m=0.0):
        folder.mkdir()
        rows = ["file,lat,lng,heading_deg"]
        for index, each_m in enumerate(along_m):
            pose, rgb = street_camera(city, each_m, day)
            cv2.imwrite(str(folder / f"{index:03}.png"), rgb[..., ::-1])
            lat_deg, lng_deg = town.graph.frame.to_lat_lng(np.add(pose[:2], off_m))
            rows.append(f"{index:03}.png,{lat_deg},{lng_deg},{bearing_deg_from_yaw(pose.yaw_rad)}")
        (folder / "poses.csv").write_text("\n".join(rows))

    return record


@pytest.fixture(scope="session")
def street_run(town, made_once, record_street, resnet_weights, dinov2_weights):
    """A map of the keyframes of 90 m of `town`, in the sun."""

    def build(out):
        out.mkdir()
        record_street(out / "walk", town, np.arange(0, 91, 3), day=1)
        city = import_city(out / "walk", out / "city", field_of_view=80)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(extraction, "_FIT_VIEWS", 256)
            prepare_run(out / "map", "mapped", cities=[str(city.path)])

    return made_once("street", build) / "map"


@pytest.fixture(scope="session")
def night(made_once):
    """`town` after dark."""
    graph, river = generate_town(200, seed=3)
    return open_city(made_once("night", lambda out: build_invented_city(out, graph, 3, river, 4)))


@pytest.fixture
def brief_features(monkeypatch, shared_folder):
    """Features from few changed views, in a cache that only such tests share."""
    monkeypatch.setenv("CITYNAV_CACHE", str(shared_folder / "brief-cache"))
    monkeypatch.setattr("citynav.perception.extraction._FIT_VIEWS", 256)
    monkeypatch.setattr("citynav.perception.extraction._ERROR_VIEWS", 128)


@pytest.fixture
def brief_extraction(brief_features, monkeypatch, tmp_path):
    """The same, in an empty cache of the test's own."""
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def grid_run(run_once):
    return run_once("grid", "gridworld", steps=30_000)


@pytest.fixture(scope="session")
def robot_run(town, small, run_once):
    """Hardly trained, with the paper's encoder."""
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


@pytest.fixture(scope="session")
def fork_node():
    """As `start_node`, but forked from a process that has done the imports, which take seconds.

    The node is a real process. It is not the test's child, and `capfd` does not hear it.
    """
    pytest.importorskip("rclpy")
    folder = str(Path(__file__).with_name("forking"))
    sys.path.append(folder)
    from forked_node import ForkedNode

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        forkserver.ensure_running()
    return ForkedNode


@pytest.fixture
def forked_graphs(fork_node, monkeypatch):
    """The commands that run in this process start their nodes with `fork_node`."""
    monkeypatch.setattr("citynav.ros.bringup.processes.start_node", fork_node)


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
