"""Checking a camera's clock, by comparing the corners in its pictures with those of its track.

A corner is a change in the direction of travel, so a camera that only looks around makes none.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from citynav.city.geodesy import as_complex, wrap_deg
from citynav.errors import CitynavError
from citynav.importers.assembly.sequences import Shots, spread_times_s

_STRAIGHT_M, _CORNER_DEG, _BEND_DEG, _NOISE_DEG = 12.0, 50.0, 30.0, 20.0
_LAPSES = 2, 3, 4, 5, 6, 8, 10
_SHIFTS_M, _LEAST_SHIFT_M, _MOST_CORRECTION_S = np.arange(-30, 31), 5, 5.0
_START_S = 2.0  # by which a time lapse's stated start may be off
_ROUGH_M = 2.5  # of sideways scatter in each step, with which a track has corners of its own
_DECISIVE = 4.0  # times less misfit, with which another timing overrules the stated one


class Course(NamedTuple):
    """The directions of travel that a camera's pictures show, on S steps between its shots."""

    shots: np.ndarray  # [2, S], the indices of each step's first and last
    deg: np.ndarray  # [S], clockwise from any zero, and carried straight on across a gap
    gaps: np.ndarray  # [S], how many pairs of pictures before it could not be matched
    sequence: np.ndarray  # [S]
    most_gaps: int = 0  # with which the rest of a corner still shows to which side it turns


class Timing(NamedTuple):
    fault: str = ""  # why the track cannot be used
    late_s: float = 0.0  # by which the pictures were taken after their stated times
    is_confirmed: bool = False  # pictures and track agree on their corners


def check_timing(time_s: np.ndarray, xy_m: np.ndarray, seen: Course) -> Timing:
    """Of one camera's N shots, in order, at their stated times `[N]` and places `[N, 2]`."""
    clock_s, place_m = spread_times_s(time_s), as_complex(xy_m).conj()
    steps_s = clock_s[seen.shots]
    [steps] = np.diff(place_m[seen.shots], axis=0)
    # Positions on one ruled line are nominal, and claim nothing about corners.
    if len(steps) < 6 or np.ptp(np.angle(steps * steps[0].conj(), deg=True)) < 1:
        return Timing()
    windows = _Windows(seen, round(_STRAIGHT_M / np.median(abs(steps))))

    def ways(lapse: float, late_s: np.ndarray) -> np.ndarray:
        """The track's steps `[T, S]` at T timings; NaN past its ends."""
        true_s = clock_s[0] + lapse * (steps_s - clock_s[0]) + late_s[:, None, None]
        return np.diff(np.interp(true_s, clock_s, place_m, np.nan, np.nan), axis=1)[:, 0]

    is_corner, is_false, is_mirrored = windows.judge(steps)
    is_contradicted = is_false.sum() >= max(2, windows.count - 1, 0.6 * is_corner.sum())
    scatter_deg = np.median(abs(wrap_deg(np.diff(np.angle(steps, deg=True) - seen.deg))))
    is_rough = np.radians(scatter_deg) * np.median(abs(steps)) > _ROUGH_M
    if np.ptp(time_s) and not is_rough:
        shifts_s = _SHIFTS_M / np.median(abs(steps) / np.diff(steps_s, axis=0))
        leads = windows.leads(ways(1, shifts_s), steps)
        starts_s = np.linspace(-_START_S, _START_S, 9)
        lead, lapse = max((windows.leads(ways(k, starts_s), steps).max(), k) for k in _LAPSES)
        if lead > max(_DECISIVE, leads.max()) and is_false.any():
            return Timing(
                f"the pictures turn sooner than the track, as in a time lapse of about {lapse}"
                " times the speed: give --time-lapse, the real seconds for each second of video"
            )
        if leads[best := leads.argmax()] > _DECISIVE and abs(_SHIFTS_M[best]) >= _LEAST_SHIFT_M:
            is_left = windows.judge(ways(1, shifts_s[[best]])[0])[1]
            if abs(shifts_s[best]) <= _MOST_CORRECTION_S and is_left.sum() < 2:
                return Timing(late_s=shifts_s[best])
            is_contradicted, is_mirrored = True, np.zeros_like(is_mirrored)
    if not is_contradicted:
        agreed = (is_corner & windows.is_whole & ~is_false).sum()
        return Timing(is_confirmed=agreed > 1 + 2 * is_false.sum())
    if is_mirrored.sum() > 0.7 * is_corner.sum():
        return Timing(
            "the pictures turn left where the track turns right, so one of them is mirrored: check"
            " the order of the coordinates, or for axes such as north-east-down choose another"
            " --topic"
        )
    if is_rough:
        return Timing()
    return Timing(
        "the pictures turn at other times than the track, as with a wrong clock (set a video's with"
        " --start-time), a time lapse (give --time-lapse), or a pose whose z axis is not up"
    )


