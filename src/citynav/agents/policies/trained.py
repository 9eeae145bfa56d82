"""The policy that a checkpoint holds: a network's, or the mapped agent's."""

from typing import Protocol

import numpy as np
import torch

from citynav.agents.checkpoints.weights import Weights
from citynav.agents.policies.learned import Actor
from citynav.agents.policies.mapped import MappedPolicy


class Policy(Protocol):
    """Of B agents, each of which it remembers from one step to the next."""

    def warm_up(self) -> None: ...

    def check(self, views: np.ndarray, goal: np.ndarray, reward: np.ndarray) -> None: ...

    def choose(
        self, views: np.ndarray, goal: np.ndarray, reward: np.ndarray, first: np.ndarray
    ) -> np.ndarray: ...


def trained_policy(weights: Weights, device: torch.device, seed: int, pathway: int = -1) -> Policy:
    if weights.is_mapped:
        return MappedPolicy(weights, device, seed, pathway)
    return Actor(weights, device, seed, training=False, pathway=pathway)
