"""Checking each camera's track and headings against the motion that its pictures show."""

import logging
from collections import defaultdict

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import solveh_banded
from scipy.ndimage import median_filter

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.errors import CitynavError
from citynav.importers.assembly.keyframes import Keyframes, Patches
from citynav.importers.assembly.motion import measure_motions
from citynav.importers.assembly.sequences import JITTER_M, Shots, runs, steps_m
from citynav.importers.source import PROBE_S, PROBES, STORED_ERROR_M, Reading

_LEAST_STEP_M, _LEAST_PAIRS, _WINDOW_PAIRS = 1.0, 4, 7
_OFFSET_DEG, _ASTRAY_DEG, _JITTER_DEG, _WILD_DEG, _SAME_DEG = 6.0, 10.0, 5.0, 30.0, 2.0
_STRAIGHT_M, _CORNER_DEG = 12.0, 50.0
_LEAST_EXCURSION_M, _EXCURSION_SPEEDS = 15.0, 3.0
_STANDING_M = 0.1
_LEAST_DEPTH_M = 0.3  # of any scenery
_LEAST_VIEW_M, _LEAST_VIEW_S = 8.0, 2.5  # a camera sees at least one of them along its way
_warn = logging.getLogger(__name__).warning


def unchecked_headings(keyframes: Keyframes, rows: np.ndarray, how: Reading) -> np.ndarray:
    """The bearing of each shot's middle, `[N]`. At those rows, the travel fills in for none."""
    heading_deg = keyframes.shots.heading_deg.copy()
    rows = rows[np.isnan(heading_deg[rows])]
    heading_deg[rows] = keyframes.travel_deg(rows) + keyframes.shots.mount_deg[rows]
    return (np.nan_to_num(heading_deg) + how.heading_offset) % 360


def probe_rows(keyframes: Keyframes, how: Reading) -> np.ndarray:
    """Pairs of shots `[P, 2]`, spread evenly in time, that are a moment apart on a slow track.

    Where the camera was much faster than its track, the keyframes are too far apart to show it.
    """
    shots, pairs = keyframes.shots, []
    for rows in _by_camera(keyframes, np.arange(len(shots)), how):
        time_s, along_m = shots.time_s[rows], np.r_[0, steps_m(shots.xy_m[rows]).cumsum()]
        later = time_s.searchsorted(time_s + 0.9 * PROBE_S).clip(max=len(rows) - 1)
        gap_s = (time_s[later] - time_s).round(2)
        parts = np.array_split(np.arange(len(rows) - 1), min(PROBES, len(rows) - 1))
        first = np.array([part[gap_s[part].argmin()] for part in parts])
        second = later[first]
        # A receiver may repeat a fix for a few shots.
        before, after = (first - 3).clip(0), (second + 3).clip(max=len(rows) - 1)
        pace_m = (along_m[after] - along_m[before]) * gap_s[first]
        pace_m /= (time_s[after] - time_s[before]).clip(min=PROBE_S)
        limit_m = np.where(np.isnan(shots.heading_deg[rows[first]]), JITTER_M, _STANDING_M)
        step_m = along_m[second] - along_m[first]
        slow = pace_m < np.minimum(limit_m, 2 * step_m + _STANDING_M / 10)
        pairs += np.c_[rows[first], rows[second]][slow].tolist()
    return np.array(pairs, int).reshape(-1, 2)


