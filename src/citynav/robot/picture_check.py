"""Whether a view shows anything, and whether it has changed."""

import cv2
import numpy as np

_COARSE_PX = 12
_DARK_LEVEL, _FLAT_LEVELS = 20, 1.0
_NOISE_SHARE = 0.3  # of a picture's contrast that is left in its coarse copy
_CHANGED_LEVELS, _CHANGED_SHARE = 3, 0.002


def picture_fault(view: np.ndarray) -> str | None:
    """`black`, `blank` or `noise`, of an RGB view `[S, S, 3]`."""
    grey = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY).astype(np.float32)
    contrast = cv2.resize(grey, (_COARSE_PX,) * 2, interpolation=cv2.INTER_AREA).std()
    is_flat, is_grain = contrast < _FLAT_LEVELS, contrast < _NOISE_SHARE * grey.std()
    if (is_flat or is_grain) and grey.mean() < _DARK_LEVEL:
        return "black"
    return "noise" if is_grain else "blank" if is_flat else None


class ChangeDetector:
    """Against the last view that had changed, so that slow changes add up."""

    def __init__(self) -> None:
        self._reference: np.ndarray | None = None

    def has_changed(self, view: np.ndarray) -> bool:
        if self._reference is not None:
            differences = cv2.absdiff(view, self._reference)
            if (differences > _CHANGED_LEVELS).mean() < _CHANGED_SHARE:
                return False
        self._reference = view
        return True
