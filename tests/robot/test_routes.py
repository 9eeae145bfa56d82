import networkx as nx
import numpy as np
import pytest
from citynav.robot.trips import Trip, TripSettings

from citynav.errors import CitynavError
from citynav.robot.odometry import Pose
from citynav.robot.particles import Estimate
from citynav.robot.routes import Route, Router


@pytest.fixture
def block(make_city):
    """A street from node 0 east to node 30, and a way round its middle third, 40 m to the north."""
    street = [(10 * i, 0) for i in range(31)]
    links = [(i, i + 1) for i in range(30)] + [(10, 31), (31, 32), (32, 20)]
    return make_city([*street, (100, 40), (200, 40)], links)


def close(router, city, node, closed=True):
    router.set_closed(router.stretch_at(city.graph.xy_m[node]), closed)


def at(city, node, east_m=0.0, error_m=2.0):
    return Estimate(Pose.at(city.graph.xy_m[node] + (east_m, 0)), np.eye(3) * error_m**2)


def test_routes_are_as_short_as_networkx_finds(town):
    graph, router, streets = town.graph, Router(town), town.graph.to_networkx()

    def length_m(a, b, _):
        return np.linalg.norm(graph.xy_m[a] - graph.xy_m[b])

    for start, goal in np.random.default_rng(0).integers(len(graph), size=(20, 2)).tolist():
        expected_m = nx.shortest_path_length(streets, start, goal, length_m)
        assert router.route(graph.xy_m[start], goal).left_m == pytest.approx(expected_m, abs=0.1)


def test_a_closed_stretch_is_gone_round_left_and_never_entered(block):
    router, xy_m = Router(block), block.graph.xy_m
    close(router, block, 15)
    assert sorted(router.closed[0]) == list(range(10, 21))
    assert router.route(xy_m[0], 30).left_m == pytest.approx(380, abs=0.1)
    assert router.route(xy_m[12], 30).left_m == pytest.approx(300, abs=0.1)
    assert router.route(xy_m[0], 15) is None
    close(router, block, 25)
    assert router.route(xy_m[0], 30) is None and router.route(xy_m[12], 30) is None
    close(router, block, 25, False), close(router, block, 13, False)
    assert router.route(xy_m[0], 30).left_m == pytest.approx(300, abs=0.1)
    with pytest.raises(CitynavError, match="no street"):
        router.stretch_at(xy_m[0] + 500)


def test_a_ring_closes_whole(make_city):
    city = make_city([(0, 0), (50, 0), (50, 50), (0, 50)], [(0, 1), (1, 2), (2, 3), (3, 0)])
    stretch = Router(city).stretch_at(city.graph.xy_m[:2].mean(axis=0))
    assert len(stretch) == 5 and set(stretch) == {0, 1, 2, 3}


def test_a_route_that_doubles_back_is_tracked_in_order():
    route = Route(np.array([(0, 0), (100, 0), (100, 4), (0, 4)], float))
    assert route.track(np.array([5, 3])) == 3 and route.left_m == 199


def test_arrival_takes_several_sure_estimates(block):
    trip = Trip(Router(block), 30, block.graph.xy_m[30], 15, TripSettings())
    told = [at(block, 30), at(block, 5), *[at(block, 30, error_m=8)] * 5, *[at(block, 29)] * 3]
    endings = [trip.locate(estimate, 1 + index / 2, True) for index, estimate in enumerate(told)]
    assert endings == [None] * 9 + [("arrived", "")]


def test_a_pose_that_is_not_proven_does_not_arrive(block):
    trip = Trip(Router(block), 30, block.graph.xy_m[30], 15, TripSettings())
    assert not any(trip.locate(at(block, 30), time_s, False) for time_s in range(1, 20))


def test_progress_is_judged_by_metres_and_not_by_time(block):
    trip = Trip(Router(block), 30, block.graph.xy_m[30], 15, TripSettings(max_detour_m=20))
    for index in range(1000):
        assert not trip.locate(at(block, 0, index / 10), 60 * index, True) and not trip.move(0.1)
    assert "no progress" in trip.move(21).reason


def test_a_robot_without_a_route_stops_in_the_mouth_of_a_closed_street(block):
    close(router := Router(block), block, 15)
    trip = Trip(router, 30, block.graph.xy_m[30], 15, TripSettings())
    past_m = next(m for m in range(-20, 20) if trip.locate(at(block, 10, m), 1, True))
    assert 2 < past_m < 6
    again = Trip(router, 30, block.graph.xy_m[30], 15, TripSettings())
    assert (
        next(m for m in range(past_m, 50) if again.locate(at(block, 10, m), 1, True)) < past_m + 5
    )


def test_a_robot_in_one_closed_stretch_does_not_enter_the_next(block):
    router = Router(block)
    close(router, block, 15), close(router, block, 25)
    assert router.route(block.graph.xy_m[19], 25) is None


def test_estimates_from_before_a_gap_do_not_make_an_arrival(block):
    trip = Trip(Router(block), 30, block.graph.xy_m[30], 15, TripSettings())
    assert not any(trip.locate(at(block, 30), time_s, True) for time_s in (1, 26, 26.1, 26.2))
