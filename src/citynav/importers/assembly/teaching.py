"""Making taught paths of the recordings whose frames lie close together."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from citynav.city.cameras.patches import patch_of
from citynav.city.geodesy import (
    as_complex,
    bearing_deg_from_yaw,
    between,
    compose,
    wrap_deg,
    wrap_rad,
)
from citynav.city.keyframes import KeyframePoses
from citynav.city.paths.alignment import Passes, align_passes
from citynav.city.paths.odometry import follow_corners
from citynav.city.paths.registration import LEAST_POINTS, YAW, Reference, ViewAt, shift_between
from citynav.city.paths.store import cached_views, view_of, write_paths
from citynav.city.view_sizes import DEFAULT_BAND
from citynav.importers.assembly.keyframes import Patches
from citynav.importers.assembly.motion import measure_motions
from citynav.importers.assembly.sequences import Shots, frame_of, runs, steps_m, thinned
from citynav.importers.assembly.timing import Course, check_timing, refusal
from citynav.importers.source import FASTEST_PATH_M_S, PATH_FRAME_S, PROBES, Reading, Recording
from citynav.progress import progress_bar

KEYFRAME_M, KEYFRAME_RAD = 0.4, 0.15
_MOST_USUAL_STEP_M, _MOST_STEP_M, _LEAST_PASS_M = 1.0, 2.0, 5.0
_MOST_MOUNT_DEG = 45.0
_SAME_PICTURE = 0.9  # the correlation of two views from one spot
_TRACK_S, _PACE_S = 2.0, 6.0  # over which a GPS track, and then its speed, are smoothed
_LEAST_MEASURED = 0.8  # of the steps, without odometry
_UNTOLD_ERROR_M, _LEAST_MISFIT_M, _CHECK_STEP_M = 3.0, 15.0, 1.5
_warn = logging.getLogger(__name__).warning


class _Pass(NamedTuple):
    """K keyframes, from a stretch that has no gap."""

    rows: np.ndarray  # [K], of the shots
    odometry: np.ndarray  # [K, 3], of the body
    points: list[np.ndarray]
    by_wheels: bool


@dataclass(frozen=True)
class Teaching:
    """The passes of all recordings, with their keyframes' `poses` `[K, 3]` in `frame_of(shots)`."""

    shots: Shots
    passes: list[_Pass]
    poses: np.ndarray
    is_unplaced: np.ndarray  # bool [K]: by neither GPS nor the pictures of an earlier pass

    @cached_property
    def rows(self) -> np.ndarray:
        return np.concatenate([each.rows for each in self.passes])

    def corrected_shots(self, how: Reading) -> Shots:
        """Each that was taken during a pass lies on it, and counts as exact."""
        shots = self.shots
        xy_m, heading_deg, error_m = map(np.copy, (shots.xy_m, shots.heading_deg, shots.error_m))
        split = np.split(self.poses, np.cumsum([len(each.rows) for each in self.passes])[:-1])
        for (rows, _, _, by_wheels), poses in zip(self.passes, split, strict=True):
            time_s = shots.time_s[rows]
            is_during = (time_s[0] <= shots.time_s) & (shots.time_s <= time_s[-1])
            own = np.flatnonzero(is_during & (shots.track == shots.track[rows[0]]))
            poses = np.column_stack([poses[:, :2], np.unwrap(poses[:, 2])])
            found = np.transpose([np.interp(shots.time_s[own], time_s, axis) for axis in poses.T])
            if by_wheels:
                last = time_s.searchsorted(shots.time_s[own], "right") - 1
                since = between(shots.odometry[rows[last]], shots.odometry[own])
                found = np.where(np.isnan(moved := compose(poses[last], since)), found, moved)
            xy_m[own], error_m[own] = found[:, :2], 0.0
            if how.heading == "auto":
                heading_deg[own] = (bearing_deg_from_yaw(found[:, 2]) + shots.mount_deg[own]) % 360
        return replace(shots.placed_at(xy_m), heading_deg=heading_deg, error_m=error_m)

    def write(self, city: Path, patches: Patches, kept: np.ndarray, how: Reading) -> None:
        """The keyframes at those shots that are `kept`, bool `[N]`."""
        shots, at = self.shots, np.flatnonzero(kept[self.rows])
        if len(at) < 2:
            return
        rows, ahead_deg = self.rows[at], bearing_deg_from_yaw(self.poses[at, 2])
        number = np.repeat(np.arange(len(self.passes)), [len(each.rows) for each in self.passes])
        table = KeyframePoses(
            *frame_of(shots.lat_deg, shots.lng_deg).to_lat_lng(self.poses[at]),
            (ahead_deg + _mount_deg(shots, how)[rows]) % 360,
            ahead_deg,
            np.r_[0, ((np.diff(at) > 1) | (np.diff(number[at]) > 0)).cumsum()],
        )
        points = [points for each in self.passes for points in each.points]
        pictures = map(patches.keyframe, rows)
        write_paths(city, table, pictures, [points[k] for k in at], shots.camera_m[rows])


