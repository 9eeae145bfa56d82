"""Telling from a picture `[H, W, 3]` what kind it is, where tags are missing or mislead."""

import cv2
import numpy as np

from citynav.city.cameras.patches import LEVEL, Tilt, patch_of
from citynav.city.cameras.pictures import WHOLE
from citynav.city.view_sizes import Band

_CIRCLE_PX = 64
_TALL_BAND = Band(512, 128)
_SKY_LEVELS = 20
_CUE_PX, _EDGE_PX = 192, 15
# Weights and limits, from a logistic regression on streets, parks and rendered towns. The first
# five cues are of the upper half less the lower.
_UPRIGHT_CUES = (
    (12.0, 1.0),  # blue sky, squared, so that a blue wall counts for little
    (2.8, 0.36),  # the brightest parts
    (2.5, 0.21),  # blueness
    (9.8, 0.2),  # vertical edges
    (9.1, 0.16),  # level edges
    (-31.6, 0.08),  # vertical edges less level ones, which foreshortened ground is full of
    (6.1, 0.25),  # vertical straight lines less level ones
    (-10.9, 0.13),  # level straight lines above less those below
    (-7.9, 0.14),  # gently sloping ones above less those below
)
_EDGE_LEVELS = 2.0  # a pixel, below which a slope is shading


def is_twin_fisheye(rgb: np.ndarray) -> bool:
    """Whether a picture shows two lit circles on black. In 16:9 there is a blank bar below them."""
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
    """Whether a picture's right edge clearly fails to continue in its left, as a sphere's would."""
    steps = abs(rgb.astype(np.int16) - np.roll(rgb, 1, axis=1)).mean(axis=(0, 2))
    return bool(steps[0] > 2 * np.quantile(steps, 0.9) + 5)


def look_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two pictures show the same view, whatever their size and brightness."""
    small = [cv2.resize(each, (32, 16), interpolation=cv2.INTER_AREA) for each in (a, b)]
    greys = [each.mean(axis=2) for each in small]
    u, v = (grey - grey.mean(axis=1, keepdims=True) for grey in greys)
    if max(u.std(), v.std()) < 1:
        return bool(abs(small[0].astype(int) - small[1]).mean() < 3)
    return bool((u * v).mean() > 0.9 * u.std() * v.std())


def upright_scores(rgb: np.ndarray) -> np.ndarray:
    """The log odds `[4]` that a picture is upright after 0 to 3 quarter turns clockwise."""
    weights, limits = np.transpose(_UPRIGHT_CUES)
    return _upright_cues(rgb).clip(-limits, limits) @ weights


def _upright_cues(rgb: np.ndarray) -> np.ndarray:
    """Measure the cues of `_UPRIGHT_CUES` after each of the four turns, `[4, 9]`."""
    height, width = rgb.shape[:2]
    size = [max(16, _CUE_PX * side // max(width, height)) for side in (width, height)]
    small = cv2.resize(np.ascontiguousarray(rgb), size, interpolation=cv2.INTER_AREA)
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
    light, blueness = grey.astype(np.float32), small[..., 2].astype(np.float32) - small[..., 0]
    down, across = np.gradient(cv2.GaussianBlur(light, (0, 0), 1))
    edges = [abs(cv2.blur(across, (1, _EDGE_PX))), abs(cv2.blur(down, (_EDGE_PX, 1)))]
    brightest, is_smooth = np.quantile(light, 0.9), np.hypot(down, across) < _EDGE_LEVELS
    is_bright = light > brightest - 0.15 * (light.std() + 5)
    is_sky = (blueness > _SKY_LEVELS) & (light > 0.8 * brightest) & is_smooth
    maps = np.dstack([is_sky, is_bright, blueness / (light + 20), *(e / (e + 3) for e in edges)])
    middles, lines = _line_segments(grey)
    shares = abs(lines) / (abs(lines).sum() + _CUE_PX)
    cues = []
    for _ in range(4):
        rows = maps.mean(axis=1)
        above = np.linspace(3, -3, len(rows)).clip(-1, 1)
        sky, *others = above @ rows / above.clip(0).sum()
        high = shares * (-3 * middles.imag).clip(-1, 1)
        slope = abs(lines.imag) / abs(lines)
        vertical, level = slope > 0.995, slope < 0.1
        cues.append(
            [
                sky * abs(sky),
                *others,
                (rows[:, 3] - rows[:, 4]).mean(),
                shares @ vertical - shares @ level,
                high @ level,
                high @ (~level & (slope < 0.707)),
            ]
        )
        maps, middles, lines = np.rot90(maps, -1)[..., [0, 1, 2, 4, 3]], middles * 1j, lines * 1j
    return np.array(cues)


def _line_segments(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Detect lines. Returns complex middles, from -1 to 1 with y down, and extents."""
    stretched = cv2.normalize(grey, np.empty_like(grey), 0, 255, cv2.NORM_MINMAX)
    found = cv2.createLineSegmentDetector().detect(stretched)[0]
    starts, ends = np.reshape([] if found is None else found, (-1, 2, 2)).swapaxes(0, 1)
    middles = ((starts + ends) / grey.shape[::-1] - 1) @ [1, 1j]
    lines = (ends - starts) @ [1, 1j]
    return middles[abs(lines) > _EDGE_PX / 2], lines[abs(lines) > _EDGE_PX / 2]


def is_level_already(sphere: np.ndarray, tilt: Tilt) -> bool:
    """Whether undoing `tilt` would clearly slant the picture's walls and horizon."""
    stored, turned = (patch_of(sphere, WHOLE, _TALL_BAND, each).rgb for each in (LEVEL, tilt))
    return _upright_share(stored) > 1.1 * _upright_share(turned) + 0.005


def _upright_share(band: np.ndarray) -> float:
    """The share of a picture's edges that are within about two degrees of vertical or level."""
    grey = cv2.GaussianBlur(band.mean(axis=2), (0, 0), 1.5)
    down, across = (each[4:-4, 4:-4] for each in np.gradient(grey))
    weight = (np.hypot(down, across) - _EDGE_LEVELS).clip(0, 3 * _EDGE_LEVELS)
    slant_deg = (np.degrees(np.arctan2(down, across)) + 45) % 90 - 45
    return float((weight * np.exp(-((slant_deg / 2.5) ** 2))).sum() / (weight.sum() + 1))
