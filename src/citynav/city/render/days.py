"""Numbered days: the sky, the light and the street life under which a scene is rendered.

Day 0 is the one that cities have by default. All else about another day is drawn from its number.
"""

from typing import Literal

import numpy as np

from citynav.city.render.props import lamp_heads, place_lamps, place_props
from citynav.city.render.renderer import SURVEY_DAY, Conditions, Day, Palette, Renderer
from citynav.city.render.scene import Scene
from citynav.city.render.shading import Colour, Lighting

Kind = Literal["sun", "overcast", "dusk", "night"]

_KINDS: tuple[Kind, ...] = ("night", "sun", "overcast", "dusk")
_PEOPLE_PER_M = {"sun": 0.05, "overcast": 0.04, "dusk": 0.04, "night": 0.015}
_VEHICLES_PER_M = (0.06, 0.13)
_LEAST_SUN_SHIFT_DEG = 20.0
_SODIUM, _LED = (1.0, 0.70, 0.36), (0.98, 0.90, 0.70)
_LIGHT, _PROPS = 0, 1  # random streams


def kind_of_day(day: int) -> Kind:
    return _KINDS[day % 4] if day else "sun"


def street_renderer(scene: Scene, cameras_m: np.ndarray, day: int) -> Renderer:
    """Make a renderer for that day, with nothing standing on any of `cameras_m` `[N, 2]`."""
    if day == 0:
        return Renderer(scene)
    sun, palette, lighting = daylight(day)
    rng = _rng(day, _PROPS)
    people_per_m = _PEOPLE_PER_M[kind_of_day(day)] * rng.uniform(0.6, 1.4)
    boxes = place_props(scene, cameras_m, rng.uniform(*_VEHICLES_PER_M), people_per_m, rng)
    lamps_m = place_lamps(scene) if any(lighting.lamp) else np.empty((0, 2))
    glare = _colour(0.45 + np.array(lighting.lamp) / (max(lighting.lamp) or 1))
    boxes = np.concatenate([boxes, lamp_heads(lamps_m, glare)])
    return Renderer(scene, sun, Conditions(palette, lighting, boxes, lamps_m))


def tunnel_renderer(scene: Scene, day: int) -> Renderer:
    """Make a renderer for tunnels, which are evenly lit and empty, but show the sky at portals."""
    if day == 0:
        return Renderer(scene)
    sun, palette, outside = daylight(day)
    even = _colour(np.array([0.85, 0.83, 0.78]) * _rng(day, _PROPS).uniform(0.85, 1.15))
    return Renderer(scene, sun, Conditions(palette, Lighting(even, even, even, outside.haze)))


def daylight(day: int) -> tuple[Day, Palette, Lighting]:
    """Draw the light of a day after day 0, as a camera shows it once it has set its exposure."""
    rng = _rng(day, _LIGHT)
    shift_deg = rng.uniform(_LEAST_SUN_SHIFT_DEG, 360 - _LEAST_SUN_SHIFT_DEG)
    # Lower seeds are left to day 0's clouds and to the skies that training paints in.
    seed = int(rng.randint(1000, 2**31))
    draw = {"sun": _sun, "overcast": _overcast, "dusk": _dusk, "night": _night}[kind_of_day(day)]
    elevation_deg, palette, lighting = draw(rng)
    sun = Day((SURVEY_DAY.sun_bearing_deg + shift_deg) % 360, elevation_deg, seed)
    return sun, palette, lighting._replace(seed=seed)


def _sun(rng: np.random.RandomState) -> tuple[float, Palette, Lighting]:
    height, exposure = rng.uniform(), rng.uniform(0.9, 1.08)
    palette = Palette(zenith=_between((0.13, 0.32, 0.76), (0.30, 0.50, 0.84), rng.uniform()))
    # A low sun is warm and strikes the walls; a high one is white and strikes the ground.
    lighting = Lighting(
        shade=_between((0.48, 0.52, 0.66), (0.60, 0.63, 0.70), height, exposure),
        sunlight=_between((1.25, 1.08, 0.84), (1.06, 1.04, 0.98), height, exposure),
        ground=_between((0.92, 0.88, 0.86), (1.22, 1.20, 1.14), height, exposure),
    )
    return 10 + 50 * height, palette, lighting


