"""Coins: small rewards strewn at random, which the paper tries as a spur to explore."""

import numpy as np

from citynav.envs.world import Poses


class Coins:
    """Each agent has its own, strewn again for every episode on a `share` of the nodes."""

    def __init__(self, nodes: int, agents: int, share: float, seed: int) -> None:
        self._nodes, self.count = nodes, round(share * nodes)
        self.rngs = [np.random.default_rng(seed)] * agents
        self.lying = np.zeros((agents, nodes), bool)

    def collect(self, poses: Poses) -> np.ndarray:
        """Bool `[B]`: who has just picked one up. The coin under a new agent is lost."""
        for agent in np.flatnonzero(poses.first):
            self.lying[agent] = self.rngs[agent].permutation(self._nodes) < self.count
        under = np.arange(len(poses.node)), poses.node
        found = self.lying[under] & ~poses.first
        self.lying[under] = False
        return found
