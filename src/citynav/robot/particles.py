"""A particle filter over a robot's pose, from its views, its odometry and any GPS fixes."""

import math
from collections import deque

import numpy as np

from citynav.city.geodesy import as_complex, wrap_rad
from citynav.city.graph import StreetGraph
from citynav.city.view_synthesis import Corridors
from citynav.perception.database import RIVAL_M, Observation, PlaceDatabase, Query
from citynav.robot.odometry import ORIGIN, ROUGH_ERROR_M, Estimate, Pose

_COUNT = 400
# Standard deviations after one metre or one radian, which grow with the square root.
# The one across is wide, since a camera may point several degrees off the way that the robot goes.
_ALONG_M, _ACROSS_M, _VEER_RAD, _TURN_RAD = 0.25, 0.5, 0.02, 0.07
_SCALE_SPREAD, _SCALE_LASTS_M = 0.1, 200.0
_MODE_M, _MODE_VOTERS = 12.0, 24
_MOST_ERROR_M = 10.0  # the standard deviation beyond which the filter is lost
_FOUND, _LOST = 0.97, 0.5  # probabilities of the likeliest neighbourhood
_WORTH_TESTING = 0.3
_MOST_YAW_ERROR_RAD = 0.5
_FLOOR_RAD = 0.04

_PROPOSED, _PARTICLES_PER_MATCH = 16, 8
_SAME_WAY = 0.9  # the cosine between two headings
# The log-likelihood of recent views alone, so that GPS cannot vouch for a meaningless picture.
_SUPPORT_RANGE, _FOUND_SUPPORT, _LOST_SUPPORT = (-3.0, 7.0), -0.5, -2.0
_NOVELTY, _NOVELTY_M = 0.35, 8.0  # at which a view is wholly new evidence
_LEAST_NOVELTY = 0.2  # as a share of that
_NEW_VIEW_M, _NEW_VIEW_RAD = 2.5, 0.4  # the least motion for a wholly new view, among keyframes
_CARRIED = 1e-4  # the probability, at each new view, of being anywhere at all
_CUT_SIMILARITY, _CUT_M, _CUT_RAD, _CUT_CARRIED = 0.5, 1.5, 0.15, 0.5
_CUT_MARGIN = 0.1  # above chance, from which a view is clearly of the expected place
_LANE_M = 3.0  # how far from a centre line robots usually keep
_USUAL_IN_LANE = 0.22  # the mean likelihood of particles that a long step has spread out
_MOST_OFF_LANE = 3.0  # the log-likelihood that being further off can take from a pose

_FIX_PARTICLES, _FIX_OUTLIERS, _FIX_CARRIED = 128, 0.3, 1e-4
_FIX_GATE = 5.0  # standard deviations, beyond which a camera that knows its place overrules GPS
_FIXES_PER_PLACE, _FIX_SPACING_M = 3, 1.0
_SUGGESTED = 0.7
_STREET_M2_PER_NODE = 200.0
_UNMEASURED_M_S, _UNMEASURED_RAD_S = 1.5, 0.3


