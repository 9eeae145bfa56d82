"""The network that makes a code of a pose, while routes are learned. No acting agent has it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.agents.devices import upload
from citynav.agents.networks.citynav import GoalPathway
from citynav.city.geodesy import direction
from citynav.city.graph import StreetGraph
from citynav.envs.streets import BIN_DEG, HEADING_BINS
from citynav.envs.tasks.goal_codes import GoalCode
from citynav.learning.imitation.poses import Standpoints
from citynav.perception.features import DESCRIPTOR_SIZE

_WIDTH, _OF_NODE, _OF_WAY, _GEOMETRY = 256, 32, 6, 4
_TABLE_GAIN = 5.0  # a node's row is seldom drawn, so it learns that much faster
_SHORTEST_WAY_M = 5.0


class Places(NamedTuple):
    """B poses, as the coder reads them."""

    node: Tensor  # [B]
    way_node: Tensor  # [B, 16], where each turn and a step lead
    is_open: Tensor  # [B, 16, 1], from 0 to 1
    geometry: Tensor  # [B, 16, 4], of each way: 1, and its offset to the right, east and north
    facing: Tensor  # [B, 2], east and north
    goal_code: Tensor  # [B, K], whitened, that a goal at the node would have


class PlaceCoder(nn.Module):
    """The ways on are listed by turn, so what it learns of one bearing holds for the others."""

    def __init__(self, graph: StreetGraph, code: GoalCode, pathway: GoalPathway) -> None:
        super().__init__()
        self._xy_m, self._code = graph.xy_m, code
        self._whiten: Callable[[Tensor], Tensor] = pathway.whiten
        self.table = nn.Parameter(0.002 * torch.randn(len(graph), _OF_WAY + _OF_NODE))
        told = HEADING_BINS * (_GEOMETRY + _OF_WAY) + _OF_NODE + 2 + code.size
        self.layers = nn.Sequential(
            nn.Linear(told, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, DESCRIPTOR_SIZE)
        )

    def read(self, poses: Standpoints) -> Places:
        node, bearing_deg, xy_m, ways = poses
        best = ways.cost.argmin(axis=2)[..., None]
        way_node, cost = (np.take_along_axis(each, best, 2) for each in ways)
        offset_m = self._xy_m[way_node[..., 0]] - xy_m[:, None]
        way = offset_m / np.linalg.norm(offset_m, axis=-1, keepdims=True).clip(min=_SHORTEST_WAY_M)
        right = direction(bearing_deg[:, None] + BIN_DEG * np.arange(HEADING_BINS) + 90)
        aside = (way * right).sum(axis=-1, keepdims=True)
        geometry = np.concatenate([np.ones_like(aside), 3 * aside, 1.5 * way], axis=-1)
        nodes, row = np.unique(node, return_inverse=True)
        numbers = np.exp(-cost), geometry, 2 * direction(bearing_deg), self._code.of(nodes)
        device = self.table.device
        is_open, shape, facing, codes = (upload(a.astype(np.float32), device) for a in numbers)
        own, onward, rows = (
            upload(a.astype(np.int64), device) for a in (node, way_node[..., 0], row)
        )
        return Places(own, onward, is_open, shape, facing, self._whiten(codes)[rows])

    def forward(self, places: Places) -> Tensor:
        """Unit codes `[B, 128]`."""
        own = _TABLE_GAIN * functional.embedding(places.node, self.table)
        onward = _TABLE_GAIN * functional.embedding(places.way_node, self.table[:, :_OF_WAY])
        ways = torch.cat([places.geometry, onward - own[:, None, :_OF_WAY]], -1) * places.is_open
        told = torch.cat([ways.flatten(1), own[:, _OF_WAY:], places.goal_code, places.facing], 1)
        return functional.normalize(self.layers(told).float())
