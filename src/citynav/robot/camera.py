"""Cutting the agent's view out of any camera's picture, and checking that it shows something."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from citynav.city.cameras.mounts import OPTICAL, Mount, angles_of
from citynav.city.cameras.patches import Lens, Photograph
from citynav.city.cameras.pictures import Cover
from citynav.city.projection import PAPER_VIEW, ViewSettings
from citynav.settings import Settings

_OVERSAMPLING = 4  # sampled this much finer and then averaged, so that nothing aliases
_COARSE_PX = 12
_DARK_LEVEL, _FLAT_LEVELS = 20, 1.0
_NOISE_SHARE = 0.3  # of a picture's contrast that is left in its coarse copy
_FINE_PX, _BLUR_PX, _EDGE_PX, _VIBRATION_PX = 84, 1.5, 4, 2.5
_CHANGED_LEVELS, _NOISE_FACTOR, _CHANGED_SHARE = 0.7, 1.5, 0.01
_TONE_KNOTS = (0, 100, 180, 230)  # exposure changes dark and nearly white pixels unequally
_UNEVEN_SHIFT = 0.5  # the share by which a lens's edges shift more than its middle


class CameraSettings(Settings):
    projection: Literal["auto", "pinhole", "equirectangular"] = "auto"
    """The camera's projection; auto means pinhole, unless `camera_info` says equirectangular."""
    field_of_view_deg: float | None = Field(default=None, ge=10, le=170)
    """The horizontal field of view of a pinhole camera that has no `camera_info`."""
    forward_deg: float = Field(default=0.0, ge=-360, le=360)
    """The angle from an equirectangular picture's middle, rightwards, to the robot's front."""


class Cut(NamedTuple):
    view: np.ndarray  # RGB uint8 [S, S, 3]
    coverage: float  # the share of it that the camera saw; its edges are stretched over the rest


def cut_view(
    rgb: np.ndarray,
    settings: CameraSettings,
    lens: Lens | None = None,
    view: ViewSettings = PAPER_VIEW,
    mount: Mount = Mount(),  # noqa: B008
) -> Cut:
    """Cuts the level view ahead from `[H, W, 3]`. A pinhole needs a `lens` or a field of view."""
    height, width, _ = rgb.shape
    sampled_px = _OVERSAMPLING * view.size_px
    wanted = Lens.ideal(sampled_px, sampled_px, view.field_of_view_deg)
    if settings.projection == "equirectangular":
        forward_deg = settings.forward_deg + float(angles_of(mount.turn)[0])
        maps, coverage = _sphere_maps(width, height, forward_deg, wanted)
        border = cv2.BORDER_WRAP
    else:
        lens, turn = lens or _ideal_lens(rgb, settings), OPTICAL * mount.turn * OPTICAL.inv()
        maps, coverage = _pinhole_maps(width, height, lens, wanted, tuple(turn.as_matrix().flat))
        border = cv2.BORDER_REPLICATE
    sampled = cv2.remap(rgb, *maps, cv2.INTER_LINEAR, borderMode=border)
    return Cut(cv2.resize(sampled, view.shape[:2], interpolation=cv2.INTER_AREA), coverage)


def photograph_of(
    rgb: np.ndarray, settings: CameraSettings, lens: Lens | None = None
) -> tuple[Photograph, float]:
    """A picture `[H, W, 3]` with its optics, and the angle from its middle to the robot's front."""
    if settings.projection != "equirectangular":
        return Photograph(rgb, lens or _ideal_lens(rgb, settings)), 0.0
    return Photograph(rgb, Cover.all_round(rgb.shape[1], rgb.shape[0])), settings.forward_deg


def _ideal_lens(rgb: np.ndarray, settings: CameraSettings) -> Lens:
    assert settings.field_of_view_deg
    return Lens.ideal(rgb.shape[1], rgb.shape[0], settings.field_of_view_deg)


def rays(lens: Lens) -> tuple[np.ndarray, np.ndarray]:
    """The angles to the right and downwards, each `[H, W]`, of an undistorted lens's pixels."""
    focal_px, _, middle_x, _, _, middle_y, *_ = lens.matrix
    right, down = np.meshgrid(np.arange(lens.width) - middle_x, np.arange(lens.height) - middle_y)
    return np.arctan2(right, focal_px), np.arctan2(down, np.hypot(right, focal_px))


