"""When a bag's frames were taken, and where the robot was and how it stood at those times."""

import logging
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import is_rotation, xyzw
from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.errors import CitynavError
from citynav.importers.assembly.sequences import glitches
from citynav.importers.bags.drives import FIX, IMAGES, IMU, TF, Bag
from citynav.importers.bags.messages import has_fix, has_orientation
from citynav.importers.bags.poses import (
    MAX_OFFSET_M,
    MOST_GAP_S,
    dead_reckoned,
    from_utm,
    imu_angles_deg,
    is_level,
    levelled,
    without_resets,
)
from citynav.importers.bags.topics import Topics
from citynav.importers.bags.video import Video
from citynav.importers.source import Reading, Shot, Skipped
from citynav.progress import progress_bar

# The columns of a topic's table. A place is latitude and longitude, or x, y and z; a frame's
# number stands where its first would.
_STAMP, _RECEIVED, _NUMBER, _ERROR = 0, 1, 2, 9
_PLACE, _TURN, _COLUMNS = slice(2, 5), slice(5, 9), 10
_NO_TURN = (math.nan,) * 4
_MOST_USUAL_TILT_DEG, _MOST_ERROR_M, _FURTHEST_M = 20.0, 1000.0, 1e9
_UNTOLD_POSE_ERROR_M, _BRIDGED_ERROR_M = 0.02, 10.0
_SAME_TIME_S = 0.1
_SLIGHT_S, _JUMP_S, _MOST_LAG_S = 0.5, 2.0, 5.0
_FEW = 5  # messages, which may just have been held up


class Motion(NamedTuple):
    frames: dict[str, tuple[np.ndarray, np.ndarray]]  # each camera's numbers and times
    places: np.ndarray  # [N, 4]: time, latitude, longitude, and error in metres
    yaws: np.ndarray  # [N, 2]: time, and the body's yaw in degrees
    tilts: np.ndarray  # [N, 3]: time, and the body's pitch and roll, as in REP 103
    jumps_s: list[tuple[float, float]]  # between which the place is unknown
    odometry: np.ndarray  # [N, 4]: time, and the body's x, y and yaw in degrees, with no jump
    is_dead_reckoned: bool  # whether the places are nothing but that
    has_own_odometry: bool  # from another topic than the places, whose gaps it can then bridge

    def odometry_at(self, times_s: np.ndarray) -> np.ndarray:
        """X, y and yaw in radians `[T, 3]`; NaN where unknown."""
        if len(self.odometry) < 2:
            return np.full((len(times_s), 3), np.nan)
        yaw_rad = np.radians(at_times(self.odometry[:, [0, 3]], times_s))
        xy_m = [np.interp(times_s, *self.odometry[:, [0, axis]].T) for axis in (1, 2)]
        return np.column_stack([*xy_m, yaw_rad])

    def places_at(self, times_s: np.ndarray) -> np.ndarray:
        """Latitude, longitude and error `[T, 3]`; NaN where unknown."""
        found = at_times(self.places[:, :3], times_s)
        for before_s, after_s in self.jumps_s:
            found[(before_s + 1e-3 < times_s) & (times_s < after_s - 1e-3)] = np.nan
        error_m = np.interp(times_s, self.places[:, 0], self.places[:, 3])
        odometry = self.odometry_at(times_s)
        is_known = np.isfinite(found[:, 0] + odometry[:, 2])
        gap = np.flatnonzero(np.isnan(found[:, 0]) & np.isfinite(odometry[:, 2]))
        if self.has_own_odometry and is_known.any():
            frame = LocalFrame(*found[is_known][0])
            xy_m = dead_reckoned(frame.to_xy_m(*found.T), odometry[:, :2], is_known, gap)
            found[gap], error_m[gap] = np.transpose(frame.to_lat_lng(xy_m)), _BRIDGED_ERROR_M
        return np.column_stack([found, error_m])


