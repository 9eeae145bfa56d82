import numpy as np
import pytest

from citynav.city.geodesy import LocalFrame
from citynav.errors import CitynavError

ORIGIN = (46.0, 7.0)


@pytest.fixture
def bag(new_bag, tmp_path):
    return new_bag(tmp_path).drive(range(10), status=-1)


def places_m(shots):
    return LocalFrame(*ORIGIN).to_xy_m(*np.array([shot[3:5] for shot in shots]).T)


def test_odometry_needs_an_origin_and_is_carried_across_a_reset(bag, shots_of, caplog):
    for second in range(10):
        bag.pose(second, *((0, 3 * second, 90) if second < 6 else (3 * (second - 6), 0, 0)))
    with pytest.raises(CitynavError, match="poses on /odom: give --origin"):
        shots_of(bag.save())
    shots = shots_of(bag.path, origin=ORIGIN)
    np.testing.assert_allclose(places_m(shots), [(0, 3 * s) for s in range(10)], atol=1e-3)
    assert np.cos(np.radians([shot.heading_deg for shot in shots])) == pytest.approx(1)
    assert shots[0].error_m == 2 and "/odom was reset" in caplog.text


def test_a_map_is_preferred_and_its_corrections_are_kept(bag, shots_of, caplog):
    for second in range(10):
        bag.pose(second, second, 0, 0)
        bag.pose(second, 50, 50, 0, "/goal_pose", "map")
        bag.pose(second, second, 20 * (second > 4), 0, "/slam", "map")
    found_m = places_m(shots_of(bag.save(), origin=ORIGIN))
    np.testing.assert_allclose(found_m, [(s, 20 * (s > 4)) for s in range(10)], atol=1e-3)
    assert "/slam jumps" in caplog.text


def test_the_map_on_tf_is_composed_with_odometry(bag, shots_of):
    bag.tf("map", "odom", (90, 0, 0), (5, 0), time_s=0)
    for second in range(10):
        bag.pose(second, 2 * second, 0, 0)
        bag.tf("odom", "base_link", xy_m=(2 * second, 0), time_s=second)
    found_m = places_m(shots_of(bag.save(), origin=ORIGIN))
    np.testing.assert_allclose(found_m, [(5, 2 * s) for s in range(10)], atol=1e-3)
