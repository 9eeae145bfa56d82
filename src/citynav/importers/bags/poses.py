"""Making a level path on the Earth of a bag's transforms and poses, in whatever axes."""

import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import utm
from scipy.ndimage import median_filter
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import FrameTree, Mount, angles_of, is_sound, is_world, xyzw
from citynav.city.geodesy import LocalFrame, as_complex, wrap_deg
from citynav.importers.bags.drives import TF, Bag

MOST_GAP_S = 3.0
MAX_OFFSET_M = 100_000.0
_SAMPLED = 2000
_Z_DOWN = re.compile(r"(?<![a-z])(ned|frd)(?![a-z/])", re.IGNORECASE)  # as REP 103 names it
_X, _Y, _Z = np.eye(3)
_NED = Rotation.from_matrix([_Y, _X, -_Z])
_STEEPEST_STREET_RAD = np.radians(20)
_CHORD_S, _LEAST_CLIMB_M_S, _MOST_CLIMB_M = 5, 0.5, 20.0
_LEAST_JUMP_M, _LEAST_JUMP_M_PER_S = 1.0, 8.0
MOST_CORRECTION_M = 10.0  # a longer jump in a map is a restart, or ends a time of being lost
BLIND_S = 0.25  # for longer, a robot cannot be trusted to keep its speed and its rate of turn
_FACING_ZERO_DEG = 20.0
_FITTED_M, _LEAST_SPREAD_M, _MOST_BRIDGED_M = 40.0, 4.0, 100.0


class Path(NamedTuple):
    """A pose's path on the Earth. A jump is the times before and after it, and its length."""

    poses: np.ndarray  # [N, 7], as from `levelled`
    places: np.ndarray  # [N, 3]: time, latitude and longitude
    is_dead_reckoned: bool
    resets: list[tuple[float, ...]]  # across which the path was continued
    corrections: list[tuple[float, ...]]  # which were kept


class Transforms:
    """A bag's tree of frames. Only the start of `/tf` is read, unless the `whole_path` is wanted.

    `path` is the body in the outermost frame, `world`: `[N, 9]` in the columns of `_rows`. It is
    empty if the body does not move.
    """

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
        self.world, self.path = self._path()

    def mounting(self, frame: str) -> Rotation | None:
        """From a frame's axes to the body's, if it is on the body."""
        mount = self._tree.mount(frame, self._base)
        return mount.turn if mount else None

    def camera_mount(self, frame: str) -> Mount | None:
        return self._tree.camera_mount(frame, self._base)

    def _path(self) -> tuple[str, np.ndarray]:
        chain = self._tree.chain(self._base)
        ends = [i for i, frame in enumerate(chain) if frame.rpartition("/")[2] == "map"]
        chain = chain[: ends[0] + 1] if ends else chain
        links = [np.array(self._rows[frame]) for frame in chain[:-1]]
        moving = [link for link in links if np.ptp(link[:, 2:], axis=0).any()]
        if not moving:
            return "", np.zeros((0, 9))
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


def imu_angles_deg(quaternions: np.ndarray, frame: str, mounting: Rotation | None) -> np.ndarray:
    """The body's yaw, pitch and roll `[N, 3]`, from the orientations of an IMU in that frame."""
    turns = Rotation.from_quat(quaternions)
    if _Z_DOWN.search(frame):
        turns = _NED * turns
        mounting = Rotation.from_rotvec(np.pi * _X) if mounting is None else mounting
    return angles_of(turns if mounting is None else turns * mounting.inv())


