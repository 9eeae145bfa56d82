"""How well a robot would have known its place along a recording, without GPS."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.spatial import KDTree

from citynav.city.cameras.patches import rectified
from citynav.city.geodesy import wrap_deg, yaw_rad_from_bearing
from citynav.city.paths.registration import View
from citynav.city.paths.store import TaughtPaths, view_of
from citynav.city.projection import Projector
from citynav.city.store import City
from citynav.city.view_sizes import Band
from citynav.importers.assembly.assemble import check_placed
from citynav.importers.assembly.headings import MotionCheck
from citynav.importers.assembly.keyframes import Patches, decode_keyframes, keyframes_of
from citynav.importers.assembly.sequences import nothing_usable, runs, steps_m, usable_shots
from citynav.importers.assembly.teaching import teach_paths
from citynav.importers.source import Reading, Recording, Skipped
from citynav.machine import in_threads
from citynav.perception.database import Query
from citynav.perception.extraction import at_most_threads
from citynav.robot.camera import picture_fault
from citynav.robot.localiser import Localiser
from citynav.robot.navigator import DriveSettings
from citynav.robot.odometry import ORIGIN, Estimate, Pose
from citynav.robot.recognition import KeyframeRecogniser, Recogniser

# Errors of the simulated odometry. The last three are standard deviations per metre or radian.
_SCALE_ERROR, _LENGTH_M, _VEER_RAD, _TURN_RAD = 0.08, 0.1, 0.01, 0.05
_CORRIDOR_M, _OFF_PATH_M = DriveSettings().corridor_m, 5.0
_FINDING_FRAMES, _SLOW_FRAMES = 10, 21
_EXAMPLES = 3  # of hits, and of misses
_GOLDEN = (5**0.5 - 1) / 2  # its multiples modulo 1 pick examples that are spread out


class Frame(NamedTuple):
    view: np.ndarray  # RGB uint8 [S, S, 3]
    rectified: np.ndarray | None  # the view for keyframes, unless the camera saw too little of it
    path_view: View
    pose: Pose  # of the view, in the city's frame
    sequence: int  # frames of one sequence follow each other with no jump


def replay(
    recordings: Sequence[Recording], how: Reading, city: City, skipped: Skipped
) -> Iterator[Frame]:
    """Yields a frame about every `how.spacing` metres, of the camera that faces most ahead."""
    shots, band = usable_shots(recordings, how, skipped), Band.of(city.panoramas)
    with tempfile.TemporaryFile() as file:
        patches = Patches(file, recordings, shots, band)
        every = np.ones(len(shots), bool)
        teaching = teach_paths(recordings, shots, every, patches, how) if city.has_paths else None
        check_placed(recordings, shots, teaching, how)
        if teaching:
            shots = teaching.corrected_shots(how)
        keyframes, main, _ = decode_keyframes(keyframes_of(shots, how.spacing), patches, skipped)
        if not len(keyframes):
            raise nothing_usable(recordings, skipped)
        check = MotionCheck(keyframes, patches, how)
        if retimed := check.retimed_shots():
            keyframes = keyframes_of(shots := retimed, how.spacing)
            keyframes, main, _ = decode_keyframes(keyframes, patches, Skipped())
            check = MotionCheck(keyframes, patches, how)
        middle_deg = check.headings_deg()[main]
        facing_deg = keyframes.ahead_deg(main, middle_deg)
        order = np.lexsort((abs(wrap_deg(shots.mount_deg[main])), keyframes.owner[main]))
        for index in order[np.unique(keyframes.owner[main][order], return_index=True)[1]]:
            row = main[index]
            projector = Projector(patches[row].rgb[None], middle_deg[[index]], city.view)
            view = projector.views(np.zeros(1, int), facing_deg[[index]])[0]
            x_m, y_m = city.graph.frame.to_xy_m(shots.lat_deg[row], shots.lng_deg[row])
            pose = Pose(x_m, y_m, float(yaw_rad_from_bearing(facing_deg[index])))
            turn_deg = float(wrap_deg(facing_deg[index] - middle_deg[index]))
            photograph = patches.keyframe(row).unpacked()
            views = view, rectified(photograph, turn_deg), view_of(photograph, turn_deg)
            yield Frame(*views, pose, int(keyframes.sequence[keyframes.owner[row]]))


class Example(NamedTuple):
    view: np.ndarray
    pose: Pose  # by the recording
    match: np.ndarray  # [3], the pose that its best match suggests


@dataclass(frozen=True)
class Check:
    places_m: np.ndarray  # [F, 2], by the recording's own track
    errors_m: np.ndarray  # [F]; NaN where the robot was lost
    retrieved_m: np.ndarray  # [F], the best match's error; NaN where the map has nothing near
    lateral_m: np.ndarray  # [F], the error to one side; NaN where the robot was lost
    is_off_path: np.ndarray  # bool [F]: on a taught path, but lost or outside its corridor
    tolerance_m: float
    hits: list[Example]
    misses: list[Example]

    @property
    def is_lost(self) -> np.ndarray:
        return np.isnan(self.errors_m)

    @property
    def is_wrong(self) -> np.ndarray:
        return self.errors_m > self.tolerance_m

    def summary(self) -> dict[str, float | None]:
        """The printed measures. The shares within tolerance, lost and wrong add up to one."""
        sure_m, lateral_m = self.errors_m[~self.is_lost], self.lateral_m[~self.is_lost]
        mapped_m = self.retrieved_m[~np.isnan(self.retrieved_m)]
        return {
            "frames": len(self.errors_m),
            "median_error_m": float(np.median(sure_m)) if len(sure_m) else None,
            "within_tolerance": float((self.errors_m <= self.tolerance_m).mean()),
            "lost": float(self.is_lost.mean()),
            "sure_and_wrong": float(self.is_wrong.mean()),
            "recall_at_1": float((mapped_m <= self.tolerance_m).mean()) if len(mapped_m) else None,
            "lateral_error_m": float(np.percentile(lateral_m, 95)) if len(sure_m) else None,
        }

    def warning(self, city: City) -> str | None:
        """Says where a robot could not keep to a pavement, if there is such a place."""
        if not city.has_paths and city.has_keyframes:
            return (
                f"{city.path} has no taught paths, so a robot will stray by metres: for a pavement,"
                " record it with `citynav teach`"
            )
        parts = runs(np.arange(len(self.places_m)), self.is_off_path.astype(int))
        stretches = [self.places_m[each] for each in parts if self.is_off_path[each[0]]]
        lengths_m = np.array([steps_m(each).sum() for each in stretches])
        if not (is_long := lengths_m >= _OFF_PATH_M).any():
            return None
        lat_deg, lng_deg = city.graph.frame.to_lat_lng(stretches[lengths_m.argmax()][0])
        return (
            f"a robot could not have held {lengths_m[is_long].sum():,.0f} m of the taught paths"
            f" within {_CORRIDOR_M:g} m; the longest stretch is {lengths_m.max():,.0f} m from"
            f" {lat_deg:.6f},{lng_deg:.6f}: teach it again in that light and direction"
        )


def check_frames(
    frames: Iterable[Frame], recogniser: Recogniser, tolerance_m: float, seed: int = 0
) -> Check:
    paths = recogniser.city.paths()
    rows: list[tuple[float, ...]] = []
    examples: dict[bool, list[tuple[float, Example]]] = {True: [], False: []}
    for frame, view, estimate, match in _localised(frames, recogniser, paths, seed):
        place_m = frame.pose[:2]
        is_mapped = recogniser.database.places.query(place_m)[0] <= tolerance_m
        off_m = math.inf if match is None else math.dist(match[:2], place_m)
        if is_mapped and view is not None and match is not None:
            drawn = examples[off_m <= tolerance_m]
            drawn.append((len(rows) * _GOLDEN % 1, Example(view, frame.pose, match)))
            drawn[:] = sorted(drawn, key=lambda each: each[0])[:_EXAMPLES]
        errors = math.nan, math.nan, math.nan
        if estimate:
            pose, across_m = estimate.pose, estimate.error_across_m(estimate.pose.yaw_rad)
            errors = math.dist(pose[:2], place_m), frame.pose.to(pose).y_m, across_m
        rows.append((*place_m, frame.sequence, off_m if is_mapped else math.nan, *errors))
    table = np.array(rows)
    xy_m, (sequences, retrieved_m, errors_m, aside_m, deviation_m) = table[:, :2], table[:, 2:].T
    hits, misses = ([example for _, example in examples[is_hit]] for is_hit in (True, False))
    lateral_m, is_due = _lateral_m(sequences.astype(int), aside_m, deviation_m)
    is_off_path = is_due & ~(lateral_m <= _CORRIDOR_M) & bool(paths)
    if paths:
        is_off_path &= KDTree(paths.poses[:, :2]).query(xy_m)[0] <= tolerance_m
    return Check(xy_m, errors_m, retrieved_m, lateral_m, is_off_path, tolerance_m, hits, misses)


def _lateral_m(
    sequences: np.ndarray, aside_m: np.ndarray, error_m: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's sideways error, and whether the robot should have found itself by then.

    The slow part of the error is the recording's own, so twice the localiser's standard deviation
    stands in for it.
    """
    lateral_m, is_due = np.full(len(sequences), np.nan), np.zeros(len(sequences), bool)
    for sequence in runs(np.arange(len(sequences)), sequences):
        is_due[sequence[_FINDING_FRAMES:]] = True
        sure = sequence[~np.isnan(aside_m[sequence])]
        slow_m = median_filter(aside_m[sure], _SLOW_FRAMES, mode="nearest")
        lateral_m[sure] = np.maximum(abs(aside_m[sure] - slow_m), 2 * error_m[sure])
    return lateral_m, is_due


