"""What real cameras and streets do to a view, for scoring only.

Training must never use this code or its ranges: a score on changes that the agent was trained on
would say nothing about those that it was not.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple
from zlib import crc32

import cv2
import numpy as np

from citynav.errors import CitynavError

MIXED, ALL, BLANK = "mixed", "all", "blank"

_ALL = slice(None)
_NOISE_FRAMES = 64
_SKY_MIN_BLUE, _SKY_MAX_WARMTH, _SKY_MAX_EDGE, _SKY_MIN_TINT = 180, 60, 14, 15
_SKIES = [  # RGB of the sky and of its clouds, and the gains of the light that falls from it
    ((160, 164, 170), (205, 206, 208), (0.82, 0.84, 0.87)),  # overcast
    ((95, 100, 112), (150, 152, 158), (0.72, 0.74, 0.79)),  # before rain
    ((238, 239, 241), (255, 255, 255), (0.92, 0.92, 0.92)),  # burnt out
]
_PAINTS = [(235, 235, 232), (190, 193, 198), (165, 35, 30), (30, 60, 130), (225, 180, 40)]
_GLASS, _TYRE = (45, 55, 65), (22, 22, 24)


class _Camera(NamedTuple):
    height_px: int
    width_px: int
    field_of_view_deg: float  # from left to right

    @property
    def focal_px(self) -> float:
        return self.width_px / 2 / np.tan(np.radians(self.field_of_view_deg / 2))


Change = Callable[[np.ndarray, float], np.ndarray]
"""Changes one episode's views, given each as RGB uint8 `[H, W, 3]` with its bearing in degrees."""


def _exposure(rng: np.random.Generator, _camera: _Camera) -> Change:
    gain = rng.uniform(0.4, 0.6) if rng.random() < 2 / 3 else rng.uniform(1.5, 1.9)
    return lambda view, _: cv2.convertScaleAbs(view, alpha=gain)


def _colour(rng: np.random.Generator, _camera: _Camera) -> Change:
    warmth, tint = 1 + rng.uniform(0.15, 0.3), rng.uniform(0.93, 1.07)
    gains = np.diag([warmth, tint, 1 / warmth][:: 1 if rng.random() < 0.5 else -1])
    return lambda view, _: cv2.transform(view, gains)


def _grey(rng: np.random.Generator, _camera: _Camera) -> Change:
    sensitivity = np.array([0.3, 0.59, 0.11]) * rng.uniform(0.6, 1.4, 3)
    mix = np.tile(sensitivity / sensitivity.sum(), (3, 1))
    return lambda view, _: cv2.transform(view, mix)


def _noise(rng: np.random.Generator, camera: _Camera) -> Change:
    sigma, bank = rng.uniform(10, 20), _unit_noise(camera)
    size = camera.height_px * camera.width_px * 3

    def change(view: np.ndarray, _bearing_deg: float) -> np.ndarray:
        start = rng.integers(len(bank) - size)
        grain = bank[start : start + size].reshape(view.shape)
        return cv2.addWeighted(view, 1, grain, sigma, 0, dtype=cv2.CV_8U)

    return change


@cache
def _unit_noise(camera: _Camera) -> np.ndarray:
    """A bank of noise. Cutting a frame's noise out of it is much faster than drawing it."""
    size = _NOISE_FRAMES * camera.height_px * camera.width_px * 3
    return np.random.default_rng(0).standard_normal(size, np.float32)


def _blur(rng: np.random.Generator, camera: _Camera) -> Change:
    if rng.random() < 0.5:
        sigma_px = rng.uniform(0.012, 0.022) * camera.width_px
        return lambda view, _: cv2.GaussianBlur(view, (0, 0), sigma_px)
    smear_px = max(3, round(rng.uniform(0.06, 0.11) * camera.width_px) | 1)
    return lambda view, _: cv2.blur(view, (smear_px, 1))


