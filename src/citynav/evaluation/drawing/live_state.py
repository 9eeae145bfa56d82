"""What an onlooker knows of a running world, from steps that may come late or not at all."""

import math

import numpy as np

from citynav.city.views.projection import PAPER_VIEW
from citynav.envs.world import Poses

_ROUTE_STEPS = 1000


class Watch:
    """The route, the goal and the view are the first agent's. What is unknown is NaN."""

    def __init__(self) -> None:
        nobody = np.zeros(0)
        self.step, self.poses = 0, Poses(nobody, nobody, nobody, nobody, np.zeros((0, 2)))
        self.goal_m = np.full(2, math.nan)
        self.view, self.obstacles = np.zeros(PAPER_VIEW.shape, np.uint8), np.zeros((0, 3))
        self._route_m: dict[int, np.ndarray] = {}
        self._values: dict[int, float] = {}

    def place(self, step: int, poses: Poses) -> None:
        if poses.first[0] or step < self.step:
            self._route_m.clear()
        self.step, self.poses = step, poses
        if np.isfinite(here_m := self.places_m[0]).all():
            _remember(self._route_m, step, here_m)

    def aim(self, step: int, destinations: np.ndarray) -> None:
        """A new goal, or none, starts a new route."""
        if not np.array_equal(destinations[0, :2], self.goal_m):
            kept = min(step, self.step)
            self._route_m = {at: xy_m for at, xy_m in self._route_m.items() if at >= kept}
        self.goal_m = destinations[0, :2]

    def appraise(self, step: int, values: np.ndarray) -> None:
        _remember(self._values, step, float(values[0]))

    def block(self, _step: int, obstacles: np.ndarray) -> None:
        self.obstacles = obstacles

    @property
    def places_m(self) -> np.ndarray:
        """Of every agent, `[B, 2]`."""
        return self.poses.xy_m

    @property
    def route_m(self) -> np.ndarray:
        """`[T, 2]`."""
        return np.reshape([*self._route_m.values()], (-1, 2))

    @property
    def values(self) -> np.ndarray:
        """The agent's estimate at each point of the route, `[T]`."""
        return np.array([self._values.get(step, math.nan) for step in self._route_m])


def _remember(by_step: dict, step: int, value: object) -> None:
    by_step[step] = value
    if len(by_step) > _ROUTE_STEPS:
        del by_step[next(iter(by_step))]
