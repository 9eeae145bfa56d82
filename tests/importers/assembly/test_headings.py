import numpy as np
import pytest

from citynav.city.geodesy import wrap_deg


@pytest.fixture
def eastwards(studio):
    def headings(true_deg, told_deg, span_deg, scenes=0, **how):
        path_m = studio.line((0, 0), (190, 0))
        recording = studio.recording(path_m, true_deg, told_deg, scenes, span_deg=span_deg)
        return studio.city(recording, **how).graph.heading_deg

    return headings


@pytest.mark.parametrize("span_deg", [80, 360])
def test_placeholders_are_replaced_unless_told_not_to(eastwards, span_deg, caplog):
    told_deg = np.arange(20) % 2 * 90
    assert eastwards(90, told_deg, span_deg) == pytest.approx(90)
    assert caplog.text.count("corrected headings") == 1 and "10 placeholders" in caplog.text
    assert eastwards(90, told_deg, span_deg, heading="recorded") == pytest.approx(told_deg)


def test_a_flat_cameras_wild_heading_follows_the_travel(eastwards):
    assert eastwards(90, np.where(np.arange(20) == 7, 230, 90), 80) == pytest.approx(90)


def test_a_sphere_may_point_anywhere_and_its_pictures_find_the_wild_heading(eastwards, caplog):
    true_deg = np.random.default_rng(0).uniform(0, 360, 20)
    assert eastwards(true_deg, true_deg, 360) == pytest.approx(true_deg)
    assert not caplog.text
    found_deg = eastwards(true_deg, true_deg + 100 * (np.arange(20) == 7), 360)
    assert abs(wrap_deg(found_deg - true_deg)).max() < 2


@pytest.mark.parametrize("span_deg", [80, 360])
def test_compass_noise_is_smoothed(eastwards, span_deg):
    rng = np.random.default_rng(1)
    true_deg, noise_deg = rng.normal(90, 3, 20), rng.normal(0, 15, 20)
    found_deg = eastwards(true_deg, true_deg + noise_deg - noise_deg.mean(), span_deg)
    assert abs(found_deg - true_deg).mean() < abs(noise_deg).mean() / 3


def test_a_constant_offset_is_removed_from_a_flat_camera_only(eastwards, caplog):
    assert eastwards(90, 130, 80) == pytest.approx(90)
    assert eastwards(90, 130, 360) == pytest.approx(130)
    assert "--heading-offset=-40" in caplog.text


def test_a_camera_that_looks_sideways_keeps_its_heading(eastwards):
    assert eastwards(180, 180, 80, scenes=range(20)) == pytest.approx(180)


def test_headings_that_are_all_zero_are_doubted(eastwards, caplog):
    assert eastwards(90, 0, 360) == pytest.approx(0)
    assert "--heading travel or --heading-offset=90" in caplog.text
