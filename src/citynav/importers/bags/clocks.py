"""Bringing the stamps of a bag's topics onto one clock, by their times of receipt."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from citynav.city.geodesy import wrap_deg

MOST_GAP_S, _SAME_TIME_S = 3.0, 0.1
_SLIGHT_S, _JUMP_S, _MOST_LAG_S = 0.5, 2.0, 5.0
_FEW = 5  # messages, which may just have been held up


class Times(NamedTuple):
    """Of one topic's messages `[N]`, in the order received."""

    stamp_s: np.ndarray
    received_s: np.ndarray


def at_times(samples: Sequence[Sequence[float]] | np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Angles in degrees `[T, K]`, from rows of a time and K angles; NaN where none is near."""
    table = np.unique(np.array(samples), axis=0)
    known_s, angles_deg = table[:, 0], np.unwrap(table[:, 1:], period=360, axis=0)
    padded_s = np.pad(known_s, 1, constant_values=(-np.inf, np.inf))
    after = known_s.searchsorted(times_s)
    since_s, until_s = times_s - padded_s[after], padded_s[after + 1] - times_s
    covered = (since_s + until_s <= MOST_GAP_S) | (np.minimum(since_s, until_s) <= _SAME_TIME_S)
    between = np.stack([np.interp(times_s, known_s, angle) for angle in angles_deg.T], axis=1)
    return np.where(covered[:, None], wrap_deg(between), np.nan)


def on_one_clock(
    topics: dict[str, Times], reference: str, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """Each topic's times in seconds `[N]`, on the clock that stamped most of `reference`."""
    own = topics[reference]
    own_s, lag_s = _without_jumps(own, None)
    if np.isnan(own_s).all():
        own_s, lag_s = own.received_s, 0.0
    known = ~np.isnan(own_s)

    def by_receipt(times: Times) -> np.ndarray:
        lags_s = (own.received_s - own_s)[known]
        return times.received_s - np.interp(times.received_s, own.received_s[known], lags_s)

    found, notes = {}, []
    for topic, times in topics.items():
        times_s, its_lag_s = _without_jumps(times, lag_s)
        if (abs(times_s - times.stamp_s) > _SLIGHT_S).any():
            notes.append(f"the clock of {topic} jumps: its stamps were moved to match its receipt")
        ahead_s = lag_s - its_lag_s
        how_far = f"{abs(ahead_s):,.1f} s {'ahead of' if ahead_s > 0 else 'behind'} {reference}"
        if np.isnan(times_s).all():
            notes.append(f"{topic} has zero or frozen stamps: its times of receipt were used")
        elif abs(ahead_s) > _SLIGHT_S:
            # No delay explains a message that arrives before it was stamped.
            if abs(ahead_s) > _MOST_LAG_S or min(lag_s, its_lag_s) < -_SLIGHT_S:
                times_s = times_s - ahead_s
                notes.append(f"the clocks differ: {topic} is stamped {how_far}; this was corrected")
            else:
                notes.append(
                    f"by their times of receipt {topic} is stamped {how_far}: this was taken for a"
                    " delay, and the stamps were believed"
                )
        elif (
            np.isnan(ahead_s)
            and _apart(times_s, own_s)
            and _overlap(times.received_s, own.received_s) > 0.5
        ):
            times_s = np.full(len(times_s), np.nan)
            notes.append(f"{topic} is on another clock: its times of receipt were used")
        if (told := ~np.isnan(times_s)).any() and np.isfinite(its_lag_s):
            lags_s = (times.received_s - times_s)[told]
            times_s = times.received_s - np.interp(times.received_s, times.received_s[told], lags_s)
        found[topic] = np.where(np.isnan(times_s), by_receipt(times), times_s)
    stamped = {topic: times.stamp_s for topic, times in topics.items()}
    # In a bag that was written offline, it is the times of receipt that mean nothing.
    if _agreement(stamped, reference) > max(0.5, _agreement(found, reference) + 0.02):
        return stamped
    for note in notes:
        warn(note)
    return found


def _without_jumps(times: Times, usual_lag_s: float | None) -> tuple[np.ndarray, float]:
    """The stamps, NaN where zero or frozen, and how long after them the messages were received.

    That lag is NaN if receipt does not keep pace with the stamps, as offline or in simulation.
    """
    stamp_s, received_s = times
    told = stamp_s != 0
    told[0] |= len(told) > 1 and 0 < stamp_s[1] < _MOST_LAG_S  # a clock that starts at zero
    fresh = told & (np.diff(stamp_s, prepend=np.nan) != 0)
    rows = np.flatnonzero(fresh)
    if len(rows) < min(2, len(told)):
        return np.full(len(told), np.nan), np.nan
    apart = max(1, len(rows) // 10)
    passed_s, waited_s = (each[rows[apart:]] - each[rows[:-apart]] for each in times)
    if len(rows) < 2 or abs(np.median(waited_s / np.maximum(passed_s, 1e-9)) - 1) > 0.05:
        return np.where(told, stamp_s, np.nan), np.nan
    lags_s = received_s - stamp_s
    runs = np.split(rows, np.flatnonzero(abs(np.diff(lags_s[rows])) > _JUMP_S) + 1)
    run_lags_s, sizes = np.array([(np.median(lags_s[run]), len(run)) for run in runs]).T
    if usual_lag_s is not None and np.isfinite(usual_lag_s):
        near = abs(run_lags_s - usual_lag_s) <= _MOST_LAG_S
        sizes = sizes * near if near.any() else sizes
    lag_s, steady_s = float(run_lags_s[sizes.argmax()]), np.where(fresh, stamp_s, np.nan)
    for run, jump_s in zip(runs, run_lags_s - lag_s, strict=True):
        if abs(jump_s) > (_JUMP_S if len(run) >= _FEW else 2 * _MOST_LAG_S):
            steady_s[run] += jump_s
    return steady_s, lag_s


def _apart(one_s: np.ndarray, other_s: np.ndarray) -> bool:
    return bool(np.nanmin(one_s) > np.nanmax(other_s) or np.nanmax(one_s) < np.nanmin(other_s))


def _overlap(one_s: np.ndarray, other_s: np.ndarray) -> float:
    """The time that both span, as a share of the time that either does."""
    starts_s = np.nanmin(one_s), np.nanmin(other_s)
    ends_s = np.nanmax(one_s), np.nanmax(other_s)
    return float(max(min(ends_s) - max(starts_s), 0) / max(max(ends_s) - min(starts_s), 1e-9))


def _agreement(times_s: dict[str, np.ndarray], reference: str) -> float:
    others = [each for topic, each in times_s.items() if topic != reference]
    return float(np.mean([_overlap(each, times_s[reference]) for each in others] or [0.0]))