class _Particles:
    """Poses `[P, 3]`. Their `weights` `[P]` and the probability of `elsewhere` add up to one."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.poses, self.weights, self.elsewhere = np.empty((0, 3)), np.empty(0), 1.0
        self._scales = np.empty(0)  # true metres for one of the odometry's

    def move(self, motion: Pose) -> None:
        length_m, count = motion.length_m, len(self.poses)
        along, across, turn, scale = self._rng.standard_normal((4, count))
        kept = math.exp(-length_m / _SCALE_LASTS_M)
        self._scales = 1 + kept * (self._scales - 1)
        self._scales += _SCALE_SPREAD * math.sqrt(1 - kept**2) * scale
        offset_m = self._scales * complex(motion.x_m, motion.y_m)
        offset_m += math.sqrt(length_m) * (_ALONG_M * along + 1j * _ACROSS_M * across)
        offset_m *= np.exp(1j * self.poses[:, 2])
        spread_rad = math.sqrt(_VEER_RAD**2 * length_m + _TURN_RAD**2 * abs(motion.yaw_rad))
        self.poses += np.column_stack(
            [offset_m.real, offset_m.imag, motion.yaw_rad + spread_rad * turn]
        )

    def doubt(self, probability: float) -> None:
        """Allows, with that probability, for the robot having been carried anywhere."""
        self.weights *= 1 - probability
        self.elsewhere = 1 - self.weights.sum()

    def propose(self, poses: np.ndarray, share: float) -> None:
        """Adds `poses` `[M, 3]`, which take that `share` of the probability of elsewhere."""
        count, probability = len(poses), self.elsewhere * share
        self.poses = np.concatenate([self.poses, poses])
        self.weights = np.concatenate([self.weights, np.full(count, probability / max(count, 1))])
        self._scales = np.concatenate([self._scales, self._rng.normal(1, _SCALE_SPREAD, count)])
        self.elsewhere -= probability

    def weigh(self, likelihoods: np.ndarray) -> None:
        """Multiplies by `likelihoods` `[P]`, relative to that of elsewhere, and resamples."""
        self.weights = self.weights * likelihoods
        total = self.weights.sum() + self.elsewhere
        self.weights /= total
        self.elsewhere /= total
        self._resample()

    def mode(self) -> tuple[Estimate | None, float]:
        """The likeliest neighbourhood, and its probability."""
        if not self.weights.sum() > 0:
            return None, 0.0
        places_m = as_complex(self.poses)
        marks = (np.arange(_MODE_VOTERS) + 0.5) / _MODE_VOTERS * self.weights.sum()
        voters_m = places_m[self.weights.cumsum().searchsorted(marks)]
        middle_m = voters_m[((abs(voters_m[:, None] - places_m) < _MODE_M) @ self.weights).argmax()]
        inside = abs(places_m - middle_m) < 2 * _MODE_M
        poses, weights = self.poses[inside], self.weights[inside]
        mean = np.average(poses, axis=0, weights=weights)
        mean[2] = np.angle(weights @ np.exp(1j * poses[:, 2]))
        errors = poses - mean
        errors[:, 2] = wrap_rad(errors[:, 2])
        covariance = (errors.T * weights) @ errors / weights.sum()
        return Estimate(Pose(*mean.tolist()), covariance), float(weights.sum())

    def _resample(self) -> None:
        """Draws by the weights' square roots, so that unlikely rivals outlive a misleading view."""
        shares = np.sqrt(self.weights)
        if not (total := self.weights.sum()) > 0:
            return
        marks = (np.arange(_COUNT) + self._rng.random()) / _COUNT * shares.sum()
        drawn = shares.cumsum().searchsorted(marks).clip(max=len(shares) - 1)
        self.poses, self._scales = self.poses[drawn], self._scales[drawn]
        self.weights = shares[drawn] * (total / shares[drawn].sum())


