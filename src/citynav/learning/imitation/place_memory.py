"""What is stored beside each training view, for a network with a route table."""

import numpy as np
import torch

from citynav.agents.networks.route_table import (
    NO_WAY_SCORE,
    TURN_SECTORS,
    TURN_UNITS,
    GoalFeatures,
    RouteTable,
)
from citynav.city.geodesy import bearing_deg
from citynav.city.graph import StreetGraph
from citynav.envs.streets import HEADING_BINS, Exits
from citynav.envs.tensors.streets import padded_rows
from citynav.perception.features import CityFeatures, quantise, unit

_AT_ONCE = 2**16


def untrained_table(
    graph: StreetGraph, exits: Exits, features: CityFeatures, goal_codes: np.ndarray
) -> RouteTable:
    """With a row for each of the `exits`. `goal_codes` `[G, K]` are those of training."""
    ways, turn_deg = _ways_of_views(graph, exits, features)
    goal_features = GoalFeatures.fitted(torch.as_tensor(goal_codes))
    scores = torch.zeros(len(exits.node) + 1, goal_features.size)
    scores[-1, -1] = NO_WAY_SCORE
    turns = np.rint(turn_deg * TURN_UNITS / 360) % TURN_UNITS
    return RouteTable(
        goal_features, torch.tensor(ways).int(), torch.tensor(turns.astype(np.uint8)), scores
    )


def view_codes(graph: StreetGraph, exits: Exits, features: CityFeatures) -> np.ndarray:
    """Int8 `[M, 48]`: in which sectors each view's exits lie, and its heading."""
    ways, turn_deg = _ways_of_views(graph, exits, features)
    _, facing_deg, _ = features.indexed_poses
    codes = np.empty((len(ways), TURN_SECTORS + HEADING_BINS), np.int8)
    for start in range(0, len(ways), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        is_open = (_ring(turn_deg[some], TURN_SECTORS) * (ways[some, :, None] >= 0)).max(axis=1)
        heading = _ring(facing_deg[some], HEADING_BINS)
        codes[some] = quantise(np.hstack([unit(is_open), unit(heading)]))
    return codes


def _ways_of_views(
    graph: StreetGraph, exits: Exits, features: CityFeatures
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the exits `[M, E]`, and the clockwise turn to where each ends."""
    node, facing_deg, xy_m = features.indexed_poses
    ways = padded_rows(exits)[node]
    offset_m = graph.xy_m[np.append(exits.node, 0)[ways]] - xy_m[:, None]
    return ways, (bearing_deg(offset_m) - facing_deg[:, None]) % 360


def _ring(angle_deg: np.ndarray, sectors: int) -> np.ndarray:
    """`[..., sectors]`: each angle, shared between the two sectors on either side of it."""
    apart = (angle_deg[..., None] * sectors / 360).astype(np.float32) - np.arange(
        sectors, dtype="f"
    )
    return (1 - abs(apart - sectors * np.rint(apart / sectors))).clip(min=0)