def _overcast(rng: np.random.RandomState) -> tuple[float, Palette, Lighting]:
    gloom = rng.uniform()
    sky = _between((0.90, 0.91, 0.93), (0.70, 0.72, 0.76), gloom)
    cloud, haze = _colour(np.array(sky) * 0.8), _colour(np.array(sky) * 0.93)
    light = _between((0.84, 0.85, 0.88), (0.66, 0.68, 0.73), gloom)
    palette = Palette(zenith=sky, horizon=haze, glow=sky, cloud=cloud, sun_disc=0.0)
    ground = _colour(np.array(light) * 1.1)
    return 45.0, palette, Lighting(light, light, ground, haze, rng.uniform(250, 600))


def _dusk(rng: np.random.RandomState) -> tuple[float, Palette, Lighting]:
    late = rng.uniform()
    palette = Palette(
        zenith=_between((0.20, 0.28, 0.54), (0.11, 0.16, 0.38), late),
        horizon=_between((0.72, 0.60, 0.62), (0.46, 0.40, 0.52), late),
        glow=_between((1.15, 0.72, 0.32), (1.0, 0.48, 0.22), late),
        glow_rad=0.6,
        cloud=_between((0.58, 0.44, 0.50), (0.28, 0.24, 0.35), late),
        sun_disc=0.0,
    )
    lighting = Lighting(
        shade=_between((0.42, 0.43, 0.56), (0.30, 0.32, 0.46), late),
        sunlight=_between((0.88, 0.64, 0.50), (0.58, 0.45, 0.44), late),
        ground=_between((0.60, 0.57, 0.66), (0.42, 0.42, 0.54), late),
        haze=_between((0.52, 0.45, 0.52), (0.32, 0.29, 0.40), late),
        lamp=_between(_SODIUM, _LED, rng.uniform(), 0.45 + 0.25 * late),
        lit_windows=0.08 + 0.12 * late,
        noise=0.006,
    )
    return -1 - 4 * late, palette, lighting


def _night(rng: np.random.RandomState) -> tuple[float, Palette, Lighting]:
    whiteness, exposure = rng.uniform(), rng.uniform(1.2, 1.5)
    zenith = _between((0.03, 0.03, 0.05), (0.03, 0.04, 0.09), whiteness, exposure)
    # The town's own light, which the air and the clouds give back from all sides.
    glow = _between((0.13, 0.09, 0.08), (0.10, 0.10, 0.13), whiteness, exposure)
    ambient = _between((0.22, 0.18, 0.17), (0.18, 0.19, 0.23), whiteness, exposure)
    lighting = Lighting(
        shade=ambient,
        sunlight=ambient,
        ground=ambient,
        haze=glow,
        haze_range_m=400.0,
        lamp=_between(_SODIUM, _LED, whiteness, 1.1 * exposure),
        lit_windows=rng.uniform(0.15, 0.35),
        noise=0.015,
    )
    return -90.0, Palette(zenith, glow, zenith, cloud=glow, sun_disc=0.0), lighting


def _rng(day: int, stream: int) -> np.random.RandomState:
    # The legacy generator's stream is frozen, so a day outlives NumPy upgrades.
    return np.random.RandomState(np.random.MT19937([stream, day]))


def _between(a: Colour, b: Colour, share: float, gain: float = 1.0) -> Colour:
    return _colour(gain * (np.array(a) * (1 - share) + np.array(b) * share))


def _colour(rgb: np.ndarray) -> Colour:
    return float(rgb[0]), float(rgb[1]), float(rgb[2])
