import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from citynav.city.geodesy import (
    LocalFrame,
    bearing_deg,
    bearing_deg_from_yaw,
    wrap_deg,
    yaw_rad_from_bearing,
)


def test_agrees_with_streetlearns_published_vector():
    lat, lng = np.array([51.5335010, 51.5380236]), np.array([-0.1256744, -0.1268474])
    start, end = LocalFrame.around(lat, lng).to_xy_m(lat, lng)
    assert np.linalg.norm(end - start) == pytest.approx(509.393, abs=0.001)
    assert wrap_deg(bearing_deg(end - start)) == pytest.approx(-9.16417, abs=0.001)


@given(st.floats(-70, 70), st.floats(-180, 180), st.floats(-5000, 5000), st.floats(-5000, 5000))
def test_metres_survive_a_round_trip(lat, lng, east, north):
    frame = LocalFrame(lat, lng)
    again = frame.to_xy_m(*frame.to_lat_lng(np.array([east, north])))
    np.testing.assert_allclose(again, [east, north], atol=1e-6)


def test_a_city_may_straddle_the_antimeridian():
    lat, lng = np.zeros(2), np.array([179.999, -179.999])
    xy_m = LocalFrame.around(lat, lng).to_xy_m(lat, lng)
    np.testing.assert_allclose(xy_m[:, 0], [-111.195, 111.195], atol=0.001)


def test_yaw_follows_rep_103():
    bearings = np.array([0.0, 90.0, 180.0, 315.0])
    yaws = yaw_rad_from_bearing(bearings)
    np.testing.assert_allclose(np.degrees(yaws), [90, 0, -90, 135])
    np.testing.assert_allclose(bearing_deg_from_yaw(yaws), bearings)
