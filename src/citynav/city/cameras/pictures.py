"""Bringing a photograph of the sphere, or of a part of it, into the band that a city stores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from citynav.city.views.sizes import DEFAULT_BAND, Band
from citynav.errors import CitynavError

MAX_PICTURE_PIXELS = 178_000_000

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

    @classmethod
    def all_round(cls, width_px: int, height_px: int) -> "Cover":
        """Of a picture that goes all the way round, with the horizon in its middle."""
        share = 2 * height_px / width_px
        return cls(top=(1 - share) / 2, height=share)

    def size_px(self, band: Band) -> tuple[int, int]:
        """The picture's width and height at that band's resolution."""
        width, height = self.width * band.width_px, self.height * (band.width_px // 2)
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


def decode_band(
    file: Path | IO[bytes], cover: Cover = WHOLE, band: Band = DEFAULT_BAND
) -> np.ndarray:
    with open_picture(file) as picture:
        return picture_band(picture, cover, band)


def picture_band(picture: Image.Image, cover: Cover, band: Band) -> np.ndarray:
    """`to_band` of an open picture. A large JPEG is decoded at a fraction of its size."""
    picture.draft("RGB", cover.size_px(band))
    return to_band(np.asarray(ImageOps.exif_transpose(picture).convert("RGB")), cover, band)


def to_band(rgb: np.ndarray, cover: Cover, band: Band) -> np.ndarray:
    """RGB uint8 of `band.shape`, from a picture `[H, W, 3]`; black where it does not reach."""
    width, height = cover.size_px(band)
    method = cv2.INTER_AREA if rgb.shape[1] > width else cv2.INTER_LINEAR
    small = cv2.resize(rgb, (width, height), interpolation=method)
    sphere_height = band.width_px // 2
    top = round(cover.top * sphere_height) - (sphere_height - band.height_px) // 2
    seen = small[max(-top, 0) : max(band.height_px - top, 0)]
    panorama = np.zeros(band.shape, np.uint8)
    panorama[max(top, 0) :][: len(seen), :width] = seen
    return np.roll(panorama, round(cover.left * band.width_px), axis=1)
