"""The queue of goals that a user orders, and the task of a simulated agent that follows it."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, FiniteFloat

from citynav.city.geodesy import LocalFrame, on_earth
from citynav.city.places import find_place, read_landmarks
from citynav.city.store import City
from citynav.envs.goals import Place, start_nodes
from citynav.envs.tasks import TaskRunner, TaskSettings, TaskStep
from citynav.envs.world import Poses
from citynav.errors import CitynavError

OFF_STREET_M = 50.0
_MAX_STOPS = 1000
NO_WAY = "no street of the trained city leads there from here"
_SAME_GOAL_M = 1.0
_REPEAT_S = 3.0  # an order that is repeated so soon is the same order, even if it has ended
_IDS_KEPT, _IDS_SAVED = 1000, 20


def _read_stops(value: Any) -> Any:
    is_file = isinstance(value, str | Path)
    stops = read_landmarks(Path(value)) if is_file else value or ()
    if isinstance(stops, list | tuple) and len(stops) > _MAX_STOPS:
        raise ValueError(f"{len(stops):,} stops are more than the {_MAX_STOPS:,} allowed")
    return stops


Stops = Annotated[tuple[Place | str, ...], BeforeValidator(_read_stops)]
State = Literal["accepted", "refused", "arrived", "cancelled", "failed"]
Outcome = Literal["done", "cancelled", "missed", "interrupted", "invalid", "frame"]


class GoalStatus(BaseModel):
    """The JSON message on the topic `goal_status`."""

    state: State
    lat: FiniteFloat | None = None  # as it was ordered
    lng: FiniteFloat | None = None
    reason: str = ""
    id: str = ""
    distance_m: FiniteFloat | None = None


class GoalState(BaseModel):
    """The JSON message on the topic `goal_state`."""

    trip: GoalStatus | None = None  # the present one, or else the last
    refusal: str | None = None  # for a few seconds, why a later order was refused


class Order(NamedTuple):
    """A request to go to a latitude and a longitude."""

    place: tuple[float, float]
    id: str = ""
    bearing_deg: float | None = None  # the heading that was recorded with a named place
    tolerance_m: float | None = None  # how near a street it must lie, if stricter than usual

    @classmethod
    def to(cls, stop: tuple[float, float] | str, city: Path) -> "Order":
        """An order to a position, or to one of the city's named places."""
        if not isinstance(stop, str):
            return cls(stop)
        lat_deg, lng_deg, bearing_deg = find_place(city, stop)
        return cls((lat_deg, lng_deg), bearing_deg=bearing_deg)


class Ending(NamedTuple):
    outcome: Outcome
    reason: str = ""


@dataclass(eq=False)
class Tour:
    """Visits `orders` from `index` to the last, and then all of them `loops` more times."""

    orders: Sequence[Order]
    index: int = 0
    loops: int = 0
    ends_at: tuple[State, ...] = ("failed",)  # a robot that has failed may be in no state to go on
    is_resumed: bool = True  # after a restart, which an action's client does not outlast
    missed: list[tuple[int, str]] = field(default_factory=list)
    ending: Ending | None = None

    def advance(self, state: State, reason: str) -> None:
        """Record how the present order ended, and move to the next or end the tour."""
        if state != "arrived":
            self.missed.append((self.index, f"{state}: {reason}"))
        if state in self.ends_at:
            self.ending = Ending("missed", self.missed[-1][1])
        elif self.index + 1 < len(self.orders):
            self.index += 1
        elif self.loops:
            self.index, self.loops = 0, self.loops - 1
        else:
            self.ending = Ending("done")


def new_id() -> str:
    return uuid.uuid4().hex[:8]


