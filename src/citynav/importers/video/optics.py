"""What a video's frames show: the sphere, a part of it, or the view through a lens."""

import logging
import math
import re
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.polynomial.polynomial import polyfit, polyval

from citynav.city.cameras.patches import LEVEL, Optics, Tilt, lens_of, span_deg
from citynav.city.cameras.pictures import WHOLE, Cover, is_two_to_one
from citynav.errors import CitynavError
from citynav.importers.video.telemetry import Field

_EQUIRECTANGULAR, _TILE, _HALF, _RECTILINEAR = 0, 2, 3, 4  # FFmpeg's AVSphericalProjection
_ACCURATE_RND, _FULL_CHR_H_INT = 0x40000, 0x2000  # FFmpeg's, which PyAV 17 does not name
# Without the last two flags, colours come out about two levels too dark.
_SCALING = Interpolation.AREA | _ACCURATE_RND | _FULL_CHR_H_INT
_GOPRO_LINEAR = ("L", "N")  # Linear and Narrow


class Stretch(NamedTuple):
    """GoPro's polynomials from a SuperView or HyperView frame to the picture that it was made of.

    Both span -0.5 to 0.5 each way. A term names its powers, such as `x1y2`, and its own axis first.
    """

    aspect: float  # of that picture
    x_terms: str
    x_factors: tuple[float, ...]
    y_terms: str
    y_factors: tuple[float, ...]


_PUBLISHED_STRETCHES = {  # for cameras that do not write theirs
    "S": Stretch(
        4 / 3,
        "x1 x3 x5",
        (1.2100, -1.2758, 1.7752),
        "y1 y3 y5 y1x2 y3x2 y1x4",
        (0.9364, 0.4465, -0.7683, -0.3574, 1.1584, 0.3529),
    ),
    "H": Stretch(
        8 / 7,
        "x1 x3 x5 x7 x9 x11 x13 x1y2",
        (1.5805, -8.1669, 74.5199, -451.5002, 1551.2922, -2735.5422, 1923.1572, -0.1086),
        "y1 y3 y1x2 y1x4",
        (1.0238, -0.1026, -0.2640, 0.2979),
    ),
}


