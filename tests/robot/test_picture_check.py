import cv2
import numpy as np
import pytest

from citynav.robot.camera import CameraSettings, ChangeDetector, cut_view, picture_fault
from citynav.robot.odometry import Pose
from citynav.robot.simulator import Body, BodySettings

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size", [(120, 160), (720, 1280)])
@pytest.mark.parametrize(
    ("low", "high", "fault"),
    [(0, 1, "black"), (0, 12, "black"), (255, 256, "blank"), (0, 256, "noise")],
)
def test_a_picture_of_nothing_is_named(size, low, high, fault):
    frame = RNG.integers(low, high, (*size, 3)).astype(np.uint8)
    assert picture_fault(cut_view(frame, CameraSettings(field_of_view_deg=90)).view) == fault


def test_no_street_is_taken_for_one_even_by_night(town, night):
    for city in (town, night):
        views = city.views(np.arange(len(city.graph)), RNG.uniform(0, 360, len(city.graph)))
        assert not any(map(picture_fault, views))


def filmed(body, noise_levels, rng):
    """Through a camera that vibrates, whose exposure flickers and whose sensor has noise."""
    shake = np.column_stack([np.eye(2), rng.normal(0, 0.3, 2)])
    frame = cv2.warpAffine(body.picture(), shake, (160, 120), borderMode=cv2.BORDER_REPLICATE)
    frame = rng.normal(frame * rng.normal(1, 0.02), noise_levels).clip(0, 255).astype(np.uint8)
    return cut_view(frame, CameraSettings(), body.lens).view


@pytest.mark.parametrize(("day", "noise_levels"), [(1, 1.5), (1, 8), (4, 4)])
def test_a_real_cameras_noise_is_no_motion_and_a_few_decimetres_are(town, day, noise_levels):
    body, rng = Body(town, BodySettings(day=day), (0, 0), 0), np.random.default_rng(0)
    for node in (9, 60, 150):
        body.pose, detector = Pose.at(town.graph.xy_m[node], node), ChangeDetector()
        changes = []
        for motion in [*[(0, 0, 0)] * 6, (0.4, 0, 0), (0, 0, 0.05)]:
            body.pose = body.pose.then(Pose(*motion))
            changes.append(detector.has_changed(filmed(body, noise_levels, rng)))
        assert changes == [True, *[False] * 5, True, True]
