import numpy as np
import pytest

from citynav.robot.camera import CameraSettings, cut_view
from citynav.robot.picture_check import ChangeDetector, picture_fault

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size", [(120, 160), (720, 1280)])
@pytest.mark.parametrize(
    ("low", "high", "fault"),
    [(0, 1, "black"), (0, 12, "black"), (255, 256, "blank"), (0, 256, "noise")],
)
def test_a_picture_of_nothing_is_named(size, low, high, fault):
    frame = RNG.integers(low, high, (*size, 3)).astype(np.uint8)
    assert picture_fault(cut_view(frame, CameraSettings()).view) == fault


def test_no_street_is_taken_for_one_even_by_night(town, night):
    for city in (town, night):
        views = city.views(np.arange(len(city.graph)), RNG.uniform(0, 360, len(city.graph)))
        assert not any(map(picture_fault, views))


def test_a_sensors_grain_is_no_change_and_a_degrees_turn_is(town):
    view, turned = town.views(np.array([9, 9]), np.array([0.0, 1.0]))
    grainy = (view + RNG.normal(0, 1, view.shape)).round().clip(0, 255).astype(np.uint8)
    detector = ChangeDetector()
    assert [detector.has_changed(each) for each in (view, grainy, turned)] == [True, False, True]
