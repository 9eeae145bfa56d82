"""A Bayes filter over node and bearing, from descriptors of views and the moves between them.

It keeps only the likeliest poses, so a step's cost hardly depends on the city's size. The rest of
the belief is spread evenly over the city, and poses that look like the view are drawn out of it.
That is how it starts, and how it recovers when it is carried elsewhere.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from citynav.city.geodesy import bearing_deg_from_yaw, yaw_rad_from_bearing
from citynav.perception.database import Observation, PlaceDatabase, Query
from citynav.perception.features import BEARINGS

BEARING_BINS = 2 * BEARINGS
BEARING_BIN_DEG = 360 / BEARING_BINS
CARRIED = 1e-3  # the probability, at each step, of being anywhere at all
VEER = 0.02  # of turning by one bin unasked, to each side
SLIP = 0.01  # of staying put on going forward
TEMPERING = 0.3  # since an agent on the graph meets the same views, with the same errors, again
_UNRELATED_SCORE = 0.0  # the agent is surely in the city, so elsewhere is no lookalike
_PROPOSED = 48
_NEGLIGIBLE = 0.3  # as a share of what any pose gets for the agent being carried there
_SIDES = np.array([[0], [-1], [1]])


class Belief(NamedTuple):
    """The K likeliest poses of each of B agents, likeliest first."""

    node: np.ndarray  # [B, K]
    bearing_bin: np.ndarray  # [B, K]
    probability: np.ndarray  # [B, K]
    elsewhere: np.ndarray  # [B], the probability of all other poses together

    @property
    def bearing_deg(self) -> np.ndarray:
        return self.bearing_bin * BEARING_BIN_DEG


class GraphFilter:
    """Localises agents on nodes at `xy_m` `[N, 2]`. Forward leads to `ahead` `[N, 64]`."""

    def __init__(
        self, database: PlaceDatabase, xy_m: np.ndarray, ahead: np.ndarray, poses_kept: int = 256
    ) -> None:
        self._database, self._nodes, self._ahead = database, KDTree(xy_m), ahead
        self._poses_kept = poses_kept
        self.reset(1)

    def reset(self, agents: int) -> None:
        """Start again with that many agents, which may be anywhere."""
        poses = np.zeros((2, agents, self._poses_kept), np.int64)
        self.belief = Belief(poses[0], poses[1], np.zeros(poses[0].shape), np.ones(agents))

    def forget(self, which: np.ndarray) -> None:
        """Reset the belief of the agents that are true in `which` `[B]`."""
        self.belief.probability[which], self.belief.elsewhere[which] = 0, 1

    def weigh(self, likelihood: np.ndarray) -> None:
        """Multiply the belief by another `likelihood` `[B, K]`, in which elsewhere counts as 1."""
        belief = self.belief
        belief.probability[:] *= likelihood
        total = belief.probability.sum(axis=1) + belief.elsewhere
        belief.probability[:] /= total[:, None]
        belief.elsewhere[:] /= total

    def update(
        self, forward: np.ndarray, turn_deg: np.ndarray, descriptors: np.ndarray, trust: np.ndarray
    ) -> Belief:
        """Apply a move, `forward` and `turn_deg` clockwise `[B]`, and weigh the `descriptors`.

        `trust` `[B]` is from 0 to 1: a view that was seen before is no new evidence.
        """
        belief, kept = self.belief, self._poses_kept
        for agent, descriptor in enumerate(descriptors):
            observation = self._database.observe(Query(descriptor))
            turn_bins = round(turn_deg[agent] / BEARING_BIN_DEG)
            poses, probabilities, rest = self._predict(
                agent, forward[agent], turn_bins, observation
            )
            node, facing = np.divmod(poses, BEARING_BINS)
            yaw_rad = yaw_rad_from_bearing(facing * BEARING_BIN_DEG)
            scores = observation.scores_at(np.column_stack([self._nodes.data[node], yaw_rad]))
            # A pose that no camera saw may be as like the view as any other that was retrieved.
            scores[np.isnan(scores)] = observation.usual
            evidence = observation.log_likelihoods(scores, _UNRELATED_SCORE)
            probabilities *= np.exp(trust[agent] * TEMPERING * evidence)
            likeliest, total = np.argsort(-probabilities)[:kept], probabilities.sum() + rest
            count, belief.probability[agent] = len(likeliest), 0
            belief.node[agent, :count] = node[likeliest]
            belief.bearing_bin[agent, :count] = facing[likeliest]
            belief.probability[agent, :count] = probabilities[likeliest] / total
            belief.elsewhere[agent] = max(1 - belief.probability[agent].sum(), rest / total)
        return belief

    def _predict(
        self, agent: int, forward: bool, turn_bins: int, observation: Observation
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Predict likely poses, as node * 64 + bin, their probabilities, and that of the rest."""
        belief, everywhere = self.belief, self._ahead.size
        held = belief.probability[agent] > _NEGLIGIBLE * CARRIED / everywhere
        node, facing, probability = (each[agent, held] for each in belief[:3])
        reached, slip = self._ahead[node, facing] if forward else node, SLIP * forward
        matches = observation.poses[:_PROPOSED]
        matched_bin = np.rint(bearing_deg_from_yaw(matches[:, 2]) / BEARING_BIN_DEG).astype(int)
        parts = [
            _poses(reached, facing + turn_bins + _SIDES),
            _poses(node, facing + turn_bins),
            _poses(self._nodes.query(matches[:, :2])[1], matched_bin + _SIDES),
        ]
        poses, which = np.unique(np.concatenate(parts), return_inverse=True)
        moved = np.outer(
            [1 - 2 * VEER - slip, VEER, VEER, slip], probability * (1 - CARRIED)
        ).ravel()
        prior = np.bincount(which[: len(moved)], moved, len(poses))
        # A pose that was kept had no part in `elsewhere`, and would gain at every step from one.
        even = belief.elsewhere[agent] * (1 - CARRIED) / max(everywhere - self._poses_kept, 1)
        rest = (even + CARRIED / everywhere) * (everywhere - len(poses))
        return poses, np.maximum(prior, even) + CARRIED / everywhere, rest


def _poses(node: np.ndarray, bearing_bin: np.ndarray) -> np.ndarray:
    return (node * BEARING_BINS + bearing_bin % BEARING_BINS).ravel()
