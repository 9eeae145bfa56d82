"""The pixels of ROS Image and CompressedImage messages."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from PIL import Image

from citynav.city.cameras.pictures import (
    WHOLE,
    Cover,
    PictureError,
    is_two_to_one,
    open_picture,
    picture_band,
    to_band,
)
from citynav.city.views.sizes import DEFAULT_BAND, Band

MAX_SIDE_PX = 16_384
# Bytes to a pixel, and the conversion to RGB.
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
}


def frame_size(message: Any) -> tuple[int, int]:
    """Width and height, with nothing decoded. A `PictureError` says why it is no camera's."""
    if not _is_raw(message):
        with _opened(message) as picture:
            return picture.size
    if message.encoding.lower() not in _ENCODINGS:
        is_depth = message.encoding.lower() in ("16uc1", "32fc1")
        raise PictureError("depth " * is_depth + f"encoding {message.encoding}")
    _check_sides(message.width, message.height)
    return message.width, message.height


def frame_band(message: Any, band: Band = DEFAULT_BAND) -> np.ndarray:
    """The stored band of a frame that goes all the way round, with the horizon in its middle."""
    if _is_raw(message):
        rgb = _raw_rgb(message)
        return to_band(rgb, _cover(message.width, message.height), band)
    with _opened(message) as picture:
        return picture_band(picture, _cover(*picture.size), band)


def frame_rgb(message: Any, enough_width_px: int = MAX_SIDE_PX) -> np.ndarray:
    """Uint8 `[H, W, 3]`. A `PictureError` says why there is none.

    A JPEG is decoded sooner, at up to an eighth of its size, if that leaves `enough_width_px`.
    """
    if _is_raw(message):
        return _raw_rgb(message)
    with _opened(message) as picture:
        picture.draft("RGB", (enough_width_px, 1))
        return np.asarray(picture.convert("RGB"))


def _is_raw(message: Any) -> bool:
    return hasattr(message, "encoding")


@contextmanager
def _opened(message: Any) -> Iterator[Image.Image]:
    if "compresseddepth" in message.format.lower():
        raise PictureError("depth")
    with open_picture(io.BytesIO(message.data), f"unreadable as {message.format}") as picture:
        if picture.mode.startswith(("I", "F")):
            raise PictureError("depth")
        _check_sides(*picture.size)
        yield picture


def _raw_rgb(message: Any) -> np.ndarray:
    width, height = frame_size(message)
    data = np.frombuffer(message.data, np.uint8)
    depth, conversion = _ENCODINGS[message.encoding.lower()]
    if (
        message.step < width * depth
        or len(data) != height * message.step
        or (depth == 2 and width % 2)
    ):
        raise PictureError(
            f"{len(data):,} bytes in rows of {message.step:,} are no {message.encoding}"
            f" {width}x{height}"
        )
    pixels = data.reshape(height, -1)[:, : width * depth].reshape(height, width, depth)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def _check_sides(width: int, height: int) -> None:
    if not 2 <= min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise PictureError(f"{width}x{height}, where a side may be 2 to {MAX_SIDE_PX:,} pixels")


def _cover(width: int, height: int) -> Cover:
    if is_two_to_one(width, height):
        return WHOLE
    if width < 2 * height:
        raise PictureError(f"{width}x{height} is no panorama")
    share = 2 * height / width
    return Cover(top=(1 - share) / 2, height=share)