def teach_paths(
    recordings: Sequence[Recording],
    shots: Shots,
    wanted: np.ndarray,
    patches: Patches,
    how: Reading,
) -> Teaching | None:
    """From the shots that are `wanted`, bool `[N]`. None if no recording is dense enough."""
    mount_deg = _mount_deg(shots, how)
    stretches = list(_stretches(recordings, shots, wanted, mount_deg))
    if not stretches:
        return None
    patches.decode(np.concatenate([rows for rows, _ in stretches]), keyframes_only=True)
    view = cached_views(lambda row: view_of(patches.keyframe(row).unpacked(), -mount_deg[row]))
    mounts = np.column_stack([shots.camera_m, -np.radians(mount_deg) * (shots.span_deg < 360)])
    passes, lost_m = [], defaultdict[tuple[Path, bool], float](float)
    for rows, by_wheels in progress_bar(stretches, "tracing", len(stretches), unit=" passes"):
        decoded = rows[~np.isin(rows, list(patches.faults))]
        is_aimed = by_wheels or how.heading != "auto" or _is_aimed(decoded, mount_deg, patches)
        passes += (found := _traced(shots, decoded, by_wheels, mounts, view) if is_aimed else [])
        if found and not by_wheels and how.heading == "auto":
            _check_clock(shots, found)
        if not found:
            lost_m[_name(recordings, shots, rows[0]), by_wheels] += _paces_m(shots, rows).sum()
    for (path, by_wheels), length_m in lost_m.items():
        _warn(
            f"{path} teaches no path along {length_m:.0f} m, where its pictures show too little or"
            f" do not fit its motion: check its {'odometry and its ' * by_wheels}camera"
        )
    while passes:
        keyframes = _keyframes(shots, passes, mounts, view)
        poses, unplaced = align_passes(keyframes)
        teaching = Teaching(shots, passes, poses, np.isin(keyframes.body, unplaced))
        off_m = abs(as_complex(poses) - as_complex(keyframes.xy_m))
        is_off = off_m > np.maximum(5 * keyframes.error_m, _LEAST_MISFIT_M)
        track = shots.track[teaching.rows]
        wrong = np.flatnonzero(np.bincount(track, is_off) > 0.1 * np.bincount(track))
        if not len(wrong):
            return teaching
        _warn_of_misfit(_name(recordings, shots, teaching.rows[track == wrong[0]][0]))
        passes = [each for each in passes if shots.track[each.rows[0]] != wrong[0]]
    return None


def _check_clock(shots: Shots, passes: Sequence[_Pass]) -> None:
    """GPS gives these their lengths, so a time lapse would shrink them. A small lag is harmless."""
    for rows, poses, _, _ in passes:
        at = thinned(shots.xy_m[rows], _CHECK_STEP_M)
        course_deg = -np.angle(np.diff(as_complex(poses[at])), deg=True)
        zeros = np.zeros(len(course_deg), int)
        seen = Course(np.array([at[:-1], at[1:]]), course_deg, zeros, zeros)
        if fault := check_timing(shots.time_s[rows], shots.xy_m[rows], seen).fault:
            raise refusal(shots, rows[0], fault)


