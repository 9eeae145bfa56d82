"""A Bayes filter over node and bearing, from descriptors of views and the moves between them.

It keeps only the likeliest poses, so a step's cost hardly depends on the city's size. The rest of
the belief is spread evenly over the city, and poses that look like the view are drawn out of it.
That is how it starts, and how it recovers when it is carried elsewhere.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from citynav.perception.features import BEARINGS
from citynav.perception.retrieval import FEW_LISTS, PlaceIndex, dot, search

BEARING_BINS = 2 * BEARINGS
BEARING_BIN_DEG = 360 / BEARING_BINS
_RETRIEVED, _BACKGROUND_POSES = 48, 64


class Model(NamedTuple):
    """How far the filter trusts its moves and its views."""

    carried: float = 1e-3  # the chance, at each step, of being anywhere at all
    veer: float = 0.02  # of turning by one bin unasked, to each side
    slip: float = 0.01  # of staying put on going forward
    sharpness: float = 16.0  # log-likelihood for a unit of similarity, at a best match of 0.62
    most_sharpness: float = 40.0
    outlier: float = 1e-3  # the least likelihood, as a share of the best
    unseen: float = 0.38  # the similarity that a pose counts as having if no camera saw it


class Belief(NamedTuple):
    """Of B agents, the K likeliest poses first."""

    node: np.ndarray  # [B, K]
    bearing_bin: np.ndarray  # [B, K]
    chance: np.ndarray  # [B, K]
    elsewhere: np.ndarray  # [B], the chance of all other poses together

    @property
    def bearing_deg(self) -> np.ndarray:
        return self.bearing_bin * BEARING_BIN_DEG


class _Places(NamedTuple):
    vectors: np.ndarray  # int8 [L * N * 32, 128]; zero where a visit has no picture
    scale: np.ndarray  # [L * N * 32], to unit length
    between_scale: np.ndarray  # the same for each vector plus that of the next bearing
    ahead: np.ndarray  # [N, 64]
    background: np.ndarray  # a few random rows
    indexed: np.ndarray  # the row of each of the index's vectors
    known: np.ndarray  # bool [N * 64]
    unknown_share: float


class Localiser:
    """`table` `[L, N, 32, 128]` has the descriptors of L visits, and `clusters` are its own.

    `ahead` `[N, 64]` is the node to which forward leads from each node and bearing bin. `seen`,
    bool `[L, N, 32]`, is where the table has descriptors, if cameras did not see all round. A view
    speaks neither for nor against the other poses.
    """

    def __init__(
        self,
        table: np.ndarray,
        clusters: tuple[np.ndarray, np.ndarray, np.ndarray],
        ahead: np.ndarray,
        poses_kept: int = 256,
        model: Model = Model(),  # noqa: B008
        seen: np.ndarray | None = None,
    ) -> None:
        self._model, self._poses_kept = model, poses_kept
        self.known = np.ones(ahead.shape, bool)  # whether some visit saw each pose
        if seen is not None:
            both = np.stack([seen, seen & np.roll(seen, -1, axis=2)], axis=-1)
            self.known = both.max(axis=0).reshape(ahead.shape)
        known = np.flatnonzero(self.known[:, ::2])
        background = known[np.random.default_rng(0).integers(len(known), size=_BACKGROUND_POSES)]
        vectors = table.reshape(-1, table.shape[-1])
        centroids, start, rows = clusters
        self._index = PlaceIndex.of(centroids, start, vectors[rows])
        scale, between_scale = _scales(vectors)
        unknown = self.known.ravel(), 1 - float(self.known.mean())
        self._places = _Places(vectors, scale, between_scale, ahead, background, rows, *unknown)
        self._scratch = np.zeros(ahead.size)
        self.reset(1)

    def reset(self, agents: int) -> None:
        """To that many agents, which may be anywhere."""
        poses = np.zeros((2, agents, self._poses_kept), np.int64)
        self.belief = Belief(poses[0], poses[1], np.zeros(poses[0].shape), np.ones(agents))

    def forget(self, which: np.ndarray) -> None:
        """The agents that are true in `which` `[B]` may be anywhere."""
        self.belief.chance[which], self.belief.elsewhere[which] = 0, 1

    def weigh(self, likelihood: np.ndarray) -> None:
        """By other evidence about the belief's poses, `[B, K]`, where elsewhere counts as 1."""
        belief = self.belief
        belief.chance[:] *= likelihood
        total = belief.chance.sum(axis=1) + belief.elsewhere
        belief.chance[:] /= total[:, None]
        belief.elsewhere[:] /= total

    def update(
        self, forward: np.ndarray, turn_deg: np.ndarray, descriptors: np.ndarray, trust: np.ndarray
    ) -> Belief:
        """After going `forward` or not and turning clockwise, each `[B]`, they see `descriptors`.

        `trust` `[B]` is from 0 to 1: a view that was seen before is no new evidence.
        """
        turn_bins = np.rint(turn_deg / BEARING_BIN_DEG).astype(np.int64)
        seen = np.ascontiguousarray(descriptors, np.float32)
        known = self._places, self._index, self._model
        _update(*known, self.belief, forward, turn_bins, seen, trust, self._scratch)
        return self.belief


