"""Where a tree of TF's transforms says that sensors sit on a robot's base."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.patches import Tilt

# Its columns are ahead, left and up, in an optical frame's axes of right, down and ahead.
OPTICAL = Rotation.from_matrix([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
_BASE_FRAMES = ("base_link", "base_footprint", "base", "body")


class Mount(NamedTuple):
    """The rigid transform from a sensor's axes to the base's."""

    turn: Rotation = Rotation.identity()
    xyz_m: np.ndarray = np.zeros(3)

    @classmethod
    def of(cls, transform: Any) -> "Mount":
        """Convert a `geometry_msgs/Transform` that `is_sound`."""
        shift, turn = transform.translation, transform.rotation
        return cls(Rotation.from_quat(xyzw(turn)), np.array([shift.x, shift.y, shift.z]))

    def then(self, other: "Mount") -> "Mount":
        return Mount(self.turn * other.turn, self.apply(other.xyz_m))

    def inverse(self) -> "Mount":
        return Mount(self.turn.inv(), -self.turn.inv().apply(self.xyz_m))

    def apply(self, points_m: np.ndarray) -> np.ndarray:
        return points_m @ self.turn.as_matrix().T + self.xyz_m


class FrameTree:
    def __init__(self) -> None:
        self.parents: dict[str, str] = {}
        self._mounts: dict[str, Mount] = {}

    def add(self, stamped: Any) -> None:
        """Add a `geometry_msgs/TransformStamped`, which replaces any earlier one of its child."""
        if is_sound(stamped.transform):
            child = stamped.child_frame_id.lstrip("/")
            self.parents[child] = stamped.header.frame_id.lstrip("/")
            self._mounts[child] = Mount.of(stamped.transform)

    def chain(self, frame: str) -> list[str]:
        """The frame and its ancestors."""
        chain = [frame.lstrip("/")]
        while (parent := self.parents.get(chain[-1])) and parent not in chain:
            chain.append(parent)
        return chain

    def body(self, wanted: str = "") -> str:
        """Name the base's frame: `wanted` if the tree has it, or else a usual name."""
        frames = sorted({*self.parents, *self.parents.values()})
        named = (
            each for base in _BASE_FRAMES for each in frames if each.rpartition("/")[2] == base
        )
        return wanted if wanted in frames else next(named, wanted)

    def mount(self, frame: str, base: str) -> Mount | None:
        """The transform from `frame` to `base`, or None unless both are on one body."""
        chain, base_chain = self.chain(frame), self.chain(base)
        shared = next((each for each in chain if each in base_chain), None)
        if not shared or is_world(shared):
            return None
        return self._within(base_chain, shared).inverse().then(self._within(chain, shared))

    def camera_mount(self, frame: str, base: str) -> Mount | None:
        """As `mount`, from a camera's ahead, left and up, whether or not `frame` is optical."""
        if (mount := self.mount(frame, base)) is None:
            return None
        z_up = mount.turn.as_matrix()[2, 2]
        is_link = z_up > 0.7 or (z_up < -0.7 and frame.endswith("link"))
        return mount if is_link and "optical" not in frame else mount.then(Mount(OPTICAL))

    def _within(self, chain: list[str], ancestor: str) -> Mount:
        mount = Mount()
        for frame in chain[: chain.index(ancestor)]:
            mount = self._mounts[frame].then(mount)
        return mount


def is_world(frame: str) -> bool:
    return frame.rpartition("/")[2].startswith(("map", "odom", "world", "earth", "utm"))


def xyzw(quaternion: Any) -> tuple[float, ...]:
    return quaternion.x, quaternion.y, quaternion.z, quaternion.w


def is_rotation(quaternion: Any) -> bool:
    return 0.7 < math.hypot(*xyzw(quaternion)) < 1.4


def is_sound(transform: Any) -> bool:
    shift = transform.translation
    return is_rotation(transform.rotation) and math.isfinite(shift.x + shift.y + shift.z)


def angles_of(turns: Rotation) -> np.ndarray:
    """Yaw, pitch and roll in degrees `[..., 3]`, with no warning of gimbal lock."""
    matrix = turns.as_matrix()
    yaw = np.arctan2(matrix[..., 1, 0], matrix[..., 0, 0])
    roll = np.arctan2(matrix[..., 2, 1], matrix[..., 2, 2])
    return np.degrees(np.stack([yaw, -np.arcsin(matrix[..., 2, 0].clip(-1, 1)), roll], axis=-1))


def tilt_of(angles_deg: np.ndarray) -> Tilt:
    """Convert REP 103's angles to a tilt in whole degrees, so that pictures share cached maps."""
    return Tilt(float(round(-angles_deg[1])), float(round(angles_deg[2])))
