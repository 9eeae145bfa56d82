"""The node that holds a robot's navigator, and serves its goals, route, closures and names."""

import json
import math
from functools import partial

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from pydantic import BaseModel, FiniteFloat
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import String

from citynav.city.geodesy import bearing_deg_from_yaw, on_earth
from citynav.city.places import NAMING_TOPIC, NamedPlace, add_places, checked_name, read_places
from citynav.city.store import open_city
from citynav.city.visits import open_visit
from citynav.envs.goals import CodeSettings
from citynav.envs.tasks import TaskRunner, TaskSettings, TaskStep
from citynav.envs.waypoints import Streets
from citynav.errors import CitynavError, parsing
from citynav.files import reading
from citynav.robot.navigator import Navigator
from citynav.robot.odometry import Pose
from citynav.robot.routes import Route
from citynav.robot.sensors import stamp_s
from citynav.ros import has_nav2_actions
from citynav.ros.goals import GoalTopics, check_latest
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import Health, header, path_message, read_estimate
from citynav.ros.interfaces.parameters import RobotCourierParameters
from citynav.ros.node import BEAT_S, lasting_state, latched
from citynav.ros.robot.driver import DriverNode
from citynav.ros.robot.nav2_actions import Nav2ActionsNode
from citynav.ros.robot.odometry import OdometryListener
from citynav.ros.steps import StepNode


class _Naming(BaseModel):
    name: str
    lat: FiniteFloat
    lng: FiniteFloat


