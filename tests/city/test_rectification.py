"""Of a world whose colour tells the direction."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from citynav.city.cameras.lens import Lens, lens_of
from citynav.city.cameras.patches import FOCAL_PX, LEVEL, Photograph, Tilt, rectified
from citynav.city.cameras.pictures import WHOLE, Cover


def colour(rays):
    return (127.5 + 127 * rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.uint8)


def pinhole_rays(width, height, focal_px):
    right, down = np.meshgrid(*((np.arange(n) - (n - 1) / 2) / focal_px for n in (width, height)))
    return np.dstack([right, down, np.ones_like(right)])


def sphere_rays(width):
    right, down, _ = np.moveaxis(pinhole_rays(width, width // 2, width / 2 / np.pi), -1, 0)
    return np.dstack([np.cos(down) * np.sin(right), np.sin(down), np.cos(down) * np.cos(right)])


def error(view, turn_deg=0):
    rays = pinhole_rays(*view.shape[1::-1], FOCAL_PX).reshape(-1, 3)
    expected = colour(Rotation.from_euler("y", turn_deg, degrees=True).apply(rays))
    return abs(view.reshape(-1, 3).astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("size", "field_deg", "shape"),
    [
        ((341, 256), 70, (196, 266)),
        ((1280, 720), 70, (154, 266)),
        ((160, 120), 110, (196, 266)),
        ((640, 480), 45, (112, 154)),
    ],
)
def test_every_lens_gives_the_same_scale(size, field_deg, shape):
    lens = Lens.ideal(*size, field_deg)
    view = rectified(Photograph(colour(pinhole_rays(*size, lens.matrix[0])), lens))
    assert view.shape[:2] == shape and error(view) < 1


def test_a_fisheye_on_its_head_is_straightened_and_turned_upright():
    lens = lens_of(400, 400, 180)
    offsets = pinhole_rays(400, 400, lens.matrix[0])[..., :2]
    angle = np.linalg.norm(offsets, axis=-1, keepdims=True)
    rgb = colour(np.dstack([np.sin(angle) * offsets / angle, np.cos(angle)]))
    assert error(rectified(Photograph(rgb[::-1, ::-1].copy(), lens, Tilt(0, 180)))) < 1


@pytest.mark.parametrize("turn_deg", [0, 60, 180, -100])
@pytest.mark.parametrize("tilt", [LEVEL, Tilt(20, 0)])
def test_a_sphere_is_levelled_and_faces_any_way(turn_deg, tilt):
    up = Rotation.from_euler("x", tilt.pitch_deg, degrees=True).as_matrix()
    view = rectified(Photograph(colour(sphere_rays(2000) @ up.T), WHOLE, tilt), turn_deg)
    assert view.shape[:2] == (196, 266) and error(view, turn_deg) < 1


def test_what_was_not_seen_gives_no_view():
    half = Photograph(colour(sphere_rays(800))[:, 200:600], Cover(0.25, 0, 0.5, 1))
    assert error(rectified(half, 30), 30) < 1 and rectified(half, 180) is None