class View(NamedTuple):
    """How a file's frames become upright pictures, and what those show."""

    optics: Optics = WHOLE
    span_deg: float = 360.0
    yaw_deg: float = 0.0  # clockwise from a player's first view to the picture's middle
    tilt: Tilt = LEVEL
    is_guessed: bool = False  # to be a sphere, from its shape alone
    stretch: Stretch | None = None
    is_transposed: bool = False
    steps: tuple[int, int] = (1, 1)  # -1 to flip the rows or the columns, after transposing

    def upright(self, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
        """`[height, width, 3]`."""
        if self.is_transposed:
            width, height = height, width
        # A frame's own reformatter would be shared by the jobs that hold it.
        small = VideoReformatter().reformat(
            frame, width, height, "rgb24", interpolation=_SCALING, threads=1
        )
        rgb: np.ndarray = small.to_ndarray()
        if self.stretch:
            x, y = _unstretching(self.stretch, width, height)
            rgb = cv2.remap(rgb, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        rgb = rgb.swapaxes(0, 1) if self.is_transposed else rgb
        return np.ascontiguousarray(rgb[:: self.steps[0], :: self.steps[1]])


def view_of(
    file: Path,
    frame: av.VideoFrame,
    pixel_aspect: float,
    gopro: dict[bytes, Field],
    field_of_view_deg: float | None,
) -> View:
    """From a file's first frame, and the settings that a GoPro wrote in it."""
    side_data: Any = frame.side_data  # by name, since PyAV 17 cannot list them
    found = {name: side_data.get(name) for name in ("DISPLAYMATRIX", "STEREO3D", "SPHERICAL")}
    tags = {name: bytes(data) for name, data in found.items() if data is not None}
    view = _displayed(tags["DISPLAYMATRIX"]) if "DISPLAYMATRIX" in tags else View()
    if "SPHERICAL" in tags and (sphere := _tagged_sphere(file, tags, view)):
        return sphere
    style = gopro[b"VFOV"].text() if b"VFOV" in gopro else ""
    stretch = _stretch(gopro) or _PUBLISHED_STRETCHES.get(style)
    width = round(frame.height * stretch.aspect if stretch else frame.width * pixel_aspect)
    width, height = (frame.height, width) if view.is_transposed else (width, frame.height)
    if field_of_view_deg == 360 or (field_of_view_deg is None and is_two_to_one(width, height)):
        return view._replace(is_guessed=field_of_view_deg is None)
    if is_two_to_one(width, height):
        logging.getLogger(__name__).warning(
            f"{file} is taken as flat; if it shows the whole sphere, give no --field-of-view"
        )
    if not (field_deg := field_of_view_deg or _gopro_diagonal_deg(gopro)):
        raise CitynavError(
            f"{file} is flat ({width}x{height}) and does not say how wide it sees: give"
            " --field-of-view, in degrees from its left edge to its right"
        )
    across_px = width if field_of_view_deg else math.hypot(width, height)
    lens = lens_of(width, height, field_deg, across_px, style not in ("", *_GOPRO_LINEAR))
    view = view._replace(optics=lens, span_deg=span_deg(lens), stretch=stretch)
    if b"POLY" in gopro and style not in _GOPRO_LINEAR:
        return _with_curve(view, width, height, field_deg, across_px, gopro[b"POLY"].numbers())
    return view


def _displayed(matrix: bytes) -> View:
    """A display matrix takes a pixel at (x, y) to (a x + c y, b x + d y)."""
    a, b, c, d = struct.unpack_from("=2i4x2i", matrix)
    is_transposed = abs(b) > abs(a)
    down, right = (b, c) if is_transposed else (d, a)
    return View(is_transposed=is_transposed, steps=(-1 if down < 0 else 1, -1 if right < 0 else 1))


def _tagged_sphere(file: Path, tags: dict[str, bytes], view: View) -> View | None:
    """From FFmpeg's AVSphericalMapping, whose angles are fixed-point and turn as a `Tilt` does."""
    if any(tags.get("STEREO3D", b"")[:4]):
        raise CitynavError(f"{file} is stereoscopic: export one eye's view")
    projection, *numbers = struct.unpack_from("=4i4I", tags["SPHERICAL"])
    yaw_deg, pitch_deg, roll_deg = (angle / 2**16 for angle in numbers[:3])
    left, top, right, bottom = (bound / 2**32 for bound in numbers[3:])
    if projection == _RECTILINEAR:
        return None
    if projection not in (_EQUIRECTANGULAR, _TILE, _HALF):
        raise CitynavError(f"{file} holds a cube map or fisheyes: export it as equirectangular")
    if projection == _HALF:
        left = right = 0.25
    cover, tilt = Cover(left, top, 1 - left - right, 1 - top - bottom), Tilt(pitch_deg, roll_deg)
    return view._replace(optics=cover, span_deg=span_deg(cover), yaw_deg=yaw_deg, tilt=tilt)


def _gopro_diagonal_deg(gopro: dict[bytes, Field]) -> float | None:
    with suppress(KeyError, ValueError, IndexError):
        if b"ZFOV" in gopro:
            diagonal_deg = gopro[b"ZFOV"].numbers()[0]
        else:
            corner_rad = polyval(gopro[b"ZMPL"].numbers()[0], gopro[b"POLY"].numbers())
            diagonal_deg = 2 * math.degrees(corner_rad)
        if 10 <= diagonal_deg < 360:
            return float(diagonal_deg)
    return None


def _with_curve(
    view: View, width: int, height: int, field_deg: float, across_px: float, poly: np.ndarray
) -> View:
    """With a fisheye fitted to GoPro's polynomial, which gives the angle at each radius."""
    radius = np.linspace(0, 1.5, 301)
    angle_rad, half_rad = polyval(radius, poly), math.radians(field_deg / 2)
    rising = np.logical_and.accumulate(np.diff(angle_rad, prepend=-1) > 0)
    radius, angle_rad = radius[rising], angle_rad[rising]
    if rising.sum() < 20 or not angle_rad[0] < half_rad < angle_rad[-1]:
        return view
    radius_px = radius * across_px / 2 / np.interp(half_rad, angle_rad, radius)
    shown = radius_px <= 0.52 * math.hypot(width, height)
    focal_px, *higher = polyfit(angle_rad[shown], radius_px[shown], [1, 3, 5, 7, 9])[1::2].tolist()
    lens = lens_of(width, height, math.degrees(width / focal_px), is_fisheye=True)
    lens = lens._replace(distortion=tuple(each / focal_px for each in higher))
    edge_rad = np.interp(width / 2, radius_px, angle_rad)
    return view._replace(optics=lens.checked(), span_deg=2 * math.degrees(edge_rad))


def _stretch(gopro: dict[bytes, Field]) -> Stretch | None:
    with suppress(KeyError, ValueError, IndexError):
        x, y, aspect = (tuple(gopro[key].numbers()) for key in (b"MAPX", b"MAPY", b"ARUW"))
        if len(x) > 1 and 0.5 < aspect[0] < 2:
            stretch = Stretch(aspect[0], gopro[b"MXCF"].text(), x, gopro[b"MYCF"].text(), y)
            if np.isfinite(_unstretching(stretch, 8, 8)).all():
                return stretch
    return None


@lru_cache(maxsize=4)
def _unstretching(stretch: Stretch, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The frame's column and row `[height, width]` for each pixel of the unstretched picture."""
    goal_x, goal_y = np.meshgrid(*((np.arange(n) + 0.5) / n - 0.5 for n in (128, 96)))
    x, y = goal_x, goal_y
    for _ in range(30):  # the polynomials' slopes are near 1, so this converges
        x = (x + 0.8 * (goal_x - _mapped(stretch.x_terms, stretch.x_factors, x, y))).clip(-0.5, 0.5)
        y = (y + 0.8 * (goal_y - _mapped(stretch.y_terms, stretch.y_factors, y, x))).clip(-0.5, 0.5)
    moves = np.dstack([(x - goal_x) * width, (y - goal_y) * height])
    grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))
    pixels = grid + cv2.resize(moves, (width, height))
    return pixels[..., 0].astype(np.float32), pixels[..., 1].astype(np.float32)


def _mapped(terms: str, factors: tuple[float, ...], own: np.ndarray, other: np.ndarray) -> Any:
    pattern = r"x(\d*)(?:y(\d+))?" if terms.startswith("x") else r"y(\d*)(?:x(\d+))?"
    return sum(
        factor * own ** int(power or 1) * other ** int(cross_power or 0)
        for factor, (power, cross_power) in zip(factors, re.findall(pattern, terms), strict=True)
    )
