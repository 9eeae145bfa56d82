import numpy as np
import pavement_world
import pytest

from citynav.city.geodesy import as_complex, between
from citynav.city.paths.odometry import follow_corners
from citynav.city.paths.registration import View


def test_corners_get_the_depths_of_the_walls(pavement):
    views = [pavement.view(36 + 0.4 * step) for step in range(9)]
    points = follow_corners(views.__getitem__, np.tile([-0.4, 0, 0], (8, 1)), True).points(4)
    rays = views[4].rays(points[:, :2])
    depths_m = pavement_world.World().ranges_m(37.6, as_complex(rays))
    on_walls = rays[:, 2] > 0
    assert on_walls.sum() > 40
    misses = abs(points[:, 2] - 1 / depths_m)[on_walls]
    assert np.median(misses) < 0.015 and (misses < 3 * points[on_walls, 3]).mean() > 0.85


def test_the_pictures_give_the_turns_when_only_rough_lengths_are_told(pavement):
    drive = pavement.drive()
    lengths_m = np.full(len(drive.place) - 1, abs(np.diff(drive.place)).mean())
    views = [pavement.view_of(rgb) for rgb in drive.rgb]
    tracks = follow_corners(views.__getitem__, np.outer(lengths_m, (-1, 0, 0)), False)
    poses = np.column_stack([drive.place.real, drive.place.imag, drive.yaw_rad])
    errors = between(between(poses[0], poses), tracks.poses())
    assert tracks.is_measured.all()
    assert abs(errors[:, 2]).max() < np.radians(4) and abs(as_complex(errors)).max() < 2


@pytest.mark.parametrize("by_wheels", [True, False])
def test_blank_pictures_measure_nothing(by_wheels):
    blank = View.of(np.full((196, 266, 3), 90, np.uint8))
    tracks = follow_corners(lambda _: blank, np.tile([-0.4, 0, 0], (4, 1)), by_wheels)
    assert not tracks.is_measured.any() and tracks.points(2).shape == (0, 4)
    assert np.isfinite(tracks.poses()).all()
