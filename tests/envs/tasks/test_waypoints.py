import json
import math

import numpy as np
import pytest

from citynav.envs.goals import goal_code
from citynav.envs.tasks import TaskSettings
from citynav.envs.waypoints import WaypointQueue
from citynav.envs.world import Poses


class Rig:
    """One street, 1 km long from west to east, with a node every 10 m."""

    def __init__(self, make_city, wander=False, links=None):
        self.city, self.status = make_city([(10 * i, 0) for i in range(101)], links), []
        self.waypoints = WaypointQueue(self.city, TaskSettings(), wander, 0, self.status.append)

    def place(self, node):
        return self.city.graph.lat_deg[node], self.city.graph.lng_deg[node]

    def step(self, node=None):
        xy_m = [math.nan] * 2 if node is None else self.city.graph.xy_m[node]
        return self.waypoints.step(Poses(*map(np.array, ([-1], [0.0], [False], [False], [xy_m]))))

    @property
    def states(self):
        return [status.state for status in self.status]


def test_stops_are_visited_in_turn_and_paid_as_in_training(make_city):
    rig = Rig(make_city)
    assert rig.step(0)[0].goal_node == -1 and not rig.waypoints.trip
    rig.waypoints.order([rig.place(40), rig.place(90)])
    now, first = rig.step(0)
    assert first and now.goal_node == 40
    np.testing.assert_array_equal(now.goal_code, goal_code(rig.city, TaskSettings()).of([40]))
    now, first = rig.step(25)
    assert not first and now.reward == pytest.approx(20, abs=0.1)
    now, first = rig.step(31)
    assert first and (now.goal_node, now.goal_reward, rig.waypoints.trip) == (90, 40, 2)
    rig.waypoints.locate(rig.city.graph.xy_m[81])
    assert rig.states == ["accepted", "arrived"] * 2 and not rig.waypoints.trip


@pytest.mark.parametrize(
    ("place", "cause"), [((0.001, 0.001), "outside the trained city"), ((math.nan, 0), "position")]
)
def test_a_refused_goal_leaves_the_trip_alone(make_city, place, cause):
    rig = Rig(make_city)
    rig.waypoints.order([rig.place(40), rig.place(90)])
    rig.waypoints.order([place])
    assert rig.states == ["accepted", "refused"] and cause in rig.status[1].reason
    assert rig.step(0)[0].goal_node == 40 and rig.step(40)[0].goal_node == 90


def test_without_a_fix_it_has_its_goal_but_never_arrives(make_city):
    rig = Rig(make_city)
    rig.waypoints.order([rig.place(0)])
    now, _ = rig.step()
    assert (now.goal_node, now.reward, rig.states) == (0, 0, ["accepted"])
    rig.waypoints.cancel()
    assert rig.states[-1] == "cancelled" and rig.step()[0].goal_node == -1


def test_a_wanderer_always_has_a_goal_and_takes_orders(make_city):
    rig = Rig(make_city, wander=True)
    assert rig.step(0)[0].goal_node > 10
    rig.waypoints.order([rig.place(50)])
    assert rig.step(0)[0].goal_node == 50
    assert abs(rig.step(50)[0].goal_node - 50) >= 10 and rig.waypoints.trip == 3


def test_a_lost_fix_is_forgotten(make_city):
    rig = Rig(make_city)
    rig.step(40)
    rig.step()
    rig.waypoints.order([rig.place(40)])
    assert rig.states == ["accepted"]


def test_the_first_fix_refuses_a_goal_that_no_street_leads_to(make_city):
    rig = Rig(make_city, links=[(i, i + 1) for i in range(100) if i != 50])
    rig.waypoints.order([rig.place(90), rig.place(40)])
    assert rig.step(0)[0].goal_node == 40
    assert rig.states == ["accepted", "refused", "accepted"] and "no street" in rig.status[1].reason


def test_an_order_that_is_repeated_starts_one_trip(make_city):
    rig = Rig(make_city)
    for _ in range(3):
        rig.waypoints.request(rig.place(40))
    assert rig.states == ["accepted"] and rig.waypoints.trip == 1
    rig.waypoints.cancel()
    rig.waypoints.request(rig.place(40))
    assert rig.states == ["accepted", "cancelled", "cancelled"] and not rig.waypoints.trip
    assert len({status.id for status in rig.status}) == 1


def test_an_order_that_was_sent_once_can_be_sent_again_after_a_cancel(make_city):
    rig = Rig(make_city)
    rig.waypoints.request(rig.place(40))
    rig.waypoints.cancel()
    rig.waypoints.request(rig.place(40))
    assert rig.waypoints.trip == 2 and rig.status[0].id != rig.status[2].id


def test_an_id_names_one_order_for_good(make_city):
    rig = Rig(make_city)
    for node, name in ((40, "a"), (90, "b"), (40, "a")):
        rig.waypoints.request(rig.place(node), name)
    rig.waypoints.cancel("a")
    assert rig.waypoints.present.id == "b" and rig.states == ["accepted"] * 2
    rig.waypoints.cancel("b")
    assert (rig.status[-1].state, rig.status[-1].id) == ("cancelled", "b")


def test_a_failure_drops_the_later_stops(make_city):
    rig = Rig(make_city)
    rig.waypoints.order([rig.place(40), rig.place(90)])
    rig.waypoints.end("failed", "lost")
    assert rig.states == ["accepted", "failed", "cancelled"] and not rig.waypoints.trip


def test_a_robot_keeps_its_goal_until_its_arrival_is_sure(make_city):
    rig = Rig(make_city)
    rig.waypoints = WaypointQueue(rig.city, TaskSettings(), False, 0, rig.status.append, False)
    rig.waypoints.locate(rig.city.graph.xy_m[0])
    rig.waypoints.order([rig.place(40)])
    rig.waypoints.locate(rig.city.graph.xy_m[40])
    assert [rig.step(40)[0].goal_node for _ in range(2)] == [40, 40]
    rig.waypoints.end("arrived")
    assert rig.step(40)[0].reward == 0 and rig.states == ["accepted", "arrived"]


def test_ordering_the_present_stop_drops_the_later_ones(make_city):
    rig = Rig(make_city)
    rig.waypoints.order([rig.place(40), rig.place(90)])
    rig.waypoints.request(rig.place(40))
    assert rig.step(40)[0].goal_node == -1 and rig.states == ["accepted", "arrived"]


def test_a_restart_keeps_the_trip_and_revives_none_that_has_ended(make_city):
    rig = Rig(make_city)
    rig.waypoints.request(rig.place(90), "old")
    rig.waypoints.end("failed", "lost")
    rig.waypoints.request(rig.place(40), "new")
    after = WaypointQueue(rig.city, TaskSettings(), False, 0, rig.status.append)
    after.resume(json.loads(json.dumps(rig.waypoints.memory())))
    after.request(rig.place(90), "old")
    assert (after.goal, after.present.id, rig.states[-1]) == (40, "new", "failed")
