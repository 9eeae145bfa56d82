"""Arrays, pictures, poses and health, to and from standard messages."""

import array
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from builtin_interfaces.msg import Time
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped, Quaternion
from nav_msgs.msg import Path
from sensor_msgs.msg import Image, NavSatFix, NavSatStatus, PointCloud2, PointField
from std_msgs.msg import Header, MultiArrayDimension, MultiArrayLayout

from citynav.city.geodesy import LocalFrame, yaw_rad_of
from citynav.city.view_sizes import MAX_VIEW_PX, MIN_VIEW_PX
from citynav.errors import CitynavError
from citynav.robot.odometry import Estimate, Pose

_STEP = "step "
_PLANE = np.ix_([0, 1, 5], [0, 1, 5])  # x, y and yaw among a pose's six
_UNMEASURED_VARIANCE = 1e6
OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR


def _buffer(typecode: str, data: np.ndarray) -> array.array:
    # rclpy copies an array.array whole, and any other sequence element by element.
    buffer = array.array(typecode)
    buffer.frombytes(data.reshape(-1).view(np.uint8).data)
    return buffer


def _layout(step: int, labels: Sequence[str], shape: Sequence[int]) -> MultiArrayLayout:
    """An array's layout. There is no header, so a leading dimension of size one names the step."""
    sizes = [1, *shape]
    dimensions = [
        MultiArrayDimension(label=label, size=sizes[i], stride=math.prod(sizes[i:]))
        for i, label in enumerate([f"{_STEP}{step}", *labels])
    ]
    return MultiArrayLayout(dim=dimensions)


def _step(layout: MultiArrayLayout) -> int:
    label = layout.dim[0].label if layout.dim else ""
    found = re.fullmatch(_STEP + "([0-9]{1,10})", label)
    if not found or int(found[1]) >= 2**31:  # the most that an image's stamp holds
        raise CitynavError(f"its first dimension is labelled {label[:40]!r}, not 'step N'")
    return int(found[1])


def array_message(kind: type, step: int, values: np.ndarray, labels: Sequence[str]) -> Any:
    """A `std_msgs` array of `values`, with a label for each of their dimensions."""
    message = kind(layout=_layout(step, labels, values.shape))
    typecode = message.data.typecode
    message.data = _buffer(typecode, np.ascontiguousarray(values, typecode))
    return message


def read_array(message: Any) -> tuple[int, np.ndarray]:
    """The step and the values, which share the message's memory."""
    step, shape = _step(message.layout), [dim.size for dim in message.layout.dim[1:]]
    if math.prod(shape) != len(message.data):
        raise CitynavError(f"it has {len(message.data)} values for a shape of {shape}")
    return step, np.frombuffer(message.data, message.data.typecode).reshape(shape)


def quaternion(yaw_rad: float) -> Quaternion:
    return Quaternion(z=math.sin(yaw_rad / 2), w=math.cos(yaw_rad / 2))


def image_message(rows: np.ndarray) -> Image:
    """An image from RGB uint8 `[H, W, 3]`, or int16 `[H, W]`."""
    encoding = "16SC1" if rows.ndim == 2 else "rgb8"
    message = Image(height=len(rows), width=rows.shape[1], encoding=encoding, step=rows[0].nbytes)
    message.header.frame_id = "camera"
    message.data = _buffer("B", np.ascontiguousarray(rows))
    return message


def read_image(message: Image) -> np.ndarray:
    """Decodes an image message into RGB uint8 `[H, W, 3]`."""
    height, width = message.height, message.width
    if message.encoding != "rgb8" or len(message.data) != height * width * 3:
        raise CitynavError(f"it is {message.encoding} {width}x{height}, not a whole rgb8 picture")
    return np.frombuffer(message.data, np.uint8).reshape(height, width, 3)


def views_message(step: int, views: np.ndarray) -> Image:
    """Views `[B, S, S, 3]` one below the other, or GridWorld's int16 `[B, S]`, a row each.

    The stamp is simulated: a second for a step.
    """
    message = image_message(views if views.ndim == 2 else views.reshape(-1, *views.shape[2:]))
    message.header.stamp.sec = step
    return message


def read_views(message: Image) -> tuple[int, np.ndarray]:
    step, height, width = message.header.stamp.sec, message.height, message.width
    if message.encoding == "16SC1" and len(message.data) == 2 * height * width:
        return step, np.frombuffer(message.data, np.int16).reshape(height, width)
    square = MIN_VIEW_PX <= width <= MAX_VIEW_PX and height % width == 0
    if message.encoding != "rgb8" or not square or len(message.data) != height * width * 3:
        raise CitynavError(
            f"it is {message.encoding} {width}x{height}, not a stack of square rgb8 views, such as"
            " 84x84"
        )
    return step, np.frombuffer(message.data, np.uint8).reshape(-1, width, width, 3)


def header(time_s: float, frame: str) -> Header:
    sec, nanosec = divmod(round(time_s * 1e9), 10**9)
    return Header(stamp=Time(sec=sec, nanosec=nanosec), frame_id=frame)


def read_pose(message: Any) -> Pose:
    """The planar part of a `geometry_msgs/Pose`."""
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
    """The planar pose and covariance, or None unless they are finite."""
    pose, covariance = read_pose(message.pose.pose), message.pose.covariance.reshape(6, 6)[_PLANE]
    is_sound = np.isfinite([*pose, *covariance.flat]).all() and (covariance.diagonal() >= 0).all()
    return Estimate(pose, covariance) if is_sound else None


def cloud_message(head: Header, points_m: np.ndarray) -> PointCloud2:
    """A cloud of points `[N, 2]` on the ground."""
    fields = [
        PointField(name=name, offset=4 * axis, datatype=PointField.FLOAT32, count=1)
        for axis, name in enumerate("xyz")
    ]
    message = PointCloud2(header=head, height=1, width=len(points_m), fields=fields, is_dense=True)
    message.point_step, message.row_step = 12, 12 * len(points_m)
    message.data = _buffer("B", np.pad(points_m, ((0, 0), (0, 1))).astype("<f4"))
    return message


def fix_message(head: Header, estimate: Estimate | None, frame: LocalFrame) -> NavSatFix:
    """A `NavSatFix` of the estimate, or "no fix" without one. The altitude is always zero."""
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


class Health(NamedTuple):
    message: str
    values: Mapping[str, object] = {}
    level: bytes = OK

    @property
    def gist(self) -> str:
        """The message's letters alone, so that a changed number does not count as a change."""
        return "".join(filter(str.isalpha, self.message))


def diagnostics_message(node_name: str, health: Health) -> DiagnosticArray:
    status = DiagnosticStatus(
        level=health.level,
        name=f"citynav: {node_name}",
        message=health.message,
        hardware_id="none",
        values=[KeyValue(key=key, value=str(value)) for key, value in health.values.items()],
    )
    return DiagnosticArray(status=[status])
