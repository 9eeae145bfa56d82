import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from citynav.robot.odometry import Pose, Track

POSES = st.builds(Pose, st.floats(-50, 50), st.floats(-50, 50), st.floats(-3, 3))


def matrix(pose):
    cos, sin = math.cos(pose.yaw_rad), math.sin(pose.yaw_rad)
    return np.array([[cos, -sin, pose.x_m], [sin, cos, pose.y_m], [0, 0, 1]])


@given(POSES, POSES)
def test_poses_compose_as_their_matrices_do(a, b):
    np.testing.assert_allclose(matrix(a.then(b)), matrix(a) @ matrix(b), atol=1e-9)
    np.testing.assert_allclose(matrix(a.to(b)), np.linalg.inv(matrix(a)) @ matrix(b), atol=1e-9)


def test_a_track_is_read_between_its_stamps_and_outlasts_a_reset():
    track = Track()
    for time_s, x_m in ((100, 500), (101, 501), (102, 0), (103, 1)):
        assert track.add(time_s, Pose(x_m, 7, 0))
    assert track.add(103, Pose(9, 7, 0)) is None and track.add(104, Pose(math.nan, 0, 0)) is None
    assert [track.at(s).x_m for s in (100.25, 102.5, 200, 5)] == pytest.approx([0.25, 1.5, 2, 2])


@pytest.mark.parametrize("before", [Pose(2.4, 0, 0), Pose(0.05, 0, 2)])
def test_a_reset_to_zero_is_no_motion_however_near_it_was(before):
    track = Track()
    track.add(1.0, before)
    assert track.add(1.05, Pose(0.01, 0, 0)) == (0, 0, 0)
