"""What a picture `[H, W, 3]` shows of its own kind, where tags are missing or mislead."""

import cv2
import numpy as np

from citynav.city.cameras.patches import LEVEL, Tilt, patch_of
from citynav.city.cameras.pictures import WHOLE
from citynav.city.views.sizes import Band

_CIRCLE_PX = 64
_TALL_BAND = Band(512, 128)
_SKY_LEVELS = 20


def is_twin_fisheye(rgb: np.ndarray) -> bool:
    """Two lit circles on black, side by side or stacked. A 16:9 frame has a blank bar below."""
    wide = rgb.swapaxes(0, 1) if rgb.shape[0] > rgb.shape[1] else rgb
    if not 1.7 < wide.shape[1] / wide.shape[0] < 2.1:
        return False
    top = np.ascontiguousarray(wide[: wide.shape[1] // 2])
    light = cv2.resize(top, (2 * _CIRCLE_PX, _CIRCLE_PX), interpolation=cv2.INTER_AREA).max(axis=2)
    offsets = (np.arange(_CIRCLE_PX) + 0.5) / _CIRCLE_PX * 2 - 1
    radius = np.tile(np.hypot(*np.meshgrid(offsets, offsets)), 2)
    corners = np.quantile(light[radius > 1.1], 0.95)
    rims = np.quantile(light[(radius > 0.75) & (radius < 0.9)], 0.2)
    return bool(corners < 40 and rims > corners + 10)


def has_open_seam(rgb: np.ndarray) -> bool:
    """Whether its right edge clearly fails to lead on to its left, as a sphere's would."""
    steps = abs(rgb.astype(np.int16) - np.roll(rgb, 1, axis=1)).mean(axis=(0, 2))
    return bool(steps[0] > 2 * np.quantile(steps, 0.9) + 5)


def look_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whatever their size and brightness. Sky above ground, which all streets share, is no sign."""
    small = [cv2.resize(each, (32, 16), interpolation=cv2.INTER_AREA) for each in (a, b)]
    greys = [each.mean(axis=2) for each in small]
    u, v = (grey - grey.mean(axis=1, keepdims=True) for grey in greys)
    if max(u.std(), v.std()) < 1:
        return bool(abs(small[0].astype(int) - small[1]).mean() < 3)
    return bool((u * v).mean() > 0.9 * u.std() * v.std())


def is_level_already(sphere: np.ndarray, tilt: Tilt) -> bool:
    """Whether undoing `tilt` would clearly slant its walls and horizon, or put its sky below."""
    stored, turned = (patch_of(sphere, WHOLE, _TALL_BAND, each).rgb for each in (LEVEL, tilt))
    if _has_sky_above(stored) and _has_sky_above(turned[::-1]):
        return True
    return _upright_share(stored) > 1.2 * _upright_share(turned)


def _has_sky_above(band: np.ndarray) -> bool:
    above, below = (half.mean(axis=(0, 1)) for half in np.split(band, 2))
    red, green, blue = above - below
    return bool(blue > _SKY_LEVELS and blue >= red and green > 0)


def _upright_share(band: np.ndarray) -> float:
    """Of its edges, that which is within some two degrees of vertical or horizontal."""
    grey = cv2.GaussianBlur(band.mean(axis=2), (0, 0), 2)
    down, across = (each[4:-4, 4:-4] for each in np.gradient(grey))
    weight = down**2 + across**2
    slant_deg = (np.degrees(np.arctan2(down, across)) + 45) % 90 - 45
    return float((weight * np.exp(-((slant_deg / 2.5) ** 2))).sum() / (weight.sum() + 1e-9))