class MotionCheck:
    """Of every decoded picture against the next one of its camera."""

    def __init__(self, keyframes: Keyframes, patches: Patches, how: Reading) -> None:
        self._keyframes, self._patches, self._how = keyframes, patches, how
        self._rows = np.array(sorted(patches.thumbnails), int)
        self._cameras = [
            _Camera(keyframes, rows, measure_motions(patches[row] for row in rows))
            for rows in _by_camera(keyframes, self._rows, how)
        ]

    def without_wild_fixes(self) -> Shots | None:
        """The shots with each excursion cut short, or None if there is none."""
        shots = self._keyframes.shots
        xy_m, ends = shots.xy_m.copy(), [e for each in self._cameras for e in each.excursions()]
        for end in ends:
            start_s, end_s = shots.time_s[end]
            own = (shots.track == shots.track[end[0]]) & (start_s < shots.time_s)
            own &= shots.time_s < end_s
            for axis in (0, 1):
                xy_m[own, axis] = np.interp(shots.time_s[own], (start_s, end_s), xy_m[end, axis])
        if not ends:
            return None
        _warn(f"dropped a wild fix after {shots.id[ends[0][0]]}: the pictures go straight on")
        return shots.placed_at(xy_m)

    def headings_deg(self) -> np.ndarray:
        """The bearing of each decoded shot's middle, `[N]`, unless a track has to be refused."""
        keyframes, how, shots = self._keyframes, self._how, self._keyframes.shots
        given_deg = unchecked_headings(keyframes, self._rows, how)
        heading_deg, travel_deg, doubts = given_deg.copy(), np.full(len(shots), np.nan), []
        travel_deg[self._rows] = keyframes.travel_deg(self._rows) + shots.mount_deg[self._rows]
        self._refuse_unaimed_rigs()
        probes = probe_rows(keyframes, how)
        for camera in self._cameras:
            rows, these = camera.rows, f"{shots.id[camera.rows[0]]} and the shots after it"
            own = probes[np.isin(probes, rows).all(axis=1)]
            if fault := camera.false_corners() or _outrun(shots, own, self._patches):
                raise CitynavError(f"{these}: {fault}; --heading recorded imports them unchecked")
            heading_deg[rows] = camera.corrected(
                given_deg[rows], travel_deg[rows], bool(how.heading_offset)
            )
            is_aside = abs(wrap_deg(heading_deg[rows] - travel_deg[rows])) > _WILD_DEG
            if is_aside.mean() > 0.4 and not camera.shows_travel and not how.heading_offset:
                doubts.append(these)
        seen = [row for each in self._cameras if each.shows_travel for row in each.rows]
        unchecked = self._rows if how.heading_offset else np.setdiff1d(self._rows, seen)
        _refuse_altitudes(shots, unchecked, travel_deg)
        change_deg = abs(wrap_deg(heading_deg - given_deg))
        if len(changed := np.flatnonzero(change_deg > _JITTER_DEG)):
            _warn(
                f"corrected {len(changed):,} headings, such as that of {shots.id[changed[0]]}, by"
                f" about {np.median(change_deg[changed]):.0f} degrees; --heading recorded does not"
            )
        if doubts:
            _warn(
                f"{doubts[0]} face away from their travel, which their pictures cannot confirm: if"
                " the camera faced forward, give --heading travel"
            )
        return heading_deg % 360

    def _refuse_unaimed_rigs(self) -> None:
        shots, unaimed = self._keyframes.shots, defaultdict(list)
        for camera in self._cameras:
            if camera.is_flat and not camera.is_recorded.any():
                unaimed[shots.track[camera.rows[0]], shots.mount_deg[camera.rows[0]]].append(camera)
        for rig in unaimed.values():
            spans_s = np.array([shots.time_s[camera.rows[[0, -1]]] for camera in rig])
            is_shared = np.diff(spans_s).sum() > 1.4 * np.ptp(spans_s)
            if is_shared and not all(camera.shows_travel for camera in rig):
                raise CitynavError(
                    f"the cameras of {' and '.join(shots.id[each.rows[0]] for each in rig)} were"
                    " carried together, and neither headings nor pictures tell which way they"
                    " faced: name their folders front, left, right or back, or give"
                    " --heading travel if all faced forward"
                )


