import copy
import math
from contextlib import suppress

import cv2
import numpy as np
import pytest
import torch

from citynav.errors import CitynavError
from citynav.learning.run import open_run
from citynav.perception.database import Query
from citynav.perception.features import unit
from citynav.robot.camera import CameraSettings, cut_view
from citynav.robot.controller import Controller, ControllerSettings
from citynav.robot.localiser import Localiser
from citynav.robot.odometry import Pose, Velocity, advance
from citynav.robot.recognition import node_shown, recogniser_of
from citynav.robot.routes import Router
from citynav.robot.simulator import SimulatedBase, SimulatorSettings


@pytest.fixture(scope="module")
def sight(mapped_run, town):
    return recogniser_of(open_run(mapped_run), town, torch.device("cpu"))


class Rig:
    """A robot on an overcast day, which the map does not have."""

    def __init__(self, sight, city, node=30):
        self.localiser, self.describe = Localiser(sight.city.graph, sight.database), sight.describe
        self.base = SimulatedBase(city, SimulatorSettings(day=2), city.graph.xy_m[node], seed=node)

    def move(self, velocity):
        base = self.base
        base.drive(velocity, 1.0)
        view = cut_view(base.picture(), CameraSettings(), base.lens).view
        self.localiser.see(self.describe(view), base.odometry)
        return self.localiser.estimate(base.odometry)

    def look_around(self):
        return next(filter(None, (self.move(Velocity(0, 0.3)) for _ in range(30))), None)

    def is_right(self, estimate):
        return math.dist(estimate.pose[:2], self.base.pose[:2]) < 7.5


def test_it_keeps_its_place_along_a_route_and_knows_its_error(sight, town):
    rig, squares = Rig(sight, town), []
    estimate = rig.look_around()
    router, controller = Router(town), Controller(ControllerSettings(max_turn_rad_s=0.4))
    route = router.route(estimate.pose, router.goal_at(town.graph.xy_m[120], 120))
    while len(squares) < 100 and not route.is_at_end:
        estimate = rig.move(controller.pursue(route, estimate.pose, 2))
        route.track(estimate.pose)
        assert rig.is_right(estimate)
        error_m = np.subtract(estimate.pose, rig.base.pose)[:2]
        squares.append(error_m @ np.linalg.solve(estimate.covariance[:2, :2], error_m))
    assert len(squares) > 40 and np.percentile(squares, 95) < 5.99 and estimate.error_m < 4


def test_carried_it_is_lost_at_once_and_then_finds_itself(sight, town):
    rig = Rig(sight, town)
    assert rig.is_right(rig.look_around())
    rig.base.pose = Pose.at(town.graph.xy_m[150], 1.0)
    estimate = rig.move(Velocity())
    assert estimate is None or rig.is_right(estimate)
    assert rig.is_right(rig.look_around())


def test_in_another_town_it_stays_lost(sight, village):
    assert [Rig(sight, village, node).look_around() for node in (10, 50, 90)] == [None] * 3


def test_a_camera_that_knows_its_place_overrules_a_wild_fix(sight, town):
    rig = Rig(sight, town)
    for _ in range(20):
        rig.move(Velocity(0, 0.3))
    for _ in range(5):
        rig.localiser.fix(town.graph.xy_m[150], 1.0, rig.base.odometry)
    assert rig.is_right(rig.move(Velocity())) and rig.localiser.filter.overruled_fixes == 5


def test_gps_does_not_vouch_for_a_meaningless_picture(sight, town):
    """Of many such pictures, since one in ten happens to look a little like the place."""
    rig = Rig(sight, town)
    assert rig.look_around()
    for seed in range(40):
        localiser = copy.deepcopy(
            rig.localiser, {id(each): each for each in (sight.database, town.graph)}
        )
        rng, pose, odometry = np.random.default_rng(seed), rig.base.pose, rig.base.odometry
        descriptor = unit(rng.normal(size=128))
        for _ in range(3 if seed else 30):
            descriptor = unit(descriptor + rng.normal(0, 0.04, 128))
            localiser.see(Query(descriptor), odometry)
            localiser.fix(np.array(pose[:2]), 2.0, odometry)
            assert localiser.estimate(odometry) is None
            pose, odometry = (advance(each, Velocity(1, 0.2), 1) for each in (pose, odometry))


@pytest.mark.parametrize(("error_m", "least_m", "most_m"), [(1, 2, 6), (40, 0, 1)])
def test_a_fix_counts_by_its_covariance(sight, town, error_m, least_m, most_m):
    rig = Rig(sight, town)
    before = rig.look_around()
    for _ in range(3):
        rig.localiser.fix(np.add(before.pose[:2], (5, 0)), error_m, rig.base.odometry)
    moved_m = math.dist(rig.localiser.estimate(rig.base.odometry).pose[:2], before.pose[:2])
    assert least_m <= moved_m <= most_m


def test_a_photograph_names_its_place_or_is_refused(sight, town, village):
    def photograph(city, node):
        camera = SimulatorSettings(day=1, width_px=400, height_px=300, field_of_view_deg=68)
        base = SimulatedBase(city, camera, city.graph.xy_m[node], seed=0)
        base.pose = base.pose._replace(yaw_rad=math.radians(90 - city.graph.heading_deg[node]))
        return cv2.GaussianBlur(base.picture(), (3, 3), 0)

    off_m = []
    for node in range(0, 200, 20):
        with suppress(CitynavError):
            shown = node_shown(photograph(town, node), sight)
            off_m.append(math.dist(*town.graph.xy_m[[shown, node]]))
    assert len(off_m) >= 5 and max(off_m) < 15
    with pytest.raises(CitynavError, match="the photograph looks"):
        node_shown(photograph(village, 50), sight)
