"""When a bag's frames were taken, and the robot's position and attitude at those times."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from citynav.city.cameras.mounts import is_rotation, xyzw
from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.errors import CitynavError
from citynav.importers.assembly.sequences import places_m, wild_rows
from citynav.importers.bags import poses
from citynav.importers.bags.drives import FIX, IMAGES, IMU, TF, Bag
from citynav.importers.bags.messages import has_fix, has_orientation
from citynav.importers.bags.topics import Topics
from citynav.importers.bags.video import Video
from citynav.importers.source import Skipped
from citynav.progress import progress_bar

# The columns of a topic's table. A place is latitude and longitude, x, y and z, or a frame number.
_STAMP, _RECEIVED, _NUMBER, _ERROR = 0, 1, 2, 9
_PLACE, _TURN, _COLUMNS = slice(2, 5), slice(5, 9), 10
_NO_TURN = (math.nan,) * 4
_MOST_USUAL_TILT_DEG, _MOST_ERROR_M, _FURTHEST_M = 20.0, 1000.0, 1e9
_UNTOLD_POSE_ERROR_M, _BRIDGED_ERROR_M = 0.02, 10.0
_SAME_TIME_S = 0.1
_SLIGHT_S, _JUMP_S, _MOST_LAG_S = 0.5, 2.0, 5.0
_FEW = 5  # messages, which may just have been held up


class Motion(NamedTuple):
    """The first column of each table is a time, on the clock of the positions."""

    frames: dict[str, np.ndarray]  # [F, 2] by topic: each frame's number
    places: np.ndarray  # [N, 4]: latitude, longitude, and error in metres
    attitudes: list[np.ndarray]  # [N, 4] of the IMU, then the pose: yaw, pitch and roll in degrees
    odometry: np.ndarray  # [N, 4]: x, y and yaw in degrees, with no jump
    can_bridge: bool  # gaps in the places, since the odometry is from another topic
    path: poses.Path | None  # unless the places are GPS fixes

    def angles_at(self, times_s: np.ndarray) -> np.ndarray:
        """Yaw, pitch and roll in degrees `[T, 3]`. An unknown yaw is NaN, and an unknown tilt 0."""
        found = np.full((len(times_s), 3), (np.nan, 0, 0))
        # A pose's yaw is in the frame of its positions, but an IMU knows best which way is up.
        if self.attitudes:
            found[:, :1] = at_times(self.attitudes[-1][:, :2], times_s)
        for each in reversed(self.attitudes):
            # A sensor that is always far from level is mounted so, and tells no tilt.
            if np.median(abs(each[:, 2:]), axis=0).max() <= _MOST_USUAL_TILT_DEG:
                found[:, 1:] = np.nan_to_num(at_times(each[:, [0, 2, 3]], times_s))
        return found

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
        for before_s, after_s, _ in self.path.corrections if self.path else ():
            found[(before_s + 1e-3 < times_s) & (times_s < after_s - 1e-3)] = np.nan
        error_m = np.interp(times_s, self.places[:, 0], self.places[:, 3])
        odometry = self.odometry_at(times_s)
        is_known = np.isfinite(found[:, 0] + odometry[:, 2])
        gap = np.flatnonzero(np.isnan(found[:, 0]) & np.isfinite(odometry[:, 2]))
        if self.can_bridge and is_known.any():
            frame = LocalFrame(*found[is_known][0])
            xy_m = poses.dead_reckoned(frame.to_xy_m(*found.T), odometry[:, :2], is_known, gap)
            found[gap], error_m[gap] = np.transpose(frame.to_lat_lng(xy_m)), _BRIDGED_ERROR_M
        return np.column_stack([found, error_m])


def read_motions(
    bag: Bag, topics: Topics, videos: dict[str, Video], skipped: Skipped
) -> tuple[Motion, Motion, dict[str, float]]:
    """The motion by the stamps, that by the times of receipt, and the doubts of `on_one_clock`."""

    def levelled(topic: str) -> np.ndarray:
        table, (world, child) = tables[topic], topics.frames[topic]
        given = table[:, _STAMP], table[:, _PLACE], table[:, _TURN]
        return poses.levelled(*given, f"{world} {topic}", child, topics.tf.mounting(child))

    position, tables = topics.position, _tables(bag, topics, videos, skipped)
    times = {topic: Times(each[:, _STAMP], each[:, _RECEIVED]) for topic, each in tables.items()}
    times_s, doubts = on_one_clock(times, position, bag.warn)
    for topic, table in tables.items():
        table[:, _STAMP] = times_s[topic]
        tables[topic] = table[np.argsort(times_s[topic], kind="stable")]
    table, attitudes, path, odometry = tables[position], {}, None, np.zeros((0, 4))
    if (imu := topics.imu) in tables:
        frame = topics.frames[imu][0]
        angles_deg = poses.imu_angles_deg(tables[imu][:, _TURN], frame, topics.tf.mounting(frame))
        attitudes[imu] = np.c_[tables[imu][:, _STAMP], angles_deg]
    if topics.origin:
        is_odometry = "odom" in (topics.frames[position][0] or position)
        try:
            path = poses.path_of(levelled(position), topics.origin, is_odometry)
        except ValueError as error:
            raise CitynavError(f"{bag.path}: {position} {error}") from error
        error_m = np.interp(path.poses[:, 0], *table[:, [_STAMP, _ERROR]].T)
        places = np.c_[path.places, np.nan_to_num(error_m, nan=_UNTOLD_POSE_ERROR_M)]
        if len(odometry := poses.odometry_of(path.poses)):
            attitudes[position] = path.poses[~np.isnan(path.poses[:, 4])][:, [0, 4, 5, 6]]
    else:
        xy_m = places_m(table[:, 2], table[:, 3])
        for row in (thrown := wild_rows(np.zeros(len(table), int), table[:, _STAMP], xy_m)):
            skipped["fixes far off their track"].append(f"at {table[row, _STAMP]:.2f} s")
        places = np.delete(table[:, [_STAMP, 2, 3, _ERROR]], thrown, axis=0)
    wheels = topics.odometry
    if can_bridge := wheels in tables and not (path and path.is_dead_reckoned):
        odometry = poses.odometry_of(levelled(wheels))

    def motion(ahead_s: dict[str, float]) -> Motion:
        def timed(topic: str, rows: np.ndarray) -> np.ndarray:
            return np.c_[rows[:, 0] - ahead_s.get(topic, 0), rows[:, 1:]]

        frames = {c.topic: tables[c.topic][:, [_STAMP, _NUMBER]] for c in topics.cameras}
        frames = {topic: timed(topic, rows) for topic, rows in frames.items()}
        turns = [timed(topic, rows) for topic, rows in attitudes.items()]
        own = timed(wheels if can_bridge else position, odometry)
        return Motion(frames, places, turns, own, can_bridge, path)

    return motion({}), motion(doubts), doubts


def _tables(
    bag: Bag, topics: Topics, videos: dict[str, Video], skipped: Skipped
) -> dict[str, np.ndarray]:
    """A table `[N, _COLUMNS]` for each topic that has usable messages, in the order received."""
    values = {name: array("d") for name in topics.names if bag.kinds[name] != TF}
    numbers, total = dict.fromkeys(values, -1), sum(bag.counts[name] for name in values)
    rows = progress_bar(bag.rows(values), "reading", total, unit=" messages")
    for topic, received_ns, raw in rows:
        numbers[topic] += 1
        is_frame, stamp_s = bag.kinds[topic] in IMAGES, bag.stamp_s(raw)
        message = None if is_frame else bag.parsed(topic, raw)
        if math.isnan(stamp_s) or not (is_frame or message):
            skipped["damaged messages"].append(f"{topic} at {received_ns / 1e9:.2f} s")
        elif is_frame:
            values[topic].extend((stamp_s, received_ns / 1e9, numbers[topic], 0, 0, *_NO_TURN, 0))
        elif row := _row(bag.kinds[topic], message):
            values[topic].extend((stamp_s, received_ns / 1e9, *row))
    tables = {name: np.array(each).reshape(-1, _COLUMNS) for name, each in values.items() if each}
    for topic, video in videos.items():
        is_whole = np.isin(tables[topic][:, _NUMBER], video.numbers)
        for received_s in tables[topic][~is_whole, _RECEIVED]:
            skipped["video cut off from its keyframe"].append(f"{topic} at {received_s:.2f} s")
        tables[topic] = frames = tables[topic][is_whole]
        frames[:, _STAMP] = video.stamps_s(frames[:, _STAMP])
    if bag.kinds[topics.position] == TF:
        tables[topics.position] = np.pad(topics.tf.path, ((0, 0), (0, 1)), constant_values=np.nan)
    if topics.position not in tables:
        raise CitynavError(f"{bag.path}: no message on {topics.position} has a fix or a pose")
    return tables


def _row(kind: str, message: Any) -> tuple[float, ...]:
    """A place, a quaternion and the error; nothing if the message tells nothing."""
    if kind == IMU:
        return (0, 0, 0, *xyzw(message.orientation), 0) if has_orientation(message) else ()
    if kind == FIX:
        is_told = message.position_covariance_type
        error_m = _error_m(message.position_covariance, 4) if is_told else math.nan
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
    """The standard deviation along one axis. Drivers write 0, -1 or a vast number for unknown."""
    variance = (float(covariance[0]) + float(covariance[second])) / 2
    return math.sqrt(variance) if 0 < variance < _MOST_ERROR_M**2 else math.nan


def at_times(samples: Sequence[Sequence[float]] | np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Interpolates rows of a time and K angles in degrees, `[T, K]`; NaN where none is near."""
    table = np.unique(np.array(samples), axis=0)
    known_s, angles_deg = table[:, 0], np.unwrap(table[:, 1:], period=360, axis=0)
    padded_s = np.pad(known_s, 1, constant_values=(-np.inf, np.inf))
    after = known_s.searchsorted(times_s)
    since_s, until_s = times_s - padded_s[after], padded_s[after + 1] - times_s
    near = (since_s + until_s <= poses.MOST_GAP_S) | (np.minimum(since_s, until_s) <= _SAME_TIME_S)
    between = np.stack([np.interp(times_s, known_s, angle) for angle in angles_deg.T], axis=1)
    return np.where(near[:, None], wrap_deg(between), np.nan)


