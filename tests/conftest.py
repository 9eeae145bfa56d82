import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from citynav.city.build import build_rendered_city
from citynav.city.geodesy import LocalFrame
from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.sources.nodes_links import read_graph
from citynav.city.sources.town import generate_town

os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_DOMAIN_ID"] = str(60 + os.getpid() % 40)

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    graph, river = generate_town(200, seed=3)
    return build_rendered_city(tmp_path_factory.mktemp("cities") / "town", graph, 3, river)


@pytest.fixture(scope="session")
def manhattan():
    folder = Path(__file__).parents[2] / "shared" / "data" / "manhattan"
    if not folder.is_dir():
        pytest.skip("the Manhattan graph is not beside this checkout")
    return read_graph(folder)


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