def _tilt(rng: np.random.Generator, camera: _Camera) -> Change:
    pitch_deg, roll_deg = rng.choice([-1, 1]) * rng.uniform(4, 7), rng.uniform(-4, 4)
    height, width, focal = camera.height_px, camera.width_px, camera.focal_px
    matrix = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
    rotation = cv2.Rodrigues(np.radians([pitch_deg, 0, roll_deg]))[0]
    pixels = np.stack(np.meshgrid(range(width), range(height)), axis=-1).astype(np.float32)
    source = cv2.perspectiveTransform(pixels, matrix @ rotation @ np.linalg.inv(matrix))
    x, y = cv2.split(source)
    # What the tilt brings into view is more sky or more ground, so the edge stands in for it.
    return lambda view, _: cv2.remap(view, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


class _Occlusion:
    """A van that keeps its bearing as the camera turns. Once it is gone there is another."""

    def __init__(self, rng: np.random.Generator, camera: _Camera) -> None:
        self._rng, self._camera = rng, camera
        self._width = rng.uniform(0.35, 0.5)  # as a share of the view's
        self._steps_left, self._bearing_deg, self._paint = 0, 0.0, _PAINTS[0]

    def __call__(self, view: np.ndarray, bearing_deg: float) -> np.ndarray:
        rng, camera, reach_deg = self._rng, self._camera, 0.4 * self._camera.field_of_view_deg
        aside_deg = (self._bearing_deg - bearing_deg + 180) % 360 - 180
        if self._steps_left == 0 or abs(aside_deg) > reach_deg:
            aside_deg = rng.uniform(-reach_deg, reach_deg)
            self._steps_left, self._bearing_deg = int(rng.integers(5, 31)), bearing_deg + aside_deg
            self._paint = _PAINTS[rng.integers(len(_PAINTS))]
        self._steps_left -= 1
        middle_px = camera.width_px / 2 + camera.focal_px * np.tan(np.radians(aside_deg))
        return _with_van(view, middle_px, self._width * camera.width_px, self._paint)


def _with_van(
    view: np.ndarray, middle_px: float, width_px: float, paint: tuple[int, int, int]
) -> np.ndarray:
    """Draw a van from behind, with its roof above the horizon."""
    view, horizon_px = view.copy(), len(view) / 2
    parts = [  # left, top, right and bottom, in widths from the middle and from the horizon
        (_TYRE, -0.46, 0.6, -0.28, 0.82),
        (_TYRE, 0.28, 0.6, 0.46, 0.82),
        (paint, -0.5, -0.4, 0.5, 0.62),
        (_GLASS, -0.4, -0.28, -0.04, 0.06),
        (_GLASS, 0.04, -0.28, 0.4, 0.06),
        (_GLASS, -0.5, 0.58, 0.5, 0.68),
        ((200, 30, 25), -0.48, 0.24, -0.41, 0.44),
        ((200, 30, 25), 0.41, 0.24, 0.48, 0.44),
    ]
    for colour, left, top, right, bottom in parts:
        corner = int(middle_px + left * width_px), int(horizon_px + top * width_px)
        opposite = int(middle_px + right * width_px), int(horizon_px + bottom * width_px)
        cv2.rectangle(view, corner, opposite, colour, cv2.FILLED)
    return view


def _sky(rng: np.random.Generator, camera: _Camera) -> Change:
    """Change the weather: new clouds replace the sky, and dull light falls on everything else."""
    clear, cloud, gains = map(np.array, _SKIES[rng.integers(len(_SKIES))])
    rows, around_px = camera.height_px // 2, round(camera.width_px * 360 / camera.field_of_view_deg)
    cover = cv2.resize(rng.random((5, 24)), (around_px, rows), interpolation=cv2.INTER_CUBIC)
    half = (clear + (cloud - clear) * cover.clip(0, 1)[..., None]).astype(np.uint8)[:, ::2]
    clouds = np.hstack([half, half[:, ::-1]] * 2)  # mirrored, so that they have no seam
    saturation = rng.uniform(0.6, 0.85)
    light = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) / 3)

    def change(view: np.ndarray, bearing_deg: float) -> np.ndarray:
        left = int(bearing_deg % 360 / 360 * around_px)
        changed = cv2.transform(view, light)
        cv2.copyTo(clouds[:, left : left + camera.width_px], _sky_mask(view[:rows]), changed[:rows])
        return changed

    return change


