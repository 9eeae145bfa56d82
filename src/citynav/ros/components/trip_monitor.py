"""The courier node's topics for a robot's route, its arrival, and the streets that are closed."""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from rclpy.node import Node
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import String

from citynav.city.geodesy import on_earth
from citynav.city.store import City
from citynav.city.visits import open_visit
from citynav.envs.waypoints import WaypointQueue
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.robot.odometry import Pose
from citynav.robot.pose_check import PoseCheck
from citynav.robot.routes import Route, Router
from citynav.robot.senses import stamp_s
from citynav.robot.trips import Ending, Trip
from citynav.ros.components.base_node import latched
from citynav.ros.components.odometry_listener import OdometryListener
from citynav.ros.components.saved_state import lasting_state
from citynav.ros.interfaces import poses
from citynav.ros.interfaces.parameters import CourierParameters

_LOCATED_S = 3.0
_OVERTAKEN_NS = 5 * 10**9  # beyond which the clock must have been set back


def check_latest(received_ns: int, obeyed_ns: int) -> None:
    """Orders wait on several topics, so one may be taken after a later one, which wins."""
    if 0 < obeyed_ns - received_ns < _OVERTAKEN_NS:
        raise CitynavError("an order that a later one has replaced")


class TripMonitor:
    def __init__(
        self, node: Node, city: City, given: CourierParameters, waypoints: WaypointQueue
    ) -> None:
        self._graph, self._given, self._waypoints = city.graph, given, waypoints
        self._router = Router(city, [open_visit(city, folder) for folder in given.visits])
        self._routes = node.create_publisher(Path, "route", latched(1))
        self._closures = node.create_publisher(String, "closed_streets", latched(1))
        self._trip: Trip | None = None
        self._trip_number, self._located_s = 0, -math.inf
        self._travelled_m: dict[str, float] = {}  # by each driver
        self._odometry, self._pose_check = OdometryListener(node), PoseCheck()
        # The stop's topic names the robot, with and without --nav2.
        self._saved = lasting_state(node.resolve_topic_name("emergency_stop"), "closed-streets")
        self._obeyed_ns: dict[frozenset[int], int] = {}  # for each stretch
        self._closed_elsewhere: list[list[float]] = []  # while the robot had another city
        self._restore_closures()
        self._tell_closures()
        self.handlers: list[tuple[type, str, Callable[[Any, int], None]]] = [
            (PoseWithCovarianceStamped, "localiser/pose", self._locate),
            (NavSatFix, "close_street", partial(self._set_closed, True)),
            (NavSatFix, "open_street", partial(self._set_closed, False)),
        ]

    @property
    def is_located(self) -> bool:
        return time.monotonic() - self._located_s < _LOCATED_S

    @property
    def left_m(self) -> float | None:
        """Along the route."""
        is_present = self._trip_number == self._waypoints.trip
        return self._trip.route.left_m if is_present and self._trip and self._trip.route else None

    def begin(self) -> None:
        """The queue's present trip, if it has one."""
        goal, self._trip_number, self._trip = self._waypoints.goal, self._waypoints.trip, None
        if self._trip_number:
            radius_m = self._given.goal_radius_m
            self._trip = Trip(self._router, goal, self._graph.xy_m[goal], radius_m, self._given)
        self._tell_route(None)

    def travel(self, driver: str, travelled_m: float) -> None:
        """That driver's total."""
        moved_m = max(travelled_m - self._travelled_m.get(driver, travelled_m), 0)
        self._travelled_m[driver] = travelled_m
        if self._trip:
            self._end(self._trip.move(moved_m))

    def _locate(self, message: PoseWithCovarianceStamped, _received_ns: int) -> None:
        if (estimate := poses.read_estimate(message)) is None:
            return
        self._located_s, time_s = time.monotonic(), stamp_s(message)
        self._pose_check.locate(estimate, self._odometry.track.at(time_s))
        self._waypoints.locate(np.array(estimate.pose[:2]))
        if trip := self._trip:
            route = trip.route
            self._end(trip.locate(estimate, time_s, self._pose_check.is_proven))
            if trip.route is not route:
                self._tell_route(trip.route)

    def _end(self, ending: Ending | None) -> None:
        if ending and self._trip_number == self._waypoints.trip:
            self._waypoints.end(*ending)

    def _set_closed(self, closed: bool, at: NavSatFix, received_ns: int) -> None:
        if not on_earth(at.latitude, at.longitude):
            raise CitynavError(f"{at.latitude}, {at.longitude} is no position")
        before = self._router.closed
        xy_m = self._graph.frame.to_xy_m(at.latitude, at.longitude)
        stretch = self._router.stretch_at(xy_m)
        check_latest(received_ns, self._obeyed_ns.get(frozenset(stretch), 0))
        self._obeyed_ns[frozenset(stretch)] = received_ns
        self._router.set_closed(stretch, closed)
        if len(self._router.closed) != len(before):
            if self._trip:
                self._trip.replan()
            self._tell_closures()

    def _restore_closures(self) -> None:
        """They are saved as places on the Earth, so that they also hold in a city imported anew."""
        assert self._saved.path
        with reading(self._saved.path, "; delete it to open every street"):
            places = [[float(lat), float(lng)] for lat, lng in self._saved.read() or []]
        for place in places:
            try:
                stretch = self._router.stretch_at(self._graph.frame.to_xy_m(*place))
            except CitynavError:
                self._closed_elsewhere.append(place)
            else:
                self._router.set_closed(stretch, True)

    def _tell_closures(self) -> None:
        graph, closed = self._graph, self._router.closed
        lines = [np.column_stack([graph.lat_deg[n], graph.lng_deg[n]]).tolist() for n in closed]
        self._closures.publish(String(data=json.dumps(lines)))
        middles = [np.mean(line[len(line) // 2 - 1 :][:2], axis=0).tolist() for line in lines]
        self._saved.write(self._closed_elsewhere + middles)

    def _tell_route(self, route: Route | None) -> None:
        """Its stamp is the trip's number, so that the driver never follows another trip's."""
        points_m = route.points_m if route else np.empty((0, 2))
        east_m, north_m = np.transpose(np.gradient(points_m, axis=0) if route else points_m)
        way = map(Pose.at, points_m, np.arctan2(north_m, east_m))
        head = poses.header(self._trip_number, self._given.frame)
        self._routes.publish(poses.path_message(head, way))