class _Camera:
    """The R `rows` of its decoded shots in order, and the R - 1 steps between them."""

    def __init__(self, keyframes: Keyframes, rows: np.ndarray, motions: np.ndarray) -> None:
        self.rows, self._shots, self._believable = rows, keyframes.shots, keyframes.believable[rows]
        self._xy_m = self._shots.xy_m[rows]
        self._sequence = keyframes.sequence[keyframes.owner[rows]]
        self.is_recorded = np.isfinite(self._shots.heading_deg[rows])
        self._step_m, self._any_turn_deg = steps_m(self._xy_m), motions[:, 0]
        self._course_deg = bearing_deg(np.diff(self._xy_m, axis=0))
        self._turn_deg, direction_deg, _ = np.where(np.diff(self._sequence), np.nan, motions.T)
        self._direction_deg = np.where(self._step_m >= _LEAST_STEP_M, direction_deg, np.nan)
        at = np.flatnonzero(np.isfinite(self._direction_deg))
        span_deg = self._shots.span_deg[rows[0]]
        usual_deg = _median_deg(direction_deg[at]) if len(at) else self._shots.mount_deg[rows[0]]
        self.is_flat, self._looks_along = span_deg < 360, _looks_along(usual_deg, span_deg)
        if self.is_flat:
            # In a narrow view a turn can pass for a step sideways, but seldom for long.
            off_deg = wrap_deg(direction_deg[at] - usual_deg)
            leap_deg = abs(off_deg - median_filter(off_deg, _WINDOW_PAIRS, mode="mirror"))
            self._direction_deg[at[leap_deg > _WILD_DEG]] = np.nan

    @property
    def shows_travel(self) -> bool:
        return bool(np.isfinite(self._direction_deg).sum() >= _LEAST_PAIRS)

    def excursions(self) -> list[np.ndarray]:
        """The rows `[2]` between which the track darts out and back, and the pictures do not."""
        line = shapely.linestrings(np.c_[self._xy_m, np.arange(len(self.rows))])
        line = shapely.simplify(line, JITTER_M, preserve_topology=False)
        bends = shapely.get_coordinates(line, include_z=True)[:, 2].astype(int)
        legs_m, time_s = steps_m(self._xy_m[bends]), self._shots.time_s[self.rows[bends]]
        speeds, found = np.pad(legs_m / np.diff(time_s).clip(min=1e-3), 1), []
        for leg, (start, end) in enumerate(zip(bends, bends[2:], strict=False)):
            gap_m = steps_m(self._xy_m[[start, end]])[0]
            out, back = speeds[leg + 1 : leg + 3]
            usual = max(speeds[leg], speeds[leg + 3]) or min(out, back)
            ways = _unit(self._direction_deg[start:end])
            if (
                legs_m[leg : leg + 2].min() > max(_LEAST_EXCURSION_M, gap_m)
                and max(out, back) > _EXCURSION_SPEEDS * usual
                and np.isfinite(self._any_turn_deg[bends[leg + 1] + np.r_[-1, 0]]).all()
                and abs(np.nansum(self._any_turn_deg[start:end])) < _CORNER_DEG
                and abs(np.nansum(ways)) >= 0.7 * np.isfinite(ways).sum()  # it did not reverse
            ):
                found.append(self.rows[[start, end]])
        return found

    def false_corners(self) -> str | None:
        """What is wrong, if the track and the pictures disagree on most of their corners."""
        seen_deg = np.r_[0, np.nancumsum(self._turn_deg)[:-1]] + self._direction_deg
        known, gaps = np.flatnonzero(np.isfinite(seen_deg)), np.isnan(self._turn_deg).cumsum()
        corners = [np.zeros((3, 0))]
        for steps in runs(known, self._sequence[known]):
            count = max(2, round(_STRAIGHT_M / np.median(self._step_m[steps])))
            if len(steps) >= 3 * count:
                # Two straight stretches, with room for a corner between them.
                ways = _unit(np.array([self._course_deg[steps], seen_deg[steps]]))
                ways = sliding_window_view(ways, count, axis=1).mean(axis=2)
                before, after = ways[:, : -2 * count], ways[:, 2 * count :]
                straight = (np.minimum(abs(before), abs(after)) > 0.9).all(axis=0)
                unseen = gaps[steps[3 * count - 1 :]] - np.r_[0, gaps][steps[: 1 - 3 * count]]
                turns_deg = np.angle(after * before.conj(), deg=True)
                corners.append(np.vstack([turns_deg, unseen])[:, straight])
        told_deg, seen_deg, unseen = np.hstack(corners)
        size_deg = np.maximum(abs(told_deg), abs(seen_deg))
        is_false = abs(wrap_deg(told_deg - seen_deg)) > np.maximum(_CORNER_DEG, 0.6 * size_deg)
        is_sided = (abs(abs(told_deg) - 90) < 40) & (abs(seen_deg) > _WILD_DEG)
        is_mirrored = is_sided & (told_deg * seen_deg < 0)
        # A flat camera often loses sight in a corner, and the rest still shows to which side.
        is_judged = (unseen == 0) | ((unseen <= 2) & self.is_flat & is_sided)
        is_false &= is_judged & (is_mirrored | (unseen == 0))
        # Positions on one ruled line are nominal, and claim nothing about corners.
        is_ruled = np.ptp(wrap_deg(self._course_deg - self._course_deg[0])) < 1
        enough = max(2, 0.6 * (is_judged & (size_deg > _CORNER_DEG)).sum())
        if is_ruled or is_false.sum() < enough or not self._looks_along:
            return None
        if is_mirrored[is_false].mean() > 0.5:
            return (
                "the pictures turn left where the track turns right, so one of them is mirrored:"
                " check the order of the coordinates, or for axes such as north-east-down"
                " choose another --topic"
            )
        return (
            "the pictures turn at other times than the track, as with a wrong clock (set a video's"
            " with --start-time), a time lapse, or a pose whose z axis is not up"
        )

    def corrected(
        self, given_deg: np.ndarray, travel_deg: np.ndarray, has_offset: bool
    ) -> np.ndarray:
        """The headings `[R]`. Recorded ones stand unless the pictures contradict them."""
        is_guessed, heading_deg = ~self.is_recorded, given_deg.copy()
        # A lone spike or zero is no reading, where the others keep one angle to the travel.
        usual = _unit(given_deg - travel_deg)[self._shots.heading_deg[self.rows] != 0]
        if len(usual := usual[np.isfinite(usual)]) >= _LEAST_PAIRS and abs(usual.mean()) > 0.7:
            expected_deg = travel_deg + _median_deg(np.angle(usual, deg=True))
            odd = ~self._believable & (abs(wrap_deg(given_deg - expected_deg)) > _WILD_DEG)
            told_deg = np.diff(given_deg)
            is_seen = (abs(wrap_deg(told_deg - self._turn_deg)) < _ASTRAY_DEG) & (told_deg != 0)
            odd &= ~(np.r_[is_seen, False] | np.r_[False, is_seen])
            is_guessed, heading_deg[odd] = is_guessed | odd, expected_deg[odd]
        is_guessed &= self._looks_along
        shown_deg = self._course_deg - self._direction_deg + (np.nan if has_offset else 0)
        if self.shows_travel and not has_offset:
            heading_deg -= _offset_deg((heading_deg[:-1] - shown_deg)[np.isfinite(shown_deg)])
        seen_deg = self._direction_deg[np.isfinite(self._direction_deg)]
        carried_deg = travel_deg - self._shots.mount_deg[self.rows]
        carried_deg -= _median_deg(seen_deg) if len(seen_deg) else np.nan
        for at in runs(np.arange(len(self.rows)), self._sequence):
            steps = [each[at[:-1]] for each in (self._turn_deg, shown_deg, self._course_deg)]
            if np.isfinite(steps[:2]).any():
                mended_deg = _mended_deg(heading_deg[at], is_guessed[at], *steps)
                # A flat camera is fixed to its carrier, so the track is a witness for its reading.
                old_deg, new_deg = abs(wrap_deg([heading_deg[at], mended_deg] - carried_deg[at]))
                is_read = ~is_guessed[at] & (heading_deg[at] == given_deg[at])
                stands = self.is_flat & is_read & (old_deg < np.minimum(new_deg, _WILD_DEG))
                heading_deg[at] = np.where(stands, heading_deg[at], mended_deg)
        return heading_deg


