"""Bringing a photograph of the sphere, or of a part of it, into the band that a city stores."""

import warnings
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps

PANORAMA_WIDTH = 512
PANORAMA_HEIGHT = 96  # the band within 33.75 degrees of the horizon: all that a level view shows
_SPHERE_HEIGHT = PANORAMA_WIDTH // 2

# Pillow warns from 89 megapixels, which phones' spheres exceed; it still refuses twice that.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class Cover(NamedTuple):
    """Where a picture lies on the equirectangular sphere, in shares of its width and height."""

    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0

    @property
    def size_px(self) -> tuple[int, int]:
        width, height = self.width * PANORAMA_WIDTH, self.height * _SPHERE_HEIGHT
        return max(1, round(width)), max(1, round(height))


WHOLE = Cover()


def is_two_to_one(width: int, height: int) -> bool:
    return abs(width - 2 * height) <= 0.01 * width


def decode_band(file: Path | IO[bytes], cover: Cover = WHOLE) -> np.ndarray:
    """`to_band` of a picture file. A large JPEG is decoded at a fraction of its size."""
    with Image.open(file) as picture:
        picture.draft("RGB", cover.size_px)
        return to_band(np.asarray(ImageOps.exif_transpose(picture).convert("RGB")), cover)


def to_band(rgb: np.ndarray, cover: Cover = WHOLE) -> np.ndarray:
    """RGB uint8 `[96, 512, 3]` of a picture `[H, W, 3]`; black where it does not reach."""
    width, height = cover.size_px
    method = cv2.INTER_AREA if rgb.shape[1] > width else cv2.INTER_LINEAR
    small = cv2.resize(rgb, (width, height), interpolation=method)
    top = round(cover.top * _SPHERE_HEIGHT) - (_SPHERE_HEIGHT - PANORAMA_HEIGHT) // 2
    seen = small[max(-top, 0) : max(PANORAMA_HEIGHT - top, 0)]
    band = np.zeros((PANORAMA_HEIGHT, PANORAMA_WIDTH, 3), np.uint8)
    band[max(top, 0) :][: len(seen), :width] = seen
    return np.roll(band, round(cover.left * PANORAMA_WIDTH), axis=1)
