from itertools import pairwise
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.importers.assembly.assemble import assemble_graph
from citynav.importers.assembly.sequences import places_m, wild_rows
from citynav.importers.source import Reading, Recording, Shot, Skipped

FRAME = LocalFrame(-17.0, 180.0)


def glitches(shots):
    time_s, lat_deg, lng_deg = np.array([shot[2:5] for shot in shots]).T
    return wild_rows(np.zeros(len(shots), int), time_s, places_m(lat_deg, lng_deg))


def line(start, end, step_m):
    return np.linspace(start, end, round(np.hypot(*np.subtract(end, start)) / step_m) + 1)


def taken(*walks):
    return [
        Shot(f"{w}-{i}", "camera", 3600 * w + i, *FRAME.to_lat_lng(xy_m), np.nan)
        for w, walk in enumerate(walks)
        for i, xy_m in enumerate(np.array(walk, float))
    ]


def link_shots(shots, spacing_m, skipped=None):
    recording, skipped = (
        Recording(Path("walk"), shots, None),
        Skipped() if skipped is None else skipped,
    )
    return assemble_graph([recording], Reading(spacing_m), lambda graph: graph, skipped)


def link(*walks):
    return link_shots(taken(*walks), 10)


@pytest.mark.parametrize(("step_m", "nodes"), [(0.5, 21), (2, 21), (9, 23), (25, 9)])
def test_close_shots_are_thinned_and_face_the_way_they_go(step_m, nodes):
    graph = link(line((-100, 0), (100, 0), step_m))
    assert (len(graph), len(graph.edges)) == (nodes, nodes - 1)
    assert graph.heading_deg == pytest.approx(90)


@given(st.floats(0, 10), st.floats(0, 10), st.sampled_from([1, 10, 25]))
def test_walks_that_cross_are_joined_once(east_m, north_m, step_m):
    across = line((-100, north_m), (100, north_m), step_m)
    graph = link(across, line((east_m, -100), (east_m, 100), step_m))
    assert graph.piece.max() == 0 and (graph.degree == 1).sum() == 4
    assert all(len(cycle) <= 4 for cycle in nx.cycle_basis(graph.to_networkx()))


def test_a_street_walked_there_and_back_is_one_street():
    path = np.concatenate([line((0, 0), (203, 0), 1), line((203, 3), (0, 3), 1)])
    graph = link(path + np.random.default_rng(0).normal(0, 0.3, path.shape))
    assert 20 <= len(graph) <= 23 and nx.is_tree(graph.to_networkx())
    assert np.median(abs(wrap_deg(graph.heading_deg - 90))) < 10


def test_a_loose_end_is_joined_and_a_parallel_street_is_not():
    street = line((0, 0), (100, 0), 10)
    assert link(street, line((50, 100), (50, 12), 11)).piece.max() == 0
    assert link(street, line((100, 25), (0, 25), 10)).piece.max() == 1


def test_a_red_light_and_a_slower_camera_do_not_break_a_drive():
    drive = taken(np.concatenate([np.zeros((50, 2)), line((0, 0), (400, 0), 40)]))
    stroll = [shot._replace(track="other") for shot in taken(line((0, 500), (300, 500), 3))]
    assert link_shots(drive + stroll, 10).piece.max() == 1


def test_a_glitch_is_found_and_a_dropout_is_crossed():
    path = line((0, 0), (300, 0), 10)
    path[7] = 70, 500
    shots = taken(path)
    assert glitches(shots) == [7]
    assert link_shots(shots[:7] + shots[8:20] + shots[24:], 10).piece.max() == 0


def test_a_few_seconds_of_wild_fixes_are_glitches_but_a_trip_elsewhere_is_not():
    path = line((0, 0), (300, 0), 5)
    path[10:13, 1] += 60
    assert glitches(shots := taken(path)) == [10, 11, 12]
    for step_s in (0, 60):
        assert glitches([shot._replace(time_s=step_s * shot.time_s) for shot in shots]) == []


@pytest.mark.parametrize("step_s", [1, 10])
@pytest.mark.parametrize("rows", [[0], [0, 1, 2], [28, 29, 30]])
def test_wild_fixes_at_either_end_of_a_walk_are_dropped(rows, step_s):
    path = line((0, 0), (150, 0), 5)
    path[rows, 1] += [120, 180, 175][: len(rows)]
    shots = [shot._replace(time_s=step_s * shot.time_s, heading_deg=90) for shot in taken(path)]
    assert link_shots(shots, 10, skipped := Skipped()).piece.max() == 0
    assert skipped == {"far off their walk": [shots[row].name for row in rows]}


