"""The place database: views with known poses, and what they say about where a new one was taken.

This is the one observation model. The robot's particle filter and the mapped agent's graph filter
both weigh their poses by an `Observation`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from torch.nn import functional

from citynav.city.cameras.patches import FOCAL_PX, MOST_COLUMNS, MOST_ROWS, PATCH_PX
from citynav.city.geodesy import yaw_rad_from_bearing
from citynav.perception.features import BEARINGS, DESCRIPTOR_SIZE
from citynav.perception.retrieval import FEW_LISTS, MANY_LISTS, Clusters, PlaceIndex, dot, search

PATCH_SIZE, MOST_PATCHES = 128, MOST_ROWS * MOST_COLUMNS
_MATCHES, _TOLERANCE_PATCHES = 64, 1.9
_ZOOMS = torch.tensor([0.7, 0.84, 1.0, 1.19, 1.41])

_REACH_M = 15.0  # beyond which a reference says nothing about a pose
_LEAST_WEIGHT = 0.3  # of the references around a pose, below which it counts as unseen
_CHANCE_SHARE, _CHANCE_RANKS = 0.003, (24, 256)  # which match is as good as one by chance
RIVAL_M = 30.0  # beyond which a match is of another place
_SEARCHED, _A_PLACE, _VERIFIED, _VERIFIED_EXPECTED = 384, 4, 24, 4  # keyframes
_INLIER_WEIGHT, _LEAST_INLIERS = 0.7, 3.0
_LEAST_VIEWS = 400
_HEADING_ERROR_RAD = 0.45  # wide, since recorded headings err too


class Patches(NamedTuple):
    """The local features of M rectified views."""

    features: np.ndarray  # int8 [M, 266, 128], row by row; zero after a smaller view's last
    grids: np.ndarray  # [M, 2], the rows and the columns of each view


class _Calibration(NamedTuple):
    """How a kind of reference's scores become log-likelihoods."""

    sharpness: tuple[float, float]  # the least and the most, for a unit of score
    least_usual: float  # the score that a view of another place reaches, at least
    margin: float  # over that, from which a score speaks for a pose
    rivals: int  # how many matches of other places may beat one that is found anew
    most_against: float  # the log-likelihood that one view can take from a pose
    turn_rad: float  # from a reference's heading, beyond which it says nothing
    places: int  # how many around a pose are looked at
    spread: tuple[float, float, float]  # of x, y and yaw, around a reference that matches


NODE_VIEWS = _Calibration((20.0, 40.0), 0.22, 0.0, 7, 3.0, math.tau / BEARINGS, 2, (3.0, 3.0, 0.06))
_KEYFRAMES = _Calibration((8.0, 8.0), 0.1, 0.15, 3, 2.0, 1.0, 12, (4.0, 4.0, 0.1))


class Query(NamedTuple):
    """The descriptors of a view that is to be looked up."""

    descriptor: np.ndarray  # float32 [128], of unit length
    patches: np.ndarray | None = None  # float32 [rows, columns, 128], to verify against keyframes


class _References(NamedTuple):
    """M views. Those of place i are rows `start[i]` to `start[i + 1]`."""

    poses: np.ndarray  # [M, 3]: x, y and yaw
    sequence: np.ndarray  # [M]; only views of one visit or one pass are blended
    vectors: np.ndarray  # int8 [M, 128]
    start: np.ndarray


class _Verified(NamedTuple):
    rows: np.ndarray  # ascending
    bonus: np.ndarray  # what verification adds to their scores
    yaw_rad: np.ndarray  # of the query, by each of them


_NONE_VERIFIED = _Verified(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))