def refusal(shots: Shots, row: int, fault: str) -> CitynavError:
    advice = "--heading recorded imports them unchecked"
    return CitynavError(f"{shots.name_from(row)}: {fault}; {advice}")


def retimed_m(time_s: np.ndarray, xy_m: np.ndarray, late_s: float) -> np.ndarray:
    """Where a sequence `[N, 2]` was `late_s` later. Past its ends, it goes on as it came."""
    clock_s = spread_times_s(time_s)
    end_s = (clock_s + late_s).clip(clock_s[0], clock_s[-1])
    end_m, back_m = np.interp([end_s, 2 * end_s - clock_s - late_s], clock_s, as_complex(xy_m))
    return (2 * end_m - back_m)[:, None].view(float)


class _Windows:
    """W overlapping pairs of stretches, of `count` steps each, with room for a corner between.

    A track is given as its steps `[..., S]`, complex numbers whose angles run clockwise.
    """

    def __init__(self, seen: Course, count: int) -> None:
        total = len(seen.deg)
        self.count = count = max(2, min(count, total // 4))
        middle = np.arange(count // 2 + 1, total - count // 2)
        self._before = (middle - 3 * count // 2).clip(0)
        self._after = (middle + count - count // 2).clip(max=total - count)
        first, last = self._before, self._after + count - 1
        self._seen, self._is_gap = np.exp(1j * np.radians(seen.deg)), np.diff(seen.gaps) > 0
        self._seen_deg, is_straight = self._turns(self._seen)
        gaps = seen.gaps[last] - seen.gaps[first]
        is_joined = seen.sequence[first] == seen.sequence[last]
        self.is_whole = is_joined & (gaps == 0)
        self._is_followed = is_joined & (gaps <= seen.most_gaps)
        self._is_judged = self._is_followed & is_straight

    def judge(self, steps: np.ndarray) -> np.ndarray:
        """Bool `[3, W]`: where either turns a corner, where they disagree, where they mirror."""
        (told_deg, is_straight), seen_deg = self._turns(steps), self._seen_deg
        size_deg = np.maximum(abs(told_deg) * self.is_whole, abs(seen_deg))
        least_deg = np.where(self.is_whole, _CORNER_DEG, _BEND_DEG)
        is_corner = self._is_judged & is_straight & (size_deg > least_deg)
        is_false = abs(wrap_deg(told_deg - seen_deg)) > np.maximum(least_deg, 0.6 * size_deg)
        is_false &= self.is_whole | (told_deg * np.sign(seen_deg) < abs(seen_deg))
        is_opposite = told_deg * seen_deg < -(_BEND_DEG**2)
        return is_corner & np.array([is_corner, is_false, is_false & is_opposite])

    def leads(self, rivals: np.ndarray, stated: np.ndarray) -> np.ndarray:
        """How many times better than the `stated` track each of T `rivals` fits, `[T]`.

        A rival must beat a straight track too, or it may only have smoothed the track's noise.
        """
        seen_deg, stated_deg, rivals_deg = map(self._matched_deg, (self._seen, stated, rivals))
        counts = self._is_followed & np.isfinite(rivals_deg)

        def misfit(told_deg: np.ndarray | float) -> np.ndarray:
            squares = abs(wrap_deg(told_deg - seen_deg)).clip(max=90) ** 2
            return np.where(counts, squares, 0).sum(axis=1)

        beaten = np.minimum(misfit(stated_deg), misfit(0.0))
        return beaten / (misfit(rivals_deg) + self.count * _NOISE_DEG**2)

    def _matched_deg(self, steps: np.ndarray) -> np.ndarray:
        """The turns `[..., W]`, without the part that falls where the pictures have a gap."""
        hidden_rad = np.nan_to_num(np.diff(np.angle(steps))) * self._is_gap
        hidden_rad = np.insert(hidden_rad, 0, 0, axis=-1).cumsum(axis=-1)
        return self._turns(steps * np.exp(-1j * hidden_rad))[0]

    def _turns(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In degrees `[..., W]`, and whether both stretches are straight."""
        ways = steps * (abs(steps) + 1e-9) ** -1
        means = sliding_window_view(ways, self.count, axis=-1).mean(axis=-1)
        old, new = means[..., self._before], means[..., self._after]
        return np.angle(new * old.conj(), deg=True), np.minimum(abs(old), abs(new)) > 0.9