def read_motion(
    bag: Bag, topics: Topics, videos: dict[str, Video], how: Reading, skipped: Skipped
) -> Motion:
    def warn(note: str) -> None:
        logging.getLogger(__name__).warning(f"{bag.path}: {note}")

    def poses_of(topic: str) -> np.ndarray:
        child = getattr(firsts.get(topic), "child_frame_id", "")
        frame = world if topic == position else firsts[topic].header.frame_id
        return _poses(tables[topic], f"{frame} {topic}", child, topics.tf.mounting(child))

    position, imu = topics.position, topics.imu
    tables, firsts = _tables(bag, topics, skipped)
    for topic, video in videos.items():
        tables[topic] = _whole_frames(topic, tables[topic], video, skipped)
    if bag.kinds[position] == TF and (path := topics.tf.path()):
        world, rows = path
        tables[position] = np.column_stack([rows, np.full(len(rows), np.nan)])
    elif position in tables:
        world = firsts[position].header.frame_id
    else:
        raise CitynavError(f"{bag.path}: no message on {position} has a fix or a pose")
    times = {topic: Times(each[:, _STAMP], each[:, _RECEIVED]) for topic, each in tables.items()}
    for topic, times_s in on_one_clock(times, position, warn).items():
        tables[topic][:, _STAMP] = times_s
        tables[topic] = tables[topic][np.argsort(times_s, kind="stable")]
    table, attitudes, poses = tables[position], [], np.zeros((0, 8))
    if imu in tables:
        frame, turns = firsts[imu].header.frame_id, Rotation.from_quat(tables[imu][:, _TURN])
        angles_deg = imu_angles_deg(turns, frame, topics.tf.mounting(frame))
        attitudes.append(np.column_stack([tables[imu][:, _STAMP], angles_deg]))
    if bag.kinds[position] == FIX:
        thrown = glitches(
            [Shot("", "", t, lat, lng, 0.0) for t, _, lat, lng in table[:, :4].tolist()]
        )
        for row in thrown:
            skipped["fixes far off their track"].append(f"at {table[row, _STAMP]:.2f} s")
        places, is_odom = np.delete(table[:, [_STAMP, 2, 3, _ERROR]], thrown, axis=0), False
        jumps_s: list[tuple[float, float]] = []
    else:
        origin = how.origin or how.extended  # the pictures must then place it
        assert origin
        poses, is_odom = poses_of(position), "odom" in (world or position)
        try:
            places, own, jumps_s, is_odom = _path(position, poses, is_odom, origin, warn)
        except ValueError as error:
            raise CitynavError(f"{bag.path}: {position} {error}") from error
        attitudes.append(own[~np.isnan(own[:, 1])])
    has_wheels = topics.odometry in tables and not is_odom
    odometry = _odometry(poses_of(topics.odometry) if topics.odometry and has_wheels else poses)
    # A pose's yaw is in the same frame as its positions; an IMU knows best which way is up.
    yaws = attitudes[-1][:, :2] if attitudes else np.zeros((0, 2))
    tilts = next((each[:, [0, 2, 3]] for each in attitudes if _is_upright(each)), np.zeros((0, 3)))
    frames = {
        each.topic: (tables[each.topic][:, _NUMBER].astype(int), tables[each.topic][:, _STAMP])
        for each in topics.cameras
    }
    return Motion(frames, places, yaws, tilts, jumps_s, odometry, is_odom, has_wheels)


def _whole_frames(topic: str, packets: np.ndarray, video: Video, skipped: Skipped) -> np.ndarray:
    """The table of a video's frames, from that of its packets."""
    is_whole = np.isin(packets[:, _NUMBER], video.numbers)
    for received_s in packets[~is_whole, _RECEIVED]:
        skipped["video cut off from its keyframe"].append(f"{topic} at {received_s:.2f} s")
    frames = packets[is_whole]
    frames[:, _STAMP] = video.stamps_s(frames[:, _STAMP])
    return frames