def _offset_deg(errors_deg: np.ndarray) -> float:
    """What they have in common, or 0 unless that is surely too much."""
    offset_deg = _median_deg(errors_deg)
    spread_deg = np.quantile(abs(wrap_deg(errors_deg - offset_deg)), 0.7)
    doubt_deg = (3 * spread_deg + 5) / np.sqrt(len(errors_deg))
    return offset_deg * (abs(offset_deg) > _OFFSET_DEG + doubt_deg and spread_deg < _WILD_DEG)


def _mended_deg(
    heading_deg: np.ndarray,
    is_guessed: np.ndarray,
    turn_deg: np.ndarray,
    shown_deg: np.ndarray,
    course_deg: np.ndarray,
) -> np.ndarray:
    """The headings `[R]` of one sequence, by the turns and headings `[R - 1]` of its pictures."""
    told_deg, is_wrong = wrap_deg(np.diff(heading_deg)), np.zeros(len(heading_deg), bool)
    known, is_shown = np.isfinite(turn_deg), np.isfinite(shown_deg)
    is_shown &= is_shown.sum() >= max(_LEAST_PAIRS, len(known) / 3)
    fitted_deg = _fitted_deg(heading_deg, turn_deg, np.where(is_shown, shown_deg, np.nan))
    change_deg = abs(wrap_deg(fitted_deg - heading_deg))
    if is_shown.any():
        # It takes both the pictures' turns and the track to outvote a heading.
        carried_deg = course_deg + _median_deg((shown_deg - course_deg)[is_shown])
        scatter_deg = abs(wrap_deg(fitted_deg[:-1] - np.where(is_shown, shown_deg, carried_deg)))
        lead_deg = median_filter(change_deg[:-1] - 2 * scatter_deg, _WINDOW_PAIRS, mode="mirror")
        is_wrong[:-1] = lead_deg > _ASTRAY_DEG
        is_wrong |= is_wrong.mean() > 0.2
    misfit_deg = wrap_deg(turn_deg - told_deg)
    if known.sum() >= max(2 * _LEAST_PAIRS, len(known) / 2):
        misfit, told, seen = np.median(abs(np.array([misfit_deg, told_deg, turn_deg])[:, known]), 1)
        is_wrong |= misfit > _JITTER_DEG and told > 2 * seen
    into_deg, out_deg = np.r_[np.nan, misfit_deg], np.r_[misfit_deg, np.nan]
    is_spike = (abs(into_deg) > _WILD_DEG) & (abs(wrap_deg(into_deg + out_deg)) < _ASTRAY_DEG)
    # An error reaches as far to each side as the two differ.
    differs = change_deg > _SAME_DEG
    run = np.r_[0, np.diff(differs).cumsum()]
    is_rough = np.fmax(abs(into_deg), abs(out_deg)) > _JITTER_DEG
    is_wrong, is_rough = (np.bincount(run, each)[run] > 0 for each in (is_wrong, is_rough))
    is_replaced = differs & (is_wrong | is_spike | (is_guessed & is_rough))
    return np.where(is_replaced, fitted_deg, heading_deg)


