"""Coins: small rewards strewn at random, which the paper tries as a spur to explore."""

import numpy as np

from citynav.envs.world import Poses


class Coins:
    """Each agent has its own, strewn again for every episode on a `share` of the nodes."""

    def __init__(self, nodes: int, agents: int, share: float, seed: int) -> None:
        self._nodes, self.count = nodes, round(share * nodes)
        self._rng = np.random.default_rng(seed)
        self._lying = np.zeros((agents, nodes), bool)

    def collect(self, poses: Poses) -> np.ndarray:
        """Bool `[B]`: who has just picked one up. The coin under a new agent is lost."""
        for agent in np.flatnonzero(poses.first):
            self._lying[agent] = self._rng.permutation(self._nodes) < self.count
        under = np.arange(len(poses.node)), poses.node
        found = self._lying[under] & ~poses.first
        self._lying[under] = False
        return found

    def nodes(self, agent: int) -> np.ndarray:
        """Where those that an agent has still to find lie."""
        return np.flatnonzero(self._lying[agent])

    def left(self) -> np.ndarray:
        """How many each agent has still to find, `[B]`."""
        return self._lying.sum(axis=1)