def _sky_mask(upper: np.ndarray) -> np.ndarray:
    """Find the sky, uint8 `[H, W]`: what is bright and smooth from the top, or blue in twigs."""
    red, green, blue = cv2.split(upper)
    bright = (blue >= _SKY_MIN_BLUE) & (cv2.subtract(red, blue) <= _SKY_MAX_WARMTH)
    azure = bright & (green > red) & (cv2.subtract(blue, green) >= _SKY_MIN_TINT)
    bright[1:] &= cv2.absdiff(blue[1:], blue[:-1]) <= _SKY_MAX_EDGE
    # Without the median, a column that slips past an edge would paint a streak down a wall.
    open_sky = cv2.medianBlur(np.logical_and.accumulate(bright).view(np.uint8), 3)
    return cv2.bitwise_or(open_sky, azure.view(np.uint8))


def _blank(_rng: np.random.Generator, _camera: _Camera) -> Change:
    return lambda view, _: np.zeros_like(view)


_DRAW: dict[str, Callable[[np.random.Generator, _Camera], Change]] = {
    "exposure": _exposure,
    "colour": _colour,
    "grey": _grey,
    "noise": _noise,
    "blur": _blur,
    "tilt": _tilt,
    "occlusion": _Occlusion,
    "sky": _sky,
    BLANK: _blank,
}
CHANGES = tuple(name for name in _DRAW if name != BLANK)


def expand_changes(names: Iterable[str]) -> list[str]:
    """Each name once, with the eight changes in place of `all`."""
    expanded = [each for name in names for each in (CHANGES if name == ALL else [name])]
    for name in expanded:
        if name not in (*_DRAW, MIXED):
            choices = ", ".join([*CHANGES, MIXED, ALL, BLANK])
            raise CitynavError(f"{name!r} is not a change; choose from {choices}")
    return list(dict.fromkeys(expanded))


class ViewChanger:
    """Changes the views of a batch of agents, with a strength that lasts for each one's episode."""

    def __init__(self, name: str, agents: int, seed: int, field_of_view_deg: float) -> None:
        self._name, self._field_of_view_deg = name, field_of_view_deg
        self._rng = np.random.default_rng([seed, crc32(name.encode())])
        self._agent_rngs = self._rng.spawn(agents)
        self._changes: dict[int, Change] = {}
        self._deck: list[str] = []

    def __call__(
        self, views: np.ndarray, bearing_deg: np.ndarray, first: np.ndarray, agents: slice = _ALL
    ) -> np.ndarray:
        """Change the RGB uint8 views `[A, H, W, 3]` of those `agents`. Call it once a step.

        `bearing_deg` `[B]` and `first` `[B]`, which marks episodes' first views, cover all agents.
        """
        camera = _Camera(views.shape[1], views.shape[2], self._field_of_view_deg)
        changed = np.empty(views.shape, np.uint8)
        for agent, rng in enumerate(self._agent_rngs):
            if first[agent] or agent not in self._changes:
                self._changes[agent] = _DRAW[self._next_name()](rng, camera)
        for row, agent in enumerate(range(len(first))[agents]):
            changed[row] = self._changes[agent](views[row], float(bearing_deg[agent]))
        return changed

    def _next_name(self) -> str:
        if self._name != MIXED:
            return self._name
        # Dealt from a deck, so that even a few episodes hold every change equally often.
        self._deck = self._deck or self._rng.permutation(CHANGES).tolist()
        return self._deck.pop()
