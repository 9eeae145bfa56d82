from dataclasses import replace

import numpy as np
import pytest

from citynav.city.graph import street_names
from citynav.city.store import open_city, write_city
from citynav.errors import CitynavError

NAMES = ["Rue Émile", "", "=A\t|\n", "Rue Émile"]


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
