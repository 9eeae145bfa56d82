"""Pictures and markers for rviz, made only while somebody looks at them."""

from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np
from geometry_msgs.msg import Point, Pose, PoseStamped, TransformStamped, Vector3
from nav_msgs.msg import Path
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from citynav.city.geodesy import direction, yaw_rad_from_bearing
from citynav.city.store import City, open_city
from citynav.envs.goals import landmarks_xy_m
from citynav.envs.grid import Board
from citynav.errors import CitynavError
from citynav.evaluation.sketches import (
    CONE,
    GOAL,
    INK,
    ROUTE,
    STREET,
    CitySketch,
    Colour,
    Watch,
    draw_board,
    draw_panorama,
)
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import Health, header, image_message, quaternion
from citynav.ros.interfaces.parameters import VisualizerParameters
from citynav.ros.node import latched
from citynav.ros.steps import StepNode

_LANDMARK = (130, 80, 170)
_CITY_AGENT_M, _BOARD_AGENT_M = 18.0, 0.6
_CONE_LENGTH = 4  # in agents' widths
_SHADES = np.arange(256, dtype=np.uint8)[:, None]
_VIRIDIS = cv2.applyColorMap(_SHADES, cv2.COLORMAP_VIRIDIS)[:, 0, ::-1]


class _Markers:
    """Makes rviz's markers. Their stamps are zero, which rviz reads as the latest."""

    def __init__(self, frame: str, on_board: bool, field_of_view_deg: float) -> None:
        self._field_of_view_deg = field_of_view_deg
        self._header, self._on_board = Header(frame_id=frame), on_board
        self._size_m = _BOARD_AGENT_M if on_board else _CITY_AGENT_M

    def city(self, city: City, landmarks_m: np.ndarray) -> MarkerArray:
        xy_m = city.graph.xy_m
        markers = [
            self._marker("streets", Marker.LINE_LIST, xy_m[city.graph.edges], STREET, 0.35, 0),
            self._marker("landmarks", Marker.SPHERE_LIST, landmarks_m, _LANDMARK, 0.7, 1),
        ]
        if city.credit:
            credit = self._marker("credit", Marker.TEXT_VIEW_FACING, np.zeros((0, 2)), INK, 1.5, 0)
            credit.action, credit.text = Marker.ADD, city.credit.replace("©", "(c)")
            credit.scale = Vector3(z=1.5 * self._size_m)
            credit.pose.position.y = xy_m[:, 1].min() - 3 * self._size_m
            markers.append(credit)
        return MarkerArray(markers=markers)

    def board(self, board: Board) -> MarkerArray:
        lines = [[(x, 0), (x, board.height)] for x in range(board.width + 1)]
        lines += [[(0, y), (board.width, y)] for y in range(board.height + 1)]
        lines_m = (np.array(lines) - 0.5) * (1, -1)
        return MarkerArray(
            markers=[self._marker("board", Marker.LINE_LIST, lines_m, STREET, 0.06, 0)]
        )

    def agents(self, watch: Watch, goal_radius_m: float) -> MarkerArray:
        """Marks the agents. On GridWorld each has its own board, so only the first is shown."""
        places_m = watch.places_m[:1] if self._on_board else watch.places_m
        markers = [
            self._value(watch),
            self._marker("goal", Marker.SPHERE_LIST, watch.goal_m, GOAL, 1.3, 3),
            self._marker("agents", Marker.SPHERE_LIST, places_m, ROUTE, 1, 6),
        ]
        if self._on_board:
            obstacles_m = watch.obstacles[:, :2]
            markers.append(self._marker("obstacles", Marker.CUBE_LIST, obstacles_m, INK, 1.3, 4))
        else:
            ring_m = watch.goal_m + goal_radius_m * direction(np.linspace(0, 360, 49))
            markers.append(self._marker("goal ring", Marker.LINE_STRIP, ring_m, GOAL, 0.2, 3))
            markers.append(self._cones(places_m, watch.poses.bearing_deg))
        return MarkerArray(markers=markers)

    def route(self, watch: Watch) -> Path:
        poses = [Pose(position=point) for point in self._points(watch.route_m, 4)]
        stamped = [PoseStamped(header=self._header, pose=pose) for pose in poses]
        return Path(header=self._header, poses=stamped)

    def _cones(self, places_m: np.ndarray, bearing_deg: np.ndarray) -> Marker:
        edges_deg = bearing_deg[:, None] + np.array([0.5, -0.5]) * self._field_of_view_deg
        far_m = places_m[:, None] + _CONE_LENGTH * self._size_m * direction(edges_deg)
        corners_m = np.concatenate([places_m[:, None], far_m], axis=1)
        cones = self._marker("view cones", Marker.TRIANGLE_LIST, corners_m, CONE, 1, 5)
        cones.scale, cones.color.a = Vector3(x=1.0, y=1.0, z=1.0), 0.7
        return cones

    def _value(self, watch: Watch) -> Marker:
        """Colours the route from purple at its lowest value to yellow at its highest."""
        known = np.isfinite(watch.values)
        dots = self._marker("value", Marker.SPHERE_LIST, watch.route_m[known], INK, 0.8, 2)
        if known.any():
            values = watch.values[known] - watch.values[known].min()
            shades = (255 * values / max(values.max(), 1e-6)).astype(int)
            dots.colors = [_colour(rgb) for rgb in _VIRIDIS[shades].tolist()]
        return dots

    def _marker(
        self, name: str, kind: int, xy_m: np.ndarray, colour: Colour, size: float, layer: int
    ) -> Marker:
        """Draws the finite shapes of `[S, ..., 2]`. With none, it deletes the marker `name`."""
        xy_m = np.atleast_2d(xy_m)
        xy_m = xy_m[np.isfinite(xy_m).all(axis=tuple(range(1, xy_m.ndim)))]
        size_m, is_line = size * self._size_m, kind in (Marker.LINE_LIST, Marker.LINE_STRIP)
        depth_m = 0.0 if is_line else 0.05 * self._size_m
        return Marker(
            header=self._header,
            ns=name,
            type=kind,
            action=Marker.ADD if len(xy_m) else Marker.DELETE,
            scale=Vector3(x=size_m, y=0.0 if is_line else size_m, z=depth_m),
            color=_colour(colour),
            points=self._points(xy_m, layer),
        )

    def _points(self, xy_m: np.ndarray, layer: int) -> list[Point]:
        z_m = 0.05 * layer * self._size_m
        return [Point(x=x, y=y, z=z_m) for x, y in xy_m.reshape(-1, 2).astype(float).tolist()]


