import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from citynav.city.cameras.patches import (
    FOCAL_PX,
    LEVEL,
    Lens,
    Photograph,
    Tilt,
    lens_of,
    patch_of,
    rectified,
)
from citynav.city.cameras.pictures import WHOLE, Cover
from citynav.city.view_sizes import DEFAULT_BAND

PINHOLE = Lens.ideal(640, 360, 70)
BENT = PINHOLE._replace(distortion_model="plumb_bob", distortion=(-0.2, 0.02, 0, 0, 0))
FISHEYE = Lens(400, 400, (110, 0, 199.5, 0, 110, 199.5, 0, 0, 1), "equidistant", (0, 0, 0, 0))


def colour(right_down_ahead):
    return np.rint(127.5 + 127 * right_down_ahead).astype(np.uint8)


def rays_of(optics):
    """Each pixel's direction, by inverting the camera's model."""
    width, height = (1024, 512) if optics is WHOLE else optics[:2]
    x, y = np.meshgrid(np.arange(width) - (width - 1) / 2, np.arange(height) - (height - 1) / 2)
    if optics is WHOLE:
        x, y = x * 2 * np.pi / width, y * 2 * np.pi / width
        return np.stack([np.cos(y) * np.sin(x), np.sin(y), np.cos(y) * np.cos(x)], -1)
    radius = np.hypot(x, y) / optics.matrix[0]
    plain = np.linspace(0, 1.2, 999)
    k1, k2, *_ = optics.distortion or (0, 0)
    unbent = np.interp(radius, plain * (1 + k1 * plain**2 + k2 * plain**4), plain)
    angle = radius if optics is FISHEYE else np.arctan(unbent)
    sine = np.sin(angle) / np.hypot(x, y)
    return np.stack([x * sine, y * sine, np.cos(angle)], -1)


@pytest.mark.parametrize("tilt", [LEVEL, Tilt(12, 0), Tilt(-8, 20), Tilt(0, 180)])
@pytest.mark.parametrize("optics", [WHOLE, PINHOLE, BENT, FISHEYE])
def test_every_pixel_lands_in_its_own_direction(optics, tilt):
    nose_up = Rotation.from_rotvec([tilt.pitch_deg, 0, 0], degrees=True)
    right_side_down = Rotation.from_rotvec([0, 0, tilt.roll_deg], degrees=True)
    assert nose_up.apply([0, 0, 1])[1] * tilt.pitch_deg <= 0
    picture = colour(rays_of(optics) @ (nose_up * right_side_down).as_matrix().T)
    rgb, seen, _ = patch_of(picture, optics, DEFAULT_BAND, tilt)
    level = patch_of(colour(rays_of(WHOLE)), WHOLE, DEFAULT_BAND).rgb
    assert abs(rgb.astype(int) - level)[seen].max() <= 2
    if tilt == LEVEL:
        span_deg = {WHOLE: 360, PINHOLE: 70, BENT: 76, FISHEYE: 208}[optics]
        assert seen[48].mean() * 360 == pytest.approx(span_deg, abs=2)


def ray_colour(rays):
    return (127.5 + 127 * rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.uint8)


def pinhole_rays(width, height, focal_px):
    right, down = np.meshgrid(*((np.arange(n) - (n - 1) / 2) / focal_px for n in (width, height)))
    return np.dstack([right, down, np.ones_like(right)])


def sphere_rays(width):
    right, down, _ = np.moveaxis(pinhole_rays(width, width // 2, width / 2 / np.pi), -1, 0)
    return np.dstack([np.cos(down) * np.sin(right), np.sin(down), np.cos(down) * np.cos(right)])


def error(view, turn_deg=0):
    rays = pinhole_rays(*view.shape[1::-1], FOCAL_PX).reshape(-1, 3)
    expected = ray_colour(Rotation.from_euler("y", turn_deg, degrees=True).apply(rays))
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
    view = rectified(Photograph(ray_colour(pinhole_rays(*size, lens.matrix[0])), lens))
    assert view.shape[:2] == shape and error(view) < 1


def test_a_fisheye_on_its_head_is_straightened_and_turned_upright():
    lens = lens_of(400, 400, 180)
    offsets = pinhole_rays(400, 400, lens.matrix[0])[..., :2]
    angle = np.linalg.norm(offsets, axis=-1, keepdims=True)
    rgb = ray_colour(np.dstack([np.sin(angle) * offsets / angle, np.cos(angle)]))
    assert error(rectified(Photograph(rgb[::-1, ::-1].copy(), lens, Tilt(0, 180)))) < 1


@pytest.mark.parametrize("turn_deg", [0, 60, 180, -100])
@pytest.mark.parametrize("tilt", [LEVEL, Tilt(20, 0)])
def test_a_sphere_is_levelled_and_faces_any_way(turn_deg, tilt):
    up = Rotation.from_euler("x", tilt.pitch_deg, degrees=True).as_matrix()
    view = rectified(Photograph(ray_colour(sphere_rays(2000) @ up.T), WHOLE, tilt), turn_deg)
    assert view.shape[:2] == (196, 266) and error(view, turn_deg) < 1


def test_what_was_not_seen_gives_no_view():
    half = Photograph(ray_colour(sphere_rays(800))[:, 200:600], Cover(0.25, 0, 0.5, 1))
    assert error(rectified(half, 30), 30) < 1 and rectified(half, 180) is None