def levelled(
    times_s: np.ndarray,
    xyz_m: np.ndarray,
    quaternions: np.ndarray,
    world: str,
    child: str,
    mounting: Rotation | None,
) -> np.ndarray:
    """Time, east, north, up, and the body's yaw, pitch and roll in degrees or NaN, `[N, 7]`.

    Up is along the child's axis that neither swings nor leads the way, and is square to the travel.
    No motion tells north-east-down from its mirror image, so there the frames' names count.
    """
    is_told = np.isfinite(quaternions).all(axis=1, keepdims=True)
    turns = Rotation.from_quat(np.where(is_told, quaternions, (0, 0, 0, 1)))
    if mounting is not None:
        turns, child = turns * mounting.inv(), child.removesuffix("_frd")
    rows, chords_m = _chords_m(times_s, xyz_m)
    axes, travel_m = turns[rows].as_matrix(), np.linalg.norm(chords_m, axis=1).sum() + 1e-9
    ahead = np.einsum("nij,ni->j", axes[: len(chords_m)], chords_m) / travel_m
    usual = axes.mean(axis=0)
    is_steady = np.percentile((axes * usual).sum(axis=1), 1, axis=0) > 0.6
    able = [axis for axis in (2, 1, 0) if is_steady[axis] and abs(ahead[axis]) < 0.7]
    axis = next((each for each in able if abs(usual[2, each]) > 0.7), able[0] if able else 2)
    # A camera has z ahead and y down, or as in OpenGL both the other way.
    front = _X if axis == 2 else -_Z if ahead[2] < -0.7 else _Z
    top = (_X, -front[2] * _Y, _Z)[axis]
    up = usual @ top if axis and able else _Z
    if abs(up[2]) < np.cos(_STEEPEST_STREET_RAD) or abs(ahead @ top) > np.sin(_STEEPEST_STREET_RAD):
        spread = chords_m.T @ chords_m / ((chords_m**2).sum() + 1e-9)
        up = np.linalg.solve(spread + 0.01 * np.eye(3), up)
    if _Z_DOWN.search(world):
        up = -_Z
    elif abs(up[2]) > np.cos(_STEEPEST_STREET_RAD) * np.linalg.norm(up):
        # A sensor may hang upside down, but a robot's body does not.
        sense = -1 if _Z_DOWN.search(child) else child.endswith(("base_link", "base_footprint"))
        up = -_Z if sense * up[2] < 0 else _Z
    east = (_Z, -np.sign(up[1]) * _Z, _X if up[2] > 0 else _Y)[abs(up).argmax()]
    level = _facing(east, up).inv()
    body = _facing(front, top if usual @ top @ up >= 0 else -top)
    angles_deg = np.where(is_told, angles_of(level * turns * body), np.nan)
    return np.c_[times_s, level.apply(xyz_m), angles_deg]


def path_of(poses: np.ndarray, origin: LocalFrame, is_odometry: bool) -> Path:
    """Lays `levelled` poses on the Earth. A ValueError says why they make no path."""
    reach_m = np.hypot(poses[:, 1], poses[:, 2])
    if np.median(reach_m) > MAX_OFFSET_M:
        # UTM odometry is zero until its first fix.
        poses, is_odometry = _from_utm(poses[reach_m > MAX_OFFSET_M], origin), False
    if not _is_level(poses[:, 0], poses[:, 1:4]):
        raise ValueError(
            "is not level, and its orientations do not show which way is up: choose a pose with"
            " z up, with --topic"
        )
    poses, resets, corrections = _without_resets(poses, is_odometry)
    places = np.column_stack([poses[:, 0], *origin.to_lat_lng(poses[:, 1:3])])
    return Path(poses, places, is_odometry, resets, corrections)


def odometry_of(poses: np.ndarray) -> np.ndarray:
    """Time, x, y and yaw `[N, 4]` with no jump, of the `levelled` poses that have a yaw."""
    return _without_resets(poses[~np.isnan(poses[:, 4])], is_odometry=True)[0][:, [0, 1, 2, 4]]


def _is_level(times_s: np.ndarray, xyz_m: np.ndarray) -> bool:
    """Whether a path `[N, 3]` climbs or falls more steeply than stairs for only a little way."""
    chords_m = _chords_m(times_s, xyz_m)[1] / _CHORD_S
    flat_m, climbs_m = abs(as_complex(chords_m)), abs(chords_m[:, 2])
    steep_m = climbs_m[climbs_m > np.maximum(flat_m, _LEAST_CLIMB_M_S)].sum()
    return bool(steep_m < max(_MOST_CLIMB_M, flat_m.sum() / 10))


