"""A particle filter over a robot's pose, from its views, its odometry and any GPS fixes."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from citynav.city.corridors import Corridors
from citynav.city.graph import StreetGraph
from citynav.perception.database import RIVAL_M, Observation, PlaceDatabase, Query
from citynav.robot.odometry import ORIGIN, ROUGH_ERROR_M, Estimate, Pose

_COUNT = 400
# Standard deviations after one metre or one radian, which grow with the square root.
# That across is wide since a camera may point several degrees off the way that the robot goes.
_ALONG_M, _ACROSS_M, _VEER_RAD, _TURN_RAD = 0.25, 0.5, 0.02, 0.07
_SCALE_SPREAD, _SCALE_LASTS_M = 0.1, 200.0
_MODE_M, _MODE_VOTERS = 12.0, 24
MOST_ERROR_M = 10.0  # the standard deviation beyond which a position from the camera is no use
_FOUND, _LOST = 0.97, 0.5  # chances of the likeliest neighbourhood
_WORTH_TESTING = 0.3
_MOST_YAW_ERROR_RAD = 0.5
_FLOOR_RAD = 0.04

_PROPOSED, _PARTICLES_A_MATCH = 16, 8
_SAME_WAY = 0.9  # the cosine between two headings
# The log-likelihood of recent views alone, so that GPS cannot vouch for a meaningless picture.
_SUPPORT_RANGE, _FOUND_SUPPORT, _LOST_SUPPORT = (-3.0, 7.0), -0.5, -2.0
_NOVELTY, _NOVELTY_M = 0.35, 8.0  # at which a view is wholly new evidence
_LEAST_NOVELTY = 0.2  # as a share of that
_NEW_VIEW_M, _NEW_VIEW_RAD = 2.5, 0.4  # the least motion after which it can be, among keyframes
_CARRIED = 1e-4  # the chance, at each new view, of being anywhere at all
_CUT_SIMILARITY, _CUT_M, _CUT_RAD, _CUT_CARRIED = 0.5, 1.5, 0.15, 0.5
_CUT_MARGIN = 0.1  # above chance, from which a view is clearly of the expected place
_LANE_M = 3.0  # how far from a centre line robots usually keep
_USUAL_IN_LANE = 0.22  # the mean likelihood of particles that a long step has spread out
_MOST_OFF_LANE = 3.0  # the log-likelihood that being further off can take from a pose

_FIX_PARTICLES, _FIX_OUTLIERS, _FIX_CARRIED = 128, 0.3, 1e-4
_FIX_GATE = 5.0  # standard deviations, beyond which a camera that knows its place overrules GPS
_FIXES_A_PLACE, _FIX_SPACING_M = 3, 1.0
_SUGGESTED = 0.7
_STREET_M2_A_NODE = 200.0
_UNMEASURED_M_S, _UNMEASURED_RAD_S = 1.5, 0.3


class Mode(NamedTuple):
    """The likeliest neighbourhood."""

    pose: Pose
    covariance: np.ndarray  # [3, 3], of x, y and yaw
    chance: float


class Particles:
    """`poses` are `[P, 3]`. Their `chances` `[P]` and `elsewhere` add up to one."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.poses, self.chances, self.elsewhere = np.empty((0, 3)), np.empty(0), 1.0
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

    def scatter(self, spread_m: float, spread_rad: float) -> None:
        """For motion that nothing measured."""
        self.poses += self._rng.normal(0, (spread_m, spread_m, spread_rad), self.poses.shape)

    def doubt(self, chance: float) -> None:
        """With that chance the robot has been put down anywhere."""
        self.chances *= 1 - chance
        self.elsewhere = 1 - self.chances.sum()

    def propose(self, poses: np.ndarray, share: float) -> None:
        """Further `poses` `[M, 3]` together take that `share` of the chance of elsewhere."""
        count, chance = len(poses), self.elsewhere * share
        self.poses = np.concatenate([self.poses, poses])
        self.chances = np.concatenate([self.chances, np.full(count, chance / max(count, 1))])
        self._scales = np.concatenate([self._scales, self._rng.normal(1, _SCALE_SPREAD, count)])
        self.elsewhere -= chance

    def weigh(self, likelihoods: np.ndarray) -> None:
        """By evidence `[P]`, for which elsewhere has a likelihood of one."""
        self.chances = self.chances * likelihoods
        total = self.chances.sum() + self.elsewhere
        self.chances /= total
        self.elsewhere /= total
        self._resample()

    def mode(self) -> Mode | None:
        if not self.chances.sum() > 0:
            return None
        places_m = self.poses[:, 0] + 1j * self.poses[:, 1]
        marks = (np.arange(_MODE_VOTERS) + 0.5) / _MODE_VOTERS * self.chances.sum()
        voters_m = places_m[self.chances.cumsum().searchsorted(marks)]
        middle_m = voters_m[((abs(voters_m[:, None] - places_m) < _MODE_M) @ self.chances).argmax()]
        inside = abs(places_m - middle_m) < 2 * _MODE_M
        poses, chances = self.poses[inside], self.chances[inside]
        mean = np.average(poses, axis=0, weights=chances)
        mean[2] = np.angle(chances @ np.exp(1j * poses[:, 2]))
        errors = poses - mean
        errors[:, 2] = (errors[:, 2] + math.pi) % math.tau - math.pi
        covariance = (errors.T * chances) @ errors / chances.sum()
        return Mode(Pose(*mean.tolist()), covariance, float(chances.sum()))

    def _resample(self) -> None:
        """By the square root of the chances, so that unlikely rivals outlive a misleading view."""
        shares = np.sqrt(self.chances)
        if not (total := self.chances.sum()) > 0:
            return
        marks = (np.arange(_COUNT) + self._rng.random()) / _COUNT * shares.sum()
        drawn = shares.cumsum().searchsorted(marks).clip(max=len(shares) - 1)
        self.poses, self._scales = self.poses[drawn], self._scales[drawn]
        self.chances = shares[drawn] * (total / shares[drawn].sum())


