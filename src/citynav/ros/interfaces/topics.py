"""The graph's topics: their types, their layouts, and what their rows mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sensor_msgs.msg import Image
from std_msgs.msg import (
    Float32MultiArray,
    Float64MultiArray,
    Int32MultiArray,
    Int64MultiArray,
    UInt8MultiArray,
)

from citynav.city.geodesy import bearing_deg_from_yaw, yaw_rad_from_bearing
from citynav.envs.world import MAX_AGENTS, Poses
from citynav.errors import CitynavError, parsing
from citynav.ros.interfaces.messages import array_message, read_array, read_views, views_message


@dataclass(frozen=True)
class Topic:
    """A topic of steps. `labels` name an array's dimensions, and the last lists its columns."""

    name: str
    kind: type
    labels: tuple[str, ...] = ()
    max_mb: int = 64

    def message(self, step: int, values: np.ndarray) -> Any:
        if self.kind is Image:
            return views_message(step, values)
        return array_message(self.kind, step, values, self.labels)

    def read(self, message: Any) -> tuple[int, np.ndarray]:
        with parsing(f"a message on topic {self.name}"):
            if len(message.data) * message.data.itemsize > self.max_mb * 10**6:
                raise ValueError(f"it is over the {self.max_mb} MB allowed")
            step, values = read_views(message) if self.kind is Image else read_array(message)
            self._check_shape(values.shape)
        return step, values

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        labels = self.labels
        if labels and (len(shape) != len(labels) or shape[-1] < labels[-1].count(",") + 1):
            raise ValueError(f"its shape is {list(shape)}, for {' by '.join(labels)}")
        if labels[:1] in ((), ("agent",)) and not 1 <= shape[0] <= MAX_AGENTS:
            raise ValueError(f"it has {shape[0]:,} agents, and 1 to {MAX_AGENTS:,} are allowed")


OBSERVATION = Topic("observation", Image)
FEATURES = Topic("features", Float32MultiArray, ("agent", "descriptor"))
POSE = Topic("pose", Float64MultiArray, ("agent", "east_m,north_m,yaw_rad,node,first,last"))
GOAL = Topic("goal", Float32MultiArray, ("agent", "code"))
REWARD = Topic("reward", Float32MultiArray, ("agent", "reward,goal_reward,first,terminal"))
DESTINATION = Topic("destination", Float64MultiArray, ("agent", "east_m,north_m,node"))
ACTION = Topic("action", Int32MultiArray, ("agent",))
DECISION = Topic("decision", UInt8MultiArray, ("safetensors",))
VALUE = Topic("value", Float32MultiArray, ("agent",))
OBSTACLES = Topic("obstacles", Float32MultiArray, ("obstacle", "east_m,north_m,yaw_rad"))
WEIGHTS = Topic("weights", UInt8MultiArray, ("safetensors",), max_mb=1024)
FROZEN_WEIGHTS = Topic("frozen_weights", UInt8MultiArray, ("safetensors",), max_mb=1024)
# Of a pretrained encoder, from which remote actors compute the features that they train on.
DESCRIPTOR = Topic("descriptor", UInt8MultiArray, ("safetensors",), max_mb=1024)
RESTART = Topic("restart", Int64MultiArray, ("start_step",))
PROGRESS = Topic("progress", Int64MultiArray, ("steps",))


def pose_rows(poses: Poses) -> np.ndarray:
    yaw_rad = yaw_rad_from_bearing(poses.bearing_deg)
    return np.column_stack([poses.xy_m, yaw_rad, poses.node, poses.first, poses.last])


def read_poses(rows: np.ndarray) -> Poses:
    _, _, yaw_rad, node, first, last, *_ = rows.T
    bearing_deg = bearing_deg_from_yaw(yaw_rad)
    return Poses(node_numbers(node), bearing_deg, first > 0, last > 0, rows[:, :2])


def read_terminal(rewards: np.ndarray, agents: int) -> np.ndarray:
    """Bool `[B]`: whose episodes the task has ended, from the rows of `reward`."""
    if len(rewards) != agents:
        raise CitynavError(f"reward has {len(rewards)} agents, and action {agents}")
    return rewards[:, 3] > 0


def node_numbers(column: np.ndarray) -> np.ndarray:
    """Int64 graph nodes, with -1 for NaN and for numbers out of range."""
    return np.where((column >= 0) & (column < 2**31), column, -1).astype(np.int64)