def _localised(
    frames: Iterable[Frame], recogniser: Recogniser, paths: TaughtPaths | None, seed: int
) -> Iterator[tuple[Frame, np.ndarray | None, Estimate | None, np.ndarray | None]]:
    """Each frame, with its view, the localiser's estimate and the pose of its best match alone.

    Each sequence starts lost. Of its track the localiser gets only each step, made noisy.
    """
    rng, database = np.random.default_rng(seed), recogniser.database
    last: Frame | None = None
    with at_most_threads(1):
        for frame, view, query in in_threads(partial(_described, recogniser, f) for f in frames):
            if last is None or frame.sequence != last.sequence:
                localiser = Localiser(recogniser.city.graph, database, paths, seed)
                odometry, scale = ORIGIN, 1 + _SCALE_ERROR * rng.choice((-1, 1))
            else:
                odometry = odometry.then(_as_measured(last.pose.to(frame.pose), scale, rng))
            last = frame
            if query is None:
                yield frame, view, None, None
                continue
            localiser.track(frame.path_view, ORIGIN, odometry)
            seen = localiser.see(query, odometry) if localiser.wants_query else None
            matches = (seen or database.observe(query)).poses
            yield frame, view, localiser.estimate(odometry), matches[0] if len(matches) else None


def _described(
    recogniser: Recogniser, frame: Frame
) -> tuple[Frame, np.ndarray | None, Query | None]:
    """The frame, the view that the recogniser takes, and its query unless it shows nothing."""
    view = frame.rectified if isinstance(recogniser, KeyframeRecogniser) else frame.view
    query = None if view is None or picture_fault(frame.view) else recogniser.describe(view)
    return frame, view, query


def _as_measured(motion: Pose, scale: float, rng: np.random.Generator) -> Pose:
    """A motion as wheels with a wrong scale and some noise would report it."""
    root_m = math.sqrt(motion.length_m)
    turn_rad = math.hypot(_VEER_RAD * root_m, _TURN_RAD * math.sqrt(abs(motion.yaw_rad)))
    means = scale * motion.x_m, scale * motion.y_m, motion.yaw_rad
    return Pose(*rng.normal(means, (_LENGTH_M * root_m, _LENGTH_M * root_m / 2, turn_rad)).tolist())
