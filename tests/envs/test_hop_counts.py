import networkx as nx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from citynav.envs.planner import HopCounts


@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 24)), min_size=1, max_size=45))
def test_hops_are_networkxs_in_any_graph(make_graph, links):
    graph = make_graph([(node, 0) for node in range(25)], links)
    counts = HopCounts(graph)
    for source, reached in nx.all_pairs_shortest_path_length(graph.to_networkx()):
        wanted = [reached.get(target, -1) for target in range(25)]
        assert [counts.between(source, target) for target in range(25)] == wanted
        assert counts.from_node(source).tolist() == wanted


def test_the_search_across_manhattan_is_exact(manhattan):
    counts, rng = HopCounts(manhattan), np.random.default_rng(0)
    for source, *targets in rng.integers(len(manhattan), size=(10, 30)).tolist():
        found = [counts.between(source, target) for target in targets]
        assert found == counts.from_node(source)[targets].tolist()
