"""All that the page shows, gathered from topics and given out as JSON's types."""

import threading
import time
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from pydantic import BaseModel, FiniteFloat, TypeAdapter
from std_msgs.msg import String

from citynav.city.geodesy import LocalFrame
from citynav.robot.routes import Route
from citynav.ros.operator.chart import rounded
from citynav.ros.operator.pictures import Demand, Picture
from citynav.ros.operator.problems import Problems
from citynav.ros.operator.trips import Trips
from citynav.ros.operator.whereabouts import Localised, Stepped, checked_m

_POLYLINES = TypeAdapter(list[list[tuple[FiniteFloat, FiniteFloat]]])


class _DriverStatus(BaseModel):
    trip: int
    hindrance: str | None
    emergency: bool
    stop_id: str | None
    looking: bool
    trip_travelled_m: FiniteFloat
    failure: str | None = None


class Situation:
    """Whoever tells it or its parts of a message holds `lock`."""

    def __init__(self, namespace: str, frame: LocalFrame | None, goal_radius_m: float) -> None:
        self.lock = threading.Lock()
        self.localised, self.stepped = Localised(), Stepped()
        self.trips, self.problems = Trips(frame), Problems(namespace)
        self.camera, self.sketch = Picture(), Picture()
        self.page_demand, self.sketch_demand = Demand(), Demand()
        self.has_robot_camera = False
        self.namespace, self._frame, self._goal_radius_m = namespace, frame, goal_radius_m
        self._layers: dict[str, Any] = {"revision": 0, "route_m": [], "closed_m": []}
        self._route: Route | None = None
        self.driver: _DriverStatus | None = None
        self.driver_s = 0.0

    def hear_driver(self, message: String) -> None:
        self.driver = _DriverStatus.model_validate_json(message.data)
        self.driver_s = time.monotonic()

    def hear_pose(self, message: PoseWithCovarianceStamped) -> None:
        self.localised.hear_pose(message)
        if self._route:
            position = message.pose.pose.position
            self._route.track(np.array([position.x, position.y]))

    def hear_route(self, message: Path) -> None:
        places_m = checked_m([(at.pose.position.x, at.pose.position.y) for at in message.poses])
        self._route = Route(places_m) if len(places_m) else None
        self._revise(route_m=rounded(places_m))

    def hear_closed_streets(self, message: String) -> None:
        lines = [line for line in _POLYLINES.validate_json(message.data) if line]
        if frame := self._frame:
            lines_m = [checked_m(frame.to_xy_m(*np.transpose(line))) for line in lines]
            self._revise(closed_m=[rounded(line_m) for line_m in lines_m])

    def layers(self) -> dict[str, Any]:
        """What is long and seldom changes. The page fetches it when its revision does."""
        return self._layers

    def live_picture(self) -> Picture:
        """The visualizer's, which a robot with no step topics lacks."""
        self.sketch_demand.ask()
        return self.camera if self.has_robot_camera and not self.sketch.summary() else self.sketch

    def summary(self) -> dict[str, Any]:
        self.page_demand.ask()
        with self.lock:
            is_robot = self.localised.is_heard or self.has_robot_camera or bool(self.driver)
            driver_age = {"age_s": time.monotonic() - self.driver_s}
            return {
                "is_robot": is_robot,
                "position": (self.localised if self.localised.is_heard else self.stepped).summary(),
                "is_lost": self.localised.is_lost,
                "trip": self.trips.summary(),
                "route_done_m": self._route.along_m if self._route else 0.0,
                "refusal": self.trips.refusal(),
                # A robot's last step may be older than the end of its trip.
                "destination_m": None if is_robot else self.stepped.goal_m(),
                "goal_radius_m": None if is_robot else self._goal_radius_m,
                "driver": self.driver.model_dump() | driver_age if self.driver else None,
                "camera": self.camera.summary(),
                "problems": self.problems.summary(),
                "revision": self._layers["revision"],
            }

    def _revise(self, **layers: list[Any]) -> None:
        self._layers = self._layers | layers | {"revision": self._layers["revision"] + 1}
