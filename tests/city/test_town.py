import networkx as nx
import numpy as np
import pytest

from citynav.city.geodesy import bearing_deg
from citynav.city.town import generate_town


@pytest.mark.parametrize(("nodes", "seed"), [(100, 0), (100, 1), (333, 2), (2000, 3)])
def test_has_the_nodes_asked_for_in_one_piece(nodes, seed):
    graph, _ = generate_town(nodes, seed)
    assert len(graph) == len(set(graph.ids)) == nodes
    assert nx.is_connected(graph.to_networkx())


def test_is_irregular_with_a_river_and_few_bridges():
    graph, river = generate_town(2000, seed=0)
    a, b = graph.edges.T
    folded_deg = bearing_deg(graph.xy_m[b] - graph.xy_m[a]) % 90
    assert np.histogram(folded_deg, 6, (0, 90))[0].max() < 0.3 * len(a)
    assert (graph.degree == 1).sum() > 10
    assert len(nx.cycle_basis(graph.to_networkx())) > 10
    north_bank = graph.xy_m[:, 1] > np.interp(graph.xy_m[:, 0], river[:, 0], river[:, 1])
    assert 0.2 < north_bank.mean() < 0.8
    assert 1 <= (north_bank[a] != north_bank[b]).sum() <= 4


def test_the_seed_decides_the_town():
    first, again, other = (generate_town(150, seed)[0].xy_m for seed in (5, 5, 6))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