class PlaceDatabase:
    """M reference views with known poses. Those of one place are stored next to each other.

    `poses` are `[M, 3]`, `sequence` `[M]` and `vectors` int8 `[M, 128]`. The `clusters` are those
    of `retrieval.cluster`. Keyframes come with their `patches`.
    """

    def __init__(
        self,
        poses: np.ndarray,
        sequence: np.ndarray,
        vectors: np.ndarray,
        clusters: Clusters,
        patches: Patches | None = None,
    ) -> None:
        start = np.flatnonzero(np.r_[True, np.diff(poses[:, :2], axis=0).any(axis=1), True])
        self.references = _References(poses, sequence, vectors, start)
        self.places = KDTree(poses[start[:-1], :2])
        self.calibration = _KEYFRAMES if patches else NODE_VIEWS
        centroids, lists, self._indexed = clusters
        self._index = PlaceIndex.of(centroids, lists, vectors[self._indexed])
        self._patches = patches
        # A few keyframes span few axes, along which any picture would resemble one of them.
        self._reliance = min(len(poses) / DESCRIPTOR_SIZE, 1) ** 0.5 if patches else 1.0
        # How many views share the prior. A robot may well be outside a small map of keyframes.
        self.distinct_views = max(len(poses), _LEAST_VIEWS) if patches else (sequence == 0).sum()

    @classmethod
    def of_nodes(cls, xy_m: np.ndarray, table: np.ndarray, clusters: Clusters) -> "PlaceDatabase":
        """Build the database from `table` `[L, N, 32, 128]` of L visits, zero where unseen."""
        seen = np.asarray(table.any(axis=-1))
        node, visit, bearing = np.nonzero(seen.swapaxes(0, 1))
        reference = np.full(seen.shape, -1)
        reference[visit, node, bearing] = np.arange(len(node))
        centroids, start, rows = clusters
        rows = reference.ravel()[rows]
        own = centroids, np.r_[0, (rows >= 0).cumsum()][start], rows[rows >= 0]
        poses = np.column_stack([xy_m[node], yaw_rad_from_bearing(bearing * (360 / BEARINGS))])
        return cls(poses, visit, table[visit, node, bearing], own)

    @classmethod
    def of_keyframes(cls, arrays: Mapping[str, np.ndarray]) -> "PlaceDatabase":
        """Build the database from a stored map. It is checked, as compiled code indexes by it."""
        poses, rows, count = arrays["poses"], arrays["rows"], len(arrays["poses"])
        patches = Patches(arrays["patches"], arrays["grids"])
        layouts = {
            "poses": (np.float64, (count, 3)),
            "sequence": (np.int64, (count,)),
            "vectors": (np.int8, (count, DESCRIPTOR_SIZE)),
            "rows": (np.int64, (max(len(rows), 1),)),
            "patches": (np.int8, (count, MOST_PATCHES, PATCH_SIZE)),
            "grids": (np.int64, (count, 2)),
        }
        fits = all((arrays[name].dtype, arrays[name].shape) == layouts[name] for name in layouts)
        fits = fits and 0 <= rows.min() <= rows.max() < count and patches.grids.min() >= 1
        if not fits or not np.isfinite(poses).all():
            raise ValueError("the parts of its map do not fit together")
        clusters = arrays["centroids"], arrays["start"], rows
        return cls(poses, arrays["sequence"], arrays["vectors"], clusters, patches)

    def __len__(self) -> int:
        return len(self.references.poses)

    def observe(self, query: Query, expected: np.ndarray | None = None) -> "Observation":
        """Look a view up. Keyframes around the `expected` pose `[3]` are always verified."""
        rank = int(np.clip(_CHANCE_SHARE * len(self._indexed), *_CHANCE_RANKS))
        descriptor = (self._reliance * query.descriptor).astype(np.float32)
        if self._patches:
            rows, scores = self._retrieve_spread(descriptor, rank)
        else:
            found, scores = search(self._index, descriptor, rank, FEW_LISTS)
            rows = self._indexed[found]
        usual, verified = max([self.calibration.least_usual, *np.sort(scores)[:1]]), _NONE_VERIFIED
        poses = self.references.poses[rows]
        if self._patches:
            verified = self._verify(query, rows[:_VERIFIED], expected)
            at = verified.rows.searchsorted(rows[:_VERIFIED])
            scores[:_VERIFIED] += verified.bonus[at]
            poses[:_VERIFIED, 2] = verified.yaw_rad[at]
        order = np.argsort(-scores, kind="stable")
        return Observation(self, descriptor, poses[order], scores[order], usual, verified)

    def _retrieve_spread(self, descriptor: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Retrieve the best keyframes and their cosines, but only a few of any one place.

        Otherwise a place that was recorded many times would be measured against itself.
        """
        found, scores = search(self._index, descriptor, _SEARCHED, MANY_LISTS)
        xy_m = self.references.poses[self._indexed[found], :2]
        better_near = np.tril(cdist(xy_m, xy_m) < _REACH_M, -1).sum(axis=1)
        taken = np.argsort(better_near.clip(min=_A_PLACE - 1), kind="stable")[:count]
        return self._indexed[found[taken]], scores[taken]

    def _verify(
        self, query: Query, retrieved: np.ndarray, expected: np.ndarray | None
    ) -> _Verified:
        """Score candidates by their inliers relative to the median, as scenes differ in that."""
        assert self._patches and query.patches is not None
        rows = np.union1d(retrieved, retrieved[:0] if expected is None else self._around(expected))
        inliers, right_rad = verify(query.patches, self._patches, rows)
        usual = max(float(np.median(inliers[np.isin(rows, retrieved)])), _LEAST_INLIERS)
        bonus = _INLIER_WEIGHT * (inliers / usual - 1)
        return _Verified(rows, bonus, self.references.poses[rows, 2] - right_rad)

    def _around(self, pose: np.ndarray) -> np.ndarray:
        """The nearest few references that face about the same way."""
        poses, _, _, start = self.references
        near = self.nearest_places(pose[None])[0]
        near = near[near < len(start) - 1]
        rows = np.array([row for at in near for row in range(start[at], start[at + 1])], int)
        facing = np.cos(poses[rows, 2] - pose[2]) > math.cos(self.calibration.turn_rad / 2)
        return rows[facing][:_VERIFIED_EXPECTED]

    def nearest_places(self, poses: np.ndarray) -> np.ndarray:
        """The places `[P, places]` nearest each pose. Out of reach is the number of places."""
        count = self.calibration.places
        return self.places.query(poses[:, :2], count, distance_upper_bound=_REACH_M)[1]


class Observation(NamedTuple):
    """What one view says about where it was taken."""

    database: PlaceDatabase
    descriptor: np.ndarray
    poses: np.ndarray  # [K, 3], which the best matches suggest, best first
    scores: np.ndarray  # [K]: the descriptors' cosine, plus what verification added
    usual: float  # the score that a view of some other place could have too
    verified: _Verified

    def scores_at(self, poses: np.ndarray) -> np.ndarray:
        """Score `poses` `[P, 3]` by the references around each; NaN where no camera saw that."""
        database, near = self.database, self.database.nearest_places(poses)
        turn_rad = database.calibration.turn_rad
        return _scores(database.references, self.verified, turn_rad, self.descriptor, poses, near)

    def log_likelihoods(
        self, scores: np.ndarray, bar: np.ndarray | float | None = None
    ) -> np.ndarray:
        """Turn `scores` into log-likelihood ratios against a place that scores `bar` or `usual`."""
        calibration, best = self.database.calibration, min(max([0.0, *self.scores[:1]]), 0.99)
        # As for a signal in Gaussian noise: the better the best match, the less noise there is.
        sharpness = np.clip(16 * best / (1 - best**2), *calibration.sharpness)
        excess = scores - (self.usual if bar is None else bar) - calibration.margin
        return np.nan_to_num(sharpness * excess).clip(min=-calibration.most_against)

    def rival_score(self) -> float:
        """The score of the other places that look most like the view."""
        away_m = np.linalg.norm(self.poses[:, :2] - self.poses[:1, :2], axis=1)
        # A small map holds few of the world's lookalikes, so there the best of them counts.
        share = min(len(self.database) / self.database.distinct_views, 1)
        rivals = self.scores[away_m > RIVAL_M][round(share * self.database.calibration.rivals) :]
        return max([self.usual, *rivals])


def verify(query: np.ndarray, patches: Patches, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match a query's unit features `[rows, columns, 128]` with those of K references.

    Returns the inliers' summed similarity `[K]`, and how many radians to the right of each
    reference the query faces.
    """
    known = functional.normalize(torch.from_numpy(patches.features[rows]).float(), dim=2)
    similarity = torch.from_numpy(query).flatten(0, 1) @ known.mT
    best, match = similarity.max(dim=2)
    is_mutual = best >= similarity.amax(dim=1).gather(1, match)
    weight, own = (best.clamp(min=0) * is_mutual).topk(min(_MATCHES, best.shape[1]))
    here = _offsets(own, torch.tensor([query.shape[:2]]))
    there = _offsets(match.gather(1, own), torch.from_numpy(patches.grids[rows]))

    # Each match in turn proposes its shift, at each zoom: [K, zooms, matches, 2].
    root = _ZOOMS.sqrt()[:, None, None]
    shift = there[:, None] * root - here[:, None] / root
    agreeing = (torch.cdist(shift, shift) < _TOLERANCE_PATCHES).flatten(1, 2) * weight[:, None]
    inliers, chosen = agreeing.sum(dim=2).max(dim=1)
    shares = agreeing[torch.arange(len(rows)), chosen] / inliers[:, None].clamp(min=1e-9)
    return inliers.double().numpy(), _shift_rad(here, there, shares[..., None]).double().numpy()


def _shift_rad(here: torch.Tensor, there: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Estimate the turn from where a least-squares zoom and shift put the reference's middle.

    That point stays in place as a camera moves on, so only a turn moves it.
    """
    means = [(shares * each).sum(dim=1, keepdim=True) for each in (here, there)]
    here, there = here - means[0], there - means[1]
    zoom = (shares * here * there).sum(dim=(1, 2)) / ((shares * there**2).sum(dim=(1, 2)) + 1e-9)
    left = zoom.clamp(_ZOOMS[0], _ZOOMS[-1]) * means[1][:, 0, 1] - means[0][:, 0, 1]
    return (left * PATCH_PX / FOCAL_PX).atan()


def _offsets(patch: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
    """Rows and columns from their views' middles, `[K, matches, 2]`, of patches `[K, matches]`."""
    columns = grids[:, 1:]
    return torch.stack([patch // columns, patch % columns], dim=-1) - (grids[:, None] - 1) / 2


@njit(cache=True, nogil=True)
def _scores(
    references: _References,
    verified: _Verified,
    turn_rad: float,
    descriptor: np.ndarray,
    poses: np.ndarray,
    near: np.ndarray,
) -> np.ndarray:
    """Score each pose by the best sequence among those that have a view at its `near` places."""
    found, blend = np.full(len(poses), np.nan), np.empty(DESCRIPTOR_SIZE, np.float32)
    for at, pose in enumerate(poses):
        places, done = near[at][near[at] < len(references.start) - 1], [-1]
        for place in places:
            for row in range(references.start[place], references.start[place + 1]):
                sequence = references.sequence[row]
                if _turn_rad(references.poses[row, 2], pose[2]) < turn_rad and sequence not in done:
                    done.append(sequence)
                    bonus = _blend(references, verified, turn_rad, sequence, pose, places, blend)
                    score = dot(blend, descriptor) / math.sqrt(dot(blend, blend) + 1e-12) + bonus
                    if score > found[at] or math.isnan(found[at]):
                        found[at] = score
    return found


@njit(cache=True)
def _blend(
    references: _References,
    verified: _Verified,
    turn_rad: float,
    sequence: int,
    pose: np.ndarray,
    places: np.ndarray,
    blend: np.ndarray,
) -> float:
    """Fill `blend` from the sequence's views at its two nearest places, and return their bonus.

    The bonus is NaN if they show too little of what the pose faces.
    """
    poses, start, ends = references.poses, references.start, [-1, -1]
    for place in places:
        for row in range(start[place], start[place + 1]):
            is_own = references.sequence[row] == sequence
            if is_own and _turn_rad(poses[row, 2], pose[2]) < turn_rad:
                ends[0 if ends[0] < 0 else 1] = place
                break
        if ends[1] >= 0:
            break
    share = _share(poses[start[ends[0]]], poses[start[ends[1]]], pose) if ends[1] >= 0 else 0.0
    blend[:], total, bonus = 0, 0.0, 0.0
    for place, part in ((ends[0], 1 - share), (ends[1], share)):
        for row in range(start[place], start[place + 1] if part else 0):
            weight = part * (1 - _turn_rad(poses[row, 2], pose[2]) / turn_rad)
            if weight > 0 and references.sequence[row] == sequence:
                _add_unit(blend, references.vectors[row], weight)
                total, bonus = total + weight, bonus + weight * _bonus(verified, row, pose[2])
    return bonus / total if total >= _LEAST_WEIGHT else math.nan


@njit(cache=True, forceinline=True)
def _turn_rad(a_rad: float, b_rad: float) -> float:
    return abs(a_rad - b_rad - math.tau * np.rint((a_rad - b_rad) / math.tau))


@njit(cache=True)
def _share(start: np.ndarray, end: np.ndarray, pose: np.ndarray) -> float:
    """How far along the line from one place to another the pose lies, from 0 to 1."""
    east_m, north_m = end[0] - start[0], end[1] - start[1]
    along_m2 = (pose[0] - start[0]) * east_m + (pose[1] - start[1]) * north_m
    return min(max(along_m2 / (east_m**2 + north_m**2 + 1e-9), 0.0), 1.0)


@njit(cache=True)
def _bonus(verified: _Verified, row: int, yaw_rad: float) -> float:
    """A reference's bonus from verification, which fades away from the heading that it gave."""
    for at, each in enumerate(verified.rows):
        if each == row:
            error = _turn_rad(verified.yaw_rad[at], yaw_rad) / _HEADING_ERROR_RAD
            agreement = math.exp(-(error**2) / 2)
            return min(verified.bonus[at], agreement * verified.bonus[at])
    return 0.0


@njit(cache=True, fastmath=True)
def _add_unit(blend: np.ndarray, vector: np.ndarray, weight: float) -> None:
    square = np.float32(1e-9)
    for i in range(DESCRIPTOR_SIZE):
        square += np.float32(vector[i]) * np.float32(vector[i])
    scale = np.float32(weight / math.sqrt(square))
    for i in range(DESCRIPTOR_SIZE):
        blend[i] += scale * np.float32(vector[i])
