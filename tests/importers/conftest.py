"""A generated town as a camera would have recorded it."""

import struct
import zlib
from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
import pytest
from recordings import new_bag, pavement, taught  # noqa: F401
from scipy.spatial import KDTree

from citynav.city.geodesy import bearing_deg
from citynav.city.render.renderer import Renderer
from citynav.errors import CitynavError
from citynav.importers.importing import import_city


class Frame(NamedTuple):
    lat_deg: float
    lng_deg: float
    heading_deg: float
    rgb: np.ndarray


@pytest.fixture
def imported(tmp_path_factory):
    def run(source, buildings=None, **options):
        out = tmp_path_factory.mktemp("imported") / "city"
        return import_city(source, out, buildings=buildings, **options)

    return run


@pytest.fixture(scope="session")
def drive(village):
    """One drive along every street, facing the way that it goes, with whole spheres."""
    graph, renderer = village.graph, Renderer(village.scene())
    route = [a for a, _ in nx.eulerian_circuit(nx.eulerize(graph.to_networkx()))]
    frames = []
    for node, to in pairwise([*route, route[0], route[1]]):
        heading_deg = float(bearing_deg(graph.xy_m[to] - graph.xy_m[node]))
        rgb = renderer.panorama(graph.xy_m[node], heading_deg, 512, 256)
        frames.append(Frame(graph.lat_deg[node], graph.lng_deg[node], heading_deg, rgb))
    return frames


@pytest.fixture
def assert_is_the_village(village):
    """The round trip's tolerance."""

    def check(city):
        old, new = village.graph, city.graph
        xy_m = old.frame.to_xy_m(new.lat_deg, new.lng_deg)
        moved_m, twin = KDTree(old.xy_m).query(xy_m)
        assert moved_m.max() < 0.05 and KDTree(xy_m).query(old.xy_m)[0].max() < 10
        assert len(new) >= 0.95 * len(old) and new.piece.max() == 0
        old_hops, new_hops = (nx.floyd_warshall_numpy(g.to_networkx()) for g in (old, new))
        assert abs(old_hops[np.ix_(twin, twin)] - new_hops).max() <= 2
        bearings_deg = np.random.default_rng(0).uniform(0, 360, len(new))
        views = city.views(np.arange(len(new)), bearings_deg).astype(int)
        assert abs(views - village.views(twin, bearings_deg)).mean(axis=(1, 2, 3)).max() < 5
        assert city.imagery == "photo"

    return check


@pytest.fixture(scope="session")
def sphere():
    """Makes a whole sphere with a white dot at a bearing from its middle, above the horizon."""

    def make(turn_deg=0.0, up_deg=0.0, width=720):
        across, down = np.meshgrid(np.arange(width) + 0.5, np.arange(width // 2) + 0.5)
        off_deg = (across * 360 / width - turn_deg) % 360 - 180, 90 - down * 360 / width - up_deg
        return np.repeat(255 * (np.hypot(*off_deg) < 4)[..., None], 3, axis=2).astype(np.uint8)

    return make


@pytest.fixture(scope="session")
def dot_in_view():
    """Degrees right and up of a view's middle at which the white dot is."""

    def find(city, node, facing_deg):
        view = city.views(np.array([node]), np.array([float(facing_deg)]))[0]
        down, across = (
            (np.argwhere(view[..., 1] > 128).mean(axis=0) - 41.5) / 42 * np.tan(np.pi / 6)
        )
        return np.degrees([np.arctan(across), np.arctan(-down / np.hypot(1, across))])

    return find


@pytest.fixture(scope="session")
def outcomes_of_cuts():
    """Cuts a file to each size in turn. Gives the errors, and what was read without one."""

    def cut(path, sizes, read):
        whole, errors, results = path.read_bytes(), [], []
        for size in sizes:
            path.write_bytes(whole[:size])
            try:
                results.append(read())
            except CitynavError as error:
                errors.append(str(error))
        path.write_bytes(whole)
        assert not any("\n" in error for error in errors)
        return errors, results

    return cut


@pytest.fixture(scope="session")
def png_claiming():
    """Makes a PNG of any size that holds no pixels, so that decoding it can only fail."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    def make(width, height):
        header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
        return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT") + chunk(b"IEND")

    return make
