"""Bringing a photograph of the sphere, or of a part of it, into the band that a city stores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from citynav.errors import CitynavError

PANORAMA_WIDTH = 512
PANORAMA_HEIGHT = 96  # the band within 33.75 degrees of the horizon: all that a level view shows
MAX_PICTURE_PIXELS = 178_000_000
_SPHERE_HEIGHT = PANORAMA_WIDTH // 2

# Pillow warns from 89 megapixels, which phones' spheres exceed. It refuses twice that.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class PictureError(CitynavError):
    """Why a picture cannot serve, in a few words. The caller names the picture."""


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


@contextmanager
def open_picture(file: Path | IO[bytes], unreadable: str = "") -> Iterator[Image.Image]:
    """With only its header read. Whatever goes wrong while it is open is a `PictureError`.

    That of a picture which cannot be decoded says `unreadable`, if given.
    """
    too_large = f"larger than the {MAX_PICTURE_PIXELS / 1e6:g} megapixels allowed"
    try:
        with Image.open(file) as picture:
            if picture.width * picture.height > MAX_PICTURE_PIXELS:
                raise PictureError(too_large)
            yield picture
    except PictureError:
        raise
    except Image.DecompressionBombError as error:
        raise PictureError(too_large) from error
    except UnidentifiedImageError as error:
        raise PictureError(unreadable or "not pictures of a known format") from error
    except PermissionError as error:
        raise PictureError("no permission to read") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise PictureError(unreadable or "damaged pictures") from error


def decode_band(file: Path | IO[bytes], cover: Cover = WHOLE) -> np.ndarray:
    with open_picture(file) as picture:
        return picture_band(picture, cover)


def picture_band(picture: Image.Image, cover: Cover) -> np.ndarray:
    """`to_band` of an open picture. A large JPEG is decoded at a fraction of its size."""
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
