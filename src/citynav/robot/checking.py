"""How often a robot would have known its place along a recording, without GPS."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from citynav.city.parallel import in_threads
from citynav.perception.database import Query
from citynav.perception.extraction import at_most_threads
from citynav.robot.localiser import Estimate, Localiser
from citynav.robot.odometry import ORIGIN, Pose
from citynav.robot.picture_check import picture_fault
from citynav.robot.recognition import KeyframeRecogniser, Recogniser
from citynav.robot.replay import Frame

# Of the wheels that the track stands in for. The last three are after a metre or a radian.
_SCALE_ERROR, _LENGTH_M, _VEER_RAD, _TURN_RAD = 0.08, 0.1, 0.01, 0.05
EXAMPLES = 3  # of hits, and of misses
_GOLDEN = (5**0.5 - 1) / 2  # the frames with the least multiples of it lie spread out


class Example(NamedTuple):
    view: np.ndarray
    pose: Pose  # by the recording
    match: np.ndarray  # [3], the pose that its best match suggests


@dataclass(frozen=True)
class Check:
    places_m: np.ndarray  # [F, 2], by the recording's own track
    errors_m: np.ndarray  # [F]; NaN where the robot was lost
    retrieved_m: np.ndarray  # [F], the best match's error; NaN where the map has nothing near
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
        """The shares that are placed, lost and wrong add up to one."""
        sure_m = self.errors_m[~self.is_lost]
        mapped_m = self.retrieved_m[~np.isnan(self.retrieved_m)]
        return {
            "frames": len(self.errors_m),
            "median_error_m": float(np.median(sure_m)) if len(sure_m) else None,
            "within_tolerance": float((self.errors_m <= self.tolerance_m).mean()),
            "lost": float(self.is_lost.mean()),
            "sure_and_wrong": float(self.is_wrong.mean()),
            "recall_at_1": float((mapped_m <= self.tolerance_m).mean()) if len(mapped_m) else None,
        }


def check_frames(
    frames: Iterable[Frame], recogniser: Recogniser, tolerance_m: float, seed: int = 0
) -> Check:
    places_m: list[tuple[float, ...]] = []
    errors_m, retrieved_m = [], []
    examples: dict[bool, list[tuple[float, Example]]] = {True: [], False: []}
    for frame, view, estimate, match in _localised(frames, recogniser, seed):
        place_m = frame.pose[:2]
        is_mapped = recogniser.database.places.query(place_m)[0] <= tolerance_m
        off_m = math.inf if match is None else math.dist(match[:2], place_m)
        if is_mapped and view is not None and match is not None:
            drawn = examples[off_m <= tolerance_m]
            drawn.append((len(places_m) * _GOLDEN % 1, Example(view, frame.pose, match)))
            drawn[:] = sorted(drawn, key=lambda each: each[0])[:EXAMPLES]
        places_m.append(place_m)
        errors_m.append(math.dist(estimate.pose[:2], place_m) if estimate else math.nan)
        retrieved_m.append(off_m if is_mapped else math.nan)
    hits, misses = ([example for _, example in examples[is_hit]] for is_hit in (True, False))
    return Check(
        np.array(places_m), np.array(errors_m), np.array(retrieved_m), tolerance_m, hits, misses
    )


def _localised(
    frames: Iterable[Frame], recogniser: Recogniser, seed: int
) -> Iterator[tuple[Frame, np.ndarray | None, Estimate | None, np.ndarray | None]]:
    """Each frame, with its view, the localiser's estimate and the pose of its best match alone.

    Each walk starts lost. Of its track the localiser gets only each step, made noisy.
    """
    rng, database = np.random.default_rng(seed), recogniser.database
    last: Frame | None = None
    with at_most_threads(1):
        for frame, view, query in in_threads(partial(_described, recogniser, f) for f in frames):
            if last is None or frame.walk != last.walk:
                localiser, odometry = Localiser(recogniser.city.graph, database, seed), ORIGIN
                scale = 1 + _SCALE_ERROR * rng.choice((-1, 1))
            else:
                odometry = odometry.then(_as_measured(last.pose.to(frame.pose), scale, rng))
            last = frame
            if query is None:
                yield frame, view, None, None
                continue
            matches = (localiser.see(query, odometry) or database.observe(query)).poses
            yield frame, view, localiser.estimate(odometry), matches[0] if len(matches) else None


def _described(
    recogniser: Recogniser, frame: Frame
) -> tuple[Frame, np.ndarray | None, Query | None]:
    """With the view that the recogniser takes, and its description unless it shows nothing."""
    view = frame.rectified if isinstance(recogniser, KeyframeRecogniser) else frame.view
    return (
        frame,
        view,
        None if view is None or picture_fault(frame.view) else recogniser.describe(view),
    )


def _as_measured(motion: Pose, scale: float, rng: np.random.Generator) -> Pose:
    root_m = math.sqrt(motion.length_m)
    turn_rad = math.hypot(_VEER_RAD * root_m, _TURN_RAD * math.sqrt(abs(motion.yaw_rad)))
    means = scale * motion.x_m, scale * motion.y_m, motion.yaw_rad
    return Pose(*rng.normal(means, (_LENGTH_M * root_m, _LENGTH_M * root_m / 2, turn_rad)).tolist())