class RobotCourierNode(StepNode):
    """Holds the navigator, which `driver` and `nav2_actions` share within its process."""

    resync = True

    def __init__(self) -> None:
        super().__init__("courier")
        params = self._params = self.declare(RobotCourierParameters)
        city = self._city = open_city(params.city)
        self._driver = None if params.dry_run else DriverNode()
        self._goals = GoalTopics(self, city, params.frame)
        visits = [open_visit(city, folder) for folder in params.visits]
        drive = self._driver.params if self._driver else None
        navigator = self._navigator = Navigator(city, params, drive, self._goals.announce, visits)
        self._serve_closures()
        self._goals.serve(
            navigator.goals, params.stops, lambda: navigator.distance_m, navigator.cancel
        )
        self._serve_names()
        self._routes = self.create_publisher(Path, "route", latched(1))
        self._route: Route | None = None
        self.create_subscription(PoseWithCovarianceStamped, "localiser/pose", self._locate, 1)
        task = TaskSettings(**params.model_dump(include={"kind", *CodeSettings.model_fields}))
        self._code, self._stepped_trip = TaskRunner(city, task).goal_code, 0
        self._send_task_step = self.task_publisher(city.graph.xy_m, params.queue_depth)
        self._poses = self.join([topics.POSE], params.queue_depth, self._answer)
        self.every(BEAT_S, self._publish_route)
        if self._driver:
            self._driver.serve(navigator, self._goals)
            self.companions.append(self._driver)
        else:
            OdometryListener(self, navigator.track)
        if has_nav2_actions():
            self.companions.append(Nav2ActionsNode(navigator, city, params.frame))

    def health(self) -> Health:
        return self._goals.health()

    def _answer(self) -> None:
        """Sends the policy its goal code. The reward is zero, or it would reveal the position."""
        step, first = self._poses.step, topics.read_poses(self._poses.pop()["pose"]).first[:1]
        trip, node = self._navigator.goals.trip, np.array([self._navigator.goal_node])
        first, self._stepped_trip = first | (not trip or trip != self._stepped_trip), trip
        code, nothing = self._code.of(node.clip(0)) * bool(trip), np.zeros(1, np.float32)
        self._send_task_step(step, TaskStep(node, code, nothing, nothing, nothing > 0), first)

    def _locate(self, message: PoseWithCovarianceStamped) -> None:
        if estimate := read_estimate(message):
            self._navigator.locate(stamp_s(message), estimate)
            if self._driver:
                self._driver.steer(repeat=True)

    def _publish_route(self) -> None:
        if (route := self._navigator.route) is not self._route:
            head, self._route = header(self.now_s(), self._params.frame), route
            self._routes.publish(path_message(head, _poses_along(route) if route else []))

    def _serve_closures(self) -> None:
        """Serves closed streets, saved by latitude and longitude to survive a new import."""
        self._closures = self.create_publisher(String, "closed_streets", latched(1))
        self._obeyed_ns: dict[frozenset[int], int] = {}  # for each stretch
        self._closed_elsewhere: list[list[float]] = []  # while the robot had another city
        # The stop's topic names the robot, with and without --nav2.
        self._saved = lasting_state(self.resolve_topic_name("emergency_stop"), "closed-streets")
        assert self._saved.path
        with reading(self._saved.path, "; delete it to open every street"):
            places = [[float(lat), float(lng)] for lat, lng in self._saved.read() or []]
        router = self._navigator.router
        for place in places:
            try:
                router.set_closed(router.stretch_at(self._city.graph.frame.to_xy_m(*place)), True)
            except CitynavError:
                self._closed_elsewhere.append(place)
        self._publish_closures()
        self._goals.subscribe(NavSatFix, "close_street", partial(self._set_closed, True))
        self._goals.subscribe(NavSatFix, "open_street", partial(self._set_closed, False))

    def _set_closed(self, closed: bool, at: NavSatFix, received_ns: int) -> None:
        if not on_earth(at.latitude, at.longitude):
            raise CitynavError(f"{at.latitude}, {at.longitude} is no position")
        router = self._navigator.router
        before = router.closed
        stretch = router.stretch_at(self._city.graph.frame.to_xy_m(at.latitude, at.longitude))
        check_latest(received_ns, self._obeyed_ns.get(frozenset(stretch), 0))
        self._obeyed_ns[frozenset(stretch)] = received_ns
        router.set_closed(stretch, closed)
        if len(router.closed) != len(before):
            self._navigator.replan()
            self._publish_closures()

    def _publish_closures(self) -> None:
        graph, closed = self._city.graph, self._navigator.router.closed
        lines = [np.column_stack([graph.lat_deg[n], graph.lng_deg[n]]).tolist() for n in closed]
        self._closures.publish(String(data=json.dumps(lines)))
        middles = [np.mean(line[len(line) // 2 - 1 :][:2], axis=0).tolist() for line in lines]
        self._saved.write(self._closed_elsewhere + middles)

    def _serve_names(self) -> None:
        self._places = self.create_publisher(String, "places", latched(1))
        self._goals.subscribe(String, NAMING_TOPIC, self._name)
        self._publish_places()

    def _name(self, message: String, _received_ns: int) -> None:
        """Names the robot's own place, or with JSON any other."""
        if message.data.startswith("{"):
            with parsing(f"a message on topic {NAMING_TOPIC}"):
                named = _Naming.model_validate_json(message.data)
            Streets(self._city).node_at(named.lat, named.lng)
            name, place = named.name, NamedPlace(named.lat, named.lng)
        elif (estimate := self._navigator.estimate) and not self._navigator.safety.is_lost:
            lat_deg, lng_deg = self._city.graph.frame.to_lat_lng(np.array(estimate.pose))
            bearing_deg = float(bearing_deg_from_yaw(estimate.pose.yaw_rad))
            name, place = message.data, NamedPlace(float(lat_deg), float(lng_deg), bearing_deg)
        else:
            raise CitynavError("a name for the robot's place, which it does not know")
        add_places(self._city.path, {checked_name(name): place})
        self._publish_places()

    def _publish_places(self) -> None:
        places = {name: at[:2] for name, at in read_places(self._city.path).items()}
        self._places.publish(String(data=json.dumps(places)))


def _poses_along(route: Route) -> list[Pose]:
    steps_m = np.diff(route.points_m, axis=0)
    yaws_rad = [math.atan2(north_m, east_m) for east_m, north_m in steps_m] or [0.0]
    return list(map(Pose.at, route.points_m, [*yaws_rad, yaws_rad[-1]]))
