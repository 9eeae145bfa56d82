import math

import numpy as np
import pytest
import shapely
from citynav.robot.moves import Velocity

from citynav.city.geodesy import yaw_rad_from_bearing
from citynav.errors import CitynavError
from citynav.robot.body import Body, BodySettings
from citynav.robot.camera import CameraSettings, cut_view


def placed(town, turn_deg=0.0, **settings):
    body = Body(town, BodySettings(**settings), town.graph.xy_m[30], seed=1)
    yaw_rad = yaw_rad_from_bearing(town.graph.heading_deg[30] + turn_deg)
    body.pose = body.pose._replace(yaw_rad=float(yaw_rad))
    return body


def test_on_a_node_it_sees_the_citys_view_in_its_own_light(town):
    def difference(turn_deg, light):
        body = placed(town, 40, light=light)
        view, _ = cut_view(body.picture(), CameraSettings(), body.lens)
        stored = town.views(np.array([30]), town.graph.heading_deg[[30]] + turn_deg)[0]
        return np.abs(view.astype(int) - stored).mean()

    assert difference(40, light=0) < 4
    assert min(difference(43, light=0), difference(40, light=1)) > 2 * difference(40, light=0)


def test_wheels_slip_unseen_by_odometry(town):
    body = placed(town, slip=0.2)
    for _ in range(80):
        body.drive(Velocity(1, 0), 0.1)
    assert body.odometry == pytest.approx((8, 0, 0))
    assert 8 * 0.6 < math.dist(body.pose[:2], town.graph.xy_m[30]) < 7.9


def test_walls_stop_it_and_let_it_back_away(town):
    body, walls = placed(town, 90), shapely.multilinestrings(town.scene().walls.reshape(-1, 2, 2))
    for _ in range(300):
        body.drive(Velocity(1, 0), 0.1)
    assert 0.45 < shapely.Point(body.pose[:2]).distance(walls) < 0.7
    body.drive(Velocity(-1, 0), 1)
    assert shapely.Point(body.pose[:2]).distance(walls) > 1


def test_fixes_scatter_as_set(town):
    body = placed(town, gps_noise_m=3)
    fixes_m = town.graph.frame.to_xy_m(*np.transpose([body.fix() for _ in range(500)]))
    np.testing.assert_allclose(fixes_m.mean(axis=0), body.pose[:2], atol=0.5)
    np.testing.assert_allclose(fixes_m.std(axis=0), 3, rtol=0.15)


def test_a_photographed_city_cannot_be_simulated(make_city):
    with pytest.raises(CitynavError, match="needs a rendered city"):
        Body(make_city([(0, 0), (10, 0)]), BodySettings(), np.zeros(2), 0)
