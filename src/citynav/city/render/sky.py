"""The rendered sky, which is the same from everywhere in a city."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

_ROWS, _COLUMNS = 360, 1440


class Day(NamedTuple):
    sun_bearing_deg: float = 235.0
    sun_elevation_deg: float = 22.0
    clouds: int = 7  # their seed


class Palette(NamedTuple):
    """A sky's colours. The defaults are a sunny day's."""

    zenith: tuple[float, float, float] = (0.16, 0.36, 0.78)
    horizon: tuple[float, float, float] = (0.72, 0.82, 0.93)
    glow: tuple[float, float, float] = (1.0, 0.92, 0.75)  # around the sun
    glow_rad: float = 0.9
    cloud: tuple[float, float, float] = (0.96, 0.95, 0.96)
    sun_disc: float = 1.0  # 0 hides it


SURVEY_DAY = Day()  # day 0
SUNNY_SKY = Palette()


@cache
def sky_map(day: Day = SURVEY_DAY, palette: Palette = SUNNY_SKY) -> np.ndarray:
    """RGB in 0..1, `[bearing from north, elevation from the horizon to the zenith, 3]`."""
    bearing, elevation = np.meshgrid(
        np.linspace(0, 2 * np.pi, _COLUMNS, endpoint=False),
        np.linspace(0, np.pi / 2, _ROWS),
        indexing="ij",
    )
    sun_bearing, sun_elevation = np.radians([day.sun_bearing_deg, day.sun_elevation_deg])
    to_sun = np.arccos(
        np.sin(elevation) * np.sin(sun_elevation)
        + np.cos(elevation) * np.cos(sun_elevation) * np.cos(bearing - sun_bearing)
    )
    sky = np.broadcast_to(palette.zenith, (_COLUMNS, _ROWS, 3))
    layers = [
        (palette.horizon, np.exp(-elevation / 0.22)),
        (palette.glow, 0.9 * np.exp(-to_sun / palette.glow_rad)),
        (palette.cloud, _cloud_cover(day.clouds)),
        ((1.0, 1.0, 0.92), palette.sun_disc * np.exp(-((to_sun / 0.06) ** 2))),
    ]
    for colour, cover in layers:
        sky = sky + (np.array(colour) - sky) * cover[..., None]
    return sky


def _cloud_cover(seed: int) -> np.ndarray:
    # The legacy generator's stream is frozen, so the clouds outlive NumPy upgrades.
    rng = np.random.RandomState(seed)
    noise = np.zeros((_COLUMNS, _ROWS))
    for cells in (8, 16, 32, 64):
        around_thrice = np.tile(rng.normal(size=(cells, cells)), (3, 1))
        smooth = cv2.resize(around_thrice, (_ROWS, 3 * _COLUMNS), interpolation=cv2.INTER_CUBIC)
        noise += smooth[_COLUMNS : 2 * _COLUMNS] * (8 / cells) ** 0.8
    return 0.85 * np.clip(noise - 0.2, 0, 1)
