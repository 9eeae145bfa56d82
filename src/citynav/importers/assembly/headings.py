"""Checking recorded headings against the travel and against the neighbours' pictures."""

import logging
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.sparse.linalg import spsolve

from citynav.city.geodesy import wrap_deg
from citynav.importers.assembly.keyframes import Keyframes, Thumbnail
from citynav.importers.assembly.motion import Turn, turn_between
from citynav.importers.assembly.sequences import runs, steps_m
from citynav.importers.source import Reading

_WILD_DEG, _AGREED_DEG, _OFFSET_DEG, _NOISY_DEG = 30.0, 12.0, 15.0, 5.0
_PICTURE_DEG = 2.0  # the error of a turn that is measured between two pictures
LEAST_SHOTS, _LEAST_AGREEMENT = 4, 0.7
_MOST_STEP_M = 30.0


def checked_headings(
    keyframes: Keyframes,
    main: np.ndarray,
    turned: np.ndarray,
    thumbnails: Mapping[int, Thumbnail],
    how: Reading,
) -> np.ndarray:
    """The bearing of each shot's middle, `[N]`, of which those rows are checked or filled in."""
    shots, travel_deg = keyframes.shots, np.full(len(keyframes.shots), np.nan)
    heading_deg, corrected = shots.heading_deg.copy(), Counter[str]()
    travel_deg[main] = keyframes.travel_deg(main) + shots.mount_deg[main]
    by_camera, doubts = main[np.argsort(shots.camera[main], kind="stable")], []
    for rows in runs(by_camera, shots.camera[by_camera]) if how.heading == "auto" else []:
        rows = rows[~np.isnan(heading_deg[rows]) & (shots.error_m[rows] != 0)]  # 0 on a taught path
        if (travels := ~np.isnan(travel_deg[rows])).sum() > len(rows) / 2:
            rows = rows[travels]
        if len(rows) >= LEAST_SHOTS:
            others = turned[shots.camera[turned] == shots.camera[rows[0]]]
            camera = Compass(keyframes, rows, travel_deg[rows], thumbnails, corrected)
            offset_deg = camera.check(len(others) > len(rows) / 2, bool(how.heading_offset))
            heading_deg[rows] = camera.heading_deg
            heading_deg[others] += offset_deg
            doubts += [camera.doubt] if camera.doubt else []
    warn = logging.getLogger(__name__).warning
    if corrected := +corrected:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in corrected.items())
        warn(
            f"corrected headings that disagree with the travel or the pictures ({causes});"
            " --heading recorded keeps them"
        )
    if doubts:
        warn(
            doubts[0] + (f" ({len(doubts) - 1:,} more cameras are in doubt)" if doubts[1:] else "")
        )
    heading_deg = np.nan_to_num(np.where(np.isnan(heading_deg), travel_deg, heading_deg))
    return (heading_deg % 360 + how.heading_offset) % 360


