"""One episode's way along a route: which waypoints it has reached, and which comes next."""

import numpy as np

from citynav.envs.streetlearn.games import Aim
from citynav.envs.streetlearn.instructions.route import Route
from citynav.envs.streetlearn.paths import Paths, PathsTo


class Trip:
    """Waypoints are numbered along `route`. Each but the start counts once, in any order."""

    def __init__(self, paths: Paths, route: Route) -> None:
        self._paths, self.route, self.goal = paths, route, len(route) - 1
        self.latest = 0
        self.left = list(range(1, len(route)))
        nodes = [waypoint.node for waypoint in route[1:]]
        # A node beside two waypoints counts for the earlier, unless it is a waypoint itself.
        self._counts_for = {near: node for node in nodes[::-1] for near in paths.neighbours(node)}
        self._counts_for |= {node: node for node in nodes}
        self._ways: dict[int, PathsTo] = {}

    @property
    def over(self) -> bool:
        return self.goal not in self.left

    @property
    def upcoming(self) -> int:
        """The first waypoint that is left after the latest reached."""
        return next((each for each in self.left if each > self.latest), self.goal)

    def visit(self, node: int) -> list[int]:
        """The waypoints that standing at `node` reaches."""
        centre = self._counts_for.get(node)
        reached = [each for each in self.left if self.route[each].node == centre]
        self.left = [each for each in self.left if each not in reached]
        self.latest = reached[-1] if reached else self.latest
        return reached

    def to_upcoming(self) -> PathsTo:
        target = self.route[self.upcoming].node
        if target not in self._ways:
            self._ways[target] = PathsTo(self._paths, target)
        return self._ways[target]

    def aims(self) -> list[Aim]:
        """Each waypoint that is left, by a way that does not end the episode, and the goal."""
        goal_node = self.route[-1].node
        nodes = [self.route[each].node for each in self.left if self.route[each].node != goal_node]
        at_goal = self._around(goal_node)
        return [*(Aim(self._around(node), at_goal) for node in nodes), Aim(at_goal)]

    def _around(self, centre: int) -> np.ndarray:
        return np.array([node for node, to in self._counts_for.items() if to == centre])
