"""The courier task for one agent that takes orders."""

import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from citynav.city.geodesy import on_earth
from citynav.city.landmarks import read_landmarks
from citynav.city.store import City
from citynav.envs.goals import Place, start_nodes
from citynav.envs.tasks import TaskRunner, TaskSettings, TaskStep
from citynav.envs.world import Poses
from citynav.errors import CitynavError

OFF_STREET_M = 50.0
MAX_STOPS = 1000
_SAME_GOAL_M = 1.0
_REPEAT_S = 3.0  # within which an order that comes again is the same, even if it is over
_IDS_KEPT, _IDS_SAVED = 1000, 20
_NO_WAY = "no street of the trained city leads there from here"


def _read_stops(given: Any) -> Any:
    is_file = isinstance(given, str | Path)
    stops = read_landmarks(Path(given)) if is_file else given or ()
    if isinstance(stops, list | tuple) and len(stops) > MAX_STOPS:
        raise ValueError(f"{len(stops):,} stops are more than the {MAX_STOPS:,} allowed")
    return stops


Stops = Annotated[tuple[Place, ...], BeforeValidator(_read_stops)]


State = Literal["accepted", "refused", "arrived", "cancelled", "failed"]


class GoalStatus(NamedTuple):
    state: State
    place: tuple[float, float] | None  # as it was ordered
    reason: str = ""
    id: str = ""


class Order(NamedTuple):
    place: tuple[float, float]
    id: str


