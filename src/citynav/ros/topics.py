"""The graph's topics: their types, their layouts, and what their rows mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sensor_msgs.msg import Image
from std_msgs.msg import Float32MultiArray, Float64MultiArray, Int32MultiArray, UInt8MultiArray

from citynav.city.geodesy import bearing_deg_from_yaw, yaw_rad_from_bearing
from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.ros.messages import array_message, read_array, read_views, views_message


@dataclass(frozen=True)
class Topic:
    name: str
    kind: type
    labels: tuple[str, ...] = ()

    def message(self, step: int, values: np.ndarray) -> Any:
        if self.kind is Image:
            return views_message(step, values)
        return array_message(self.kind, step, values, self.labels)

    def read(self, message: Any) -> tuple[int, np.ndarray]:
        try:
            return read_views(message) if self.kind is Image else read_array(message)
        except CitynavError as error:
            raise CitynavError(f"a message on topic {self.name} is malformed: {error}") from error


OBSERVATION = Topic("observation", Image)
POSE = Topic("pose", Float64MultiArray, ("agent", "east_m,north_m,yaw_rad,node,first,last"))
GOAL = Topic("goal", Float32MultiArray, ("agent", "code"))
REWARD = Topic("reward", Float32MultiArray, ("agent", "reward,goal_reward,first,terminal"))
DESTINATION = Topic("destination", Float64MultiArray, ("agent", "east_m,north_m,node"))
ACTION = Topic("action", Int32MultiArray, ("agent",))
DECISION = Topic("decision", UInt8MultiArray, ("safetensors",))
VALUE = Topic("value", Float32MultiArray, ("agent",))
OBSTACLES = Topic("obstacles", Float32MultiArray, ("obstacle", "east_m,north_m,yaw_rad"))
WEIGHTS = Topic("weights", UInt8MultiArray, ("safetensors",))


def pose_rows(xy_m: np.ndarray, poses: Poses) -> np.ndarray:
    """`xy_m` `[N, 2]` is where each node is."""
    yaw_rad = yaw_rad_from_bearing(poses.bearing_deg)
    return np.column_stack([poses.places_m(xy_m), yaw_rad, poses.node, poses.first, poses.last])


def read_poses(rows: np.ndarray) -> Poses:
    _, _, yaw_rad, node, first, last = rows.T
    return Poses(
        node.astype(np.int64), bearing_deg_from_yaw(yaw_rad), first > 0, last > 0, rows[:, :2]
    )
