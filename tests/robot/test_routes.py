import networkx as nx
import numpy as np
import pytest

from citynav.errors import CitynavError
from citynav.robot.odometry import Pose
from citynav.robot.routes import Route, Router


@pytest.fixture
def block(make_city):
    """A street from node 0 east to node 30, and a way round its middle third, 40 m to the north."""
    street = [(10 * i, 0) for i in range(31)]
    links = [(i, i + 1) for i in range(30)] + [(10, 31), (31, 32), (32, 20)]
    return make_city([*street, (100, 40), (200, 40)], links)


def close(router, city, node, closed=True):
    router.set_closed(router.stretch_at(city.graph.xy_m[node]), closed)


def route(router, city, start, goal):
    xy_m = city.graph.xy_m
    return router.route(Pose.at(xy_m[start]), router.goal_at(xy_m[goal], goal))


def test_routes_are_as_short_as_networkx_finds(town):
    graph, router, streets = town.graph, Router(town), town.graph.to_networkx()

    def length_m(a, b, _):
        return np.linalg.norm(graph.xy_m[a] - graph.xy_m[b])

    for start, goal in np.random.default_rng(0).integers(len(graph), size=(20, 2)).tolist():
        expected_m = nx.shortest_path_length(streets, start, goal, length_m)
        assert route(router, town, start, goal).left_m == pytest.approx(expected_m, abs=0.1)


def test_a_closed_stretch_is_gone_round_left_and_never_entered(block):
    router, xy_m = Router(block), block.graph.xy_m
    close(router, block, 15)
    assert sorted(router.closed[0]) == list(range(10, 21))
    assert route(router, block, 0, 30).left_m == pytest.approx(380, abs=0.1)
    assert route(router, block, 12, 30).left_m == pytest.approx(300, abs=0.1)
    assert route(router, block, 0, 15) is None
    close(router, block, 25)
    assert route(router, block, 0, 30) is None and route(router, block, 12, 30) is None
    close(router, block, 25, False), close(router, block, 13, False)
    assert route(router, block, 0, 30).left_m == pytest.approx(300, abs=0.1)
    with pytest.raises(CitynavError, match="no street"):
        router.stretch_at(xy_m[0] + 500)


def test_a_ring_closes_whole(make_city):
    city = make_city([(0, 0), (50, 0), (50, 50), (0, 50)], [(0, 1), (1, 2), (2, 3), (3, 0)])
    stretch = Router(city).stretch_at(city.graph.xy_m[:2].mean(axis=0))
    assert len(stretch) == 5 and set(stretch) == {0, 1, 2, 3}


def test_a_route_that_doubles_back_is_tracked_in_order():
    line = Route(np.array([(0, 0), (100, 0), (100, 4), (0, 4)], float))
    assert line.track(np.array([5, 3])) == 3 and line.left_m == 199


def test_a_robot_in_the_mouth_of_a_closed_street_does_not_go_on(block):
    close(router := Router(block), block, 15)
    xy_m, goal = block.graph.xy_m, router.goal_at(block.graph.xy_m[30], 30)
    assert router.route(Pose.at(xy_m[10] + (4, 0)), goal).left_m == pytest.approx(284, abs=0.1)


def test_a_robot_in_one_closed_stretch_does_not_enter_the_next(block):
    router = Router(block)
    close(router, block, 15), close(router, block, 25)
    assert route(router, block, 19, 25) is None


def taught_route(city, start, door):
    router = Router(city, paths=city.paths())
    return router.route(start, router.goal_at(np.array(door, float), 0))


def test_a_route_changes_between_passes_at_a_junction(taught_block):
    found = taught_route(taught_block, Pose(-10, -10, 0), (0.3, 5))
    assert found.is_taught and found.left_m == pytest.approx(25, abs=1)
    assert found.points_m[-1] == pytest.approx((0, 5), abs=0.01)


def test_a_link_between_paths_is_no_short_cut(make_block):
    city = make_block([-20 - 10j, 20 - 10j, 20 + 10j, -20 + 10j], [-10j, -6j], [6j, 10j])
    assert taught_route(city, Pose(0, -10, 0), (0, 10)).left_m == pytest.approx(60, abs=1)


def test_a_way_round_is_preferred_to_driving_against_the_taught_direction(make_block):
    city = make_block([-10j, 20 - 10j, 20 + 10j, 10j, -10j])
    assert taught_route(city, Pose(20, 8, np.pi / 2), (20, -8)).left_m == pytest.approx(64, abs=1)
    assert taught_route(city, Pose(20, 8, np.pi / 2), (20, 4)).left_m == pytest.approx(4, abs=0.5)


def test_a_closed_passage_leaves_its_junctions_open(taught_block):
    router = Router(taught_block, paths=taught_block.paths())
    router.set_closed(router.stretch_at(np.zeros(2)), True)
    found = router.route(Pose(-5, -10, 0), router.goal_at(np.array([5.0, 10]), 0))
    assert found.left_m == pytest.approx(60, abs=1)