class ParticleFilter:
    """Each reading comes with the `odometry` of its moment, in any frame that does not jump."""

    def __init__(self, graph: StreetGraph, database: PlaceDatabase, seed: int = 0) -> None:
        self._graph, self._database, self._rng = graph, database, np.random.default_rng(seed)
        self._corridors = Corridors(graph, np.arange(len(graph))) if len(graph.edges) else None
        self._particles = _Particles(self._rng)
        self._odometry = ORIGIN  # at which the particles stand
        self._estimate: Estimate | None = None
        self._last_view: tuple[np.ndarray, Pose] | None = None
        self._counted_view: tuple[np.ndarray, Pose] | None = None
        self._counted_fixes: deque[tuple[np.ndarray, Pose]] = deque(maxlen=_FIXES_PER_PLACE)
        self._floor_m, self._recognition = ROUGH_ERROR_M, 0.0
        self._last_sure: tuple[Pose, Pose] | None = None  # and the odometry then
        self._support, self._unmeasured_m = 0.0, 0.0
        self.overruled_fixes = 0

    @property
    def recognises(self) -> bool:
        """Whether the last few views agree with the estimate."""
        return self._recognition > 0.5

    def estimate(self, odometry: Pose) -> Estimate | None:
        """The camera's pose, or None while the filter is lost."""
        return self._estimate and self._estimate.then(self._odometry.to(odometry))

    def likeliest(self, odometry: Pose) -> Pose | None:
        """A pose that is worth testing, though the filter may not be sure of it."""
        mode, probability = self._particles.mode()
        if mode and probability > _WORTH_TESTING:
            return mode.pose.then(self._odometry.to(odometry))
        return None

    def see(self, query: Query, odometry: Pose) -> Observation | None:
        """Weighs the particles by a view, as far as it differs from the last that counted.

        Returns the database's matches, or None if the view was too like the last to look up.
        """
        is_cut = self._is_cut(query, odometry)
        trust = 1.0 if is_cut else self._novelty(query, odometry)
        self._last_view = query.descriptor, odometry
        if trust < _LEAST_NOVELTY:
            return None
        self._counted_view, self._unmeasured_m = self._last_view, 0.0
        self._move(odometry)
        self._particles.doubt(_CUT_CARRIED if is_cut else _CARRIED * trust)
        if is_cut:
            self._counted_fixes.clear()
            self._estimate, self._support = None, _SUPPORT_RANGE[0]
        mode = self._particles.mode()[0] if query.patches is not None else None
        observation = self._database.observe(query, np.array(mode.pose) if mode else None)
        self._weigh_view(observation, trust)
        return observation

    def fix(self, xy_m: np.ndarray, error_m: float, odometry: Pose) -> None:
        """Weighs the particles by a position `[2]` with that standard deviation."""
        error_m, known = max(error_m, 1.0), self.estimate(odometry)
        if known and self.recognises:
            gate_m = _FIX_GATE * math.hypot(error_m, known.error_m)
            if math.dist(known.pose[:2], xy_m) > gate_m:
                self.overruled_fixes += 1
                return
        if self._repeats_fixes(xy_m, error_m, odometry):
            return
        self._move(odometry)
        particles = self._particles
        particles.doubt(_FIX_CARRIED)
        # A receiver's error lasts, so that each fix says less than it claims.
        variance_m2 = (2 * error_m) ** 2
        squares_m2 = ((particles.poses[:, :2] - xy_m) ** 2).sum(axis=1)
        density = np.exp(-squares_m2 / (2 * variance_m2)) / (math.tau * variance_m2)
        area_m2 = max(_STREET_M2_PER_NODE * len(self._graph), 1000 * variance_m2)
        likelihoods = _FIX_OUTLIERS + (1 - _FIX_OUTLIERS) * area_m2 * density
        places_m = self._rng.normal(xy_m, error_m, (_FIX_PARTICLES, 2))
        yaws_rad = self._rng.uniform(-math.pi, math.pi, _FIX_PARTICLES)
        particles.propose(np.column_stack([places_m, yaws_rad]), 1 - _FIX_OUTLIERS)
        particles.weigh(np.concatenate([likelihoods, np.ones(_FIX_PARTICLES)]))
        self._floor_m = ROUGH_ERROR_M if self.recognises else error_m
        self._conclude()

    def suggest(self, hint: Estimate, odometry: Pose, probability: float = _SUGGESTED) -> None:
        """Puts the robot there with that `probability`. The next view counts in full."""
        self._move(odometry)
        particles, spread = self._particles, np.square(self._database.calibration.spread) / 4
        particles.doubt(probability)
        covariance = hint.covariance + np.diag(spread)
        poses = self._rng.multivariate_normal(
            hint.pose, covariance, _FIX_PARTICLES, check_valid="ignore"
        )
        particles.propose(poses, probability)
        self._counted_view, self._last_sure = None, (hint.pose, odometry)
        self._estimate, self._support = None, 0.0

    def restart(self, last: Estimate, odometry: Pose, is_sure: bool) -> None:
        """Starts again from the pose at which the robot left a taught path."""
        self._particles, self._last_view = _Particles(self._rng), None
        self._counted_fixes.clear()
        self.suggest(last, odometry, 1 - _CARRIED if is_sure else _CUT_CARRIED)
        self._support, self._recognition = _SUPPORT_RANGE[0] * (not is_sure), float(is_sure)
        self._conclude()

    def drift(self, seconds: float) -> None:
        """Spreads the particles after a time with no odometry, as the robot may have moved."""
        self._unmeasured_m += _UNMEASURED_M_S * seconds
        spread = math.sqrt(seconds) * np.array(
            [_UNMEASURED_M_S, _UNMEASURED_M_S, _UNMEASURED_RAD_S]
        )
        self._particles.poses += self._rng.normal(0, spread, self._particles.poses.shape)

    def _repeats_fixes(self, xy_m: np.ndarray, error_m: float, odometry: Pose) -> bool:
        """Whether enough fixes like this one have counted since the robot last moved."""
        is_same = [
            at.to(odometry).length_m < _FIX_SPACING_M
            and math.dist(earlier_m, xy_m) < _FIX_GATE * error_m
            for earlier_m, at in self._counted_fixes
        ]
        if sum(is_same) == _FIXES_PER_PLACE:
            return True
        self._counted_fixes.append((xy_m, odometry))
        return False

    def _novelty(self, query: Query, odometry: Pose) -> float:
        """How much new evidence a view holds, from 0 to 1, beside the last one that counted."""
        if self._counted_view is None:
            return 1.0
        counted, counted_at = self._counted_view
        motion, change = counted_at.to(odometry), (1 - counted @ query.descriptor) / _NOVELTY
        if query.patches is not None:  # a camera's noise alone changes VLAD much
            moved = (motion.length_m + self._unmeasured_m) / _NEW_VIEW_M
            change = min(change, moved + abs(motion.yaw_rad) / _NEW_VIEW_RAD)
        return min(max(change, motion.length_m / _NOVELTY_M), 1.0)

    def _is_cut(self, query: Query, odometry: Pose) -> bool:
        """Whether the view has changed by far more than the robot's motion explains.

        It is no cut if it still matches the place, since something may have moved out of the way.
        """
        if self._last_view is None:
            return False
        last, last_at = self._last_view
        motion = last_at.to(odometry)
        is_small = motion.length_m < _CUT_M and abs(motion.yaw_rad) < _CUT_RAD
        if not is_small or last @ query.descriptor >= _CUT_SIMILARITY:
            return False
        if known := self.estimate(odometry):
            observation = self._database.observe(query, np.array(known.pose))
            score = observation.scores_at(np.array([known.pose]))
            return not observation.log_likelihoods(score - _CUT_MARGIN)[0] > 0
        return True

    def _move(self, odometry: Pose) -> None:
        self._particles.move(self._odometry.to(odometry))
        self._estimate, self._odometry = self.estimate(odometry), odometry

    def _weigh_view(self, observation: Observation, trust: float) -> None:
        particles, database = self._particles, self._database
        matches = observation.poses[:_PROPOSED]
        proposed = self._rng.normal(
            matches.repeat(_PARTICLES_PER_MATCH, axis=0), database.calibration.spread
        )
        particles.propose(proposed, trust * min(len(matches) / database.distinct_views, 1) / 2)

        scores = observation.scores_at(particles.poses)
        support = observation.log_likelihoods(scores)
        evidence = observation.log_likelihoods(scores, self._thresholds(observation))
        shares = particles.weights / particles.weights.sum()
        posterior = shares * np.exp(trust * support)
        self._support = np.clip(self._support + math.log(posterior.sum()), *_SUPPORT_RANGE)
        borne_out = posterior[support > 0].sum() / posterior.sum()
        self._recognition += trust / 2 * (borne_out - self._recognition)
        particles.weigh((np.exp(evidence) * self._lane_likelihoods(shares)) ** trust)
        if self.recognises:
            self._floor_m = ROUGH_ERROR_M
        self._conclude()

    def _lane_likelihoods(self, shares: np.ndarray) -> np.ndarray:
        """Likelihoods `[P]` that favour particles near the recorded track.

        They are relative to the particles' usual spread, since elsewhere has no such penalty.
        """
        if not self._corridors:
            return np.ones(len(shares))
        aside_m = self._corridors.footing(self._particles.poses[:, :2]).aside_m
        likelihoods = np.exp(-np.minimum((aside_m / _LANE_M) ** 2 / 2, _MOST_OFF_LANE))
        return likelihoods / max(shares @ likelihoods, _USUAL_IN_LANE)

    def _thresholds(self, observation: Observation) -> np.ndarray:
        """The score `[P]` above which a view counts in each particle's favour.

        Streets look alike, so a place that is found anew must also beat its best rivals.
        """
        poses = self._particles.poses
        thresholds = np.full(len(poses), observation.rival_score())
        if self._last_sure:
            pose, odometry = self._last_sure
            if (since := odometry.to(self._odometry)).length_m < RIVAL_M:
                expected = pose.then(since)
                is_near = np.linalg.norm(poses[:, :2] - expected[:2], axis=1) < RIVAL_M
                is_near &= np.cos(poses[:, 2] - expected.yaw_rad) > _SAME_WAY
                thresholds[is_near] = observation.usual
        return thresholds

    def _conclude(self) -> None:
        least, support = (_LOST, _LOST_SUPPORT) if self._estimate else (_FOUND, _FOUND_SUPPORT)
        (mode, probability), self._estimate = self._particles.mode(), None
        if mode is None or probability < least or self._support < support:
            return
        floor = np.diag([self._floor_m**2, self._floor_m**2, _FLOOR_RAD**2])
        found = Estimate(mode.pose, mode.covariance + floor)
        has_heading = math.sqrt(found.covariance[2, 2]) < _MOST_YAW_ERROR_RAD
        if has_heading and found.error_m < _MOST_ERROR_M:
            self._estimate, self._last_sure = found, (found.pose, self._odometry)
