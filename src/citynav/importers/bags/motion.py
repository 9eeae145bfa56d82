"""When a bag's frames were taken, and where the robot was and how it stood at those times."""

import logging
import math
from array import array
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import angles_of, is_rotation, xyzw
from citynav.city.geodesy import LocalFrame
from citynav.errors import CitynavError
from citynav.importers.assembly.walks import glitches
from citynav.importers.bags.bag import FIX, IMAGES, IMU, TF, Bag
from citynav.importers.bags.clocks import Times, at_times, on_one_clock
from citynav.importers.bags.odometry import dead_reckoned, without_resets
from citynav.importers.bags.topics import Topics, has_fix, has_orientation
from citynav.importers.source import Reading, Shot, Skipped
from citynav.progress import progress_bar

# The columns of a topic's table. A place is latitude and longitude, or x and y; a frame's number
# stands where its first would.
_STAMP, _RECEIVED, _NUMBER, _ERROR = 0, 1, 2, 4
_PLACE, _TURN, _COLUMNS = slice(2, 4), slice(5, 9), 9
_NO_TURN = (math.nan,) * 4
_MOST_USUAL_TILT_DEG, _MOST_ERROR_M = 20.0, 1000.0
_UNTOLD_POSE_ERROR_M, _BRIDGED_ERROR_M = 0.02, 10.0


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


def read_motion(bag: Bag, topics: Topics, how: Reading, skipped: Skipped) -> Motion:
    def warn(note: str) -> None:
        logging.getLogger(__name__).warning(f"{bag.path}: {note}")

    position, imu = topics.position, topics.imu
    tables, firsts = _tables(bag, topics, skipped)
    if bag.kinds[position] == TF and (path := topics.tf.path()):
        world, rows = path
        tables[position] = np.column_stack([rows[:, :4], np.full(len(rows), np.nan), rows[:, 5:]])
    elif position in tables:
        world = firsts[position].header.frame_id
    else:
        raise CitynavError(f"{bag.path}: no message on {position} has a fix or a pose")
    times = {topic: Times(each[:, _STAMP], each[:, _RECEIVED]) for topic, each in tables.items()}
    for topic, times_s in on_one_clock(times, position, warn).items():
        tables[topic][:, _STAMP] = times_s
        tables[topic] = tables[topic][np.argsort(times_s, kind="stable")]
    table, jumps_s = tables[position], []
    times_s, attitudes = table[:, _STAMP], []
    is_odom = bag.kinds[position] != FIX and "odom" in (world or position)
    wheels = topics.odometry if topics.odometry in tables and not is_odom else position
    child = getattr(firsts.get(wheels), "child_frame_id", "")
    odometry = _odometry(tables[wheels], topics.tf.mounting(child))
    if imu in tables:
        mounting = topics.tf.mounting(firsts[imu].header.frame_id)
        attitudes.append(_attitudes(tables[imu], mounting))
    if bag.kinds[position] == FIX:
        thrown = glitches(
            [Shot("", "", t, lat, lng, 0.0) for t, _, lat, lng in table[:, :4].tolist()]
        )
        for row in thrown:
            skipped["fixes far off their track"].append(f"at {times_s[row]:.2f} s")
        places = np.delete(table[:, [_STAMP, 2, 3, _ERROR]], thrown, axis=0)
    else:
        origin = how.origin or how.extended  # the pictures must then place it
        assert origin
        child = getattr(firsts.get(position), "child_frame_id", "")
        attitudes.append(own := _attitudes(table, topics.tf.mounting(child)))
        xy_m, own[:, 1], resets, corrections = without_resets(
            times_s, table[:, _PLACE], own[:, 1], is_odom
        )
        for found, what in (
            (resets, "was reset, and its path was carried on from where the robot had been"),
            (corrections, "jumps, which was taken for a correction of its place in the map"),
        ):
            if found:
                warn(f"{position} {what}: {len(found)} times, first at {times_s[found[0]]:.1f} s")
        jumps_s = [(times_s[row - 1], times_s[row]) for row in corrections]
        lat_deg, lng_deg = LocalFrame(*origin).to_lat_lng(xy_m)
        error_m = np.nan_to_num(table[:, _ERROR], nan=_UNTOLD_POSE_ERROR_M)
        places = np.column_stack([times_s, lat_deg, lng_deg, error_m])
    attitudes = [each[~np.isnan(each[:, 1])] for each in attitudes]
    # A pose's yaw is in the same frame as its positions; an IMU knows best which way is up.
    yaws = attitudes[-1][:, :2] if attitudes else np.zeros((0, 2))
    tilts = next((each[:, [0, 2, 3]] for each in attitudes if _is_upright(each)), np.zeros((0, 3)))
    frames = {
        each.topic: (tables[each.topic][:, _NUMBER].astype(int), tables[each.topic][:, _STAMP])
        for each in topics.cameras
    }
    return Motion(frames, places, yaws, tilts, jumps_s, odometry, is_odom, wheels != position)


def _odometry(table: np.ndarray, mounting: Rotation | None) -> np.ndarray:
    """As in `Motion`. Fixes have no orientation, and so give none."""
    yaw_deg = _attitudes(table, mounting)[:, 1]
    table, yaw_deg = table[~np.isnan(yaw_deg)], yaw_deg[~np.isnan(yaw_deg)]
    xy_m, yaw_deg, *_ = without_resets(table[:, _STAMP], table[:, _PLACE], yaw_deg, is_odom=True)
    return np.column_stack([table[:, _STAMP], xy_m, yaw_deg])


def _attitudes(table: np.ndarray, mounting: Rotation | None) -> np.ndarray:
    """Time, and the body's yaw, pitch and roll in degrees `[N, 4]`."""
    angles_deg = np.full((len(table), 3), np.nan)
    if (told := ~np.isnan(table[:, -1])).any():
        turns = Rotation.from_quat(table[told, _TURN])
        angles_deg[told] = angles_of(turns if mounting is None else turns * mounting.inv())
    return np.column_stack([table[:, _STAMP], angles_deg])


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
            row := (numbers[topic], 0, 0, *_NO_TURN)
            if is_frame
            else _row(bag.kinds[topic], message)
        ):
            values[topic].extend((stamp_s, received_ns / 1e9, *row))
            firsts.setdefault(topic, message)
    return {
        name: np.array(each).reshape(-1, _COLUMNS) for name, each in values.items() if each
    }, firsts


def _row(kind: str, message: Any) -> tuple[float, ...]:
    """A place, its error and a quaternion; nothing if the message tells nothing."""
    if kind == IMU:
        return (0, 0, 0, *xyzw(message.orientation)) if has_orientation(message) else ()
    if kind == FIX:
        error_m = (
            _error_m(message.position_covariance, 4)
            if message.position_covariance_type
            else math.nan
        )
        return (message.latitude, message.longitude, error_m, *_NO_TURN) if has_fix(message) else ()
    pose, error_m = message.pose, math.nan
    if hasattr(pose, "covariance"):
        pose, error_m = pose.pose, _error_m(pose.covariance, 7)
    turn = xyzw(pose.orientation) if is_rotation(pose.orientation) else _NO_TURN
    x_m, y_m = pose.position.x, pose.position.y
    return (x_m, y_m, error_m, *turn) if math.isfinite(x_m + y_m) else ()


def _error_m(covariance: np.ndarray, second: int) -> float:
    """Along one axis. Drivers write zero, -1 or something vast where they do not know."""
    variance = (float(covariance[0]) + float(covariance[second])) / 2
    return math.sqrt(variance) if 0 < variance < _MOST_ERROR_M**2 else math.nan
