"""Checking each camera's track and headings against the motion that its pictures show."""

import logging
from collections import defaultdict

import numpy as np
from scipy.linalg import solveh_banded
from scipy.ndimage import median_filter

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.errors import CitynavError
from citynav.importers.assembly.keyframes import Keyframes, Patches
from citynav.importers.assembly.motion import measure_motions
from citynav.importers.assembly.sequences import JITTER_M, Shots, in_order, runs, steps_m
from citynav.importers.assembly.timing import Course, Timing, check_timing, refusal, retimed_m
from citynav.importers.source import PROBE_S, PROBES, STORED_ERROR_M, Reading

_LEAST_STEP_M, _LEAST_PAIRS, _WINDOW_PAIRS = 1.0, 4, 7
_OFFSET_DEG, _ASTRAY_DEG, _JITTER_DEG, _WILD_DEG, _SAME_DEG = 6.0, 10.0, 5.0, 30.0, 2.0
_FIXED_DEG, _MOUNT_DEG = 12.0, 20.0
_MOST_BRIDGES = 60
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
    for rows in _by_camera(keyframes, how):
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
        is_decoded = np.isin(np.arange(len(keyframes.shots)), self._rows)
        self._cameras = [
            _Camera(keyframes, own, rows, measure_motions(patches[row] for row in rows))
            for own in _by_camera(keyframes, how)
            if len(rows := own[is_decoded[own]]) > 1
        ]
        self._timings = [camera.timing(patches) for camera in self._cameras]

    def retimed_shots(self) -> Shots | None:
        """The shots, moved along each track whose clock is a little off. None if none is."""
        shots, late_s = self._keyframes.shots, {}
        for camera, timing in zip(self._cameras, self._timings, strict=True):
            if timing.late_s and (track := shots.track[camera.rows[0]]) not in late_s:
                late_s[track] = timing.late_s
                _warn(
                    f"{camera.name} were moved along their track, since their corners show that"
                    f" their times need {timing.late_s:+.1f} s; --heading recorded leaves them"
                )
        if not late_s:
            return None
        xy_m = shots.xy_m.copy()
        for rows in shots.sequences():
            if own_s := late_s.get(shots.track[rows[0]]):
                xy_m[rows] = retimed_m(shots.time_s[rows], xy_m[rows], own_s)
        return shots.placed_at(xy_m)

    def headings_deg(self) -> np.ndarray:
        """The bearing of each decoded shot's middle, `[N]`, unless a track has to be refused."""
        keyframes, how, shots = self._keyframes, self._how, self._keyframes.shots
        given_deg = unchecked_headings(keyframes, self._rows, how)
        heading_deg, travel_deg = given_deg.copy(), np.full(len(shots), np.nan)
        travel_deg[self._rows] = keyframes.travel_deg(self._rows) + shots.mount_deg[self._rows]
        self._refuse_unaimed_rigs()
        probes, doubts = probe_rows(keyframes, how), []
        for camera, timing in zip(self._cameras, self._timings, strict=True):
            rows, own = camera.rows, probes[np.isin(probes, camera.rows).all(axis=1)]
            if fault := timing.fault or _outrun(shots, own, self._patches):
                raise refusal(shots, rows[0], fault)
            heading_deg[rows] = camera.corrected(
                given_deg[rows], travel_deg[rows], bool(how.heading_offset)
            )
            is_aside = abs(wrap_deg(heading_deg[rows] - travel_deg[rows])) > _WILD_DEG
            if is_aside.mean() > 0.4 and not camera.shows_travel and not how.heading_offset:
                doubts.append(camera)
        seen = [row for each in self._cameras if each.shows_travel for row in each.rows]
        unchecked = self._rows if how.heading_offset else np.setdiff1d(self._rows, seen)
        _refuse_altitudes(shots, unchecked, travel_deg)
        for camera in doubts:
            rows = camera.rows
            if fault := _implausible(given_deg[rows], travel_deg[rows], camera.is_flat):
                raise refusal(shots, rows[0], fault)
        change_deg = abs(wrap_deg(heading_deg - given_deg))
        if len(changed := np.flatnonzero(change_deg > _JITTER_DEG)):
            _warn(
                f"corrected {len(changed):,} headings, such as that of {shots.id[changed[0]]}, by"
                f" about {np.median(change_deg[changed]):.0f} degrees; --heading recorded does not"
            )
        if doubts:
            _warn(
                f"{doubts[0].name} face away from their travel, which their pictures cannot"
                " confirm: if the camera faced forward, give --heading travel"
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
    """Of the rows `own` of its shots, the R decoded `rows`, and the R - 1 `motions` between."""

    def __init__(
        self, keyframes: Keyframes, own: np.ndarray, rows: np.ndarray, motions: np.ndarray
    ) -> None:
        self._keyframes, self._own, self.rows, self._motions = keyframes, own, rows, motions
        self._shots = shots = keyframes.shots
        self._at = np.flatnonzero(np.isin(own, rows))
        self.name = shots.name_from(rows[0])
        self._sequence = keyframes.sequence[keyframes.owner[rows]]
        self.is_recorded = np.isfinite(shots.heading_deg[rows])
        self._step_m = steps_m(shots.xy_m[rows])
        self._course_deg = bearing_deg(np.diff(shots.xy_m[rows], axis=0))
        self._turn_deg, direction_deg, _ = np.where(np.diff(self._sequence), np.nan, motions.T)
        self._direction_deg = np.where(self._step_m >= _LEAST_STEP_M, direction_deg, np.nan)
        at = np.flatnonzero(np.isfinite(self._direction_deg))
        span_deg = shots.span_deg[rows[0]]
        usual_deg = _median_deg(direction_deg[at]) if len(at) else shots.mount_deg[rows[0]]
        self.is_flat, self._looks_along = span_deg < 360, _looks_along(usual_deg, span_deg)
        off_deg = wrap_deg(direction_deg[at] - usual_deg)
        self._is_fixed = (abs(off_deg) < _FIXED_DEG).sum() >= 0.8 * len(at)  # to its carrier
        if self.is_flat:
            # In a narrow view a turn can pass for a step sideways, but seldom for long.
            leap_deg = abs(off_deg - median_filter(off_deg, _WINDOW_PAIRS, mode="mirror"))
            self._direction_deg[at[leap_deg > _WILD_DEG]] = np.nan

    @property
    def shows_travel(self) -> bool:
        return bool(np.isfinite(self._direction_deg).sum() >= _LEAST_PAIRS)

    def timing(self, patches: Patches) -> Timing:
        timing = self._timing()
        if timing.is_confirmed or timing.late_s or not (bridged := self._bridged(patches)):
            return timing
        return bridged._timing()

    def _timing(self) -> Timing:
        if not (self._looks_along and self.shows_travel):
            return Timing()
        # A fixed camera turns as its course does, also on steps that show no direction.
        halfway_deg = np.where(self._step_m >= _LEAST_STEP_M / 2, self._turn_deg / 2, np.nan)
        course_deg = np.r_[0, np.nancumsum(self._turn_deg)[:-1]]
        course_deg += halfway_deg if self._is_fixed else self._direction_deg
        known = np.flatnonzero(np.isfinite(course_deg))
        course_deg, gaps = course_deg[known], np.r_[0, np.isnan(self._turn_deg).cumsum()][known]
        if not self._is_fixed:  # what it turned in a gap would pass for a corner
            course_deg = np.r_[0, (np.diff(course_deg) * (np.diff(gaps) == 0)).cumsum()]
        steps = self._at[np.array([known, known + 1])]
        most_gaps = 3 * (self.is_flat and self._is_fixed)  # it often loses sight in a corner
        seen = Course(steps, course_deg, gaps, self._sequence[known], most_gaps)
        return check_timing(self._shots.time_s[self._own], self._shots.xy_m[self._own], seen)

    def _bridged(self, patches: Patches) -> "_Camera | None":
        """With a video's frames between pairs that do not match or turn far, as in a time lapse."""
        shots, own, at = self._shots, self._own, self._at
        seconds, is_matched = np.diff(shots.time_s[own]), abs(self._motions[:, 0]) < 2 * _WILD_DEG
        is_video = ((seconds > 0) & (seconds < 3 * PROBE_S)).any()
        is_video &= np.isnan(shots.odometry[own]).all()
        # A flat camera that looks around loses sight by itself, and short steps add up its errors.
        if not (is_video and is_matched.any() and (self._is_fixed or not self.is_flat)):
            return None
        gaps = np.flatnonzero(~is_matched & (np.diff(at) > 1) & (np.diff(self._sequence) == 0))
        gaps = gaps[:_MOST_BRIDGES]
        bridges = own[np.linspace(at[gaps], at[gaps + 1], 5, axis=1).round().astype(int)]
        patches.decode(bridges.ravel())
        motions = dict(zip(self.rows.tolist(), self._motions, strict=False))
        for bridge in bridges.tolist():
            bridge = [row for row in dict.fromkeys(bridge) if row not in patches.faults]
            motions.update(zip(bridge, measure_motions(patches[r] for r in bridge), strict=False))
        rows = own[np.isin(own, [*motions, self.rows[-1]])]
        return _Camera(self._keyframes, own, rows, np.array([motions[row] for row in rows[:-1]]))

    def corrected(
        self, given_deg: np.ndarray, travel_deg: np.ndarray, has_offset: bool
    ) -> np.ndarray:
        """The headings `[R]`. Recorded ones stand unless the pictures contradict them."""
        is_zero = self._shots.heading_deg[self.rows] == 0
        heading_deg = _without_zeros(given_deg, is_zero, self._turn_deg)
        is_guessed = ~self.is_recorded | (heading_deg != given_deg)
        # A lone spike or zero is no reading, where the others keep one angle to the travel.
        usual = _unit(given_deg - travel_deg)[~is_zero]
        if len(usual := usual[np.isfinite(usual)]) >= _LEAST_PAIRS and abs(usual.mean()) > 0.7:
            expected_deg = travel_deg + _median_deg(np.angle(usual, deg=True))
            odd = ~self._keyframes.believable[self.rows] & (
                abs(wrap_deg(heading_deg - expected_deg)) > _WILD_DEG
            )
            told_deg = np.diff(heading_deg)
            is_seen = (abs(wrap_deg(told_deg - self._turn_deg)) < _ASTRAY_DEG) & (told_deg != 0)
            odd &= ~(np.r_[is_seen, False] | np.r_[False, is_seen])
            is_guessed, heading_deg[odd] = is_guessed | odd, expected_deg[odd]
        is_guessed &= self._looks_along
        shown_deg = self._course_deg - self._direction_deg + (np.nan if has_offset else 0)
        if self.shows_travel and not has_offset:
            offset_deg = _offset_deg((heading_deg[:-1] - shown_deg)[np.isfinite(shown_deg)])
            heading_deg -= offset_deg
            is_guessed |= is_zero & bool(offset_deg)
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


def _without_zeros(given_deg: np.ndarray, is_zero: np.ndarray, turn_deg: np.ndarray) -> np.ndarray:
    """An exact zero may be a placeholder, so its neighbour and the pictures' turn overrule it."""
    heading_deg = np.where(is_zero, np.nan, given_deg)
    for way in (1, -1):
        own_deg, turns_deg = heading_deg[::way], way * turn_deg[::way]
        for at in np.flatnonzero(np.isnan(own_deg[1:])):
            found_deg, told_deg = own_deg[at] + turns_deg[at], given_deg[::way][at + 1]
            is_true = abs(wrap_deg(found_deg - told_deg)) < 1.5 * _ASTRAY_DEG
            own_deg[at + 1] = told_deg if is_true else found_deg
    return np.where(np.isnan(heading_deg), given_deg, heading_deg)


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
        "the pictures move much faster than the track, as in a time lapse: give --time-lapse, the"
        " real seconds for each second of video"
    )


