"""Placing the landmarks that goals are described by."""

import numpy as np

from citynav.city.graph import StreetGraph

SPACING_M = 150.0
MIN_LANDMARKS = 8
MAX_LANDMARKS = 644  # as many as the paper has


def place_landmarks(graph: StreetGraph) -> np.ndarray:
    """Latitude and longitude `[K, 2]` of nodes spread by farthest-point sampling."""
    nodes = [int(graph.distances_m(np.zeros(2)).argmin())]
    gap_m = graph.distances_m(graph.xy_m[nodes[0]])
    while len(nodes) < MAX_LANDMARKS:
        if gap_m.max() <= (SPACING_M if len(nodes) >= MIN_LANDMARKS else 0.0):
            break
        nodes.append(int(gap_m.argmax()))
        gap_m = np.minimum(gap_m, graph.distances_m(graph.xy_m[nodes[-1]]))
    return np.stack([graph.lat_deg[nodes], graph.lng_deg[nodes]], axis=1)