def _colour(rgb: Colour) -> ColorRGBA:
    return ColorRGBA(r=rgb[0] / 255, g=rgb[1] / 255, b=rgb[2] / 255, a=1.0)


class VisualizerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("visualizer")
        params = self._params = self.declare(VisualizerParameters)
        if bool(params.city) == bool(params.board):
            raise CitynavError("give either city or board")
        self._markers = _Markers(params.frame, bool(params.board), params.view.field_of_view_deg)
        self._watch = Watch()
        self._map, self._has_map = self.create_publisher(MarkerArray, "viz/map", latched(1)), False
        drawings: list[tuple[type, str, Callable[[], Any]]] = [
            (
                MarkerArray,
                "agents",
                lambda: self._markers.agents(self._watch, params.goal_radius_m),
            ),
            (Path, "route", lambda: self._markers.route(self._watch)),
            (Image, "picture", self._picture),
        ]
        if params.city:
            self._city = open_city(params.city, params.view)
            drawings += [(Image, "view", self._view), (Image, "panorama", self._panorama)]
        self._drawings = {
            name: (self.create_publisher(kind, f"viz/{name}", 1), draw)
            for kind, name, draw in drawings
        }
        self._broadcaster = None
        if find_spec("tf2_ros"):
            from tf2_ros import TransformBroadcaster

            self._broadcaster = TransformBroadcaster(self)
        self._inputs: dict[topics.Topic, Any] = {}
        self._watched: set[str] = set()
        self._observation, self._has_changed = b"", False
        self._drawing = self.every(1 / params.rate_hz, self._draw)
        self._drawing.cancel()
        self.every(0.5, self._follow_subscribers)

    def health(self) -> Health:
        return Health("drawing" if self._watched else "nobody is watching")

    def _follow_subscribers(self) -> None:
        if not self._has_map and self._map.get_subscription_count():
            self._map.publish(self._whole_map())
            self._has_map = True
        watched = {
            name for name, (out, _) in self._drawings.items() if out.get_subscription_count()
        }
        if self._broadcaster and self.count_subscribers("/tf"):
            watched.add("tf")
        if watched != self._watched:
            self._watched, self._has_changed = watched, True
            self._listen(watched)
            (self._drawing.reset if watched else self._drawing.cancel)()

    def _listen(self, watched: set[str]) -> None:
        """Subscribes with best effort, so that a slow visualizer never holds other nodes up."""
        needed = {topics.POSE, topics.DESTINATION} if watched else set()
        if watched & {"agents", "picture"}:
            needed |= {topics.VALUE, topics.OBSTACLES}
        if watched & {"view", "picture"} and self._params.city:
            needed.add(topics.OBSERVATION)
        for topic in self._inputs.keys() - needed:
            self.destroy_subscription(self._inputs.pop(topic))
        for topic in needed - self._inputs.keys():
            # A batch of views is megabytes, so it stays unread until it is drawn.
            raw = topic == topics.OBSERVATION
            qos = QoSProfile(depth=1 if raw else 10, reliability=ReliabilityPolicy.BEST_EFFORT)
            hear = partial(self._hear, topic)
            self._inputs[topic] = self.create_subscription(
                topic.kind, topic.name, hear, qos, raw=raw
            )
        if not watched:
            self._watch = Watch()

    def _hear(self, topic: topics.Topic, message: Any) -> None:
        self._has_changed = True
        if topic == topics.OBSERVATION:
            self._observation = message
            return
        watch = self._watch
        with self.dropping():
            step, rows = topic.read(message)
            if topic == topics.POSE:
                watch.place(step, topics.read_poses(rows))
            else:
                note = {topics.DESTINATION: watch.aim, topics.VALUE: watch.appraise}
                note.get(topic, watch.block)(step, rows)

    def _draw(self) -> None:
        if not (self._has_changed and len(self._watch.places_m)):
            return
        if self._observation:
            message, self._observation = deserialize_message(self._observation, Image), b""
            with self.dropping():
                self._watch.view = topics.OBSERVATION.read(message)[1][0]
        self._has_changed = False
        for name, (publisher, draw) in self._drawings.items():
            if name in self._watched and (message := draw()) is not None:
                publisher.publish(message)
        if self._broadcaster and (transform := self._transform()):
            self._broadcaster.sendTransform(transform)

    def _whole_map(self) -> MarkerArray:
        params = self._params
        if params.board:
            return self._markers.board(params.board)
        has_landmarks = params.goal_code == "landmarks"
        landmarks_m = landmarks_xy_m(self._city, params) if has_landmarks else np.zeros((0, 2))
        return self._markers.city(self._city, landmarks_m)

    @cached_property
    def _sketch(self) -> CitySketch:
        return CitySketch(self._city, self._params.goal_radius_m)

    def _picture(self) -> Image | None:
        watch, has_goal = self._watch, np.isfinite(self._watch.goal_m).all()
        if board := self._params.board:
            pieces = watch.places_m[0], watch.goal_m, watch.obstacles
            return image_message(draw_board(board, *pieces)) if has_goal else None
        caption = f"step {watch.step}" + ("" if has_goal else "   no goal")
        seen = watch.view, watch.route_m, watch.poses.bearing_deg[0], watch.goal_m
        return image_message(self._sketch.draw(*seen, caption))

    def _view(self) -> Image:
        return image_message(self._watch.view)

    def _panorama(self) -> Image | None:
        node, bearing_deg = self._watch.poses.node[0], self._watch.poses.bearing_deg[0]
        return image_message(draw_panorama(self._city, node, bearing_deg)) if node >= 0 else None

    def _transform(self) -> TransformStamped | None:
        """The agent's pose in a frame of its own, so that `base_link` keeps its one parent."""
        if not np.isfinite(xy_m := self._watch.places_m[0]).all():
            return None
        agent = TransformStamped(child_frame_id=f"{self.get_namespace()}/courier".lstrip("/"))
        agent.header = header(self.now_s(), self._params.frame)
        agent.transform.translation.x, agent.transform.translation.y = xy_m.tolist()
        yaw_rad = np.nan_to_num(yaw_rad_from_bearing(self._watch.poses.bearing_deg[0]))
        agent.transform.rotation = quaternion(yaw_rad)
        return agent
