"""rviz's messages for the map and for what moves on it."""

import cv2
import numpy as np
from geometry_msgs.msg import Point, Pose, PoseStamped, Vector3
from nav_msgs.msg import Path
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from citynav.city.geodesy import direction
from citynav.city.store import City
from citynav.envs.grid import Board
from citynav.evaluation.drawing.live_state import Watch
from citynav.evaluation.drawing.sketches import CONE, GOAL, INK, ROUTE, STREET, Colour

_LANDMARK = (130, 80, 170)
_CITY_AGENT_M, _BOARD_AGENT_M = 18.0, 0.6
_CONE_LENGTH = 4  # in agents' widths
_SHADES = np.arange(256, dtype=np.uint8)[:, None]
_VIRIDIS = cv2.applyColorMap(_SHADES, cv2.COLORMAP_VIRIDIS)[:, 0, ::-1]


class Markers:
    """Stamps are zero, which rviz reads as the latest, and layers lie a little above each other."""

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
        """Each GridWorld agent has a board of its own, so there only the first is shown."""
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
        """From purple at the route's lowest value to yellow at its highest."""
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
        """Of shapes `[S, ..., 2]`, less those that are NaN. With none, it removes the last one."""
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
