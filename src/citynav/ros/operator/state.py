"""All that the page shows, gathered from topics and given out as JSON's types."""

import math
import re
import threading
import time
from collections import deque
from typing import Any

import cv2
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Path
from pydantic import FiniteFloat, TypeAdapter
from std_msgs.msg import Bool, String

from citynav.city.geodesy import LocalFrame, yaw_rad_from_bearing, yaw_rad_of
from citynav.city.render.scene import WATER_HALF_WIDTH_M, Scene
from citynav.city.store import City
from citynav.envs.waypoints import GoalState
from citynav.evaluation.sketches import Watch
from citynav.robot.navigator import DriverStatus
from citynav.robot.routes import Route
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import OK, WARN

_ASKED_S = 5.0
# Views are small and are shown enlarged.
_FULL_COLOUR = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
_SILENT_S = 5.0  # each node reports once a second
_MAX_NODES, _MAX_TEXT = 100, 500
# The courier repeats its last word on a goal until the next. The page has it from `goal_state`.
_GOAL_NEWS = re.compile(r"goal (refused|failed|cancelled): ")
_SIGMAS = math.sqrt(-2 * math.log(0.05))  # hold 95% of a normal distribution in the plane
_TRAIL_POINTS, _TRAIL_STEP_M, _JUMP_M = 500, 2.0, 50.0
_MAX_OTHERS = 255
_FAR_M, _GOALS_LAST_S = 1e8, 3.0
# The courier words a reason for a log: "LAT, LNG is outside the trained city: THE FIGURES".
_PLACE_AND_FIGURES = re.compile(r"^-?[\d.]+, -?[\d.]+ (is [^:]+).*")
_PLACES = TypeAdapter(dict[str, tuple[FiniteFloat, FiniteFloat]])
_POLYLINES = TypeAdapter(list[list[tuple[FiniteFloat, FiniteFloat]]])


def _rounded(xy_m: np.ndarray) -> list[Any]:
    """Rounds positions to a decimetre, which keeps the JSON short."""
    return np.round(np.asarray(xy_m, float), 1).tolist()


def chart(city: City) -> dict[str, Any]:
    """The page's map. Streets, water and buildings are each a list of polylines."""
    xy_m, scene = city.graph.xy_m, city.scene()
    return {
        "name": city.path.resolve().name,
        "credit": city.credit,
        "bounds_m": _rounded(np.stack([xy_m.min(axis=0), xy_m.max(axis=0)])),
        "streets_m": _rounded(xy_m[city.graph.edges]),
        "has_paths": city.has_paths,
        "water_m": _rounded(scene.water.reshape(-1, 2, 2)) if scene else [],
        "water_width_m": 2 * WATER_HALF_WIDTH_M,
        "buildings_m": _outlines_m(scene) if scene else [],
    }


def _outlines_m(scene: Scene) -> list[Any]:
    """Joins walls into outlines. A wall continues the one before if it starts where that ends."""
    outlines_m: list[Any] = []
    last = None
    walls_m = _rounded(scene.walls.reshape(-1, 2, 2))
    for building, (start_m, end_m) in zip(scene.wall_building.tolist(), walls_m, strict=True):
        if (building, start_m) != last:
            outlines_m.append([start_m])
        outlines_m[-1].append(end_m)
        last = building, end_m
    return outlines_m


class _Demand:
    """True while someone has asked lately. What nobody asks for need not be drawn or sent."""

    def __init__(self) -> None:
        self._asked_s = -math.inf

    def ask(self) -> None:
        self._asked_s = time.monotonic()

    def __bool__(self) -> bool:
        return time.monotonic() - self._asked_s < _ASKED_S


class Picture:
    """The newest picture of a topic, which is encoded only when it is fetched."""

    def __init__(self) -> None:
        self.count, self._shown_s = 0, 0.0
        self._rgb: np.ndarray | None = None

    def show(self, rgb: np.ndarray | None) -> None:
        self._rgb, self._shown_s = rgb, time.monotonic()
        self.count += 1

    def summary(self) -> dict[str, float] | None:
        age_s = time.monotonic() - self._shown_s
        return None if self._rgb is None else {"count": self.count, "age_s": age_s}

    def jpeg(self) -> bytes:
        """The picture as a JPEG, which is empty while there is none."""
        if (rgb := self._rgb) is None:
            return b""
        return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), _FULL_COLOUR)[1].tobytes()


