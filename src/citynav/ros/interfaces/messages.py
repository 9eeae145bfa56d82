"""Arrays to and from standard messages, each marked with the step that it belongs to."""

import array
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from geometry_msgs.msg import Quaternion
from sensor_msgs.msg import Image
from std_msgs.msg import MultiArrayDimension, MultiArrayLayout

from citynav.city.views.projection import MAX_VIEW_PX, MIN_VIEW_PX
from citynav.errors import CitynavError

_STEP = "step "


def _buffer(typecode: str, data: np.ndarray) -> array.array:
    # rclpy copies an array.array whole, and any other sequence element by element.
    buffer = array.array(typecode)
    buffer.frombytes(data.reshape(-1).view(np.uint8).data)
    return buffer


def _layout(step: int, labels: Sequence[str], shape: Sequence[int]) -> MultiArrayLayout:
    """Array messages have no header, so a leading dimension of size one names the step."""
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
    """Of RGB uint8 `[H, W, 3]`, or int16 `[H, W]`."""
    encoding = "16SC1" if rows.ndim == 2 else "rgb8"
    message = Image(height=len(rows), width=rows.shape[1], encoding=encoding, step=rows[0].nbytes)
    message.header.frame_id = "camera"
    message.data = _buffer("B", np.ascontiguousarray(rows))
    return message


def read_image(message: Image) -> np.ndarray:
    """RGB uint8 `[H, W, 3]`."""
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
