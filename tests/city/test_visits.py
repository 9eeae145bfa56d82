import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from citynav.city.visits import Coverage, match_nodes, open_visit
from citynav.errors import CitynavError

BACK_DEG = np.where(np.arange(31) <= 10, 270, np.nan)  # the western third, westwards


def street(length_m, spacing_m, north_m=0.0):
    return [(east_m, north_m) for east_m in np.arange(0, length_m + 1, spacing_m)]


def test_ids_order_and_headings_do_not_matter(village, make_visit):
    visit = open_visit(village, make_visit(village, "again"))
    nodes = np.arange(len(village.graph))
    bearing_deg = np.random.default_rng(0).uniform(0, 360, len(nodes))
    assert visit.coverage == 1 and (visit.node != nodes).any()
    seen, expected = visit.views(nodes, bearing_deg), village.views(nodes, bearing_deg)
    np.testing.assert_allclose(seen, expected, atol=1)


def test_what_is_not_covered_is_black(village, make_visit):
    east_m = village.graph.xy_m[:, 0]
    visit = open_visit(village, make_visit(village, "west", kept=east_m < 0))
    assert visit.covered[east_m < 0].all() and not visit.covered[east_m > 20].any()
    views = visit.views(np.arange(len(east_m)), np.zeros(len(east_m)))
    np.testing.assert_array_equal(views.any(axis=(1, 2, 3)), visit.covered)


def test_other_spacing_and_gps_error(make_graph):
    graph = make_graph(street(400, 10))
    error_m = np.random.default_rng(0).uniform(-3, 3, (13, 2))
    source = make_graph(street(204, 17, north_m=2) + error_m)
    node = match_nodes(graph, source)
    assert (node[:21] >= 0).all() and (node[23:] == -1).all()
    assert abs(node[:21] * 17 - np.arange(21) * 10).max() < 13
    assert (match_nodes(graph, make_graph(street(400, 10, north_m=25))) == -1).all()


def test_coincident_nodes_keep_their_own_pictures(make_graph):
    xy_m = [(0, 0), (10, 0), (10, 0), (20, 0)]
    source = replace(make_graph(xy_m[::-1]), ids=np.array(list("abcd")))
    assert match_nodes(make_graph(xy_m), source).tolist() == [3, 2, 1, 0]


def test_a_bridge_is_not_the_street_below(make_graph):
    links = [(0, 1), (1, 2), (3, 4), (4, 5)]
    xy_m = np.array([(-10, 0), (0, 0), (10, 0), (1, -10), (1, 0), (1, 10)])
    assert match_nodes(make_graph(xy_m, links), make_graph(xy_m + 1, links)).tolist() == [*range(6)]


def test_a_tunnel_matches_only_a_tunnel(make_graph):
    above = make_graph(street(50, 10))
    below = replace(above, in_tunnel=np.ones(6, bool))
    assert (match_nodes(above, below) == -1).all() and (match_nodes(below, above) == -1).all()
    assert match_nodes(below, below).tolist() == [*range(6)]


def test_a_visit_to_another_place_says_how_far_it_is(village, make_city):
    with pytest.raises(CitynavError, match=r"covers none of .* is [\d,.]+ km away"):
        open_visit(village, make_city(street(50, 10)).path)


def test_a_citys_own_visit_covers_only_the_nodes_that_it_names(lane, make_recorded):
    city = make_recorded(lane, 90, np.where(np.arange(31) % 2, 270, np.nan))
    visit = open_visit(city, city.visit_folders[0])
    np.testing.assert_array_equal(visit.covered, np.arange(31) % 2)
    assert (visit.source.graph.ids == city.graph.ids[visit.covered]).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_smooth_drift_along_and_across_streets_is_taken_out(town, seed):
    graph, phase = town.graph, np.random.default_rng(seed).uniform(0, 7, 3)
    drift_m = 14 * np.array([np.cos(phase[2]), np.sin(phase[2])])
    drift_m = drift_m + 7 * np.sin(graph.xy_m[:, ::-1] / 120 + phase[:2])
    lat_deg, lng_deg = graph.frame.to_lat_lng(graph.xy_m + drift_m)
    node = match_nodes(graph, replace(graph, lat_deg=lat_deg, lng_deg=lng_deg))
    assert (node == np.arange(len(graph))).mean() > 0.9


def test_drift_does_not_lead_to_the_parallel_street(make_graph):
    """Each street of the ladder has drifted nearer to the other's place than to its own."""
    xy_m = np.array([*street(200, 10), *street(200, 10, 30), (0, 15), (200, 15)])
    links = [(n, n + 1) for n in range(41) if n != 20] + [(0, 42), (42, 21), (20, 43), (43, 41)]
    source = make_graph(xy_m + np.array([8, 18]), links)
    assert match_nodes(make_graph(xy_m, links), source).tolist() == [*range(44)]
    one_street = make_graph(street(200, 10, 3))
    assert (match_nodes(make_graph(xy_m, links), one_street)[21:42] == -1).all()


def test_info_says_what_was_seen_and_what_to_record_next(command, lane, make_recorded, tmp_path):
    city = make_recorded(lane, 90, BACK_DEG)
    summary = json.loads(command("city info recorded --json --preview map.png")[1])
    assert (summary["visits"], summary["visit_coverage"]) == (2, {"1": 1, "2": 11 / 31})
    assert summary["nodes_seen"] == {"both_ways": 11 / 31, "one_way": 20 / 31, "not_at_all": 0}
    assert summary["street_length_seen"]["one_way"] == pytest.approx(2 / 3)
    [stretch] = summary["record_next"]
    assert (stretch["length_m"], stretch["direction"], stretch["street"]) == (200, "west", None)
    ends_deg = stretch["from"][1], stretch["to"][1]
    assert ends_deg == pytest.approx(city.graph.lng_deg[[30, 10]], abs=1e-6)
    assert "200 m from 0.0," in command("city info recorded")[1]
    magenta_bgr = 0x9B, 0x18, 0xC2
    drawn = (cv2.imread(str(tmp_path / "map.png")) == magenta_bgr).all(axis=2)
    assert drawn.sum(axis=1).max() > 200  # far longer than the legend's line


def test_whole_panoramas_leave_nothing_to_record(lane):
    summary = Coverage(lane, []).summary()
    assert summary["street_length_seen"]["both_ways"] == 1 and summary["record_next"] == []


def test_a_stretch_is_named_and_a_sideways_camera_sees_no_way(lane, make_recorded):
    city = make_recorded(lane, np.where(np.arange(31) < 15, 90, 0))
    named = replace(city.graph, street_name=np.full(30, "Mill Lane", object))
    summary = Coverage(replace(city, graph=named), []).summary()
    assert [each["street"] for each in summary["record_next"]] == ["Mill Lane"]
    assert summary["street_length_seen"]["not_at_all"] == pytest.approx(0.5)


def test_a_view_comes_from_a_visit_that_saw_it(command, lane, make_recorded, tmp_path):
    make_recorded(lane, 90, BACK_DEG)
    assert "visits/2" in command("city view recorded --node p3 --bearing 270 --out a.png")[2]
    assert cv2.imread(str(tmp_path / "a.png")).all()
    assert "no camera saw" in command("city view recorded --node p20 --bearing 270 --out a.png")[2]