def _fitted_deg(heading_deg: np.ndarray, turn_deg: np.ndarray, shown_deg: np.ndarray) -> np.ndarray:
    """Robust least squares of the headings as unit complex numbers, which need no unwrapping.

    The given headings stand in, with large errors, for what the pictures do not show.
    """
    known, shown_deg = np.isfinite(turn_deg), np.r_[shown_deg, np.nan]
    turns = _unit(np.where(known, turn_deg, np.diff(heading_deg)))
    # A turn's error grows with it, since the field of view is seldom exact.
    turn_error = np.radians(np.where(known, 1.5 + 0.15 * abs(turn_deg), 15))
    is_shown = np.isfinite(shown_deg)
    anchors = _unit(np.where(is_shown, shown_deg, heading_deg))
    error = np.radians(np.where(is_shown, 12, 120 if is_shown.any() else 12))
    pull, link = error**-2, turn_error**-2
    for _ in range(5):
        bands = np.array([np.r_[0, -link * turns.conj()], pull + np.r_[link, 0] + np.r_[0, link]])
        found = _unit(np.angle(solveh_banded(bands, pull * anchors), deg=True))
        pull = 1 / (error**2 + abs(found - anchors) ** 2 / 4)
        link = 1 / (turn_error**2 + abs(found[1:] - found[:-1] * turns) ** 2)
    return np.angle(found, deg=True)


