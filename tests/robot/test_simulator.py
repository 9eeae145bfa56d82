import math

import numpy as np
import pytest
import shapely

from citynav.city.geodesy import yaw_rad_from_bearing
from citynav.errors import CitynavError
from citynav.robot.camera import CameraSettings, cut_view, picture_fault
from citynav.robot.odometry import Pose, Velocity
from citynav.robot.simulator import SimulatedBase, SimulatorSettings


def placed(town, turn_deg=0.0, **settings):
    base = SimulatedBase(town, SimulatorSettings(**settings), town.graph.xy_m[30], seed=1)
    yaw_rad = yaw_rad_from_bearing(town.graph.heading_deg[30] + turn_deg)
    base.pose = base.pose._replace(yaw_rad=float(yaw_rad))
    return base


def test_on_a_node_it_sees_the_citys_view_in_its_own_light(town):
    def difference(turn_deg, light):
        base = placed(town, 40, light=light)
        view, _ = cut_view(base.picture(), CameraSettings(), base.lens)
        stored = town.views(np.array([30]), town.graph.heading_deg[[30]] + turn_deg)[0]
        return np.abs(view.astype(int) - stored).mean()

    assert difference(40, light=0) < 4
    assert min(difference(43, light=0), difference(40, light=1)) > 2 * difference(40, light=0)


def test_wheels_slip_unseen_by_odometry(town):
    base = placed(town, slip=0.2)
    for _ in range(80):
        base.drive(Velocity(1, 0), 0.1)
    assert base.odometry == pytest.approx((8, 0, 0))
    assert 8 * 0.6 < math.dist(base.pose[:2], town.graph.xy_m[30]) < 7.9


def test_walls_stop_it_and_let_it_back_away(town):
    base, walls = placed(town, 90), shapely.multilinestrings(town.scene().walls.reshape(-1, 2, 2))
    for _ in range(300):
        base.drive(Velocity(1, 0), 0.1)
    assert 0.45 < shapely.Point(base.pose[:2]).distance(walls) < 0.7
    base.drive(Velocity(-1, 0), 1)
    assert shapely.Point(base.pose[:2]).distance(walls) > 1


def test_fixes_scatter_as_set(town):
    base = placed(town, gps_noise_m=3)
    fixes_m = town.graph.frame.to_xy_m(*np.transpose([base.fix() for _ in range(500)]))
    np.testing.assert_allclose(fixes_m.mean(axis=0), base.pose[:2], atol=0.5)
    np.testing.assert_allclose(fixes_m.std(axis=0), 3, rtol=0.15)


def test_another_day_shows_that_days_panoramas(town, night):
    view, _ = cut_view(
        (base := placed(town, day=4, light=0)).picture(), CameraSettings(), base.lens
    )
    on_node = np.array([30]), town.graph.heading_deg[[30]]
    by_night, by_day = (abs(view.astype(int) - c.views(*on_node)).mean() for c in (night, town))
    assert by_night < 5 < 20 < by_day


def test_photographs_and_a_visits_are_shown_between_walls(lane, make_visit):
    negative = str(make_visit(lane, "negative", paint=lambda panorama: 255 - panorama))
    stored = lane.views(np.array([9]), np.array([90.0]))[0].astype(int)
    for visit, expected in (("", stored), (negative, 255 - stored)):
        base = SimulatedBase(lane, SimulatorSettings(light=0, visit=visit), lane.graph.xy_m[9], 0)
        base.pose = Pose.at(lane.graph.xy_m[9])
        assert abs(base.picture() - expected).mean() < 4
    base.pose = base.pose._replace(yaw_rad=math.pi / 2)
    for _ in range(200):
        base.drive(Velocity(1, 0), 0.1)
    assert 8 < base.pose.y_m - lane.graph.xy_m[9, 1] <= 8.5


def test_what_no_camera_saw_is_unfamiliar_and_not_black(lane, make_recorded):
    base = SimulatedBase(make_recorded(lane, 90), SimulatorSettings(), lane.graph.xy_m[9], 0)
    base.pose = base.pose._replace(yaw_rad=math.pi)
    assert picture_fault(base.picture()) is None


def test_photographs_have_no_other_day(lane):
    with pytest.raises(CitynavError, match="has no other days"):
        SimulatedBase(lane, SimulatorSettings(day=1), np.zeros(2), 0)
