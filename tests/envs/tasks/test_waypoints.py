import math

import numpy as np
import pytest

from citynav.envs.tasks.goal_codes import goal_code
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.tasks.waypoints import WaypointQueue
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