def _poses(table: np.ndarray, world: str, child: str, mounting: Rotation | None) -> np.ndarray:
    """Time, east, north and up, the body's yaw, pitch and roll in degrees, and error `[N, 8]`."""
    is_told = np.isfinite(table[:, _TURN]).all(axis=1, keepdims=True)
    turns = Rotation.from_quat(np.where(is_told, table[:, _TURN], (0, 0, 0, 1)))
    if mounting is not None:
        turns, child = turns * mounting.inv(), child.removesuffix("_frd")
    xyz_m, angles_deg = levelled(table[:, _STAMP], table[:, _PLACE], turns, world, child)
    angles_deg = np.where(is_told, angles_deg, np.nan)
    return np.column_stack([table[:, _STAMP], xyz_m, angles_deg, table[:, _ERROR]])


def _path(
    topic: str,
    poses: np.ndarray,
    is_odom: bool,
    origin: tuple[float, ...],
    warn: Callable[[str], None],
) -> tuple[np.ndarray, np.ndarray, list[tuple[float, float]], bool]:
    """The places, the attitudes, the jumps, and whether it is dead reckoning, as in `Motion`.

    A ValueError says why the poses make no path.
    """
    frame, reach_m = LocalFrame(*origin), np.hypot(poses[:, 1], poses[:, 2])
    if is_utm := np.median(reach_m) > MAX_OFFSET_M:
        poses, is_odom = poses[reach_m > MAX_OFFSET_M], False  # it is zero until the first fix
    times_s, attitudes = poses[:, 0], poses[:, [0, 4, 5, 6]]
    xy_m, attitudes[:, 1], resets, corrections = without_resets(
        times_s, poses[:, 1:3], attitudes[:, 1], is_odom
    )
    if is_utm:
        try:
            xy_m, grid_deg = from_utm(xy_m, frame)
        except ValueError as error:
            raise ValueError(
                f"lies {np.median(reach_m) / 1000:,.0f} km from zero and, {error}: for UTM, give"
                " an --origin near the drive"
            ) from error
        attitudes[:, 1] += grid_deg
    if not is_level(times_s, poses[:, 1:4]):
        raise ValueError(
            "is not level, and its orientations do not show which way is up: choose a pose with"
            " z up, with --topic"
        )
    for found, what in (
        (resets, "was reset, and its path was carried on from where the robot had been"),
        (corrections, "jumps, which was taken for a correction of its place in the map"),
    ):
        if found:
            warn(f"{topic} {what}: {len(found)} times, first at {times_s[found[0]]:.1f} s")
    error_m = np.nan_to_num(poses[:, 7], nan=_UNTOLD_POSE_ERROR_M)
    places = np.column_stack([times_s, *frame.to_lat_lng(xy_m), error_m])
    return places, attitudes, [(times_s[row - 1], times_s[row]) for row in corrections], is_odom


def _odometry(poses: np.ndarray) -> np.ndarray:
    """As in `Motion`, from the table of `_poses`."""
    poses = poses[~np.isnan(poses[:, 4])]
    xy_m, yaw_deg, *_ = without_resets(poses[:, 0], poses[:, 1:3], poses[:, 4], is_odom=True)
    return np.column_stack([poses[:, 0], xy_m, yaw_deg])


def _is_upright(attitudes: np.ndarray) -> bool:
    """A sensor that is always far from level is mounted so, and does not give the body's tilt."""
    return (
        len(attitudes) > 0
        and np.median(abs(attitudes[:, 2:]), axis=0).max() <= _MOST_USUAL_TILT_DEG
    )


