"""One corner of the benchmark's pavements, taught by `citynav teach` and driven at dusk."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pavement_world
import pytest
import torch

pytest.importorskip("rclpy")

from citynav.city.cameras.patches import Lens, Photograph, rectified
from citynav.city.paths.registration import View
from citynav.learning.run import open_run
from citynav.robot.check import Frame, check_frames
from citynav.robot.localiser import Localiser, PathTracker, Sighting
from citynav.robot.odometry import ORIGIN, Estimate, Pose
from citynav.robot.recognition import recogniser_of

pytestmark = pytest.mark.system
START = pavement_world.SE - 12  # where the odometry was zero
LENS = Lens.ideal(160, 120, math.degrees(2 * math.atan(80 / pavement_world.FOCAL_PX)))


def benchmark(folder, *options, environment=None):
    script = pavement_world.__file__.replace("_world", "")
    words = [sys.executable, script, folder, "--short", *options]
    return subprocess.check_output(words, env=os.environ | (environment or {}), timeout=400)


@pytest.fixture(scope="session")
def taught(made_once, resnet_weights, dinov2_weights):
    """It is moved afterwards, as to a robot."""

    def teach(out):
        benchmark(desk := out.with_name("desk"), "--trips=0")
        desk.rename(out)

    return made_once("pavement", teach)


@pytest.fixture(scope="module")
def sight(taught):
    run = open_run(taught)
    return recogniser_of(run, *run.open_cities(), torch.device("cpu"))


def test_with_a_turned_camera_it_waits_for_a_box_and_stops_at_the_door(taught, tf2_msgs):
    options = "--trips=1", "--box", "--camera-left=10", "--camera-down=5"
    found = json.loads(benchmark(taught, *options, environment=tf2_msgs).splitlines()[-1])
    assert found["clean"] == 1 and found["aside_95_m"] < 0.4 and found["most_from_door_m"] < 0.5


def picture(world, place):
    return rectified(Photograph(world.picture(place, 0.0, 0.0, "dusk"), LENS))


def on_map(city, place):
    """Of the first leg, which runs east."""
    return Pose(*city.paths().poses[0]).then(Pose((place - START).real, place.imag, 0))


def test_a_told_pose_counts_only_once_the_pictures_agree_and_a_carried_robot_knows(sight):
    city, world = sight.city, pavement_world.World()
    localiser = Localiser(city.graph, sight.database, city.paths())

    def error_m(place, views):
        for _ in range(views):
            localiser.track(View.of(rgb := picture(world, place)), ORIGIN, ORIGIN)
            if localiser.wants_query:
                localiser.see(sight.describe(rgb), ORIGIN)
        found = localiser.estimate(ORIGIN)
        return found and found.pose.to(on_map(city, place)).length_m

    localiser.suggest(Estimate(on_map(city, START + 3), np.diag([0.25, 0.25, 0.07])), ORIGIN)
    assert localiser.estimate(ORIGIN) is None
    assert error_m(START + 2 + 0.3j, 4) < 0.2 and localiser.on_path(ORIGIN)
    assert (error_m(START + 9, 4) or 0) < 0.5 or not localiser.on_path(ORIGIN)


def test_unsure_and_away_from_every_keyframe_it_gives_the_path_up_within_a_turn(sight):
    view, tracker = (
        View.of(picture(pavement_world.World(), START + 2)),
        PathTracker(sight.city.paths()),
    )
    assert tracker.acquire(view, ORIGIN, ORIGIN, on_map(sight.city, START + 2))
    sightings = [tracker.see(view, ORIGIN, Pose(0, -90, yaw)) for yaw in np.arange(0, 6, 0.1)]
    assert sightings[0] == Sighting.UNSEEN and Sighting.CUT in sightings


@pytest.mark.parametrize(("seed", "is_held"), [(0, True), (1, False)], ids=["same", "other walls"])
def test_check_gives_the_lateral_error_and_warns_of_a_path_that_it_could_not_hold(
    sight, seed, is_held
):
    world, places = pavement_world.World(seed), START + 0.2j + np.arange(0, 11, 0.5)
    views = [picture(world, place) for place in places]
    frames = [
        Frame(rgb, rgb, View.of(rgb), on_map(sight.city, place), 0)
        for rgb, place in zip(views, places, strict=True)
    ]
    found = check_frames(frames, sight, 25)
    if is_held:
        assert found.summary()["lateral_error_m"] < 0.3 and not found.warning(sight.city)
    else:
        assert "could not have held" in found.warning(sight.city)
