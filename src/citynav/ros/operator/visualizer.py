"""Pictures and markers for rviz, made only while somebody looks at them."""

from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Path
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from visualization_msgs.msg import MarkerArray

from citynav.city.geodesy import yaw_rad_from_bearing
from citynav.city.store import open_city
from citynav.envs.goals import landmarks_xy_m
from citynav.errors import CitynavError
from citynav.evaluation.drawing.live_state import Watch
from citynav.evaluation.drawing.sketches import CitySketch, draw_board, draw_panorama
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.markers import Markers
from citynav.ros.interfaces.messages import Health, image_message, quaternion
from citynav.ros.interfaces.parameters import VisualizerParameters
from citynav.ros.node import latched
from citynav.ros.steps import StepNode


class VisualizerNode(StepNode):
    def __init__(self) -> None:
        super().__init__("visualizer")
        given = self._given = self.declare(VisualizerParameters)
        if bool(given.city) == bool(given.board):
            raise CitynavError("give either city or board")
        self._markers, self._watch = (
            Markers(given.frame, bool(given.board), given.view.field_of_view_deg),
            Watch(),
        )
        self._map, self._has_map = self.create_publisher(MarkerArray, "viz/map", latched(1)), False
        drawings: list[tuple[type, str, Callable[[], Any]]] = [
            (MarkerArray, "agents", lambda: self._markers.agents(self._watch, given.goal_radius_m)),
            (Path, "route", lambda: self._markers.route(self._watch)),
            (Image, "picture", self._picture),
        ]
        if given.city:
            self._city = open_city(given.city, given.view)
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
        self._observation, self._is_news = b"", False
        self._drawing = self.every(1 / given.rate_hz, self._draw)
        self._drawing.cancel()
        self.every(0.5, self._count_onlookers)

    def health(self) -> Health:
        return Health("drawing" if self._watched else "nobody is watching")

    def _count_onlookers(self) -> None:
        if not self._has_map and self._map.get_subscription_count():
            self._map.publish(self._whole_map())
            self._has_map = True
        watched = {
            name for name, (out, _) in self._drawings.items() if out.get_subscription_count()
        }
        if self._broadcaster and self.count_subscribers("/tf"):
            watched.add("tf")
        if watched != self._watched:
            self._watched, self._is_news = watched, True
            self._listen(watched)
            (self._drawing.reset if watched else self._drawing.cancel)()

    def _listen(self, watched: set[str]) -> None:
        """Best effort, so that a slow onlooker never holds the other nodes up."""
        needed = {topics.POSE, topics.DESTINATION} if watched else set()
        if watched & {"agents", "picture"}:
            needed |= {topics.VALUE, topics.OBSTACLES}
        if watched & {"view", "picture"} and self._given.city:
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
        self._is_news = True
        if topic == topics.OBSERVATION:
            self._observation = message
            return
        with self.dropping():
            self._note(topic, *topic.read(message))

    def _note(self, topic: topics.Topic, step: int, rows: np.ndarray) -> None:
        watch = self._watch
        if topic == topics.POSE:
            watch.place(step, topics.read_poses(rows))
        else:
            note = {topics.DESTINATION: watch.aim, topics.VALUE: watch.appraise}
            note.get(topic, watch.block)(step, rows)

    def _draw(self) -> None:
        if not (self._is_news and len(self._watch.places_m)):
            return
        if self._observation:
            message, self._observation = deserialize_message(self._observation, Image), b""
            with self.dropping():
                self._watch.view = topics.OBSERVATION.read(message)[1][0]
        self._is_news = False
        for name, (publisher, draw) in self._drawings.items():
            if name in self._watched and (message := draw()) is not None:
                publisher.publish(message)
        if self._broadcaster and (transform := self._transform()):
            self._broadcaster.sendTransform(transform)

    def _whole_map(self) -> MarkerArray:
        given = self._given
        if given.board:
            return self._markers.board(given.board)
        has_landmarks = given.goal_code == "landmarks"
        landmarks_m = landmarks_xy_m(self._city, given) if has_landmarks else np.zeros((0, 2))
        return self._markers.city(self._city, landmarks_m)

    @cached_property
    def _sketch(self) -> CitySketch:
        return CitySketch(self._city, self._given.goal_radius_m)

    def _picture(self) -> Image | None:
        watch, has_goal = self._watch, np.isfinite(self._watch.goal_m).all()
        if board := self._given.board:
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
        """To a frame of our own, so that a robot's `base_link` keeps its one parent."""
        if not np.isfinite(xy_m := self._watch.places_m[0]).all():
            return None
        agent = TransformStamped(child_frame_id=f"{self.get_namespace()}/courier".lstrip("/"))
        agent.header.stamp, agent.header.frame_id = (
            self.get_clock().now().to_msg(),
            self._given.frame,
        )
        agent.transform.translation.x, agent.transform.translation.y = xy_m.tolist()
        yaw_rad = np.nan_to_num(yaw_rad_from_bearing(self._watch.poses.bearing_deg[0]))
        agent.transform.rotation = quaternion(yaw_rad)
        return agent
