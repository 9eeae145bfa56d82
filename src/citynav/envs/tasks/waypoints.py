"""The courier task for one agent that takes orders."""

from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from citynav.city.geodesy import on_earth
from citynav.city.landmarks import read_landmarks
from citynav.city.store import City
from citynav.envs.tasks.goal_codes import Place
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings, TaskStep
from citynav.envs.world import Poses
from citynav.errors import CitynavError

OFF_STREET_M = 50.0
MAX_STOPS = 1000
_NO_WAY = "no street of the trained city leads there from here"


def _read_stops(given: Any) -> Any:
    is_file = isinstance(given, str | Path)
    stops = read_landmarks(Path(given).expanduser()) if is_file else given or ()
    if isinstance(stops, list | tuple) and len(stops) > MAX_STOPS:
        raise ValueError(f"{len(stops):,} stops are more than the {MAX_STOPS:,} allowed")
    return stops


Stops = Annotated[tuple[Place, ...], BeforeValidator(_read_stops)]


class GoalStatus(NamedTuple):
    state: Literal["accepted", "refused", "arrived", "cancelled"]
    place: tuple[float, float] | None  # as it was ordered
    reason: str = ""


class Streets:
    """Finds places among some of a city's nodes."""

    def __init__(self, city: City, nodes: np.ndarray) -> None:
        self._city, self._nodes = city, nodes

    def nearest(self, xy_m: np.ndarray) -> tuple[int, float]:
        """A node, and how many metres away it is."""
        distances_m = self._city.graph.distances_m(xy_m)[self._nodes]
        return int(self._nodes[distances_m.argmin()]), float(distances_m.min())

    def node_at(self, lat_deg: float, lng_deg: float) -> int:
        if not on_earth(lat_deg, lng_deg):
            raise CitynavError(f"{lat_deg}, {lng_deg} is no position")
        node, away_m = self.nearest(self._city.graph.frame.to_xy_m(lat_deg, lng_deg))
        if away_m > OFF_STREET_M:
            raise CitynavError(
                f"{lat_deg:.6f}, {lng_deg:.6f} is outside the trained city: {away_m:,.0f} m from"
                f" the streets of {self._city.path.name}, where {OFF_STREET_M:g} m are allowed"
            )
        return node


class WaypointQueue:
    """A trip runs from one order to its arrival. With `wander` the agent never lacks a goal."""

    def __init__(
        self,
        city: City,
        task: TaskSettings,
        wander: bool,
        seed: int,
        tell: Callable[[GoalStatus], None],
    ) -> None:
        self._graph, self._streets = city.graph, Streets(city, start_nodes(city, task))
        self._task, self._radius_m = TaskRunner(city, task, 1, seed), task.goal_radius_m
        self._wander, self._tell = wander, tell
        self._stops: deque[tuple[float, float]] = deque()
        self._xy_m = np.full(2, np.nan)
        self._goal, self._place, self._is_ordered = -1, (0.0, 0.0), False
        self._trips, self._stepped_trip, self._earned = 0, 0, 0.0

    @property
    def trip(self) -> int:
        """Counted from 1; 0 while there is no goal."""
        return self._trips if self._goal >= 0 else 0

    def order(self, places: Iterable[tuple[float, float]]) -> None:
        """Go to these in turn, and drop earlier orders, unless all of them are refused."""
        stops = deque(places)
        if self._begin_next(stops):
            self._stops = stops
            self._settle()

    def cancel(self) -> None:
        if self.trip:
            self._goal, self._stops = -1, deque()
            self._tell(GoalStatus("cancelled", self._place))

    def locate(self, xy_m: np.ndarray) -> None:
        """Learn where the agent is, also between steps."""
        if np.isfinite(xy_m).all():
            self._xy_m = xy_m
            self._settle()

    def step(self, poses: Poses) -> tuple[TaskStep, np.ndarray]:
        """Also `first`, which is true as each trip starts. With no goal, its node is -1."""
        self._xy_m = poses.xy_m[0]
        self._settle()
        first = poses.first | (not self.trip or self.trip != self._stepped_trip)
        now = self._task.step(self._standing(first=False)) if self.trip else None
        earned = np.array([self._earned], np.float32)
        self._stepped_trip, self._earned = self.trip, 0.0
        if now is None:
            code = np.zeros((1, self._task.goal_code.size), np.float32)
            return TaskStep(np.array([-1]), code, earned, earned, np.zeros(1, bool)), first
        return now._replace(reward=now.reward + earned, goal_reward=earned), first

    def _settle(self) -> None:
        while self.trip:
            if self._is_there():
                self._earned += float(self._task.step(self._standing(first=False)).goal_reward[0])
                status = GoalStatus("arrived", self._place)
            elif self._is_cut_off(self._goal):  # it was accepted before the first fix
                status = GoalStatus("refused", self._place, _NO_WAY)
            else:
                break
            self._goal = -1
            self._tell(status)
            self._begin_next(self._stops)
        if self._wander and not self.trip and self._node >= 0:
            self._begin(None)

    def _is_there(self) -> bool:
        return bool(np.linalg.norm(self._xy_m - self._graph.xy_m[self._goal]) <= self._radius_m)

    def _is_cut_off(self, goal: int) -> bool:
        """No street near the agent is joined to the goal's, as far as is known."""
        near = self._graph.distances_m(self._xy_m) <= OFF_STREET_M
        return bool(near.any() and self._graph.piece[goal] not in self._graph.piece[near])

    def _begin_next(self, stops: deque[tuple[float, float]]) -> bool:
        while stops:
            place = stops.popleft()
            try:
                goal = self._streets.node_at(*place)
                if self._is_cut_off(goal):
                    raise CitynavError(_NO_WAY)
            except CitynavError as error:
                self._tell(GoalStatus("refused", place if on_earth(*place) else None, str(error)))
            else:
                self._begin(goal, place)
                return True
        return False

    def _begin(self, goal: int | None, place: tuple[float, float] | None = None) -> None:
        self._is_ordered, self._goal = goal is not None, goal or 0
        self._task.order({} if goal is None else {0: goal})
        node = self._goal = int(self._task.step(self._standing(first=True)).goal_node[0])
        self._place = place or (float(self._graph.lat_deg[node]), float(self._graph.lng_deg[node]))
        self._trips += 1
        self._tell(GoalStatus("accepted", self._place))

    @property
    def _node(self) -> int:
        node, away_m = self._streets.nearest(self._xy_m)
        return node if away_m <= OFF_STREET_M else -1

    def _standing(self, first: bool) -> Poses:
        """A trip that starts from an unknown place counts as starting at its goal: it pays nil."""
        node, piece = self._node, self._graph.piece
        if node < 0 or (self._is_ordered and piece[node] != piece[self._goal]):
            node = self._goal
        return Poses(*map(np.array, ([node], [0.0], [first], [False], [self._xy_m])))