class Problems:
    """The warnings, errors and silences of one namespace's nodes, from /diagnostics."""

    def __init__(self, namespace: str) -> None:
        self._name = re.compile(rf"citynav: {re.escape(namespace.rstrip('/'))}/(\w+)")
        self._reports: dict[str, tuple[float, bytes, str]] = {}

    def hear(self, message: DiagnosticArray) -> None:
        for status in message.status:
            found = self._name.fullmatch(status.name)
            if found and (found[1] in self._reports or len(self._reports) < _MAX_NODES):
                self._reports[found[1]] = time.monotonic(), status.level, status.message[:_MAX_TEXT]

    def summary(self) -> list[dict[str, Any]]:
        """The present problems, errors first."""
        problems = []
        for node, (heard_s, level, text) in self._reports.items():
            if (age_s := time.monotonic() - heard_s) > _SILENT_S:
                problems.append((False, node, f"silent for {age_s:.0f} s"))
            elif level != OK and not _GOAL_NEWS.match(text):
                problems.append((level == WARN, node, text))
        return [
            {"node": node, "level": "warning" if is_mild else "error", "text": text}
            for is_mild, node, text in sorted(problems)
        ]


def _checked_m(values_m: Any) -> np.ndarray:
    values_m = np.asarray(values_m, float)
    if not (np.abs(values_m) < _FAR_M).all():
        raise ValueError("a place in it is not on Earth")
    return values_m


def ellipse(covariance_m2: np.ndarray) -> dict[str, float]:
    """The half axes that hold 95% of a covariance `[2, 2]`, and the longer one's direction."""
    if not (np.abs(covariance_m2) < _FAR_M**4).all():
        raise ValueError("its covariance is not finite")
    variances_m2, axes = np.linalg.eigh(covariance_m2)
    minor_m, major_m = (_SIGMAS * np.sqrt(variances_m2.clip(0))).tolist()
    return {"major_m": major_m, "minor_m": minor_m, "yaw_rad": math.atan2(axes[1, 1], axes[0, 1])}


class RobotPosition:
    """A robot's position and trail, from its localiser."""

    def __init__(self) -> None:
        self.is_heard = self.is_lost = False
        self._position: dict[str, Any] = {}
        self._trail_m: deque[list[float]] = deque(maxlen=_TRAIL_POINTS)
        self._heard_s = 0.0

    def hear_lost(self, message: Bool) -> None:
        self.is_heard, self.is_lost = True, message.data

    def hear_pose(self, message: PoseWithCovarianceStamped) -> None:
        pose = message.pose.pose
        xy_m = _checked_m([pose.position.x, pose.position.y]).tolist()
        doubt = ellipse(np.reshape(message.pose.covariance, (6, 6))[:2, :2])
        yaw_rad = _finite_or_none(yaw_rad_of(pose.orientation))
        self._position = {"xy_m": xy_m, "yaw_rad": yaw_rad, "doubt": doubt}
        self.is_heard, self._heard_s = True, time.monotonic()
        moved_m = math.dist(xy_m, self._trail_m[-1]) if self._trail_m else math.inf
        if moved_m > _JUMP_M:
            self._trail_m.clear()
        if moved_m >= _TRAIL_STEP_M:
            self._trail_m.append(_rounded(xy_m))

    def summary(self) -> dict[str, Any] | None:
        if not self._position:
            return None
        age_s = time.monotonic() - self._heard_s
        return self._position | {"age_s": age_s, "trail_m": [*self._trail_m], "others_m": []}


class AgentPositions:
    """The simulated agents' positions, from `pose`. The page follows the first."""

    def __init__(self) -> None:
        self._watch, self._heard_s = Watch(), 0.0

    def hear_pose(self, message: Any) -> None:
        step, rows = topics.POSE.read(message)
        _checked_m(rows[:, :2][~np.isnan(rows[:, :2])])
        self._watch.place(step, topics.read_poses(rows))
        self._heard_s = time.monotonic()

    def hear_destination(self, message: Any) -> None:
        self._watch.aim(*topics.DESTINATION.read(message))

    def goal_m(self) -> list[float] | None:
        goal_m = self._watch.goal_m
        return _rounded(goal_m) if (np.abs(goal_m) < _FAR_M).all() else None

    def summary(self) -> dict[str, Any] | None:
        watch = self._watch
        if not (len(watch.places_m) and np.isfinite(watch.places_m[0]).all()):
            return None
        others_m = watch.places_m[1 : 1 + _MAX_OTHERS]
        return {
            "xy_m": watch.places_m[0].tolist(),
            "yaw_rad": _finite_or_none(yaw_rad_from_bearing(watch.poses.bearing_deg[0])),
            "doubt": None,
            "age_s": time.monotonic() - self._heard_s,
            "trail_m": _rounded(watch.route_m),
            "others_m": _rounded(others_m[np.isfinite(others_m).all(axis=1)]),
        }


