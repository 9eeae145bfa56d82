"""Decoding pictures, and bringing spheres and cube maps into the band that a city stores."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from citynav.city.view_sizes import DEFAULT_BAND, Band
from citynav.errors import CitynavError

_MAX_PICTURE_PIXELS = 178_000_000

Faces = Sequence[np.ndarray]
"""A cube map: six of `[S, S, 3]`, seen from inside: front, right, back, left, up and down."""

# Pillow warns from 89 megapixels, which phones' spheres exceed. It refuses twice that.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)

# For a cube map's columns and rows of cells, the cells that may hold its faces, counted by rows.
_STRIPS = ((0, 1, 2, 3, 4, 5), (4, 0, 5, 1, 2, 3))
_LAYOUTS = {
    (4, 3): ((5, 6, 7, 4, 1, 9),),
    (3, 4): ((4, 5, 10, 3, 1, 7),),
    (6, 1): _STRIPS,
    (1, 6): _STRIPS,
}
_BLANK_LEVELS = 2.0
_CLEARLY = 2.0  # seams must match this many times better to overrule the usual arrangement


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
        """The cover of a picture that goes all the way round, with the horizon in its middle."""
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
    """Open a picture and read its header. Any error within the block becomes a `PictureError`.

    `unreadable`, if given, is the message for a picture that cannot be decoded.
    """
    too_large = f"larger than the {_MAX_PICTURE_PIXELS / 1e6:g} megapixels allowed"
    try:
        with Image.open(file) as picture:
            if picture.width * picture.height > _MAX_PICTURE_PIXELS:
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
    """Decode a picture's file into the band. A large JPEG is decoded at a fraction of its size."""
    with open_picture(file) as picture:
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


def grid_of(width: int, height: int) -> tuple[int, int] | None:
    """The columns and rows of faces that a picture of this size could hold."""
    return next(((c, r) for c, r in _LAYOUTS if abs(width * r - height * c) <= max(c, r)), None)


def is_cube(rgb: np.ndarray) -> bool:
    """Recognise a cube map: a cross by its blank cells, a strip by its seams at up and down."""
    if not (grid := grid_of(rgb.shape[1], rgb.shape[0])):
        return False
    cells = _cells(rgb, grid)
    if len(cells) == 6:
        strip = np.concatenate(cells, axis=int(grid[0] == 6)).astype(float)
        steps = abs(np.diff(strip, axis=int(grid[0] == 6))).mean(axis=(int(grid[0] == 1), 2))
        side = len(cells[0])
        return bool(np.sort(steps[side - 1 :: side])[-2] > 3 * np.median(steps) + 5)
    (used,), rim = _LAYOUTS[grid], len(cells[0]) // 4
    inner = np.array([cell[rim : len(cell) - rim, rim : len(cell) - rim] for cell in cells], float)
    blank = np.delete(inner, used, axis=0)
    off = abs(inner - np.median(blank, axis=(0, 1, 2))).mean(axis=(1, 2, 3))
    is_blank = off < _BLANK_LEVELS
    return bool(np.delete(is_blank, used).all() and not is_blank[list(used[:4])].any())


def faces_of(rgb: np.ndarray, grid: tuple[int, int]) -> Faces:
    """Cut a cube map into its faces, in the arrangement whose seams match best."""
    cells = _cells(rgb, grid)
    if grid == (3, 4):  # the back hangs upside down below the bottom
        cells[10] = cells[10][::-1, ::-1]
    return min(([cells[i] for i in order] for order in _LAYOUTS[grid]), key=_side_seams)


def sphere_of(faces: Faces, width_px: int) -> np.ndarray:
    """Equirectangular `[width_px // 2, width_px, 3]`, with the front in its middle.

    Tools differ on which side is +x and on how up and down are turned, so the seams decide.
    """
    side = math.ceil(width_px / math.pi)
    front, right, back, left, up, down = (
        cv2.resize(np.ascontiguousarray(face), (side, side), interpolation=cv2.INTER_AREA)
        for face in faces
    )
    sides, swapped = [front, right, back, left], [front, left, back, right]
    if _CLEARLY * _side_seams(swapped) < _side_seams(sides):
        sides = swapped
    below = _fitted_top(down[::-1], [each[::-1] for each in sides])[::-1]
    strip = np.concatenate([*sides, _fitted_top(up, sides), below], axis=1)
    return cv2.remap(strip, *_strip_maps(side, width_px), cv2.INTER_LINEAR)


def _cells(rgb: np.ndarray, grid: tuple[int, int]) -> list[np.ndarray]:
    columns, rows = grid
    side = max(rgb.shape[1] // columns, 4)
    even = cv2.resize(rgb, (side * columns, side * rows), interpolation=cv2.INTER_AREA)
    return [cell for row in np.split(even, rows) for cell in np.split(row, columns, axis=1)]


def _step(a: np.ndarray, b: np.ndarray) -> float:
    return float(abs(a.astype(float) - b).mean())


def _side_seams(faces: Faces) -> float:
    return sum(_step(faces[i][:, -1], faces[(i + 1) % 4][:, 0]) for i in range(4))


def _fitted_top(up: np.ndarray, sides: Faces) -> np.ndarray:
    def seams(turns: int) -> float:
        steps = sum(_step(np.rot90(up, turns - i)[-1], sides[i][0]) for i in range(4))
        return steps * (_CLEARLY if turns else 1)

    return np.rot90(up, min(range(4), key=seams))


@lru_cache(maxsize=4)
def _strip_maps(side: int, width_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the sphere's pixels lie in the six faces, side by side."""
    columns, rows = ((np.arange(n) - (n - 1) / 2) for n in (width_px, width_px // 2))
    turn_rad, down_rad = np.meshgrid(columns * math.tau / width_px, rows * math.tau / width_px)
    right, down, ahead = np.sin(turn_rad), np.tan(down_rad), np.cos(turn_rad)
    depths = np.stack([ahead, right, -ahead, -right, -down, down])
    face, depth = depths.argmax(axis=0), depths.max(axis=0)
    across = np.choose(face, [right, -ahead, -right, ahead, right, right])
    along = np.choose(face, [down, down, down, down, ahead, -ahead])
    x, y = (((each / depth + 1) * side / 2 - 0.5).clip(0, side - 1) for each in (across, along))
    return (x + face * side).astype(np.float32), y.astype(np.float32)
