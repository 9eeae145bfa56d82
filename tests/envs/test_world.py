import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.envs.world import StreetWorld, WorldSettings, ahead, street_exits, ways_on
from citynav.errors import CitynavError


def world_of(town, **settings):
    return StreetWorld(town.graph, WorldSettings(**settings), np.arange(len(town.graph)), seed=0)


@given(st.integers(0, 199), st.floats(0, 360))
def test_forward_takes_the_most_central_edge_in_view(town, node, facing_deg):
    graph = town.graph
    off_deg = {
        other: abs(wrap_deg(bearing_deg(graph.xy_m[other] - graph.xy_m[node]) - facing_deg))
        for other in graph.to_networkx()[node]
    }
    central = min(off_deg, key=off_deg.get)
    assert ahead(street_exits(graph), node, facing_deg) == (
        central if off_deg[central] < 30 else node
    )


def test_the_central_edge_beats_the_nearer(make_graph):
    exits = street_exits(make_graph([(0, 0), (2, 5), (0, 50)], [(0, 1), (0, 2)]))
    assert [ahead(exits, 0, float(facing)) for facing in (5, 15, 331, 329, 180)] == [2, 1, 2, 0, 0]


def test_turns_have_the_published_sizes(town):
    world = world_of(town, agents=5)
    before = world.poses
    after = world.step(np.arange(5))
    turned_deg = wrap_deg(after.bearing_deg - before.bearing_deg)
    np.testing.assert_allclose(turned_deg, [0, -22.5, -67.5, 22.5, 67.5], atol=1e-9)
    np.testing.assert_array_equal(after.node[1:], before.node[1:])


def test_zero_length_links_are_walked_through_both_ways(make_graph):
    exits = street_exits(make_graph([(0, 0), (10, 0), (10, 0), (10, 0), (20, 0)]))
    assert [ahead(exits, node, 90.0) for node in range(5)] == [1, 4, 4, 4, 4]
    assert [ahead(exits, node, 270.0) for node in range(5)] == [0, 0, 0, 0, 3]


@pytest.mark.parametrize("offset_deg", [0.0, 7.3, 16.1])
def test_no_place_in_manhattan_is_a_trap(manhattan, offset_deg):
    nodes = np.arange(len(manhattan))
    ends = ways_on(street_exits(manhattan), nodes, np.full(len(nodes), offset_deg))
    moves = coo_array((np.ones(ends.size), (nodes.repeat(16), ends.ravel())))
    _, part = connected_components(moves, connection="strong")
    main = part == np.bincount(part).argmax()
    assert main.mean() > 0.99
    leading_to_main = breadth_first_order(moves.T, main.argmax(), return_predecessors=False)
    assert len(leading_to_main) == len(nodes)


def test_an_episode_ends_with_its_last_pose_and_then_starts_anew(town):
    world = world_of(town, agents=3, episode_steps=3, stagger_steps=1)
    poses = [world.poses] + [world.step(np.ones(3, int)) for _ in range(8)]
    last, first = np.array([p.last for p in poses]), np.array([p.first for p in poses])
    assert [np.flatnonzero(column).tolist() for column in last.T] == [[3, 7], [2, 6], [1, 5]]
    np.testing.assert_array_equal(first[1:], last[:-1])


def test_agents_start_anywhere_facing_any_way(town):
    poses = world_of(town, agents=1000).poses
    assert len(set(poses.node)) > 190
    assert np.histogram(poses.bearing_deg % 22.5, 5)[0].min() > 150


@pytest.mark.parametrize("actions", [[5], [-1], [0.5], [0, 0]])
def test_wrong_actions_are_refused(town, actions):
    with pytest.raises(CitynavError, match="actions from 0 to 4"):
        world_of(town).step(np.array(actions))