def _finite_or_none(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


class PageState:
    """Everything that the page shows. Hold `lock` to pass it, or one of its parts, a message."""

    def __init__(self, namespace: str, frame: LocalFrame | None, goal_radius_m: float) -> None:
        self.lock = threading.Lock()
        self.robot, self.agents = RobotPosition(), AgentPositions()
        self.goals, self._goals_s, self.problems = GoalState(), 0.0, Problems(namespace)
        self.camera, self.sketch = Picture(), Picture()
        self.page_demand, self.sketch_demand = _Demand(), _Demand()
        self.has_robot_camera = False
        self.namespace, self._frame, self._goal_radius_m = namespace, frame, goal_radius_m
        self._layers: dict[str, Any] = {"revision": 0, "route_m": [], "closed_m": [], "places": []}
        self._route: Route | None = None
        self.driver: DriverStatus | None = None
        self.driver_s = 0.0

    def hear_driver(self, message: String) -> None:
        self.driver = DriverStatus.model_validate_json(message.data)
        self.driver_s = time.monotonic()

    @property
    def trip_id(self) -> str | None:
        """The id of the trip that is under way, if one is."""
        trip = self.goals.trip
        return trip.id if trip and trip.state == "accepted" else None

    def is_over(self, trip_id: str) -> bool:
        """Whether that trip has ended. False until any is heard of, since it may be resumed."""
        return self.goals.trip is not None and self.trip_id != trip_id

    def hear_goals(self, message: String) -> None:
        self.goals, self._goals_s = GoalState.model_validate_json(message.data), time.monotonic()

    def hear_places(self, message: String) -> None:
        places = _PLACES.validate_json(message.data).items()
        if frame := self._frame:
            self._revise(
                places=[[name, _rounded(_checked_m(frame.to_xy_m(*at)))] for name, at in places]
            )

    def hear_pose(self, message: PoseWithCovarianceStamped) -> None:
        self.robot.hear_pose(message)
        if self._route:
            position = message.pose.pose.position
            self._route.track(np.array([position.x, position.y]))

    def hear_route(self, message: Path) -> None:
        places_m = _checked_m([(at.pose.position.x, at.pose.position.y) for at in message.poses])
        self._route = Route(places_m) if len(places_m) else None
        self._revise(route_m=_rounded(places_m))

    def hear_closed_streets(self, message: String) -> None:
        lines = [line for line in _POLYLINES.validate_json(message.data) if line]
        if frame := self._frame:
            lines_m = [_checked_m(frame.to_xy_m(*np.transpose(line))) for line in lines]
            self._revise(closed_m=[_rounded(line_m) for line_m in lines_m])

    def layers(self) -> dict[str, Any]:
        """The route, closed streets and places. The page fetches them when `revision` changes."""
        return self._layers

    def live_picture(self) -> Picture:
        """The visualizer's picture, or a robot's camera while there is none."""
        self.sketch_demand.ask()
        return self.camera if self.has_robot_camera and not self.sketch.summary() else self.sketch

    def summary(self) -> dict[str, Any]:
        self.page_demand.ask()
        with self.lock:
            is_robot = self.robot.is_heard or self.has_robot_camera or bool(self.driver)
            refusal = self._are_goals_fresh and self.goals.refusal
            driver_age = {"age_s": time.monotonic() - self.driver_s}
            return {
                "is_robot": is_robot,
                "position": (self.robot if self.robot.is_heard else self.agents).summary(),
                "is_lost": self.robot.is_lost,
                "trip": self._trip(),
                "route_done_m": self._route.along_m if self._route else 0.0,
                "refusal": _PLACE_AND_FIGURES.sub(r"it \1", refusal) if refusal else None,
                # A robot's last step may be older than the end of its trip.
                "destination_m": None if is_robot else self.agents.goal_m(),
                "goal_radius_m": None if is_robot else self._goal_radius_m,
                "driver": self.driver.model_dump(mode="json") | driver_age if self.driver else None,
                "camera": self.camera.summary(),
                "problems": self.problems.summary(),
                "revision": self._layers["revision"],
            }

    @property
    def _are_goals_fresh(self) -> bool:
        return time.monotonic() - self._goals_s < _GOALS_LAST_S

    def _trip(self) -> dict[str, Any] | None:
        if not (trip := self.goals.trip):
            return None
        goal_m = None
        if self._frame and trip.lat is not None and trip.lng is not None:
            goal_m = _rounded(self._frame.to_xy_m(trip.lat, trip.lng))
        distance_m = trip.distance_m if self._are_goals_fresh else None
        return trip.model_dump() | {"goal_m": goal_m, "distance_m": distance_m}

    def _revise(self, **layers: list[Any]) -> None:
        self._layers = self._layers | layers | {"revision": self._layers["revision"] + 1}
