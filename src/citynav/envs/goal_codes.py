"""How a goal is described to the agent."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from citynav.city.store import City


class LandmarkCode:
    """The paper's code: a softmax over the goal's distances to the city's K landmarks."""

    def __init__(self, city: City, alpha_per_m: float) -> None:
        self._node_xy_m = city.graph.xy_m
        self._landmark_xy_m = city.graph.frame.to_xy_m(*city.landmarks.T)
        self._alpha_per_m = alpha_per_m
        self.size = len(city.landmarks)

    def __call__(self, nodes: np.ndarray) -> np.ndarray:
        """Codes, float32 `[B, K]`, of goals at `nodes` `[B]`."""
        distances_m = cdist(self._node_xy_m[nodes], self._landmark_xy_m)
        return softmax(-self._alpha_per_m * distances_m, axis=1).astype(np.float32)
