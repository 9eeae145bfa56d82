import networkx as nx
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from citynav.city.town import generate_town
from citynav.importers.assembly.assemble import assemble_graph
from citynav.importers.source import Reading, Skipped


def loops(graph):
    return len(graph.edges) - len(graph) + graph.piece.max() + 1


@pytest.mark.parametrize("seed", [20, 21])
def test_a_town_recorded_twice_with_drift_keeps_its_loops(studio, seed, caplog):
    town, recordings = generate_town(400, seed)[0], []
    for day in range(2):
        rng = np.random.default_rng([seed, day])
        circuit = nx.eulerian_circuit(town.to_networkx().to_directed(), int(rng.integers(400)))
        path_m = town.xy_m[[node for node, _ in circuit]]
        error_m = gaussian_filter1d(rng.normal(size=path_m.shape), 15, axis=0, mode="wrap")
        recordings.append(studio.recording(path_m + 10 * error_m / error_m.std(), np.nan))
    graph = assemble_graph(recordings, Reading(), lambda graph: graph, Skipped())
    assert abs(loops(graph) - loops(town)) <= 1 and graph.piece.max() == 0
    assert len(graph) == pytest.approx(400, rel=0.15) and "astray" in caplog.text


@pytest.mark.parametrize("span_deg", [80, 360])
def test_passes_that_show_the_same_meet_half_way(studio, span_deg):
    a, b = (
        studio.recording(studio.line((0, y), (190, y)), scenes=range(20), span_deg=span_deg)
        for y in (0, 18)
    )
    city = studio.city(a, b)
    assert (len(city.graph), city.visit_count) == (20, 2)
    north_m = studio.frame.to_xy_m(city.graph.lat_deg, city.graph.lng_deg)[:, 1]
    assert north_m == pytest.approx(9, abs=0.5)


def test_parallel_streets_that_look_different_stay_two_whatever_the_error(studio):
    path_m = np.concatenate([studio.line((0, 0), (190, 0)), studio.line((0, 18), (190, 18))])
    city = studio.city(studio.recording(path_m, scenes=range(40), span_deg=80, error_m=10))
    assert np.bincount(city.graph.piece).tolist() == [20, 20]


@pytest.mark.parametrize("apart_m", [15, 20])
def test_exact_parallel_streets_that_share_no_view_stay_two(studio, apart_m, caplog):
    there = studio.recording(studio.line((0, 0), (190, 0)), 90, span_deg=80)
    back = studio.recording(studio.line((190, apart_m), (0, apart_m)), 270, span_deg=80)
    assert np.bincount(studio.city(there, back).graph.piece).tolist() == [20, 20]
    assert "were kept apart" in caplog.text
