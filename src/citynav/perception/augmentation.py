"""Random changes to views, for training. Scoring has its own, in `changes`, and shares none.

They overshoot what one day or camera does, since they must stand in for every other one.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

Picture = np.ndarray  # float32 RGB [H, W, 3], from 0 to 1
_LUMA = np.array([0.3, 0.59, 0.11], np.float32)


def augment(views: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply a random choice of changes to each of the uint8 `views` `[B, H, W, 3]`."""
    changed = np.empty_like(views)
    for index, view in enumerate(views):
        picture = view.astype(np.float32) / 255
        for change, probability in _CHANGES:
            if rng.random() < probability:
                picture = change(picture, rng).astype(np.float32, copy=False)
        if rng.random() < 0.35:
            _paste_clutter(picture, views[rng.integers(len(views))] / 255, rng)
        changed[index] = cv2.convertScaleAbs(picture.clip(0), alpha=255)
    return changed


def _smooth_field(
    picture: Picture, cells: int | np.integer, channels: int, rng: Generator
) -> np.ndarray:
    """Normal noise `[H, W, channels]` that varies over a `cells`th of the picture."""
    coarse = rng.standard_normal((cells, cells, channels), np.float32)
    field = cv2.resize(coarse, picture.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return field.reshape(*picture.shape[:2], channels)


def _repaint_sky(picture: Picture, rng: Generator) -> Picture:
    """Recolour the sky, which is whatever is smooth and bright in blue from the top edge down."""
    upper = picture[: len(picture) // 2]
    edge = abs(np.diff(upper, axis=0, prepend=upper[:1])) @ np.ones(3, np.float32)
    sky = np.logical_and.accumulate((upper[..., 2] > 0.62) & (edge < 0.14), axis=0)
    colour = rng.uniform(0, 1.1) * np.exp(rng.normal(0, 0.18, 3))
    clouds = 1 + rng.uniform(0, 0.2) * _smooth_field(upper, rng.integers(2, 7), 1, rng)
    upper[sky] = (colour * clouds)[sky]
    return picture


def _move_camera(picture: Picture, rng: Generator) -> Picture:
    """Zoom, pitch and roll the view, and add the parallax of a step aside."""
    side = len(picture)
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j].astype(np.float32)
    zoom, roll, aside = np.exp(rng.normal(-0.03, 0.12)), rng.normal(0, 0.05), rng.normal(0, 0.25)
    nearness = np.maximum(abs(x) * rng.uniform(0, 1), y.clip(0) * rng.uniform(0, 1.5))
    across = zoom * (x + roll * y) + aside * nearness
    down = zoom * (y - roll * x) * (1 + aside * rng.uniform(0, 0.6) * x) + rng.normal(0, 0.11)
    maps = ((np.dstack([across, down]) + 1) * (side - 1) / 2).astype(np.float32)
    return cv2.remap(picture, maps, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _light_unevenly(picture: Picture, rng: Generator) -> Picture:
    return picture * np.exp(
        rng.uniform(0, 0.55) * _smooth_field(picture, rng.integers(2, 6), 1, rng)
    )


def _light_lamps(picture: Picture, rng: Generator) -> Picture:
    """Light up some spots that are darker than their surroundings, such as windows at night."""
    luma = picture @ _LUMA
    dark = (cv2.blur(luma, (9, 9)) - luma).clip(0)[..., None]
    lit = _smooth_field(picture, rng.integers(6, 20), 1, rng) > rng.uniform(0, 1)
    return picture * rng.uniform(0.25, 0.7) + dark * lit * rng.uniform(2, 8) * (1, 0.85, 0.6)


def _tone(picture: Picture, rng: Generator) -> Picture:
    gains = np.exp(rng.normal(-0.15, 0.4) + rng.normal(0, 0.16, 3)).astype(np.float32)
    haze = rng.uniform(0, 0.4) * (rng.random() < 0.3)
    toned = cv2.pow(picture.clip(0), float(np.exp(rng.normal(0, 0.3)))) * gains
    return (toned * (1 - haze) + haze * 0.6).clip(0, 1)


def _desaturate(picture: Picture, rng: Generator) -> Picture:
    luma = (picture @ _LUMA)[..., None]
    return luma + (picture - luma) * max(rng.uniform(-1.2, 1.3), 0)


def _boost_contrast(picture: Picture, rng: Generator) -> Picture:
    local = cv2.blur(picture, (int(rng.integers(5, 40)),) * 2)
    return local + (picture - local) * rng.uniform(1.2, 2.5)


def _soften(picture: Picture, rng: Generator) -> Picture:
    across, down = rng.uniform(0.2, 1.8, 2) * len(picture) / 84
    return cv2.GaussianBlur(picture, (0, 0), across, sigmaY=down)


def _add_grain(picture: Picture, rng: Generator) -> Picture:
    shape = (*picture.shape[:2], rng.choice([1, 3]))
    return picture + rng.uniform(0, 0.09) * rng.standard_normal(shape, np.float32)


def _paste_clutter(picture: Picture, other: Picture, rng: Generator) -> None:
    """Paste boxes that stand on the ground: plain, or cut from another view."""
    side = len(picture)
    for _ in range(rng.integers(1, 4)):
        height, width = (side * np.exp(rng.uniform(-2.2, -0.6, 2))).astype(int)
        top = max(int(side * rng.uniform(0.55, 1)) - height, 0)
        left = rng.integers(-width // 2, side - width // 2)
        box = np.s_[top : top + height, max(left, 0) : left + width]
        plain = rng.random() * np.exp(rng.normal(0, 0.3, 3))
        picture[box] = plain if rng.random() < 0.5 else np.roll(other, side // 4, axis=0)[box]


_CHANGES: list[tuple[Callable[[Picture, Generator], Picture], float]] = [
    (_repaint_sky, 0.7),
    (_move_camera, 0.65),
    (_light_lamps, 0.2),
    (_light_unevenly, 0.5),
    (_tone, 0.8),
    (_desaturate, 0.5),
    (_boost_contrast, 0.15),
    (_soften, 0.25),
    (_add_grain, 0.25),
]