@njit(cache=True, fastmath=True)
def _scales(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale, between = np.zeros(len(vectors), np.float32), np.zeros(len(vectors), np.float32)
    for row in range(len(vectors)):
        own = vectors[row].astype(np.float32)
        both = own + vectors[row - row % BEARINGS + (row + 1) % BEARINGS]
        scale[row] = 1 / math.sqrt(max(dot(own, own), 1.0))
        between[row] = 1 / math.sqrt(max(dot(both, both), 1.0))
    return scale, between


@njit(cache=True, fastmath=True)
def _similarity(places: _Places, pose: int, descriptor: np.ndarray) -> float:
    """That of the visit which matches best. A pose is node * 64 + bearing bin."""
    best = -1.0
    for row in range(pose // 2, len(places.vectors), places.ahead.size // 2):
        match = dot(places.vectors[row], descriptor)
        if pose % 2:
            match += dot(places.vectors[row - row % BEARINGS + (row + 1) % BEARINGS], descriptor)
        best = max(best, match * (places.between_scale if pose % 2 else places.scale)[row])
    return best


@njit(cache=True, nogil=True)
def _update(
    places: _Places,
    index: PlaceIndex,
    model: Model,
    belief: Belief,
    forward: np.ndarray,
    turn_bins: np.ndarray,
    descriptors: np.ndarray,
    trust: np.ndarray,
    prior: np.ndarray,
) -> None:
    """`prior` is scratch, a zero for every pose."""
    kept, all_poses = belief.chance.shape[1], len(prior)
    touched = np.empty(4 * kept + 3 * _RETRIEVED, np.int64)

    def add(count: int, node: int, bearing_bin: int, chance: float) -> int:
        pose = node * BEARING_BINS + bearing_bin % BEARING_BINS
        touched[count] = pose
        count += prior[pose] == 0
        prior[pose] += max(chance, 1e-300)
        return count

    for agent, descriptor in enumerate(descriptors):
        count, slip = 0, model.slip * forward[agent]
        for k in np.flatnonzero(belief.chance[agent]):
            node, facing = belief.node[agent, k], belief.bearing_bin[agent, k]
            reached = places.ahead[node, facing] if forward[agent] else node
            chance = belief.chance[agent, k] * (1 - model.carried)
            facing += turn_bins[agent]
            count = add(count, reached, facing, chance * (1 - 2 * model.veer - slip))
            count = add(count, reached, facing - 1, chance * model.veer)
            count = add(count, reached, facing + 1, chance * model.veer)
            count = add(count, node, facing, chance * slip)
        # As literals, the counts would have `search` compiled a second time.
        sizes = np.int64(_RETRIEVED), np.int64(FEW_LISTS)
        found, _ = search(index, descriptor, *sizes)  # type: ignore[arg-type]
        for row in places.indexed[found]:
            node, facing = divmod(2 * row % all_poses, BEARING_BINS)
            for off in range(-1, 2):
                count = add(count, node, facing + off, 0.0)
        poses = touched[:count]
        # A pose that was kept had no part in `elsewhere`, and would gain at every step from one.
        even = belief.elsewhere[agent] * (1 - model.carried) / max(all_poses - kept, 1)
        chances = np.maximum(prior[poses], even) + model.carried / all_poses
        prior[poses] = 0

        similarity = np.array([_similarity(places, pose, descriptor) for pose in poses])
        usual = np.array([_similarity(places, 2 * row, descriptor) for row in places.background])
        best = min(max(similarity.max(), 0.05), 0.99)
        # As for a signal in Gaussian noise: the better the best match, the less noise there is.
        sharpness = trust[agent] * min(model.sharpness * best / (1 - best**2), model.most_sharpness)
        neutral = min(model.unseen, 0.85 * best)  # or a dim day could never find itself
        similarity[~places.known[poses]] = neutral
        chances *= np.exp(sharpness * (similarity - best)) + model.outlier
        # The median, since a random pose may be one of those that are already counted.
        rest = (even + model.carried / all_poses) * (all_poses - count)
        rest *= (
            (1 - places.unknown_share) * math.exp(sharpness * (np.median(usual) - best))
            + places.unknown_share * math.exp(sharpness * (neutral - best))
            + model.outlier
        )

        likeliest, total = np.argsort(-chances)[:kept], chances.sum() + rest
        belief.chance[agent] = 0
        for rank, i in enumerate(likeliest):
            belief.node[agent, rank], belief.bearing_bin[agent, rank] = divmod(
                poses[i], BEARING_BINS
            )
            belief.chance[agent, rank] = chances[i] / total
        belief.elsewhere[agent] = max(1 - belief.chance[agent].sum(), rest / total)