def new_id() -> str:
    return uuid.uuid4().hex[:8]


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
    """A trip runs from one order to its end. With `wander` the agent never lacks a goal.

    With `self_arriving` any position within the goal's radius ends it, and otherwise `end` does.
    """

    def __init__(
        self,
        city: City,
        task: TaskSettings,
        wander: bool,
        seed: int,
        tell: Callable[[GoalStatus], None],
        self_arriving: bool = True,
    ) -> None:
        self._graph, self._streets = city.graph, Streets(city, start_nodes(city, task))
        self._task, self._radius_m = TaskRunner(city, task, 1, seed), task.goal_radius_m
        self._wander, self._listener, self._self_arriving = wander, tell, self_arriving
        self._stops: deque[Order] = deque()
        self.xy_m = np.full(2, np.nan)
        self.goal, self.present, self._is_ordered = -1, Order((0.0, 0.0), ""), False
        self.trips, self._stepped_trip, self._earned = 0, 0, 0.0
        self._told: dict[str, GoalStatus] = {}  # the last word on each id
        self._asked, self._asked_s, self._was_repeated = self.present, -math.inf, False

    @property
    def trip(self) -> int:
        """Counted from 1; 0 while there is no goal."""
        return self.trips if self.goal >= 0 else 0

    @property
    def orders(self) -> list[Order]:
        """Those that are still to be carried out, the present one first."""
        return [self.present, *self._stops] if self.trip else []

    def memory(self) -> list[Any]:
        """As JSON, what `resume` needs."""
        recent = list(self._told.values())[-_IDS_SAVED:]
        return [self.trips, self.orders, recent, self._asked, self._was_repeated]

    def resume(self, memory: list[Any]) -> None:
        """After a restart. An order that has ended stays so, though it is still being published."""
        self.trips, orders, recent, (place, name), self._was_repeated = memory
        self._told = {each[-1]: GoalStatus(*each) for each in recent}
        self._asked, self._asked_s = Order(place, name), time.monotonic()
        self.trips -= bool(orders)  # the driver knows the present trip by its number
        self.order([at for at, _ in orders], [name for _, name in orders])

    def order(self, places: Iterable[tuple[float, float]], ids: Iterable[str] = ()) -> None:
        """Go to these in turn, and drop earlier orders, unless all of them are refused."""
        names = iter(ids)
        stops = deque(Order(place, next(names, "") or new_id()) for place in places)
        if self._begin_next(stops):
            self._stops = stops
            self._settle()

    def request(self, place: tuple[float, float], given_id: str = "") -> None:
        """One order from outside. One that is published again and again starts only one trip."""
        is_repeat = time.monotonic() - self._asked_s < _REPEAT_S and self._is_at(place, self._asked)
        if not given_id and self.trip and self._is_at(place, self.present):
            given_id = self.present.id
            self._stops.clear()
        elif not given_id and is_repeat:
            # A goal that was sent once, cancelled and sent again is meant anew.
            was_cancelled = (last := self._told.get(self._asked.id)) and last.state == "cancelled"
            given_id = "" if was_cancelled and not self._was_repeated else self._asked.id
        self._was_repeated = is_repeat and given_id == self._asked.id
        self._asked, self._asked_s = Order(place, given_id or new_id()), time.monotonic()
        if (told := self._told.get(given_id)) is None:
            self.order([place], [self._asked.id])
        elif told.state != "accepted":
            self._listener(told)

    def cancel(self, only_id: str = "") -> None:
        if self.trip and only_id in ("", self.present.id):
            self._stops.clear()
            self.end("cancelled")

    def end(self, state: State, reason: str = "") -> None:
        """The present trip, after which the next stop's begins."""
        self._close(state, reason)
        self._settle()

    def locate(self, xy_m: np.ndarray) -> None:
        """Learn where the agent is, also between steps."""
        if np.isfinite(xy_m).all():
            self.xy_m = xy_m
            self._settle()

    def step(self, poses: Poses) -> tuple[TaskStep, np.ndarray]:
        """Also `first`, which is true as each trip starts. With no goal, its node is -1.

        A robot earns nothing, since a reward would tell its policy where the localiser puts it.
        """
        if self._self_arriving:
            self.xy_m = poses.xy_m[0]
            self._settle()
        first = poses.first | (not self.trip or self.trip != self._stepped_trip)
        now = self._task.step(self._standing(self._short_of_goal_m())) if self.trip else None
        earned = np.array([self._earned * self._self_arriving], np.float32)
        self._stepped_trip, self._earned = self.trip, 0.0
        if now is None:
            code = np.zeros((1, self._task.goal_code.size), np.float32)
            return TaskStep(np.array([-1]), code, earned, earned, np.zeros(1, bool)), first
        reward = now.reward * self._self_arriving + earned
        return now._replace(reward=reward, goal_reward=earned), first

    @property
    def distance_m(self) -> float:
        """In a straight line to the goal."""
        return float(np.linalg.norm(self.xy_m - self._graph.xy_m[self.goal]))

    def _settle(self) -> None:
        while self.trip:
            if self._self_arriving and self.distance_m <= self._radius_m:
                self._close("arrived")
            elif self._is_cut_off(self.goal):  # it was accepted before the first fix
                self._close("refused", _NO_WAY)
            else:
                break
        if self._wander and not self.trip and self._node >= 0:
            self._begin(None)

    def _close(self, state: State, reason: str = "") -> None:
        if state == "arrived":
            at_goal = self._standing(self._graph.xy_m[self.goal])
            self._earned += float(self._task.step(at_goal).goal_reward[0])
        self._tell(GoalStatus(state, self.present.place, reason, self.present.id))
        self.goal = -1
        if state == "failed":  # a robot that has failed is in no state to try the next
            for place, name in self._stops:
                self._tell(GoalStatus("cancelled", place, "an earlier stop has failed", name))
            self._stops.clear()
        self._begin_next(self._stops)

    def _tell(self, status: GoalStatus) -> None:
        self._told[status.id] = status
        if len(self._told) > _IDS_KEPT:
            del self._told[next(iter(self._told))]
        self._listener(status)

    def _is_at(self, place: tuple[float, float], order: Order) -> bool:
        with np.errstate(invalid="ignore"):
            one_m, other_m = self._graph.frame.to_xy_m(*np.transpose([place, order.place]))
        return bool(np.linalg.norm(one_m - other_m) < _SAME_GOAL_M)

    def _short_of_goal_m(self) -> np.ndarray:
        """Or the task would draw a new goal for an agent that is not yet sure of its arrival."""
        if self.distance_m <= self._radius_m:
            return self._graph.xy_m[self.goal] + (1.001 * self._radius_m, 0)
        return self.xy_m

    def _is_cut_off(self, goal: int) -> bool:
        """No street near the agent is joined to the goal's, as far as is known."""
        near = self._graph.distances_m(self.xy_m) <= OFF_STREET_M
        return bool(near.any() and self._graph.piece[goal] not in self._graph.piece[near])

    def _begin_next(self, stops: deque[Order]) -> bool:
        while stops:
            place, name = order = stops.popleft()
            try:
                goal = self._streets.node_at(*place)
                if self._is_cut_off(goal):
                    raise CitynavError(_NO_WAY)
            except CitynavError as error:
                shown = place if on_earth(*place) else None
                self._tell(GoalStatus("refused", shown, str(error), name))
            else:
                self._begin(goal, order)
                return True
        return False

    def _begin(self, goal: int | None, order: Order | None = None) -> None:
        self._is_ordered, self.goal = goal is not None, goal or 0
        self._task.order({} if goal is None else {0: goal})
        node = self.goal = int(self._task.step(self._standing(self.xy_m, True)).goal_node[0])
        place = float(self._graph.lat_deg[node]), float(self._graph.lng_deg[node])
        self.present = order or Order(place, new_id())
        self.trips += 1
        self._tell(GoalStatus("accepted", self.present.place, id=self.present.id))

    @property
    def _node(self) -> int:
        node, away_m = self._streets.nearest(self.xy_m)
        return node if away_m <= OFF_STREET_M else -1

    def _standing(self, xy_m: np.ndarray, first: bool = False) -> Poses:
        """A trip that starts from an unknown place counts as starting at its goal: it pays nil."""
        node, piece = self._node, self._graph.piece
        if node < 0 or (self._is_ordered and piece[node] != piece[self.goal]):
            node = self.goal
        return Poses(*map(np.array, ([node], [0.0], [first], [False], [xy_m])))
