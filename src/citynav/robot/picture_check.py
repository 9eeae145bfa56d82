"""Whether a view shows anything, and whether it has changed."""

import math

import cv2
import numpy as np

_COARSE_PX = 12
_DARK_LEVEL, _FLAT_LEVELS = 20, 1.0
_NOISE_SHARE = 0.3  # of a picture's contrast that is left in its coarse copy
_FINE_PX, _BLUR_PX, _EDGE_PX, _VIBRATION_PX = 84, 1.5, 4, 2.5
_CHANGED_LEVELS, _NOISE_FACTOR, _CHANGED_SHARE = 0.7, 1.5, 0.01
_TONE_KNOTS = (0, 100, 180, 230)  # exposure changes dark and nearly white pixels unequally
_UNEVEN_SHIFT = 0.5  # the share by which a lens's edges shift more than its middle


def picture_fault(view: np.ndarray) -> str | None:
    """`black`, `blank` or `noise`, of an RGB view `[S, S, 3]`."""
    grey = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY).astype(np.float32)
    contrast = cv2.resize(grey, (_COARSE_PX,) * 2, interpolation=cv2.INTER_AREA).std()
    is_flat, is_grain = contrast < _FLAT_LEVELS, contrast < _NOISE_SHARE * grey.std()
    if (is_flat or is_grain) and grey.mean() < _DARK_LEVEL:
        return "black"
    return "noise" if is_grain else "blank" if is_flat else None


class ChangeDetector:
    """Compares with the last view that had changed, so that slow changes add up."""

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