class GoalQueue:
    """Holds the ordered goals. A trip serves one order, and a tour is several trips in turn.

    `begin` sets a trip up, or refuses its order by raising a `CitynavError`.
    """

    def __init__(
        self, frame: LocalFrame, begin: Callable[[Order], None], tell: Callable[[GoalStatus], None]
    ) -> None:
        self._frame, self._begin, self._listener = frame, begin, tell
        self.tour: Tour | None = None
        self.present, self.trips = Order((0.0, 0.0)), 0
        self._statuses: dict[str, GoalStatus] = {}  # the latest status of each id
        self._asked, self._asked_s, self._was_repeated = self.present, -math.inf, False

    @property
    def trip(self) -> int:
        """The present trip's number, from 1, or 0 while there is no goal."""
        return self.trips if self.tour else 0

    def memory(self) -> list[Any]:
        """The state that `resume` needs, as JSON values."""
        tour, recent = self.tour, [each.model_dump() for each in self._statuses.values()]
        orders = [self.present, *tour.orders[tour.index + 1 :]] if tour and tour.is_resumed else []
        return [self.trips, orders, recent[-_IDS_SAVED:], self._asked, self._was_repeated]

    def resume(self, memory: list[Any]) -> None:
        """Go on after a restart. An order that has ended is not begun again if it is repeated."""
        self.trips, orders, recent, asked, self._was_repeated = memory
        self._statuses = {each["id"]: GoalStatus(**each) for each in recent}
        self._asked, self._asked_s = Order(*asked), time.monotonic()
        self.trips -= bool(orders)
        if orders:
            self.follow(Tour([Order(*each) for each in orders]))

    def follow(self, tour: Tour) -> None:
        """Begin a tour, which replaces the present one unless all of its orders are refused."""
        if tour.index >= len(tour.orders):
            count = len(tour.orders)
            tour.ending = Ending("invalid", f"there is no waypoint {tour.index} among {count}")
        self._begin_next(tour)

    def request(self, order: Order) -> None:
        """Take one order from a topic. However often it is repeated, it starts only one trip."""
        is_repeat = time.monotonic() - self._asked_s < _REPEAT_S and self._is_at(order, self._asked)
        order_id = order.id
        if not order_id and self.tour and self.tour.is_resumed and self._is_at(order, self.present):
            order_id, self.tour = self.present.id, Tour([self.present])
        elif not order_id and is_repeat:
            # A goal that was sent once, cancelled and sent again is meant anew.
            was_cancelled = (
                last := self._statuses.get(self._asked.id)
            ) and last.state == "cancelled"
            order_id = "" if was_cancelled and not self._was_repeated else self._asked.id
        self._was_repeated = is_repeat and order_id == self._asked.id
        self._asked, self._asked_s = order._replace(id=order_id or new_id()), time.monotonic()
        if (status := self._statuses.get(order_id)) is None:
            self.follow(Tour([self._asked]))
        elif status.state != "accepted":
            self._listener(status)

    def cancel(self, only_id: str = "") -> None:
        if self.tour and only_id in ("", self.present.id):
            self.tour.ending, self.tour = Ending("cancelled"), None
            self._tell("cancelled", self.present)

    def end(self, state: State, reason: str = "") -> None:
        """End the present trip, and go on with its tour."""
        assert self.tour
        tour, self.tour = self.tour, None
        self._tell(state, self.present, reason)
        tour.advance(state, reason)
        for order in tour.orders[tour.index + 1 :] if tour.ending else ():
            self._tell("cancelled", order._replace(id=new_id()), "an earlier stop has failed")
        self._begin_next(tour)

    def _begin_next(self, tour: Tour) -> None:
        for _ in tour.orders:
            if tour.ending:
                return
            order = tour.orders[tour.index]
            order = order._replace(id=order.id or new_id())
            try:
                self._begin(order)
            except CitynavError as error:
                self._tell("refused", order, str(error))
                tour.advance("refused", str(error))
                continue
            if self.tour:
                self.tour.ending = Ending("interrupted", "a newer goal took its place")
            self.tour, self.present, self.trips = tour, order, self.trips + 1
            return self._tell("accepted", order)
        tour.ending = tour.ending or Ending("done")  # another loop would be refused again

    def _tell(self, state: State, order: Order, reason: str = "") -> None:
        lat_deg, lng_deg = order.place if on_earth(*order.place) else (None, None)
        status = GoalStatus(state=state, lat=lat_deg, lng=lng_deg, reason=reason, id=order.id)
        self._statuses[order.id] = status
        if len(self._statuses) > _IDS_KEPT:
            del self._statuses[next(iter(self._statuses))]
        self._listener(status)

    def _is_at(self, one: Order, other: Order) -> bool:
        with np.errstate(invalid="ignore"):
            one_m, other_m = self._frame.to_xy_m(*np.transpose([one.place, other.place]))
        return bool(np.linalg.norm(one_m - other_m) < _SAME_GOAL_M)


