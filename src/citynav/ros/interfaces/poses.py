"""Poses, paths and estimates in a plane, to and from standard messages."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from nav_msgs.msg import Path
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Header

from citynav.city.geodesy import LocalFrame, yaw_rad_of
from citynav.robot.localiser import Estimate
from citynav.robot.odometry import Pose
from citynav.ros.interfaces.messages import quaternion

_PLANE = np.ix_([0, 1, 5], [0, 1, 5])  # x, y and yaw among a pose's six
_UNMEASURED_VARIANCE = 1e6


def header(time_s: float, frame: str) -> Header:
    sec, nanosec = divmod(round(time_s * 1e9), 10**9)
    return Header(stamp=Time(sec=sec, nanosec=nanosec), frame_id=frame)


def read_pose(message: Any) -> Pose:
    """Of a `geometry_msgs/Pose`."""
    return Pose(message.position.x, message.position.y, yaw_rad_of(message.orientation))


def write_pose(message: Any, pose: Pose) -> None:
    message.position.x, message.position.y = float(pose.x_m), float(pose.y_m)
    message.orientation = quaternion(pose.yaw_rad)


def path_message(head: Header, poses: Iterable[Pose]) -> Path:
    path = Path(header=head)
    for pose in poses:
        stamped = PoseStamped(header=head)
        write_pose(stamped.pose, pose)
        path.poses.append(stamped)
    return path


def estimate_message(head: Header, estimate: Estimate) -> PoseWithCovarianceStamped:
    message, covariance = PoseWithCovarianceStamped(header=head), np.eye(6) * _UNMEASURED_VARIANCE
    covariance[_PLANE] = estimate.covariance
    write_pose(message.pose.pose, estimate.pose)
    message.pose.covariance = covariance.ravel()
    return message


def read_estimate(message: PoseWithCovarianceStamped) -> Estimate | None:
    """None unless it is finite."""
    pose, covariance = read_pose(message.pose.pose), message.pose.covariance.reshape(6, 6)[_PLANE]
    is_sound = np.isfinite([*pose, *covariance.flat]).all() and (covariance.diagonal() >= 0).all()
    return Estimate(pose, covariance) if is_sound else None


def fix_message(head: Header, estimate: Estimate | None, frame: LocalFrame) -> NavSatFix:
    """Without an estimate it says that there is no fix. The altitude is zero, and unmeasured."""
    message = NavSatFix(header=head, status=NavSatStatus(status=NavSatStatus.STATUS_NO_FIX))
    message.latitude = message.longitude = float("nan")
    if estimate:
        message.status.status = NavSatStatus.STATUS_FIX
        message.latitude, message.longitude = map(float, frame.to_lat_lng(np.array(estimate.pose)))
        covariance = np.eye(3) * _UNMEASURED_VARIANCE
        covariance[:2, :2] = estimate.covariance[:2, :2]
        message.position_covariance = covariance.ravel()
        message.position_covariance_type = NavSatFix.COVARIANCE_TYPE_KNOWN
    return message
