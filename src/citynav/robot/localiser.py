"""Where a robot is: to centimetres on a taught path, and to metres by place recognition."""

import math
from enum import Enum, auto
from itertools import cycle

import numpy as np
from scipy.spatial import KDTree

from citynav.city.geodesy import between, compose
from citynav.city.graph import StreetGraph
from citynav.city.paths.registration import (
    LEAST_POINTS,
    PITCH,
    Match,
    View,
    register,
    search,
    shift_between,
)
from citynav.city.paths.store import TaughtPaths
from citynav.perception.database import Observation, PlaceDatabase, Query
from citynav.robot.odometry import ORIGIN, Estimate, Pose
from citynav.robot.particles import ParticleFilter

_M_PER_RAD = 3.0  # the distance that a radian counts as, in choosing a keyframe
_REACH_M, _SAME_PASS = 2.0, 20  # of a keyframe, and in keyframes
# Standard deviations after a metre: along, across and of the heading; and after a radian.
_BY_WHEELS, _TURN_RAD = np.array([0.04, 0.03, 0.01]), 0.04
_BLIND = np.array([0.15, 0.15, 0.02])  # the same, where a keyframe should have matched
_PER_VIEW = np.array([0.01, 0.01, 0.003])  # added for each view, so that standing adds no certainty
_OTHER_PASS, _UNKNOWN = np.array([0.4, 0.4, 0.05]), np.array([1.0, 1.0, 0.2])
_FLOOR = np.array([0.04, 0.04, 0.01])  # the errors that views share
_GATE, _MOST_ERROR_M = 25.0, 1.5
_SEARCH_M, _SEARCH_COS, _SEARCHED, _COMPARED = 8.0, 0.75, 3, 40
_FIRM_INLIERS, _FIRM_SHARE = 18, 0.33
_STRONG_SHARE, _BETTER, _RIVALS = 0.5, 1.3, (4, -4, 9, -9, 14, -14)
_RIVAL_M = 1.2
_CUT_LIKENESS, _CUT_RAD, _CUT_M = 0.25, 0.05, 0.3
_STRANGE_VIEWS = 5
_STANDING_M, _STANDING_MISSES = 0.1, 3  # of where it last matched
# With such an error, it may turn so far without a match: past keyframes, and where there are none.
_UNSURE_M, _MISSED_RAD, _UNSEEN_RAD = 0.25, 1.2, 4.0


class Sighting(Enum):
    MATCHED = auto()
    UNSEEN = auto()  # no keyframe faces that way
    MISSED = auto()
    CUT = auto()  # it has changed by more than the motion explains, as if the robot was carried