class ParticleFilter:
    """Each reading comes with the `odometry` of its moment, in any frame that does not jump."""

    def __init__(self, graph: StreetGraph, database: PlaceDatabase, seed: int = 0) -> None:
        self._graph, self._database, self._rng = graph, database, np.random.default_rng(seed)
        self._corridors = Corridors(graph, np.arange(len(graph))) if len(graph.edges) else None
        self._particles = Particles(self._rng)
        self._odometry = ORIGIN  # at which the particles stand
        self._estimate: Estimate | None = None
        self._last_view: tuple[np.ndarray, Pose] | None = None
        self._counted_view: tuple[np.ndarray, Pose] | None = None
        self._counted_fixes: deque[tuple[np.ndarray, Pose]] = deque(maxlen=_FIXES_A_PLACE)
        self._floor_m, self._recognition = ROUGH_ERROR_M, 0.0
        self._last_sure: tuple[Pose, Pose] | None = None  # and the odometry then
        self._support, self._unmeasured_m = 0.0, 0.0
        self.overruled_fixes = 0

    @property
    def recognises(self) -> bool:
        """Whether the last few views bear the estimate out."""
        return self._recognition > 0.5

    def estimate(self, odometry: Pose) -> Estimate | None:
        """None while it is lost."""
        if self._estimate is None:
            return None
        return self._estimate._replace(pose=self._estimate.pose.then(self._odometry.to(odometry)))

    def likeliest(self, odometry: Pose) -> Pose | None:
        """A pose that is worth testing, though the filter may not be sure of it."""
        mode = self._particles.mode()
        if mode and mode.chance > _WORTH_TESTING:
            return mode.pose.then(self._odometry.to(odometry))
        return None

    def see(self, query: Query, odometry: Pose) -> Observation | None:
        """A view counts by how new it is, so that a robot grows no surer by staring.

        Gives what the database said, unless the view was too like the last to be looked up.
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
        mode = self._particles.mode() if query.patches is not None else None
        observation = self._database.observe(query, np.array(mode.pose) if mode else None)
        self._weigh_view(observation, trust)
        return observation

    def fix(self, xy_m: np.ndarray, error_m: float, odometry: Pose) -> None:
        """A position `[2]` with that standard deviation."""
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
        area_m2 = max(_STREET_M2_A_NODE * len(self._graph), 1000 * variance_m2)
        likelihoods = _FIX_OUTLIERS + (1 - _FIX_OUTLIERS) * area_m2 * density
        places_m = self._rng.normal(xy_m, error_m, (_FIX_PARTICLES, 2))
        yaws_rad = self._rng.uniform(-math.pi, math.pi, _FIX_PARTICLES)
        particles.propose(np.column_stack([places_m, yaws_rad]), 1 - _FIX_OUTLIERS)
        particles.weigh(np.concatenate([likelihoods, np.ones(_FIX_PARTICLES)]))
        self._floor_m = ROUGH_ERROR_M if self.recognises else error_m
        self._conclude()

    def suggest(self, told: Estimate, odometry: Pose, chance: float = _SUGGESTED) -> None:
        """The robot is there with that `chance`, and the next view counts in full."""
        self._move(odometry)
        particles, spread = self._particles, np.square(self._database.calibration.spread) / 4
        particles.doubt(chance)
        covariance = told.covariance + np.diag(spread)
        poses = self._rng.multivariate_normal(
            told.pose, covariance, _FIX_PARTICLES, check_valid="ignore"
        )
        particles.propose(poses, chance)
        self._counted_view, self._last_sure = None, (told.pose, odometry)
        self._estimate, self._support = None, 0.0

    def restart(self, last: Estimate, odometry: Pose, is_sure: bool) -> None:
        """From where the robot was on a taught path."""
        self._particles, self._last_view = Particles(self._rng), None
        self._counted_fixes.clear()
        self.suggest(last, odometry, 1 - _CARRIED if is_sure else _CUT_CARRIED)
        self._support, self._recognition = _SUPPORT_RANGE[0] * (not is_sure), float(is_sure)
        self._conclude()

    def drift(self, seconds: float) -> None:
        """That long has passed with no odometry, and the robot may have moved."""
        root_s = math.sqrt(seconds)
        self._unmeasured_m += _UNMEASURED_M_S * seconds
        self._particles.scatter(_UNMEASURED_M_S * root_s, _UNMEASURED_RAD_S * root_s)

    def _repeats_fixes(self, xy_m: np.ndarray, error_m: float, odometry: Pose) -> bool:
        """A robot that stands learns nothing from more of the same."""
        is_same = [
            at.to(odometry).length_m < _FIX_SPACING_M
            and math.dist(earlier_m, xy_m) < _FIX_GATE * error_m
            for earlier_m, at in self._counted_fixes
        ]
        if sum(is_same) == _FIXES_A_PLACE:
            return True
        self._counted_fixes.append((xy_m, odometry))
        return False

    def _novelty(self, query: Query, odometry: Pose) -> float:
        """From 0 to 1: how far a view is new evidence, beside the last one that counted."""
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

        One that still looks like the place is none: something may have moved out of the way.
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
            matches.repeat(_PARTICLES_A_MATCH, axis=0), database.calibration.spread
        )
        particles.propose(proposed, trust * min(len(matches) / database.distinct_views, 1) / 2)

        scores = observation.scores_at(particles.poses)
        support = observation.log_likelihoods(scores)
        evidence = observation.log_likelihoods(scores, self._bars(observation))
        shares = particles.chances / particles.chances.sum()
        weights = shares * np.exp(trust * support)
        self._support = np.clip(self._support + math.log(weights.sum()), *_SUPPORT_RANGE)
        borne_out = weights[support > 0].sum() / weights.sum()
        self._recognition += trust / 2 * (borne_out - self._recognition)
        particles.weigh((np.exp(evidence) * self._lane_likelihoods(shares)) ** trust)
        if self.recognises:
            self._floor_m = ROUGH_ERROR_M
        self._conclude()

    def _lane_likelihoods(self, shares: np.ndarray) -> np.ndarray:
        """Robots keep near the recorded track.

        Elsewhere pays nothing for that, so neither do the particles for their usual spread.
        """
        if not self._corridors:
            return np.ones(len(shares))
        aside_m = self._corridors.footing(self._particles.poses[:, :2]).aside_m
        likelihoods = np.exp(-np.minimum((aside_m / _LANE_M) ** 2 / 2, _MOST_OFF_LANE))
        return likelihoods / max(shares @ likelihoods, _USUAL_IN_LANE)

    def _bars(self, observation: Observation) -> np.ndarray:
        """For each particle, the score from which a view speaks for it.

        Streets look alike. So to be found anew, a place must stand out even from its best rivals.
        """
        poses = self._particles.poses
        bars = np.full(len(poses), observation.rival_score())
        if self._last_sure:
            pose, odometry = self._last_sure
            if (since := odometry.to(self._odometry)).length_m < RIVAL_M:
                expected = pose.then(since)
                is_near = np.linalg.norm(poses[:, :2] - expected[:2], axis=1) < RIVAL_M
                is_near &= np.cos(poses[:, 2] - expected.yaw_rad) > _SAME_WAY
                bars[is_near] = observation.usual
        return bars

    def _conclude(self) -> None:
        chance, support = (_LOST, _LOST_SUPPORT) if self._estimate else (_FOUND, _FOUND_SUPPORT)
        mode, self._estimate = self._particles.mode(), None
        if mode is None or mode.chance < chance or self._support < support:
            return
        floor = np.diag([self._floor_m**2, self._floor_m**2, _FLOOR_RAD**2])
        found = Estimate(mode.pose, mode.covariance + floor)
        has_heading = math.sqrt(found.covariance[2, 2]) < _MOST_YAW_ERROR_RAD
        if has_heading and found.error_m < MOST_ERROR_M:
            self._estimate, self._last_sure = found, (found.pose, self._odometry)