def _implausible(heading_deg: np.ndarray, travel_deg: np.ndarray, is_flat: bool) -> str | None:
    """What is wrong with headings `[R]` that face away from the travel, by the track alone."""
    heading, travel = (_unit(each[np.isfinite(travel_deg)]) for each in (heading_deg, travel_deg))
    if len(heading) < 2 * _LEAST_PAIRS:
        return None
    advice = "and the pictures do not tell: if the camera faced forward, give --heading travel"
    steady, mirrored = abs(np.mean(heading / travel)), abs(np.mean(heading * travel))
    if steady < 0.8 and mirrored > 0.95:
        return f"the headings turn left where the track turns right, {advice}"
    # A flat camera either looks all around, or is fixed to its carrier at a quarter turn.
    turns_deg = abs(np.angle(heading[1:] / heading[:-1], deg=True))
    is_fixed = is_flat and np.quantile(turns_deg, 0.8) < _ASTRAY_DEG
    is_mounted = (
        steady > 0.8 and abs(np.angle(np.mean(heading / travel) ** 4, deg=True)) < 4 * _MOUNT_DEG
    )
    if is_fixed and not (is_mounted and heading_deg.any()):
        return (
            f"the headings do not follow the track, as with a stuck or drifting compass, {advice}"
        )
    return None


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


def _by_camera(keyframes: Keyframes, how: Reading) -> list[np.ndarray]:
    """The shots that are to be checked, in order. Taught paths, of error 0, are not."""
    shots = keyframes.shots
    wanted = (keyframes.owner >= 0) & ~np.isin(shots.error_m, (0, STORED_ERROR_M))
    cameras = in_order(shots.camera, np.where(wanted, shots.time_s, np.nan))
    return [rows for rows in cameras if len(rows) > 1 and how.heading == "auto"]


def _looks_along(direction_deg: np.ndarray | float, span_deg: np.ndarray | float) -> np.ndarray:
    """Whether a picture shows the way ahead or behind. To the side, turns are less certain."""
    return 90 - abs(abs(wrap_deg(direction_deg)) - 90) < span_deg / 2


def _median_deg(angles_deg: np.ndarray) -> float:
    mean_deg = np.angle(_unit(angles_deg).sum(), deg=True)
    return float(wrap_deg(mean_deg + np.median(wrap_deg(angles_deg - mean_deg))))


def _unit(angles_deg: np.ndarray) -> np.ndarray:
    return np.exp(1j * np.radians(angles_deg))