class PathTracker:
    """A Kalman filter over the base's pose, which registers each view with the nearest keyframe."""

    def __init__(self, paths: TaughtPaths) -> None:
        self._paths, self._cameras = paths, compose(paths.poses, paths.mounts)
        self._tree = KDTree(_facing(self._cameras))
        self._is_usable = np.r_[paths.point_counts >= 2 * LEAST_POINTS, False]
        self._pose: np.ndarray | None = None
        self._covariance, self._odometry = np.eye(3), ORIGIN
        self._keyframe, self._was_gated, self._rivals = 0, False, cycle(_RIVALS)
        self._attitude = np.zeros(
            3
        )  # the camera's height, and its pitch and roll beyond the mount's
        self._last_view: View | None = None
        self._matched_at, self._misses, self._unsure_turns = ORIGIN, 0, 0.0

    def estimate(self, odometry: Pose) -> Estimate | None:
        """The base's pose, or None unless the tracker has found the path."""
        if self._pose is None:
            return None
        pose = Pose(*self._pose.tolist()).then(self._odometry.to(odometry))
        return Estimate(pose, self._covariance + np.diag(_FLOOR**2))

    def forget(self) -> None:
        self._pose = None

    def acquire(self, view: View, mount: Pose, odometry: Pose, around: Pose) -> bool:
        """Searches for the path near a rough pose of the camera, and says if it was found."""
        ahead_m, left_m, turn_rad = between(np.array(around), self._cameras).T
        is_near = (np.hypot(ahead_m, left_m) < _SEARCH_M) & (np.cos(turn_rad) > _SEARCH_COS)
        near = np.flatnonzero(is_near & self._is_usable[:-1])
        self._odometry = odometry
        return self._adopt_best(near[:: len(near) // _COMPARED + 1].tolist(), view, mount)

    def see(self, view: View, mount: Pose, odometry: Pose) -> Sighting:
        motion, last, self._last_view = self._predict(odometry), self._last_view, view
        assert self._pose is not None and last
        camera = compose(self._pose, np.array(mount))
        candidates = self._candidates(camera)
        for index in candidates:
            reference = self._paths.reference(index)
            guess = np.r_[between(self._cameras[index], camera), self._attitude]
            guess[PITCH] += view.pitch_rad
            match = register(reference, view, guess) or search(
                reference, view, shift_between(reference.view, view)[1]
            )
            if match and self._correct(index, match, view, mount):
                share = match.inliers / len(reference.points)
                if share < _STRONG_SHARE or not motion.length_m:
                    self._seek_better(share, view, mount)
                return Sighting.MATCHED
        if np.diag(self._covariance)[:2].max() > _UNSURE_M**2:
            self._unsure_turns += abs(motion.yaw_rad) / (_MISSED_RAD if candidates else _UNSEEN_RAD)
        if self._unsure_turns > 1:
            return Sighting.CUT
        if candidates:
            return self._miss(motion)
        is_small = abs(motion.yaw_rad) < _CUT_RAD and motion.length_m < _CUT_M
        is_cut = is_small and shift_between(last, view)[0] < _CUT_LIKENESS
        return Sighting.CUT if is_cut else Sighting.UNSEEN

    def _miss(self, motion: Pose) -> Sighting:
        """Notes a failed match. Odometry bridges the gap, unless this spot has matched before."""
        self._spread(_BLIND * math.sqrt(motion.length_m))
        self._misses += self._matched_at.to(self._odometry).effort_m < _STANDING_M
        return Sighting.CUT if self._misses >= _STANDING_MISSES else Sighting.MISSED

    def _adopt_best(
        self, keyframes: list[int], view: View, mount: Pose, least_share: float = _FIRM_SHARE
    ) -> bool:
        """Starts afresh from the keyframe that matches best, if enough of its points do."""
        shifts = {index: shift_between(self._paths.view(index), view) for index in keyframes}
        found = []
        for index in sorted(keyframes, key=lambda index: -shifts[index][0])[:_SEARCHED]:
            if match := search(self._paths.reference(index), view, shifts[index][1]):
                found.append((match.inliers / self._paths.point_counts[index], index, match))
        if not found:
            return False
        share, index, match = max(found, key=lambda each: each[0])
        if share < least_share or match.inliers < _FIRM_INLIERS:
            return False
        camera = compose(self._cameras[index], match.camera[:3])
        self._pose = compose(camera, np.array(mount.to(ORIGIN)))
        self._covariance, self._keyframe, self._last_view = np.diag(_UNKNOWN**2), index, view
        return self._correct(index, match, view, mount)

    def _seek_better(self, share: float, view: View, mount: Pose) -> None:
        """Tries one other keyframe of the pass, and adopts it if it matches clearly better.

        Distant points also match from some metres along the path, so a weak match may be wrong.
        """
        other = self._keyframe + next(self._rivals)
        if not (0 <= other < len(self._paths) and self._is_usable[other]):
            return
        if math.dist(*self._cameras[[self._keyframe, other], :2]) > _RIVAL_M:  # not within a turn
            self._adopt_best([other], view, mount, max(_BETTER * share, _FIRM_SHARE))

    def _candidates(self, camera: np.ndarray) -> list[int]:
        """The nearest keyframe of the pass that matched last, and that of another."""
        near = self._tree.query(_facing(camera), 16, distance_upper_bound=_REACH_M)[1]
        near = near[self._is_usable[near]]
        is_same = abs(near - self._keyframe) <= _SAME_PASS
        first = [*near[is_same][:1], *near[~is_same][:1]]
        # Where passes part, the last one falls behind.
        return [int(each) for each in (first if is_same[:6].any() else first[::-1])]

    def _predict(self, odometry: Pose) -> Pose:
        assert self._pose is not None
        motion, self._odometry = self._odometry.to(odometry), odometry
        before, self._pose = self._pose, compose(self._pose, np.array(motion))
        swing = np.eye(3)
        swing[:2, 2] = before[1] - self._pose[1], self._pose[0] - before[0]
        self._covariance = swing @ self._covariance @ swing.T
        self._spread(np.hypot(_BY_WHEELS * math.sqrt(motion.length_m), _PER_VIEW))
        self._covariance[2, 2] += _TURN_RAD**2 * abs(motion.yaw_rad)
        return motion

    def _spread(self, errors: np.ndarray) -> None:
        """Adds noise with standard deviations `[3]` along the robot, across it and in yaw."""
        assert self._pose is not None
        turn = _rotation(self._pose[2])
        self._covariance = self._covariance + turn @ np.diag(errors**2) @ turn.T

    def _correct(self, index: int, match: Match, view: View, mount: Pose) -> bool:
        """The Kalman update. An outlier is rejected, unless the last match was one too."""
        assert self._pose is not None
        if abs(index - self._keyframe) > _SAME_PASS:
            self._spread(_OTHER_PASS)
        camera, keyframe = compose(self._pose, np.array(mount)), self._cameras[index]
        error = between(np.r_[0, 0, camera[2] - keyframe[2]], match.camera[:3])
        error[:2] = match.camera[:2] - between(keyframe, camera)[:2]
        jacobian = np.eye(3)
        jacobian[:2, 2] = self._pose[1] - camera[1], camera[0] - self._pose[0]
        jacobian = _rotation(keyframe[2]).T @ jacobian
        noise = np.linalg.inv(match.information + 1e-3 * np.eye(3))
        expected = jacobian @ self._covariance @ jacobian.T + noise + np.diag(_FLOOR**2)
        if error @ np.linalg.solve(expected, error) > _GATE:
            if self._was_gated:
                self._spread(_UNKNOWN)
            else:
                self._was_gated = True
                return False
        spread = jacobian @ self._covariance
        gain = np.linalg.solve(spread @ jacobian.T + noise, spread).T
        self._pose, self._covariance = self._pose + gain @ error, self._covariance - gain @ spread
        self._attitude += (match.camera[3:] - (0, view.pitch_rad, 0) - self._attitude) / 3
        self._keyframe, self._was_gated = index, False
        self._matched_at, self._misses, self._unsure_turns = self._odometry, 0, 0.0
        return True


def _facing(poses: np.ndarray) -> np.ndarray:
    yaw_rad = poses[..., 2:]
    return np.concatenate(
        [poses[..., :2], _M_PER_RAD * np.cos(yaw_rad), _M_PER_RAD * np.sin(yaw_rad)], -1
    )


def _rotation(yaw_rad: float) -> np.ndarray:
    cos, sin = math.cos(yaw_rad), math.sin(yaw_rad)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


class Localiser:
    """Joins the path tracker and the particle filter, which takes over away from the paths.

    Give each rectified view to `track`, and while it `wants_query` also describe the view for
    `see`. Each reading comes with the `odometry` of its moment, in a frame that does not jump.
    """

    def __init__(
        self,
        graph: StreetGraph,
        database: PlaceDatabase,
        paths: TaughtPaths | None = None,
        seed: int = 0,
    ) -> None:
        self.filter, self._database = ParticleFilter(graph, database, seed), database
        self._tracker = PathTracker(paths) if paths else None
        self.mount = ORIGIN  # of the described views, whose poses the filter estimates
        self.wants_query, self._strange_views = True, 0

    def estimate(self, odometry: Pose) -> Estimate | None:
        """The base's pose, or None while the robot is lost."""
        if tracked := self.on_path(odometry):
            return tracked
        found = self.filter.estimate(odometry.then(self.mount))
        return found and found.then(self.mount.to(ORIGIN))

    def on_path(self, odometry: Pose) -> Estimate | None:
        return self._tracker.estimate(odometry) if self._tracker else None

    def track(self, view: View, mount: Pose, odometry: Pose) -> None:
        if not (tracker := self._tracker):
            return
        if self.on_path(odometry):
            sighting = tracker.see(view, mount, odometry)
            self.wants_query = sighting == Sighting.MISSED
            self._strange_views *= sighting != Sighting.MATCHED
            tracked, is_cut = self.on_path(odometry), sighting == Sighting.CUT
            if tracked and (is_cut or tracked.error_m > _MOST_ERROR_M):
                self._leave_path(tracked, odometry, is_sure=not is_cut)
        elif rough := self.filter.likeliest(odometry.then(self.mount)):
            camera = rough.then(self.mount.to(mount))
            self.wants_query = not tracker.acquire(view, mount, odometry, camera)

    def see(self, query: Query, odometry: Pose) -> Observation | None:
        """Takes a view, and returns its matches unless it was too like the last to look up.

        On a path, the query only checks that the view is still of the expected place.
        """
        if not (tracked := self.on_path(odometry)):
            return self.filter.see(query, odometry.then(self.mount))
        expected = np.array(tracked.pose.then(self.mount))
        observation = self._database.observe(query, expected)
        is_known = observation.log_likelihoods(observation.scores_at(expected[None]))[0] > 0
        self._strange_views = 0 if is_known else self._strange_views + 1
        if self._strange_views >= _STRANGE_VIEWS:
            self._leave_path(tracked, odometry, is_sure=False)
        return observation

    def fix(self, xy_m: np.ndarray, error_m: float, odometry: Pose) -> None:
        """Takes a position `[2]` with its standard deviation, unless the robot is on a path."""
        if not self.on_path(odometry):
            self.filter.fix(xy_m, error_m, odometry.then(self.mount))

    def suggest(self, hint: Estimate, odometry: Pose) -> None:
        """Takes a pose from the user, which counts once the pictures agree with it."""
        if not self.on_path(odometry):
            self.filter.suggest(hint.then(self.mount), odometry.then(self.mount))

    def _leave_path(self, tracked: Estimate, odometry: Pose, is_sure: bool) -> None:
        assert self._tracker
        self._tracker.forget()
        self.filter.restart(tracked.then(self.mount), odometry.then(self.mount), is_sure)
        self.wants_query, self._strange_views = True, 0