def _warn_of_misfit(path: Path) -> None:
    _warn(
        f"the motion of {path} does not fit its positions, so it teaches no path: check its"
        " odometry"
    )


def _name(recordings: Sequence[Recording], shots: Shots, row: int) -> Path:
    return recordings[shots.recording[row]].path


def _mount_deg(shots: Shots, how: Reading) -> np.ndarray:
    return wrap_deg(shots.mount_deg + how.heading_offset)


def _stretches(
    recordings: Sequence[Recording], shots: Shots, wanted: np.ndarray, mount_deg: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """The rows that may become a pass's keyframes, and whether they have odometry."""
    named = {(index, place.shot) for index, each in enumerate(recordings) for place in each.places}
    off_deg = abs(mount_deg) * (shots.span_deg < 360)
    for sequence in shots.sequences():
        ahead = sequence[off_deg[sequence].argmin()]
        unaimed = sequence[np.isnan(shots.heading_deg[sequence]) & (off_deg[sequence] == 0)]
        if len(unaimed) and np.ptp(shots.camera[sequence[off_deg[sequence] == 0]]):
            continue  # nothing tells which of these cameras faces forward
        sequence = sequence[shots.camera[sequence] == shots.camera[ahead]]
        by_wheels = bool(np.isfinite(shots.odometry[sequence, 2]).mean() > 0.5)
        if off_deg[ahead] > (_MOST_MOUNT_DEG if by_wheels else 0) or len(sequence) < 3:
            continue
        if by_wheels:
            sequence = sequence[np.isfinite(shots.odometry[sequence, 2])]
            lengths_m = steps_m(shots.odometry[sequence, :2])
            turns_rad = abs(wrap_rad(np.diff(shots.odometry[sequence, 2])))
            efforts = lengths_m / KEYFRAME_M + turns_rad / KEYFRAME_RAD
            reach_m = np.hypot(*np.ptp(shots.xy_m[sequence], axis=0))
            if lengths_m.sum() < _LEAST_PASS_M and reach_m > _LEAST_MISFIT_M:
                _warn_of_misfit(_name(recordings, shots, sequence[0]))
        else:
            lengths_m, seconds = _paces_m(shots, sequence), np.diff(shots.time_s[sequence])
            is_fast = lengths_m.sum() > FASTEST_PATH_M_S * seconds.sum()
            if is_fast or np.median(seconds) > 1.5 * PATH_FRAME_S:
                continue
            efforts = np.maximum(lengths_m / KEYFRAME_M, seconds / PATH_FRAME_S)
        if lengths_m @ (lengths_m > _MOST_USUAL_STEP_M) > lengths_m.sum() / 2:
            continue
        along_m, progress = np.r_[0, lengths_m.cumsum()], np.r_[0, efforts.cumsum()]
        breaks = np.r_[0, ((lengths_m > _MOST_STEP_M) | ~wanted[sequence[1:]]).cumsum()]
        for at in runs(np.flatnonzero(wanted[sequence]), breaks[wanted[sequence]]):
            if along_m[at[-1]] - along_m[at[0]] >= _LEAST_PASS_M:
                is_kept = np.array(
                    [(shots.recording[r], shots.name[r]) in named for r in sequence[at]]
                )
                is_kept[[*thinned(progress[at, None], 1.0), -1]] = True
                yield sequence[at][is_kept], by_wheels


def _paces_m(shots: Shots, rows: np.ndarray) -> np.ndarray:
    """The lengths of the steps between shots, `[R - 1]`, by a track that jitters."""
    seconds = np.diff(shots.time_s[rows])
    usual_s = max(float(np.median(seconds)), PATH_FRAME_S / 20)
    steps = gaussian_filter1d(np.diff(as_complex(shots.xy_m[rows])), _TRACK_S / usual_s)
    return gaussian_filter1d(abs(steps), _PACE_S / usual_s)


def _is_aimed(rows: np.ndarray, mount_deg: np.ndarray, patches: Patches) -> bool:
    """False if a sample of the pictures shows that the camera faced another way than is thought."""
    pairs = np.c_[rows[:-4], rows[4:]][:: len(rows) // (2 * PROBES) + 1]
    pictures = (patches.keyframe(row).unpacked() for row in pairs.flat)
    bands = (patch_of(rgb, optics, DEFAULT_BAND, tilt) for rgb, optics, tilt in pictures)
    turn_deg, direction_deg, _ = measure_motions(bands)[::2].T
    off_deg = abs(wrap_deg(direction_deg + mount_deg[pairs[:, 0]])[abs(turn_deg) < 10])
    return bool((off_deg > _MOST_MOUNT_DEG).sum() <= max(2, np.isfinite(off_deg).sum() / 3))


def _traced(
    shots: Shots, rows: np.ndarray, by_wheels: bool, mounts: np.ndarray, view: ViewAt
) -> list[_Pass]:
    """No passes if the pictures cannot be followed. Without odometry, one ends where they fail."""
    if not by_wheels:
        rows = _moving(rows, view)
    if len(rows) < 3:
        return []
    if by_wheels:
        cameras = compose(shots.odometry[rows], mounts[rows])
        steps = between(cameras[1:], cameras[:-1])
        if _turns_the_wrong_way(rows, steps[:, YAW], view):
            return []
    else:
        steps = np.outer(_paces_m(shots, rows), (-1, 0, 0))
    tracks = follow_corners(lambda index: view(rows[index]), steps, by_wheels)
    points = [tracks.points(index) for index in range(len(rows))]
    if np.median([len(each) for each in points]) < 2 * LEAST_POINTS:
        return []
    if by_wheels:
        return [_Pass(rows, shots.odometry[rows], points, True)]
    if tracks.is_measured.mean() < _LEAST_MEASURED:
        return []
    poses = tracks.poses()
    return [
        _Pass(rows[at], poses[at], [points[index] for index in at], False)
        for at in runs(np.arange(len(rows)), np.r_[0, (~tracks.is_measured).cumsum()])
        if steps_m(poses[at, :2]).sum() >= _LEAST_PASS_M
    ]


def _turns_the_wrong_way(rows: np.ndarray, turns_rad: np.ndarray, view: ViewAt) -> bool:
    """Whether the pictures turn against the odometry, as when its wheels are swapped."""
    at = np.flatnonzero(abs(turns_rad) > KEYFRAME_RAD / 2)
    seen_rad = np.array([shift_between(view(rows[k + 1]), view(rows[k]))[1][YAW] for k in at])
    is_opposite = abs(seen_rad + turns_rad[at]) < abs(turns_rad[at]) / 2
    return bool(is_opposite.sum() > max(3, len(at) / 2))


def _moving(rows: np.ndarray, view: ViewAt) -> np.ndarray:
    """Without those that show what the one before does: a receiver wanders while it stands."""
    kept = list(rows[:1])
    for row in rows[1:]:
        last, new = view(kept[-1]).grey, view(row).grey
        if (
            last.shape != new.shape
            or cv2.matchTemplate(last, new, cv2.TM_CCOEFF_NORMED) < _SAME_PICTURE
        ):
            kept.append(row)
    return np.array(kept, int)


def _keyframes(shots: Shots, passes: Sequence[_Pass], mounts: np.ndarray, view: ViewAt) -> Passes:
    rows, counts = np.concatenate([p.rows for p in passes]), [len(p.rows) for p in passes]
    points = [points for each in passes for points in each.points]
    by_wheels = np.array([each.by_wheels for each in passes])
    tracks = shots.track[[each.rows[0] for each in passes]]
    goes_on = by_wheels[1:] & by_wheels[:-1] & (np.diff(tracks) == 0)
    error_m = np.nan_to_num(shots.error_m[rows], nan=_UNTOLD_ERROR_M).clip(min=1e-4)
    return Passes(
        np.r_[0, (~goes_on).cumsum()].repeat(counts),
        np.concatenate([each.odometry for each in passes]),
        by_wheels.repeat(counts),
        shots.xy_m[rows],
        np.where(shots.is_dead_reckoned[rows], np.inf, error_m),
        mounts[rows],
        lambda index: Reference(view(rows[index]), points[index]),
    )