def _tables(
    bag: Bag, topics: Topics, skipped: Skipped
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Of each topic that has usable messages, their table, and the first unless it is a picture."""
    names = [*(each.topic for each in topics.cameras), topics.position, topics.imu, topics.odometry]
    values = {name: array("d") for name in names if name and bag.kinds[name] != TF}
    numbers, firsts = dict.fromkeys(values, -1), dict[str, Any]()
    total = sum(bag.counts[name] for name in values)
    for topic, received_ns, raw in progress_bar(
        bag.rows(values), "reading", total, unit=" messages"
    ):
        numbers[topic] += 1
        is_frame, stamp_s = bag.kinds[topic] in IMAGES, bag.stamp_s(raw)
        message = None if is_frame else bag.parsed(topic, raw)
        if math.isnan(stamp_s) or not (is_frame or message):
            skipped["damaged messages"].append(f"{topic} at {received_ns / 1e9:.2f} s")
        elif (
            row := (numbers[topic], 0, 0, *_NO_TURN, 0)
            if is_frame
            else _row(bag.kinds[topic], message)
        ):
            values[topic].extend((stamp_s, received_ns / 1e9, *row))
            firsts.setdefault(topic, message)
    return {
        name: np.array(each).reshape(-1, _COLUMNS) for name, each in values.items() if each
    }, firsts


def _row(kind: str, message: Any) -> tuple[float, ...]:
    """A place, a quaternion and the error; nothing if the message tells nothing."""
    if kind == IMU:
        return (0, 0, 0, *xyzw(message.orientation), 0) if has_orientation(message) else ()
    if kind == FIX:
        error_m = (
            _error_m(message.position_covariance, 4)
            if message.position_covariance_type
            else math.nan
        )
        row = message.latitude, message.longitude, 0, *_NO_TURN, error_m
        return row if has_fix(message) else ()
    pose, error_m = message.pose, math.nan
    if hasattr(pose, "covariance"):
        pose, error_m = pose.pose, _error_m(pose.covariance, 7)
    turn = xyzw(pose.orientation) if is_rotation(pose.orientation) else _NO_TURN
    x_m, y_m = pose.position.x, pose.position.y
    z_m = pose.position.z if abs(pose.position.z) < _FURTHEST_M else 0.0
    return (x_m, y_m, z_m, *turn, error_m) if abs(x_m) + abs(y_m) < _FURTHEST_M else ()


def _error_m(covariance: np.ndarray, second: int) -> float:
    """Along one axis. Drivers write zero, -1 or something vast where they do not know."""
    variance = (float(covariance[0]) + float(covariance[second])) / 2
    return math.sqrt(variance) if 0 < variance < _MOST_ERROR_M**2 else math.nan


class Times(NamedTuple):
    """Of one topic's messages `[N]`, in the order received."""

    stamp_s: np.ndarray
    received_s: np.ndarray


def at_times(samples: Sequence[Sequence[float]] | np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Angles in degrees `[T, K]`, from rows of a time and K angles; NaN where none is near."""
    table = np.unique(np.array(samples), axis=0)
    known_s, angles_deg = table[:, 0], np.unwrap(table[:, 1:], period=360, axis=0)
    padded_s = np.pad(known_s, 1, constant_values=(-np.inf, np.inf))
    after = known_s.searchsorted(times_s)
    since_s, until_s = times_s - padded_s[after], padded_s[after + 1] - times_s
    covered = (since_s + until_s <= MOST_GAP_S) | (np.minimum(since_s, until_s) <= _SAME_TIME_S)
    between = np.stack([np.interp(times_s, known_s, angle) for angle in angles_deg.T], axis=1)
    return np.where(covered[:, None], wrap_deg(between), np.nan)


def on_one_clock(
    topics: dict[str, Times], reference: str, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """Each topic's times in seconds `[N]`, on the clock that stamped most of `reference`."""
    own = topics[reference]
    own_s, lag_s = _without_jumps(own, None)
    if np.isnan(own_s).all():
        own_s, lag_s = own.received_s, 0.0
    known = ~np.isnan(own_s)

    def by_receipt(times: Times) -> np.ndarray:
        lags_s = (own.received_s - own_s)[known]
        return times.received_s - np.interp(times.received_s, own.received_s[known], lags_s)

    found, notes = {}, []
    for topic, times in topics.items():
        times_s, its_lag_s = _without_jumps(times, lag_s)
        if (abs(times_s - times.stamp_s) > _SLIGHT_S).any():
            notes.append(f"the clock of {topic} jumps: its stamps were moved to match its receipt")
        ahead_s = lag_s - its_lag_s
        how_far = f"{abs(ahead_s):,.1f} s {'ahead of' if ahead_s > 0 else 'behind'} {reference}"
        if np.isnan(times_s).all():
            notes.append(f"{topic} has zero or frozen stamps: its times of receipt were used")
        elif abs(ahead_s) > _SLIGHT_S:
            # No delay explains a message that arrives before it was stamped.
            if abs(ahead_s) > _MOST_LAG_S or min(lag_s, its_lag_s) < -_SLIGHT_S:
                times_s = times_s - ahead_s
                notes.append(f"the clocks differ: {topic} is stamped {how_far}; this was corrected")
            else:
                notes.append(
                    f"by their times of receipt {topic} is stamped {how_far}: this was taken for a"
                    " delay, and the stamps were believed"
                )
        elif (
            np.isnan(ahead_s)
            and _apart(times_s, own_s)
            and _overlap(times.received_s, own.received_s) > 0.5
        ):
            times_s = np.full(len(times_s), np.nan)
            notes.append(f"{topic} is on another clock: its times of receipt were used")
        if (told := ~np.isnan(times_s)).any() and np.isfinite(its_lag_s):
            lags_s = (times.received_s - times_s)[told]
            times_s = times.received_s - np.interp(times.received_s, times.received_s[told], lags_s)
        found[topic] = np.where(np.isnan(times_s), by_receipt(times), times_s)
    stamped = {topic: times.stamp_s for topic, times in topics.items()}
    # In a bag that was written offline, it is the times of receipt that mean nothing.
    if _agreement(stamped, reference) > max(0.5, _agreement(found, reference) + 0.02):
        return stamped
    for note in notes:
        warn(note)
    return found


def _without_jumps(times: Times, usual_lag_s: float | None) -> tuple[np.ndarray, float]:
    """The stamps, NaN where zero or frozen, and how long after them the messages were received.

    That lag is NaN if receipt does not keep pace with the stamps, as offline or in simulation.
    """
    stamp_s, received_s = times
    told = stamp_s != 0
    told[0] |= len(told) > 1 and 0 < stamp_s[1] < _MOST_LAG_S  # a clock that starts at zero
    fresh = told & (np.diff(stamp_s, prepend=np.nan) != 0)
    rows = np.flatnonzero(fresh)
    if len(rows) < min(2, len(told)):
        return np.full(len(told), np.nan), np.nan
    apart = max(1, len(rows) // 10)
    passed_s, waited_s = (each[rows[apart:]] - each[rows[:-apart]] for each in times)
    if len(rows) < 2 or abs(np.median(waited_s / np.maximum(passed_s, 1e-9)) - 1) > 0.05:
        return np.where(told, stamp_s, np.nan), np.nan
    lags_s = received_s - stamp_s
    runs = np.split(rows, np.flatnonzero(abs(np.diff(lags_s[rows])) > _JUMP_S) + 1)
    run_lags_s, sizes = np.array([(np.median(lags_s[run]), len(run)) for run in runs]).T
    if usual_lag_s is not None and np.isfinite(usual_lag_s):
        near = abs(run_lags_s - usual_lag_s) <= _MOST_LAG_S
        sizes = sizes * near if near.any() else sizes
    lag_s, steady_s = float(run_lags_s[sizes.argmax()]), np.where(fresh, stamp_s, np.nan)
    for run, jump_s in zip(runs, run_lags_s - lag_s, strict=True):
        if abs(jump_s) > (_JUMP_S if len(run) >= _FEW else 2 * _MOST_LAG_S):
            steady_s[run] += jump_s
    return steady_s, lag_s


def _apart(one_s: np.ndarray, other_s: np.ndarray) -> bool:
    return bool(np.nanmin(one_s) > np.nanmax(other_s) or np.nanmax(one_s) < np.nanmin(other_s))


def _overlap(one_s: np.ndarray, other_s: np.ndarray) -> float:
    """The time that both span, as a share of the time that either does."""
    starts_s = np.nanmin(one_s), np.nanmin(other_s)
    ends_s = np.nanmax(one_s), np.nanmax(other_s)
    return float(max(min(ends_s) - max(starts_s), 0) / max(max(ends_s) - min(starts_s), 1e-9))


def _agreement(times_s: dict[str, np.ndarray], reference: str) -> float:
    others = [each for topic, each in times_s.items() if topic != reference]
    return float(np.mean([_overlap(each, times_s[reference]) for each in others] or [0.0]))