class Streets:
    """Finds places among some of a city's nodes, by default all."""

    def __init__(self, city: City, nodes: np.ndarray | None = None) -> None:
        self._city, self._nodes = city, np.arange(len(city.graph)) if nodes is None else nodes

    def nearest(self, xy_m: np.ndarray) -> tuple[int, float]:
        """The nearest node, and how many metres away it is."""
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

    def is_cut_off(self, xy_m: np.ndarray, goal: int) -> bool:
        """Whether there are streets near `xy_m`, which may be NaN, and none leads to the goal."""
        graph = self._city.graph
        near = graph.distances_m(xy_m) <= OFF_STREET_M
        return bool(near.any() and graph.piece[goal] not in graph.piece[near])


class Errands:
    """The courier task for one simulated agent that takes orders, and otherwise has random goals.

    It is paid as in training.
    """

    def __init__(
        self, city: City, task: TaskSettings, seed: int, tell: Callable[[GoalStatus], None]
    ) -> None:
        self._graph, self._streets = city.graph, Streets(city, start_nodes(city, task))
        self._task, self._radius_m = TaskRunner(city, task, 1, seed), task.goal_radius_m
        self.goals = GoalQueue(city.graph.frame, self._begin, tell)
        self._xy_m, self._goal, self._stepped_trip = np.full(2, np.nan), 0, 0

    @property
    def distance_m(self) -> float:
        """The straight-line distance to the goal."""
        return float(np.linalg.norm(self._xy_m - self._graph.xy_m[self._goal]))

    def step(self, poses: Poses) -> tuple[TaskStep, np.ndarray]:
        """The task's step, and `first` `[1]`, which is true at the start of each trip."""
        goals, earned, self._xy_m = self.goals, np.zeros(1, np.float32), poses.xy_m[0]
        while not goals.trip or self.distance_m <= self._radius_m or self._is_cut_off(self._goal):
            if not goals.trip:
                goal = self._task.step(self._standing(None, first=True)).goal_node[0]
                goals.follow(Tour([Order((self._graph.lat_deg[goal], self._graph.lng_deg[goal]))]))
                break
            if self._is_cut_off(self._goal):  # it was accepted before the first step
                goals.end("refused", NO_WAY)
            else:
                earned += self._task.step(self._standing(self._goal)).goal_reward
                goals.end("arrived")
        first, self._stepped_trip = poses.first | (goals.trip != self._stepped_trip), goals.trip
        now = self._task.step(self._standing(self._goal))
        return now._replace(reward=now.reward + earned, goal_reward=earned), first

    def _is_cut_off(self, goal: int) -> bool:
        return self._streets.is_cut_off(self._xy_m, goal)

    def _begin(self, order: Order) -> None:
        if self._is_cut_off(goal := self._streets.node_at(*order.place)):
            raise CitynavError(NO_WAY)
        self._goal = goal
        self._task.order({0: goal})
        self._task.step(self._standing(goal, first=True))

    def _standing(self, goal: int | None, first: bool = False) -> Poses:
        """The pose to show the task. A trip from an unknown place starts at its goal, to pay 0."""
        (node, away_m), piece = self._streets.nearest(self._xy_m), self._graph.piece
        if goal is not None and not (away_m <= OFF_STREET_M and piece[node] == piece[goal]):
            node = goal
        return Poses(*map(np.array, ([node], [0.0], [first], [False], [self._xy_m])))