def _outrun(shots: Shots, probes: np.ndarray, patches: Patches) -> str | None:
    """What is wrong, if the track's steps are so short that the scenery would be a toy's."""
    if len(probes) < 3:
        return None
    turn_deg, direction_deg, depth_steps = measure_motions(patches[r] for r in probes.flat)[::2].T
    first, second = probes.T
    step_m = np.hypot(*(shots.xy_m[second] - shots.xy_m[first]).T)
    reach_m = _LEAST_VIEW_S * step_m / (shots.time_s[second] - shots.time_s[first]).clip(PROBE_S)
    reach_m *= _looks_along(direction_deg, shots.span_deg[first])
    depth_m = depth_steps * step_m
    is_toy = depth_m < reach_m.clip(_LEAST_DEPTH_M, _LEAST_VIEW_M)
    if (is_toy & ~(abs(turn_deg) > _ASTRAY_DEG)).sum() < 3:
        return None
    if np.median(depth_m[is_toy]) < _LEAST_DEPTH_M:
        return (
            "the pictures move on while the track stands still, as with a wrong clock (set a"
            " video's with --start-time) or a pose whose z axis is not up (choose another --topic)"
        )
    return (
        "the pictures move much faster than the track, as in a time lapse: export the video at its"
        " real speed, or its frames with their own times"
    )


def _refuse_altitudes(shots: Shots, unchecked: np.ndarray, travel_deg: np.ndarray) -> None:
    """A column that may be of altitudes passes for headings only if it follows the travel."""
    rows = unchecked[shots.heading_may_be_altitude[unchecked] > 0]
    away_deg = abs(wrap_deg(shots.heading_deg[rows] - travel_deg[rows]))
    if len(rows) and np.mean(away_deg < 1.5 * _ASTRAY_DEG) < 0.75:
        raise CitynavError(
            f"{shots.id[rows[0]]}: the fourth column of its table may be a heading or an altitude,"
            " and the pictures do not tell: add the header file,lat,lng,heading_deg or"
            " file,lat,lng,alt"
        )


def _by_camera(keyframes: Keyframes, rows: np.ndarray, how: Reading) -> list[np.ndarray]:
    """Those that are to be checked, in order. Taught paths, of error 0, follow their pictures."""
    shots = keyframes.shots
    wanted = (keyframes.owner >= 0) & np.isfinite(shots.time_s)
    wanted &= ~np.isin(shots.error_m, (0, STORED_ERROR_M))
    rows = rows[wanted[rows] & (how.heading == "auto")]
    rows = rows[np.lexsort((shots.time_s[rows], shots.camera[rows]))]
    return [own for own in runs(rows, shots.camera[rows]) if len(own) > 1]


def _looks_along(direction_deg: np.ndarray | float, span_deg: np.ndarray | float) -> np.ndarray:
    """Whether a picture shows the way ahead or behind. To the side, turns are less certain."""
    return 90 - abs(abs(wrap_deg(direction_deg)) - 90) < span_deg / 2


def _median_deg(angles_deg: np.ndarray) -> float:
    mean_deg = np.angle(_unit(angles_deg).sum(), deg=True)
    return float(wrap_deg(mean_deg + np.median(wrap_deg(angles_deg - mean_deg))))


def _unit(angles_deg: np.ndarray) -> np.ndarray:
    return np.exp(1j * np.radians(angles_deg))
