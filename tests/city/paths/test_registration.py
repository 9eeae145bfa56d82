import numpy as np
import pytest

from citynav.city.paths.odometry import follow_corners
from citynav.city.paths.registration import Reference, View, register, search, shift_between

HERE = 38.0


@pytest.fixture(scope="module")
def reference(pavement):
    views = [pavement.view(HERE + 0.4 * step) for step in range(-4, 5)]
    tracks = follow_corners(views.__getitem__, np.tile([-0.4, 0, 0], (8, 1)), True)
    return Reference(views[4], tracks.points(4))


@pytest.mark.parametrize("light", ["noon", "dusk"])
@pytest.mark.parametrize("offset", [(0, 0, 0), (0.2, 0.3, 0.1), (-0.2, -0.4, -0.15), (0, 0.6, 0)])
def test_an_offset_is_found_with_no_guess_but_the_pictures(pavement, reference, offset, light):
    view = pavement.view(HERE + complex(*offset[:2]), offset[2], light)
    match = search(reference, view, shift_between(reference.view, view)[1])
    error = match.camera[:3] - offset
    assert (abs(error) < (0.15, 0.1, 0.02)).all()
    assert error @ match.information @ error < 4**2
    assert np.linalg.inv(match.information)[1, 1] < 0.15**2


def test_a_nod_is_not_taken_for_a_step(pavement, reference):
    match = register(reference, pavement.view(HERE, down_rad=0.03), np.zeros(6))
    assert abs(match.camera[:2]).max() < 0.05
    assert match.camera[4] == pytest.approx(-0.03, abs=0.005)


@pytest.mark.parametrize(("place", "yaw_rad"), [(8, 0), (28, 0), (44 + 24j, np.pi / 2), (HERE, 3)])
def test_another_place_is_refused(pavement, reference, place, yaw_rad):
    view = pavement.view(place, yaw_rad)
    assert search(reference, view, shift_between(reference.view, view)[1]) is None


def test_a_covered_lens_and_a_keyframe_without_corners_are_refused(reference):
    dark = np.random.default_rng(0).integers(0, 6, (196, 266, 3), np.uint8)
    assert search(reference, View.of(dark), np.zeros(6)) is None
    assert search(Reference(reference.view, np.zeros((0, 4))), reference.view, np.zeros(6)) is None
