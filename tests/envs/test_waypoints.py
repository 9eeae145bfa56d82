import json
import math

import numpy as np
import pytest

from citynav.envs.goals import goal_code
from citynav.envs.tasks import TaskSettings
from citynav.envs.waypoints import Errands, GoalQueue, Order, Streets, Tour
from citynav.envs.world import Poses


class Rig:
    """One street, 1 km long from west to east, with a node every 10 m."""

    def __init__(self, make_city, links=None):
        self.city, self.status = make_city([(10 * i, 0) for i in range(101)], links), []
        self.errands = Errands(self.city, TaskSettings(), 0, self.status.append)
        self.goals = self.queue()

    def queue(self):
        def begin(order):
            self.goal = Streets(self.city).node_at(*order.place)

        return GoalQueue(self.city.graph.frame, begin, self.status.append)

    def order(self, node, name=""):
        """A negative node lies outside the city."""
        graph = self.city.graph
        return Order((graph.lat_deg[node], graph.lng_deg[node]) if node >= 0 else (1, 1), name)

    def tour(self, *nodes, **options):
        return Tour([*map(self.order, nodes)], **options)

    def step(self, node):
        xy_m = self.city.graph.xy_m[node]
        return self.errands.step(Poses(*map(np.array, ([-1], [0.0], [False], [False], [xy_m]))))

    @property
    def states(self):
        return [status.state for status in self.status]


@pytest.fixture
def rig(make_city):
    return Rig(make_city)


def test_stops_are_visited_in_turn_and_paid_as_in_training(rig):
    rig.step(0)
    rig.errands.goals.follow(rig.tour(40, 90))
    now, first = rig.step(0)
    assert first and now.goal_node == 40
    np.testing.assert_array_equal(now.goal_code, goal_code(rig.city, TaskSettings()).of([40]))
    now, first = rig.step(25)
    assert not first and now.reward == pytest.approx(20, abs=0.1)
    now, first = rig.step(31)
    assert first and (now.goal_node, now.goal_reward) == (90, 40)
    assert rig.states[1:] == ["accepted", "arrived", "accepted"]


def test_a_wanderer_always_has_a_goal_and_takes_orders(rig):
    assert rig.step(0)[0].goal_node > 10
    rig.errands.goals.request(rig.order(50))
    assert rig.step(0)[0].goal_node == 50
    assert abs(rig.step(50)[0].goal_node - 50) >= 10 and rig.errands.goals.trip == 3


def test_the_first_step_refuses_a_goal_that_no_street_leads_to(make_city):
    rig = Rig(make_city, links=[(i, i + 1) for i in range(100) if i != 50])
    rig.errands.goals.follow(rig.tour(90, 40))
    assert rig.step(0)[0].goal_node == 40
    assert rig.states == ["accepted", "refused", "accepted"] and "no street" in rig.status[1].reason


@pytest.mark.parametrize(
    ("place", "cause"), [((0.001, 0.001), "outside the trained city"), ((math.nan, 0), "position")]
)
def test_a_refused_goal_leaves_the_tour_alone(rig, place, cause):
    rig.goals.follow(rig.tour(40, 90))
    rig.goals.request(Order(place))
    assert rig.states == ["accepted", "refused"] and cause in rig.status[1].reason
    rig.goals.end("arrived")
    assert rig.goal == 90


def test_an_order_that_is_repeated_starts_one_trip(rig):
    for _ in range(3):
        rig.goals.request(rig.order(40))
    assert rig.states == ["accepted"] and rig.goals.trip == 1
    rig.goals.cancel()
    rig.goals.request(rig.order(40))
    assert rig.states == ["accepted", "cancelled", "cancelled"] and not rig.goals.trip
    assert len({status.id for status in rig.status}) == 1


def test_an_order_that_was_sent_once_can_be_sent_again_after_a_cancel(rig):
    rig.goals.request(rig.order(40))
    rig.goals.cancel()
    rig.goals.request(rig.order(40))
    assert rig.goals.trip == 2 and rig.status[0].id != rig.status[2].id


def test_an_id_names_one_order_for_good(rig):
    for node, name in ((40, "a"), (90, "b"), (40, "a")):
        rig.goals.request(rig.order(node, name))
    rig.goals.cancel("a")
    assert rig.goals.present.id == "b" and rig.states == ["accepted"] * 2
    rig.goals.cancel("b")
    assert (rig.status[-1].state, rig.status[-1].id) == ("cancelled", "b")


def test_a_failure_drops_the_later_stops(rig):
    rig.goals.follow(tour := rig.tour(40, 90))
    rig.goals.end("failed", "lost")
    assert rig.states == ["accepted", "failed", "cancelled"] and not rig.goals.trip
    assert tour.ending == ("missed", "failed: lost")


def test_ordering_the_present_stop_drops_the_later_ones(rig):
    rig.goals.follow(rig.tour(40, 90))
    rig.goals.request(rig.order(40))
    rig.goals.end("arrived")
    assert not rig.goals.trip and rig.states == ["accepted", "arrived"]


def test_loops_start_from_the_first_waypoint_and_misses_are_listed(rig):
    rig.goals.follow(tour := rig.tour(10, -1, 30, index=1, loops=1, ends_at=()))
    for node, state in [(30, "arrived"), (10, "failed"), (30, "arrived")]:
        assert rig.goal == node and not tour.ending
        rig.goals.end(state, "why")
    assert [(index, why[:6]) for index, why in tour.missed] == [
        (1, "refuse"),
        (0, "failed"),
        (1, "refuse"),
    ]
    assert tour.ending.outcome == "done" and len({each.id for each in rig.status}) == 5


def test_a_tour_is_ended_by_a_newer_one_or_a_cancel_but_not_by_a_bad_one(rig):
    older, newer = rig.tour(10, 20), rig.tour(30)
    rig.goals.follow(older)
    for bad in (rig.tour(), rig.tour(10, index=1), rig.tour(-1, loops=10**9)):
        rig.goals.follow(bad)
        assert bad.ending and not older.ending
    rig.goals.follow(newer)
    rig.goals.cancel()
    assert (older.ending.outcome, newer.ending.outcome) == ("interrupted", "cancelled")


def test_a_restart_keeps_the_trip_and_revives_none_that_has_ended(rig):
    rig.goals.request(rig.order(90, "old"))
    rig.goals.end("failed", "lost")
    rig.goals.request(rig.order(40, "new"))
    after = rig.queue()
    after.resume(json.loads(json.dumps(rig.goals.memory())))
    after.request(rig.order(90, "old"))
    assert (rig.goal, after.present.id, rig.states[-1]) == (40, "new", "failed")


def test_a_restart_does_not_resume_an_actions_tour(rig):
    rig.goals.follow(rig.tour(40, is_resumed=False))
    (after := rig.queue()).resume(json.loads(json.dumps(rig.goals.memory())))
    assert not after.trip