def _chords_m(times_s: np.ndarray, xyz_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each second, and the displacements `[C, 3]` over the next few, without jumps."""
    rows = np.unique(np.floor(times_s), return_index=True)[1]
    apart = min(_CHORD_S, len(rows) - 1)
    chords_m = xyz_m[rows[apart:]] - xyz_m[rows[: len(rows) - apart]]
    return rows, median_filter(chords_m, (2 * apart + 1, 1), mode="mirror")


def _facing(ahead: np.ndarray, up: np.ndarray) -> Rotation:
    """The rotation whose z axis is `up`, and whose x axis is as near to `ahead` as it can be."""
    left = np.cross(up, ahead)
    axes = np.column_stack([np.cross(left, up), left, up])
    return Rotation.from_matrix(axes / np.linalg.norm(axes, axis=0))


def _from_utm(poses: np.ndarray, origin: LocalFrame) -> np.ndarray:
    """Takes poses from the UTM zone of `origin` to metres from it, and yaws from true east."""
    *origin_m, zone, band = utm.from_latlon(np.clip(origin.lat_deg, -80, 84), origin.lng_deg)
    middle_m = np.median(poses[:, 1:3], axis=0)
    if (off_m := np.linalg.norm(middle_m - origin_m)) > MAX_OFFSET_M:
        raise ValueError(
            f"lies {np.hypot(*middle_m) / 1000:,.0f} km from zero and, as UTM of its zone,"
            f" {zone}{band}, {off_m / 1000:,.0f} km from --origin: for UTM, give an --origin near"
            " the drive"
        )
    grid_m = np.vstack([poses[:, 1:3], origin_m, origin_m + _X[:2]])
    xy_m = origin.to_xy_m(*utm.to_latlon(*grid_m.T, zone, band, strict=False))
    yaw_deg = poses[:, 4] + np.angle(as_complex(xy_m[-1] - xy_m[-2]), deg=True)
    return np.c_[poses[:, 0], xy_m[:-2], poses[:, 3], yaw_deg, poses[:, 5:]]


def dead_reckoned(
    xy_m: np.ndarray, odometry_m: np.ndarray, is_known: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Positions `[W, 2]` for the rows `wanted`, or NaN, by odometry laid on the fixes nearby."""
    places, odometry = as_complex(xy_m), as_complex(odometry_m)
    along_m = np.r_[0, np.nan_to_num(abs(np.diff(odometry))).cumsum()]
    found, known = np.full(len(places), complex(np.nan, np.nan)), np.flatnonzero(is_known)
    for gap in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1) if len(wanted) else ():
        start_m, end_m = along_m[gap[[0, -1]]]
        near = known[abs(along_m[known] - along_m[known].clip(start_m, end_m)) < _FITTED_M]
        if (
            end_m - start_m > _MOST_BRIDGED_M
            or len(near) < 2
            or odometry[near].std() < _LEAST_SPREAD_M
        ):
            continue
        told, own = places[near].mean(), odometry[near].mean()
        turn = np.exp(1j * np.angle(np.vdot(odometry[near] - own, places[near] - told)))
        laid = told + (odometry - own) * turn
        found[gap] = laid[gap] + np.interp(gap, near, (places - laid)[near])
    return np.column_stack([found.real, found.imag])[wanted]


def _without_resets(poses: np.ndarray, is_odometry: bool) -> tuple[np.ndarray, list, list]:
    """The poses `[N, 7]`, the resets and the corrections, as in `Path`.

    Odometry is continuous (REP 105), so what follows any jump in it is moved to where the robot
    was. In a map a jump is a correction, which is kept, unless it is a long one back to zero.
    """
    if len(poses) < 3:
        return poses, [], []
    times_s, place_m, yaw_deg = poses[:, 0], as_complex(poses[:, 1:]), poses[:, 4].copy()
    steps_m, steps_s = abs(np.diff(place_m)), np.diff(times_s).clip(min=1e-3)
    speeds = median_filter(steps_m / steps_s, 7, mode="mirror")
    reach_m = _LEAST_JUMP_M + 2 * speeds * np.minimum(steps_s, MOST_GAP_S)
    at_zero = (abs(place_m[1:]) < reach_m) & ~(abs(wrap_deg(yaw_deg[1:])) > _FACING_ZERO_DEG)
    sudden = (steps_s <= MOST_GAP_S) & (steps_m > _LEAST_JUMP_M_PER_S * steps_s)
    to_zero = at_zero & (abs(place_m[:-1]) > abs(place_m[1:]) + _LEAST_JUMP_M)
    resets, corrections = [], []
    for last in np.flatnonzero((steps_m > reach_m) & (sudden | to_zero)).tolist():
        row, before, gap_s = last + 1, max(last - 1, 0), steps_s[last]
        jump = times_s[last], times_s[row], steps_m[last]
        if not (is_odometry or (to_zero[last] and steps_m[last] > MOST_CORRECTION_M)):
            corrections.append(jump)
            continue
        resets.append(jump)
        steps = gap_s / steps_s[before]
        onward_m = (place_m[last] - place_m[before]) * steps * (gap_s <= MOST_GAP_S)
        onward_deg = wrap_deg(yaw_deg[last] - yaw_deg[before]) * steps * (gap_s <= BLIND_S)
        turn_deg = np.nan_to_num(yaw_deg[last] + onward_deg - yaw_deg[row])
        turned_m = (place_m[row:] - place_m[row]) * np.exp(1j * np.radians(turn_deg))
        place_m[row:] = place_m[last] + onward_m + turned_m
        yaw_deg[row:] += turn_deg
    poses = np.c_[times_s, place_m.real, place_m.imag, poses[:, 3], yaw_deg, poses[:, 5:]]
    return poses, resets, corrections