_Maps = tuple[tuple[np.ndarray, np.ndarray], float]


@lru_cache(maxsize=4)
def _pinhole_maps(
    width: int, height: int, lens: Lens, wanted: Lens, turn: tuple[float, ...]
) -> _Maps:
    undistort = cv2.fisheye if lens.distortion_model == "equidistant" else cv2
    x, y = undistort.initUndistortRectifyMap(
        np.reshape(lens.matrix, (3, 3)),
        np.array(lens.distortion or [0.0] * 4),
        np.reshape(turn, (3, 3)),
        np.reshape(wanted.matrix, (3, 3)),
        (wanted.width, wanted.height),
        cv2.CV_32FC1,
    )
    # The picture may have been scaled since the camera was calibrated.
    across, down = (x + 0.5) / lens.width, (y + 0.5) / lens.height
    coverage = np.mean((abs(across - 0.5) <= 0.5) & (abs(down - 0.5) <= 0.5))
    return (across * width - 0.5, down * height - 0.5), float(coverage)


@lru_cache(maxsize=4)
def _sphere_maps(width: int, height: int, forward_deg: float, wanted: Lens) -> _Maps:
    """Where the view's pixels lie in a full-circle picture with the horizon in its middle."""
    right_rad, down_rad = rays(wanted)
    px_per_rad = width / (2 * math.pi)
    x = ((right_rad + math.radians(forward_deg)) * px_per_rad + (width - 1) / 2) % width
    y = down_rad * px_per_rad + (height - 1) / 2
    coverage = np.mean(abs(down_rad * px_per_rad) <= height / 2)
    return (x.astype(np.float32), y.clip(0, height - 1).astype(np.float32)), float(coverage)


def picture_fault(view: np.ndarray) -> str | None:
    """Whether an RGB view `[S, S, 3]` is `black`, `blank` or `noise`; None if it is usable."""
    grey = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY).astype(np.float32)
    contrast = cv2.resize(grey, (_COARSE_PX,) * 2, interpolation=cv2.INTER_AREA).std()
    is_flat, is_grain = contrast < _FLAT_LEVELS, contrast < _NOISE_SHARE * grey.std()
    if (is_flat or is_grain) and grey.mean() < _DARK_LEVEL:
        return "black"
    return "noise" if is_grain else "blank" if is_flat else None


class ChangeDetector:
    """Compares each view with the last one that had changed, so that slow changes add up."""

    def __init__(self) -> None:
        self._reference: np.ndarray | None = None

    def has_changed(self, view: np.ndarray) -> bool:
        grey = cv2.resize(
            view.mean(axis=2, dtype=np.float32), (_FINE_PX,) * 2, interpolation=cv2.INTER_AREA
        )
        if self._reference is not None and not _shows_motion(self._reference, grey):
            return False
        self._reference = grey
        return True


def _shows_motion(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether two grey views differ by more than exposure, vibration and noise explain."""
    old, new = (cv2.GaussianBlur(each, (0, 0), _BLUR_PX) for each in (before, after))
    mean, inner = (old + new) / 2, np.s_[_EDGE_PX:-_EDGE_PX, _EDGE_PX:-_EDGE_PX]
    causes = [*np.gradient(mean), np.ones_like(mean), *((mean - k).clip(0) for k in _TONE_KNOTS)]
    causes_of_pixel = np.column_stack([each[inner].ravel() for each in causes])
    difference = (new - old)[inner].ravel()
    fit = np.linalg.lstsq(causes_of_pixel, difference, rcond=None)[0]
    if (shift_px := math.hypot(*fit[:2])) > _VIBRATION_PX:
        return True
    # The median of what blurring removes is the noise, as edges fill little of a picture.
    noise_levels = np.median(abs((after - before) - (new - old)))
    limit_levels = _CHANGED_LEVELS + _NOISE_FACTOR * noise_levels
    limit_levels += _UNEVEN_SHIFT * shift_px * np.hypot(*causes_of_pixel.T[:2])
    return bool((abs(difference - causes_of_pixel @ fit) > limit_levels).mean() > _CHANGED_SHARE)
