"""Which views of a node show what a camera saw, where it did not see all round."""

import numpy as np
from scipy.ndimage import uniform_filter1d

_MOSTLY = 0.65  # of a view's width
_OF_THE_BEST = 0.8  # stands in for that, for a camera that is much narrower than the view


def views_seen(seen: np.ndarray, field_of_view_deg: float) -> np.ndarray:
    """Bool `[N, bins]`: whether the view towards each bearing of `City.seen` was mostly seen."""
    width = int(field_of_view_deg / 360 * seen.shape[1]) | 1
    share = uniform_filter1d((seen > 0).astype(np.float32), width, axis=1, mode="wrap")
    best = share.max(axis=1)
    usual = float(np.median(best[best > 0])) if best.any() else 1.0
    return share >= min(_MOSTLY, _OF_THE_BEST * usual)


def nearest_bin(bearing_deg: np.ndarray, bins: int) -> np.ndarray:
    """Of that many bearings, evenly spaced clockwise from north."""
    return np.rint(bearing_deg * (bins / 360)).astype(np.int64) % bins