class Compass:
    """The R shots of one camera, in order."""

    def __init__(
        self,
        keyframes: Keyframes,
        rows: np.ndarray,
        travel_deg: np.ndarray,
        thumbnails: Mapping[int, Thumbnail],
        corrected: Counter[str],
    ) -> None:
        shots, self.doubt, self._corrected = keyframes.shots, "", corrected
        self.heading_deg, self._travel_deg = shots.heading_deg[rows], travel_deg
        self._name, self._is_flat = shots.id[rows[0]], shots.span_deg[rows[0]] < 270
        self._believable = keyframes.believable[rows]
        self._is_mounted = shots.mount_deg[rows[0]] != 0
        self._linked = np.diff(keyframes.sequence[keyframes.owner[rows]]) == 0
        near = self._linked & (steps_m(shots.xy_m[rows]) < _MOST_STEP_M)
        turns = [
            turn_between(thumbnails[a], thumbnails[b]) if is_near and thumbnails else Turn()
            for (a, b), is_near in zip(pairwise(rows.tolist()), near, strict=True)
        ]
        self._turn_deg, self._zoom = np.array(turns).T

    def check(self, looks_around: bool, offset_is_given: bool) -> float:
        """Corrects `heading_deg`, and gives the turn that all of them needed."""
        by_travel = not looks_around and np.isfinite(self._travel_deg).all()
        if by_travel:
            self._replace_outliers()
        self._follow_pictures()
        if by_travel and self._is_flat:
            self._smooth_by_travel()
        return self._remove_offset() if by_travel and not offset_is_given else 0.0

    @property
    def _off_deg(self) -> np.ndarray:
        """`[R]`, from the travel to the heading."""
        return wrap_deg(self.heading_deg - self._travel_deg)

    @property
    def _misfit_deg(self) -> np.ndarray:
        """`[R - 1]`, from the recorded turn to the one that the pictures show, or NaN."""
        return wrap_deg(self._turn_deg - np.diff(self.heading_deg))

    def _set(self, mask: np.ndarray, heading_deg: np.ndarray, cause: str) -> None:
        self._corrected[cause] += int(mask.sum())
        self.heading_deg = np.where(mask, heading_deg % 360, self.heading_deg)

    def _replace_outliers(self) -> None:
        """Where the others keep one angle to the travel, and no picture bears the outlier out."""
        zero = self.heading_deg == 0
        usual_deg, agreement = _mean_deg(self._off_deg[~zero])
        if agreement < _LEAST_AGREEMENT:
            return
        away_deg = abs(wrap_deg(self._off_deg - usual_deg))
        usual_deg += np.median(wrap_deg(self._off_deg - usual_deg)[~zero])
        fits = abs(self._misfit_deg) < _AGREED_DEG
        sound = away_deg < _WILD_DEG
        borne_out = (
            np.r_[False, fits & (sound & ~zero)[:-1]] | np.r_[fits & (sound & ~zero)[1:], False]
        )
        placeholder = zero & ~sound & ~borne_out
        # A camera that goes north on a compass without noise reads 0 too, and so may a corner.
        if placeholder.sum() > 0.2 * zero.sum():
            self._set(placeholder, self._travel_deg + usual_deg, "placeholders")
        if self._is_flat:
            before, after = (np.roll(self.heading_deg, step) for step in (1, -1))
            leap_deg = np.minimum(*(abs(wrap_deg(self.heading_deg - o)) for o in (before, after)))
            steady = np.maximum(
                *(abs(wrap_deg(np.roll(self._travel_deg, s) - self._travel_deg)) for s in (1, -1))
            )
            wild = (leap_deg > _WILD_DEG) & (away_deg > _WILD_DEG + steady) & ~placeholder
            self._set(wild & ~borne_out & ~self._believable, self._travel_deg + usual_deg, "wild")

    def _follow_pictures(self) -> None:
        misfit_deg = self._misfit_deg
        into_deg, out_deg = np.r_[np.nan, misfit_deg], np.r_[misfit_deg, np.nan]
        known = ~np.isnan(misfit_deg)
        if known.sum() < max(LEAST_SHOTS - 1, self._linked.sum() / 3):
            return
        if not self._is_flat:
            wild = (abs(into_deg) > _WILD_DEG) & (abs(wrap_deg(into_deg + out_deg)) < _AGREED_DEG)
            # A sound heading between two wild ones looks wild itself.
            for row in np.flatnonzero(wild):
                wild[row] = not wild[row - 1]
            self._set(wild, self.heading_deg + into_deg, "wild")
            misfit_deg = self._misfit_deg
        noise_deg = np.median(abs(misfit_deg[known]))
        if noise_deg < _NOISY_DEG or not self._compass_is_rougher():
            return
        # Least squares: each heading stays near its own, and each turn near the pictures'.
        count, gain = len(self.heading_deg), known * noise_deg / _PICTURE_DEG
        gain *= abs(np.nan_to_num(misfit_deg)) < 5 * noise_deg
        turns = sparse.diags_array([-gain, gain], offsets=[0, 1], shape=(count - 1, count))
        system = sparse.csc_array(sparse.eye_array(count) + turns.T @ turns)
        shift_deg = spsolve(system, turns.T @ (gain * np.nan_to_num(misfit_deg)))
        self._set(abs(shift_deg) > 0, self.heading_deg + shift_deg, "noisy")

    def _compass_is_rougher(self) -> bool:
        """Flat pictures that look sideways slide past each other, which is no turn."""
        known = ~np.isnan(self._turn_deg)
        told_deg = abs(wrap_deg(np.diff(self.heading_deg)))[known]
        return not self._is_flat or np.median(told_deg) > np.median(abs(self._turn_deg[known]))

    def _smooth_by_travel(self) -> None:
        """For a compass that shakes more than the travel, where the pictures cannot tell."""
        compass_deg, travel_deg = (
            np.median(abs(wrap_deg(np.diff(deg)))) for deg in (self.heading_deg, self._travel_deg)
        )
        usual_deg, agreement = _mean_deg(self._off_deg)
        told = np.isfinite(self._turn_deg).sum() >= self._linked.sum() / 3
        if (
            not told
            and agreement > _LEAST_AGREEMENT
            and compass_deg > _NOISY_DEG + 1.5 * travel_deg
        ):
            off_deg = usual_deg + median_filter(wrap_deg(self._off_deg - usual_deg), 21)
            self._set(np.isfinite(off_deg), self._travel_deg + off_deg, "noisy")

    def _reverses(self) -> bool:
        """Whether its pictures shrink where it faces against the travel."""
        zoom = self._zoom[abs(self._off_deg[1:]) > 180 - _WILD_DEG]
        return bool((zoom < 1).sum() > (zoom > 1).sum())

    def _remove_offset(self) -> float:
        """Only pictures that grow as it moves show that a flat camera faced forward."""
        usual_deg, agreement = _mean_deg(self._off_deg)
        every, known = np.ones(len(self.heading_deg), bool), ~np.isnan(self._turn_deg)
        told = known.sum() >= max(self._linked.sum() / 3, 1)
        if agreement > _LEAST_AGREEMENT and abs(usual_deg) < _OFFSET_DEG:
            return 0.0
        if told:
            # Pictures grow about the point that the camera moves towards.
            growth = self._zoom[known] - 1
            ahead_deg = np.median(self._turn_deg[known] * self._zoom[known] / growth.clip(min=0.1))
            centred = abs(ahead_deg) < (
                min(abs(usual_deg) / 2, 20) if agreement > _LEAST_AGREEMENT else 20
            )
            forward = self._is_flat and np.mean(growth > 0) > 0.6 and centred
        else:
            forward = self._is_flat and abs((usual_deg + 45) % 90 - 45) > _AGREED_DEG
        these = f"the headings of {self._name} and the shots after it"
        if agreement > _LEAST_AGREEMENT:
            if forward or (self._is_flat and self._is_mounted):
                self._set(
                    every, self.heading_deg - usual_deg, f"all {abs(usual_deg):.0f} degrees off"
                )
                return -usual_deg
            self.doubt = (
                f"{these} point {abs(usual_deg):.0f} degrees away from the direction of travel:"
                " if the camera faced forward, give --heading travel or"
                f" --heading-offset={-usual_deg:.0f}"
            )
        elif forward and told and not self._reverses():
            self._set(every, self._travel_deg, "that do not turn with the travel")
        elif not (told and np.median(abs(self._misfit_deg[known])) < _NOISY_DEG):
            self.doubt = (
                f"{these} do not turn with the direction of travel: if the camera faced forward,"
                " give --heading travel"
            )
        return 0.0


def _mean_deg(angles_deg: np.ndarray) -> tuple[float, float]:
    """Their mean, and how well they agree, from 0 to 1."""
    mean = np.exp(1j * np.radians(angles_deg)).mean() if len(angles_deg) else 0j
    return float(np.angle(mean, deg=True)), float(abs(mean))