class Times(NamedTuple):
    """The times `[N]` of one topic's messages, in the order received."""

    stamp_s: np.ndarray
    received_s: np.ndarray


def on_one_clock(
    topics: dict[str, Times], reference: str, warn: Callable[[str], None]
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Each topic's times `[N]` on the clock that stamped most of `reference`, and the doubts.

    A topic is in doubt if it seems a few seconds ahead or behind, as it would with a wrong clock
    but also with latency. Its times are not shifted, and the doubts say how far ahead it seems.
    """
    own = topics[reference]
    own_s, lag_s = _without_jumps(own, math.nan)
    if np.isnan(own_s).all():
        own_s, lag_s = own.received_s, 0.0
    found, doubts, notes = {}, {}, []
    for topic, times in topics.items():
        times_s, its_lag_s = _without_jumps(times, lag_s)
        if (abs(times_s - times.stamp_s) > _SLIGHT_S).any():
            notes.append(f"the clock of {topic} jumps: its stamps were moved to match its receipt")
        ahead_s = lag_s - its_lag_s
        if np.isnan(times_s).all():
            notes.append(f"{topic} has zero or frozen stamps: its times of receipt were used")
        elif np.isnan(ahead_s):
            if _overlap(times_s, own_s) < 0 and _overlap(times.received_s, own.received_s) > 0.5:
                times_s = np.full(len(times_s), np.nan)
                notes.append(f"{topic} is on another clock: its times of receipt were used")
        elif abs(ahead_s) > _SLIGHT_S:
            # No latency explains a message that arrives before it was stamped.
            if abs(ahead_s) > _MOST_LAG_S or min(lag_s, its_lag_s) < -_SLIGHT_S:
                times_s = times_s - ahead_s
                notes.append(f"{offset(topic, ahead_s, reference)}: the clocks differ; corrected")
            else:
                doubts[topic] = ahead_s
        if np.isfinite(its_lag_s + times_s).any():
            times_s = _on_clock(Times(times_s, times.received_s), times.received_s)
        by_receipt_s = _on_clock(Times(own_s, own.received_s), times.received_s)
        found[topic] = np.where(np.isnan(times_s), by_receipt_s, times_s)
    stamped = {topic: times.stamp_s for topic, times in topics.items()}
    as_stamped, as_found = (
        np.mean([max(_overlap(each[t], each[reference]), 0) for t in each if t != reference])
        for each in (stamped, found)
    )
    # In a bag that was written offline, it is the times of receipt that mean nothing.
    if as_stamped > max(0.5, as_found + 0.02):
        return stamped, {}
    for note in notes:
        warn(note)
    return found, doubts


def offset(topic: str, ahead_s: float, reference: str) -> str:
    way = "ahead of" if ahead_s > 0 else "behind"
    return f"by the times of receipt, {topic} is stamped {abs(ahead_s):,.1f} s {way} {reference}"


def _on_clock(clock: Times, received_s: np.ndarray) -> np.ndarray:
    """The stamps that a topic's messages would have, had they been received at those times."""
    lags_s = clock.received_s - clock.stamp_s
    known = ~np.isnan(lags_s)
    return received_s - np.interp(received_s, clock.received_s[known], lags_s[known])


def _without_jumps(times: Times, usual_lag_s: float) -> tuple[np.ndarray, float]:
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
    if (near := abs(run_lags_s - usual_lag_s) <= _MOST_LAG_S).any():
        sizes = sizes * near
    lag_s, steady_s = float(run_lags_s[sizes.argmax()]), np.where(fresh, stamp_s, np.nan)
    for run, jump_s in zip(runs, run_lags_s - lag_s, strict=True):
        if abs(jump_s) > (_JUMP_S if len(run) >= _FEW else 2 * _MOST_LAG_S):
            steady_s[run] += jump_s
    return steady_s, lag_s


def _overlap(one_s: np.ndarray, other_s: np.ndarray) -> float:
    """The time that both span, as a share of the time that either does; negative if apart."""
    starts_s = np.nanmin(one_s), np.nanmin(other_s)
    ends_s = np.nanmax(one_s), np.nanmax(other_s)
    return float((min(ends_s) - max(starts_s)) / max(max(ends_s) - min(starts_s), 1e-9))
