import subprocess
import sys

import pytest

from citynav.city.graph import cut_around, cut_box, nearest_node
from citynav.errors import CitynavError

NYU = (40.731342, -73.996903)


@pytest.fixture
def street(make_graph):
    return make_graph([(10 * i, 0) for i in range(11)])


def test_depth_is_inclusive(street):
    region = cut_around(street, 5, depth=2)
    assert region.ids.tolist() == ["p3", "p4", "p5", "p6", "p7"]
    assert region.edges.tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]]


def test_max_nodes_counts_hops_not_metres(make_graph):
    hairpin = make_graph([(0, 0), (50, 0), (100, 0), (1, 1)])
    assert cut_around(hairpin, 0, max_nodes=3).ids.tolist() == ["p0", "p1", "p2"]


def test_a_box_keeps_what_is_inside(street):
    assert cut_box(street, (-1, 0.0001, 1, 0.0003)).ids.tolist() == ["p2", "p3"]
    with pytest.raises(CitynavError, match="holds no node"):
        cut_box(street, (1, 1, 2, 2))


def test_a_far_centre_is_refused(street):
    assert nearest_node(street, (0.001, 0.00018)) == 2
    with pytest.raises(CitynavError, match=r"far from any node: 111\.2 km"):
        nearest_node(street, (1.0, 0.0))


def test_manhattan_has_the_known_sizes(manhattan):
    assert len(manhattan) == 29_641
    assert len(cut_around(manhattan, nearest_node(manhattan, NYU), depth=200)) == 12_110


def test_the_regions_are_listed_without_importing_networkx():
    script = "import sys, citynav.city.graph; sys.exit('networkx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
