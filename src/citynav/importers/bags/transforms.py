"""Where a bag's `/tf_static` and `/tf` say that sensors sit, and that the robot is."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import FrameTree, Mount, is_sound, is_world, xyzw
from citynav.importers.bags.bag import TF, Bag

_SAMPLED = 2000


class Transforms:
    """Unless the robot's `whole_path` is wanted, only the start of `/tf` is read."""

    def __init__(self, bag: Bag, whole_path: bool) -> None:
        self._tree = tree = FrameTree()
        # By child: the stamp, the time of receipt, x, y, z and a quaternion.
        self._rows: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        for topic in bag.topics(TF):
            is_static = topic.endswith("static")
            for count, (_, received_ns, raw) in enumerate(bag.rows([topic])):
                if count >= _SAMPLED and not (whole_path or is_static):
                    break
                for each in getattr(bag.parsed(topic, raw), "transforms", ()):
                    self._add(each, received_ns / 1e9, is_static)
        frames = sorted({*tree.parents, *tree.parents.values()})
        tops = Counter(
            top
            for frame in frames
            for top in [each for each in tree.chain(frame) if not is_world(each)][-1:]
            if "optical" not in top
        )
        self._base = tree.body() or max(tops, key=tops.__getitem__, default="")

    def mounting(self, frame: str) -> Rotation | None:
        """From a frame's axes to the body's, if it is on the body."""
        mount = self._tree.mount(frame, self._base)
        return mount.turn if mount else None

    def camera_mount(self, frame: str) -> Mount | None:
        return self._tree.camera_mount(frame, self._base)

    def path(self) -> tuple[str, np.ndarray] | None:
        """The outermost frame, and the body in it `[N, 9]`, in the columns of `_rows`."""
        chain = self._tree.chain(self._base)
        ends = [i for i, frame in enumerate(chain) if frame.rpartition("/")[2] == "map"]
        chain = chain[: ends[0] + 1] if ends else chain
        links = [np.array(self._rows[frame]) for frame in chain[:-1]]
        moving = [link for link in links if np.ptp(link[:, 2:], axis=0).any()]
        if not moving:
            return None
        often = max(moving, key=len)
        turn, xyz_m = Rotation.identity(len(often)), np.zeros((len(often), 3))
        for link in links:
            # The latest that had been received: localisers stamp their corrections ahead.
            latest = (link[:, 1].searchsorted(often[:, 1], "right") - 1).clip(0)
            held = link if link is often else link[latest]
            if link is not often and np.ptp(often[:, 1]) < np.ptp(often[:, 0]) / 2:
                held = link[(link[:, 0].searchsorted(often[:, 0], "right") - 1).clip(0)]
            step = Rotation.from_quat(held[:, 5:])
            turn, xyz_m = step * turn, step.apply(xyz_m) + held[:, 2:5]
        return chain[-1], np.hstack([often[:, :2], xyz_m, turn.as_quat()])

    def _add(self, told: Any, received_s: float, is_static: bool) -> None:
        child, parent = told.child_frame_id.lstrip("/"), told.header.frame_id.lstrip("/")
        stamp, shift, turn = told.header.stamp, told.transform.translation, told.transform.rotation
        if not is_sound(told.transform):
            return
        if is_static or child not in self._tree.parents:
            self._tree.add(told)
            self._rows[child] = []
        if self._tree.parents[child] == parent:
            times_s = stamp.sec + stamp.nanosec / 1e9, received_s
            self._rows[child].append((*times_s, shift.x, shift.y, shift.z, *xyzw(turn)))
