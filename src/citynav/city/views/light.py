"""Other days' light: exposure, white balance and skies that differ from a city's own."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from citynav.city.render.sky import Day, sky_map

SKIES = 8
_SKY_SIZE = (180, 720)  # rows from the horizon to the zenith, and columns


class Light(NamedTuple):
    """Each field leads with `[B]`."""

    curves: np.ndarray  # uint8 [B, 3, 256]: what each channel's values become
    slant: np.ndarray  # how much brighter the right edge is than the middle, as a share
    sky: np.ndarray  # which of `other_skies` replaces the picture's own, or -1 for none
    sky_turn_deg: np.ndarray

    @classmethod
    def plain(cls, count: int) -> "Light":
        curves = np.tile(np.arange(256, dtype=np.uint8), (count, 3, 1))
        return cls(curves, np.zeros(count), np.full(count, -1), np.zeros(count))

    @classmethod
    def draw(cls, count: int, strength: float, rng: np.random.Generator) -> "Light":
        """With `strength` 0 it is `plain`."""
        replaced = rng.random(count) < 0.8 * strength
        return cls(
            tone_curves(count, strength, rng),
            rng.uniform(-0.15, 0.15, count) * strength,
            np.where(replaced, rng.integers(SKIES, size=count), -1),
            rng.uniform(0, 360, count),
        )


def tone_curves(count: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Uint8 `[count, 3, 256]`: at strength 1, exposure within 30%, gamma 20%, each colour 8%."""

    def factor(most: float, channels: int = 1) -> np.ndarray:
        return (1 + most) ** (strength * rng.uniform(-1, 1, (count, channels, 1)))

    curves = np.linspace(0, 1, 256) ** factor(0.2) * factor(0.3) * factor(0.08, 3)
    return np.rint(255 * curves.clip(max=1)).astype(np.uint8)


@cache
def other_skies() -> np.ndarray:
    """RGB uint8 `[SKIES, bearing, elevation, 3]`, laid out as `sky_map`."""
    days = [Day(sun_elevation_deg=15.0 + 6 * n, clouds=100 + n) for n in range(SKIES)]
    skies = [cv2.resize(sky_map(day), _SKY_SIZE, interpolation=cv2.INTER_AREA) for day in days]
    return (255 * np.stack(skies)).astype(np.uint8)
