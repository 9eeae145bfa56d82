"""The pixels of ROS Image and CompressedImage messages."""

import io
from typing import Any

import cv2
import numpy as np
from PIL import Image

from citynav.city.panoramas import Cover, decode_band, is_two_to_one, to_band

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
    """Width and height. A ValueError says why the message is no camera's picture."""
    if hasattr(message, "encoding"):
        if message.encoding.lower() not in _ENCODINGS:
            is_depth = message.encoding.lower() in ("16uc1", "32fc1")
            raise ValueError("depth " * is_depth + f"encoding {message.encoding}")
        return message.width, message.height
    if "compresseddepth" in message.format.lower():
        raise ValueError("depth")
    try:
        with Image.open(io.BytesIO(message.data)) as picture:
            if picture.mode.startswith(("I", "F")):
                raise ValueError("depth")
            return picture.size
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"unreadable as {message.format}") from error


def frame_band(message: Any) -> np.ndarray:
    """The stored band of a frame that goes all the way round, with the horizon in its middle."""
    width, height = frame_size(message)
    if not 0 < 1.98 * height <= width:
        raise ValueError(f"{width}x{height} is no panorama")
    share = 1.0 if is_two_to_one(width, height) else 2 * height / width
    cover = Cover(top=(1 - share) / 2, height=share)
    if not hasattr(message, "encoding"):
        return decode_band(io.BytesIO(message.data), cover)
    return to_band(frame_rgb(message), cover)


def frame_rgb(message: Any, enough_width_px: int = MAX_SIDE_PX) -> np.ndarray:
    """Uint8 `[H, W, 3]`. A ValueError says why there is none.

    A JPEG is decoded sooner, at up to an eighth of its size, if that leaves `enough_width_px`.
    """
    width, height = frame_size(message)
    if not 2 <= min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise ValueError(f"{width}x{height}, where a side may be 2 to {MAX_SIDE_PX:,} pixels")
    if not hasattr(message, "encoding"):
        try:
            with Image.open(io.BytesIO(message.data)) as picture:
                picture.draft("RGB", (enough_width_px, 1))
                return np.asarray(picture.convert("RGB"))
        except (OSError, SyntaxError) as error:  # Pillow raises the second for a broken PNG
            raise ValueError(f"unreadable as {message.format}") from error
    data = np.frombuffer(message.data, np.uint8)
    depth, conversion = _ENCODINGS[message.encoding.lower()]
    if (
        message.step < width * depth
        or len(data) != height * message.step
        or (depth == 2 and width % 2)
    ):
        raise ValueError(
            f"{len(data):,} bytes in rows of {message.step:,} are no {message.encoding}"
            f" {width}x{height}"
        )
    pixels = data.reshape(height, -1)[:, : width * depth].reshape(height, width, depth)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
