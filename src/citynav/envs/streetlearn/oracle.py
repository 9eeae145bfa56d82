"""The oracle of every game: the fewest actions to whatever the game pays for next."""

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.envs.planner import UNREACHABLE, Planner
from citynav.envs.streetlearn.games import Aim
from citynav.envs.streets import BIN_DEG, FORWARD, TURN_BINS, ahead
from citynav.envs.tasks.task import TaskSettings

_RIGHT = TURN_BINS.tolist().index(1)


class Oracle:
    def __init__(self, graph: StreetGraph, task: TaskSettings) -> None:
        self._planner = Planner(graph, task, 1)
        self._planned: tuple[object, ...] = ()

    def action(self, aims: list[Aim], node: int, bearing_deg: float) -> int:
        """Towards the first of `aims` that can be reached. With none, it turns on the spot."""
        offset_deg = round(bearing_deg % BIN_DEG, 6)
        for aim in aims:
            wanted = offset_deg, aim.nodes.tobytes(), aim.avoided.tobytes()
            if wanted != self._planned:
                self._planner.plan_to_any(0, aim.nodes, bearing_deg, aim.avoided)
                self._planned = wanted
            left = self._actions_left_after_each(node, bearing_deg)
            if min(left) < UNREACHABLE:
                return int(np.argmin(left))
        return _RIGHT

    def _actions_left_after_each(self, node: int, bearing_deg: float) -> list[int]:
        nodes = [node] * len(TURN_BINS)
        nodes[FORWARD] = ahead(self._planner.exits, node, bearing_deg)
        return [
            self._planner.actions_left(0, to, bearing_deg + bins * BIN_DEG)
            for to, bins in zip(nodes, TURN_BINS.tolist(), strict=True)
        ]
