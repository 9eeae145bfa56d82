import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from citynav.city.cameras.lens import Lens
from citynav.city.cameras.patches import LEVEL, Tilt, patch_of
from citynav.city.cameras.pictures import WHOLE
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
