"""A receiver's fixes, and where it was between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from citynav.city.geodesy import LocalFrame, wrap_deg

_LEAST_GAP_S, _MOST_GAP_S = 15.0, 60.0
_STANDING_M = 10.0
_END_S = 1.0


class Track(NamedTuple):
    """Arrays `[N]`, in order of time."""

    time_s: np.ndarray
    lat_deg: np.ndarray
    lng_deg: np.ndarray

    @classmethod
    def of(cls, fixes: Sequence[Sequence[float]] | np.ndarray) -> "Track":
        """From rows of time, latitude and longitude, less those that are no place."""
        rows = np.array(fixes, float).reshape(-1, 3)
        on_earth = (abs(rows[:, 1:]) <= (90, 180)).all(axis=1) & rows[:, 1:].any(axis=1)
        rows = rows[on_earth & np.isfinite(rows[:, 0])]
        rows = rows[rows[:, 0].argsort(kind="stable")]
        # A fast receiver whose times are written in whole seconds gives several fixes of each.
        return cls(*rows[np.unique(rows[:, 0], return_index=True)[1]].T)

    def filled_from(self, other: "Track") -> "Track":
        """With the other's fixes only where this has none, so that two receivers do not zigzag."""
        missing = np.isnan(self.places(other.time_s, end_s=0)[:, 0])
        return Track.of(np.vstack([np.column_stack(self), np.column_stack(other)[missing]]))

    def places(self, time_s: np.ndarray, end_s: float = _END_S) -> np.ndarray:
        """Latitude and longitude `[M, 2]`; NaN in a pause, and over `end_s` beyond the ends."""
        if len(self.time_s) < 2:
            return np.full((len(time_s), 2), np.nan)
        lat_deg = np.interp(time_s, self.time_s, self.lat_deg)
        lng_deg = wrap_deg(np.interp(time_s, self.time_s, np.unwrap(self.lng_deg, period=360)))
        steps_s = np.diff(self.time_s)
        crossed = steps_s <= np.clip(3 * np.median(steps_s), _LEAST_GAP_S, _MOST_GAP_S)
        stood = steps_m(np.column_stack([self.lat_deg, self.lng_deg])) <= _STANDING_M
        step = (np.searchsorted(self.time_s, time_s) - 1).clip(0, len(steps_s) - 1)
        # After a long pause a receiver may be where it was, and have been far away meanwhile.
        known = (crossed | (stood & (steps_s <= 5 * _MOST_GAP_S)))[step]
        known &= (time_s >= self.time_s[0] - end_s) & (time_s <= self.time_s[-1] + end_s)
        return np.where(known[:, None], np.column_stack([lat_deg, lng_deg]), np.nan)


def steps_m(places: np.ndarray) -> np.ndarray:
    """`[N - 1]`, between latitudes and longitudes `[N, 2]`; NaN beside a NaN."""
    known = places[~np.isnan(places[:, 0])]
    frame = LocalFrame(*known[0]) if len(known) else LocalFrame(0.0, 0.0)
    return np.linalg.norm(np.diff(frame.to_xy_m(*places.T), axis=0), axis=1)