def test_a_fix_that_is_thrown_along_the_street_or_close_to_the_start_is_wild():
    path = line((0, 0), (300, 0), 5)
    path[2, 1], path[30, 0] = 60, 220
    assert glitches(taken(path)) == [2, 30]


@pytest.mark.parametrize(
    ("speed_m_s", "rows"),
    [(5, range(25, 45)), (5, range(5, 25)), (13, range(10, 20)), (5, np.r_[10:25, 35:50])],
)
def test_fixes_that_go_on_beside_the_track_are_wild(speed_m_s, rows):
    path = line((0, 0), (70 * speed_m_s, 0), speed_m_s)
    path[rows, 1] += 80
    assert glitches(taken(path)) == list(rows)


def test_a_dash_into_a_dead_end_is_not_wild():
    crawl = line((0, 0), (20, 0), 1)
    dash = np.concatenate([line((20, 10), (20, 80), 10), line((22, 80), (22, 10), 10)])
    assert glitches(taken(np.concatenate([crawl, dash, crawl + np.array([22, 0])]))) == []


def test_shots_count_by_time_and_stay_in_the_order_given():
    shots = taken(line((0, 0), (50, 0), 10))
    shots[2], shots[3] = shots[3], shots[2]
    graph = link_shots(shots, 10)
    assert graph.ids.tolist() == [shot.name for shot in shots]
    assert graph.heading_deg == pytest.approx(90)


def test_a_parked_camera_has_no_direction():
    shots = taken(np.random.default_rng(0).normal(0, 0.3, (40, 2)), line((0, 0), (50, 0), 10))
    assert len(link_shots(shots, 10, skipped := Skipped())) == 6
    assert skipped == {"no heading, and no travel to take one from": [s.name for s in shots[:40]]}


@pytest.mark.parametrize("away_m", [2_000, 90_000])
def test_a_stale_fix_does_not_outvote_the_walk(away_m):
    shots = taken(np.concatenate([np.full((50, 2), away_m), line((0, 0), (190, 0), 10)]))
    shots = [shot._replace(heading_deg=90) for shot in shots]
    assert len(link_shots(shots, 10, skipped := Skipped())) == 20
    assert list(skipped.values()) == [[shot.name for shot in shots[:50]]]


@pytest.mark.parametrize("step_m", [2, 10, 20])
def test_shots_in_no_order_are_linked_by_position(step_m):
    corners = [(0, -100), (0, 0), (200, 0), (200, 200), (0, 200), (0, 0)]
    path = np.concatenate([line(a, b, step_m)[:-1] for a, b in pairwise(corners)])
    shots = taken(np.random.default_rng(0).permutation(path))
    graph = link_shots([shot._replace(time_s=np.nan, heading_deg=90) for shot in shots], 10)
    assert len(graph) == len(graph.edges) == pytest.approx(900 / max(step_m, 10), rel=0.25)
    assert graph.piece.max() == 0 and (graph.degree == 1).sum() == 1


def test_a_jump_is_no_street():
    graph = link(np.concatenate([line((0, 0), (50, 0), 10), line((150, 0), (200, 0), 10)]))
    assert np.bincount(graph.piece).tolist() == [6, 6]


TAKEN_FOR_DRIFT = pytest.mark.xfail(strict=True, reason="its exact path is taken to have drifted")


@pytest.mark.parametrize("seed", [*range(40), 641, 971, pytest.param(248, marks=TAKEN_FOR_DRIFT)])
def test_a_ramble_stays_connected_and_covered(seed):
    turns = np.random.default_rng(seed).normal(0, 0.4, 300).cumsum()
    path = (2 * np.stack([np.sin(turns), np.cos(turns)], axis=1)).cumsum(axis=0)
    graph = link(path)
    assert graph.piece.max() == 0 and np.isfinite(graph.heading_deg).all()
    assert KDTree(FRAME.to_xy_m(graph.lat_deg, graph.lng_deg)).query(path)[0].max() < 18


@pytest.mark.parametrize("count", [1, 4])
def test_a_cold_receivers_last_fix_is_stale_if_nothing_could_travel_from_it(count):
    shots = taken([(3000, 3000)] * count + line((0, 0), (100, 0), 10).tolist())
    shots = [shot._replace(heading_deg=90) for shot in shots]
    assert len(link_shots(shots, 10, skipped := Skipped())) == 11
    assert skipped["far off their walk"] == [shot.name for shot in shots[:count]]
    earlier = [shot._replace(time_s=shot.time_s - 600) for shot in shots[:count]]
    assert len(link_shots(earlier + shots[count:], 10)) == 12
