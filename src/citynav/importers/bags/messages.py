"""The pixels, lenses and fixes in ROS's sensor messages, from a bag or from a live robot."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from PIL import Image

from citynav.city.cameras.mounts import is_rotation
from citynav.city.cameras.patches import Lens
from citynav.city.cameras.pictures import PictureError, open_picture
from citynav.city.geodesy import on_earth

MAX_SIDE_PX = 16_384
STATUS_UNKNOWN = -2  # of a fix: the default since Jazzy, which some drivers never change
# Channels to a pixel, and the conversion to RGB.
_ENCODINGS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "8uc1": (1, cv2.COLOR_GRAY2RGB),
    "8uc3": (3, cv2.COLOR_BGR2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "bayer_rggb8": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGRBG2RGB),
    "8uc4": (4, cv2.COLOR_BGRA2RGB),
    "yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yvyu": (2, cv2.COLOR_YUV2RGB_YVYU),
}
_DEEP = {name[:-1] + "16": _ENCODINGS[name] for name in _ENCODINGS if name.endswith("8")}
# Rows of all the planes to two rows of the picture, and the conversion.
_PLANAR = {
    "nv12": (3, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (3, cv2.COLOR_YUV2RGB_NV21),
    "i420": (3, cv2.COLOR_YUV2RGB_I420),
    "yuv420": (3, cv2.COLOR_YUV2RGB_I420),
    "yv12": (3, cv2.COLOR_YUV2RGB_YV12),
    "nv24": (6, cv2.COLOR_YUV2RGB),
}
VIDEO = re.compile(r"[hx]\.?26[45]|hevc|avc|av1|vp[89]|theora", re.IGNORECASE)
# Where image_transport hands RGB to OpenCV, which takes it for BGR.
_SWAPPED = re.compile(r";.*compressed rgb|^rgb.*; tiff compressed\s*$")
_MODELS = {
    "": "plumb_bob",
    "radtan": "plumb_bob",
    "fisheye": "equidistant",
    "kannala_brandt": "equidistant",
}
_RECTIFIED = re.compile(r"(?<![a-z])(rect|undistort)")


def frame_size(message: Any) -> tuple[int, int]:
    """Width and height, with nothing decoded. A `PictureError` says why it is no photograph."""
    if not _is_raw(message):
        with _opened(message) as picture:
            return picture.size
    if message.encoding.lower() not in _ENCODINGS | _DEEP | _PLANAR:
        is_depth = message.encoding.lower() in ("16uc1", "32fc1")
        raise PictureError("depth " * is_depth + f"encoding {message.encoding}")
    _check_sides(message.width, message.height)
    return message.width, message.height


def is_grey(message: Any) -> bool:
    if _is_raw(message):
        return message.encoding.lower().startswith(("mono", "8uc1"))
    with _opened(message) as picture:
        return len(picture.getbands()) == 1 and not _mosaic(message, picture)


def frame_rgb(message: Any, enough_width_px: int = MAX_SIDE_PX) -> np.ndarray:
    """Decodes a frame to uint8 `[H, W, 3]`. A `PictureError` says why it cannot.

    A JPEG is decoded sooner, at up to an eighth of its size, if that leaves `enough_width_px`.
    """
    if _is_raw(message):
        return _raw_rgb(message)
    with _opened(message) as picture:
        if mosaic := _mosaic(message, picture):
            return cv2.cvtColor(_eight_bits(np.asarray(picture)), mosaic)
        if picture.mode.startswith("I"):
            return cv2.cvtColor(_eight_bits(np.asarray(picture)), cv2.COLOR_GRAY2RGB)
        picture.draft("RGB", (enough_width_px, 1))
        rgb = np.asarray(picture.convert("RGB"))
        return cv2.cvtColor(rgb, cv2.COLOR_BGR2RGB) if _SWAPPED.search(message.format) else rgb


def _is_raw(message: Any) -> bool:
    return hasattr(message, "encoding")


@contextmanager
def _opened(message: Any) -> Iterator[Image.Image]:
    if "compresseddepth" in message.format.lower():
        raise PictureError("depth")
    if VIDEO.search(message.format):
        raise PictureError(f"{message.format} video, which must first be republished as pictures")
    with open_picture(io.BytesIO(message.data), f"unreadable as {message.format}") as picture:
        if picture.mode.startswith(("I", "F")) and not message.format.startswith(("mono", "bayer")):
            raise PictureError("depth")
        _check_sides(*picture.size)
        yield picture


def _mosaic(message: Any, picture: Image.Image) -> int | None:
    """The conversion of a Bayer mosaic that was compressed as a grey picture."""
    encoding = message.format.partition(";")[0].strip().lower()
    if encoding.startswith("bayer") and len(picture.getbands()) == 1:
        return (_ENCODINGS | _DEEP).get(encoding, (1, None))[1]
    return None


def _raw_rgb(message: Any) -> np.ndarray:
    (width, height), encoding = frame_size(message), message.encoding.lower()
    data = np.frombuffer(message.data, np.uint8)
    misfit = PictureError(
        f"{len(data):,} bytes in rows of {message.step:,} are no {message.encoding}"
        f" {width}x{height}"
    )
    if encoding in _PLANAR:
        halves, planar = _PLANAR[encoding]
        # Drivers disagree on what `step` means here.
        step, rest = divmod(len(data), height * halves // 2)
        if rest or step < width or width % 2 or height % 2:
            raise misfit
        if step > width and encoding not in ("nv12", "nv21"):
            raise misfit
        planes = data.reshape(-1, step)[:, :width]
        if encoding == "nv24":
            planes = np.dstack([planes[:height], planes[height:].reshape(height, width, 2)])
        return cv2.cvtColor(planes, planar)
    channels, conversion = (_ENCODINGS | _DEEP)[encoding]
    row_bytes = width * channels * (2 if encoding in _DEEP else 1)
    splits_a_pair = channels == 2 and width % 2
    if message.step < row_bytes or len(data) != height * message.step or splits_a_pair:
        raise misfit
    rows = data.reshape(height, -1)[:, :row_bytes]
    if encoding in _DEEP:
        rows = _eight_bits(rows.copy().view(">u2" if message.is_bigendian else "<u2"))
    pixels = rows.reshape(height, width, channels)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def _eight_bits(levels: np.ndarray) -> np.ndarray:
    """Sensors of 10, 12 or 14 bits often fill only the low ones of 16."""
    used_bits = max(int(levels.max()).bit_length(), 8)
    return (levels >> (used_bits + used_bits % 2 - 8)).astype(np.uint8)


def _check_sides(width: int, height: int) -> None:
    if not 2 <= min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise PictureError(f"{width}x{height}, where a side may be 2 to {MAX_SIDE_PX:,} pixels")


def is_spherical(info: Any) -> bool:
    return info is not None and info.distortion_model.lower() in ("equirectangular", "spherical")


def is_calibrated(info: Any) -> bool:
    """A driver without a calibration publishes a matrix of zeros, or the identity."""
    return info is not None and bool(_field(info, "k")[0] > 1) and not is_spherical(info)


def calibrated_lens(info: Any, topic: str, size: tuple[int, int]) -> Lens:
    """The lens for pictures of that width and height. A ValueError says why there is none."""
    if info is None:
        raise ValueError("it has no camera_info")
    matrix, model = _field(info, "k").reshape(3, 3), info.distortion_model.lower()
    model, distortion = _MODELS.get(model, model), _field(info, "d")
    if not is_calibrated(info):
        raise ValueError("its camera_info is not calibrated")
    if _RECTIFIED.search(topic.lower()):
        projection, model, distortion = _field(info, "p").reshape(3, 4), "", np.zeros(0)
        matrix = projection[:, :3] if projection[0, 0] > 0 else matrix
    if model == "equidistant" and not distortion[4:].any():
        distortion = np.pad(distortion, (0, 4))[:4]
    whole, roi = np.array([info.width or size[0], info.height or size[1]], float), info.roi
    if roi.width and roi.height and size != tuple(whole):
        matrix[:2, 2] -= roi.x_offset, roi.y_offset
        whole = np.array([roi.width, roi.height], float)
    binned = whole / [max(info.binning_x, 1), max(info.binning_y, 1)]
    if all(abs(size[0] / size[1] * height / width - 1) > 0.02 for width, height in (binned, whole)):
        raise ValueError(f"its camera_info is for {binned[0]:.0f}x{binned[1]:.0f}, another shape")
    scale = size / whole
    matrix[:2] *= scale[:, None]
    matrix[:2, 2] += (scale - 1) / 2
    return Lens(*size, tuple(matrix.ravel().tolist()), model, tuple(distortion.tolist())).checked()


def _field(info: Any, name: str) -> np.ndarray:
    """ROS 1 spells the matrices in capitals."""
    return np.array(getattr(info, name if hasattr(info, name) else name.upper()), float)


def has_orientation(imu: Any) -> bool:
    return imu.orientation_covariance[0] != -1 and is_rotation(imu.orientation)


def has_fix(fix: Any) -> bool:
    place, status = (fix.latitude, fix.longitude), fix.status.status
    return (status >= 0 or status == STATUS_UNKNOWN) and on_earth(*place) and any(place)
